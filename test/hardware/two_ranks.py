"""Two NCCL ranks on one card: buckets, a module's own collectives, and a pipeline's transfers.

In the emulator only the transfers use NCCL.
"""

import datetime
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import gpt  # noqa: E402
import shiplap  # noqa: E402


def run_rank(rank, folder):
    device = "cpu" if os.environ.get("SHIPLAP_EMULATOR") == "1" else "cuda"
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl",
        f"file://{folder}/store",
        datetime.timedelta(seconds=60),
        world_size=2,
        rank=rank,
    )
    torch.manual_seed(rank)
    model = shiplap.DistributedDataParallel(gpt.Gpt(50, 1, 32, 1).to(device), strict=True)
    inputs = *torch.randint(50, (2, 2, 24), device=device), gpt.causal_mask(24, device)
    with model.no_sync():
        model(*inputs).backward()
    wanted = [parameter.grad / 2 for parameter in model.parameters()]
    for gradient in wanted:
        dist.all_reduce(gradient)
    model.zero_grad()
    model(*inputs).backward()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], wanted)

    total = lambda x: collectives.all_reduce(2 * x, "sum", dist.group.WORLD) + 1
    x = torch.full((1000,), rank + 1.0, device=device, requires_grad=True)
    assert shiplap.compile(total, strict=True)(x.detach()).unique().tolist() == [7]

    if rank == 0:
        shiplap.distributed.send(3 * x, 1).backward()
        assert x.grad.unique().tolist() == [18]
    else:
        shiplap.distributed.recv(x, 0).square().sum().backward()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__" and len(sys.argv) > 1:
    run_rank(int(sys.argv[1]), sys.argv[2])
elif __name__ == "__main__":
    # NCCL shares a card from 2.30 on. Earlier releases must take the ranks for two hosts.
    shared = {**os.environ, "NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as meeting:
        ranks = [
            subprocess.Popen(
                [sys.executable, __file__, rank, meeting], env={**shared, "NCCL_HOSTID": rank}
            )
            for rank in "01"
        ]
        sys.exit(any([process.wait() for process in ranks]))
