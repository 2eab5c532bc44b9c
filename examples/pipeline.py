"""Two pipeline stages on four ranks. Each stage is a column-sharded Linear and a ReLU.

torchrun --standalone --nproc-per-node 4 examples/pipeline.py
"""

import os

import shiplap
import torch
import torch.distributed as dist
from shiplap.distributed import recv, send
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def weight_gradient(by_hand: bool, device_type: str = "cpu") -> torch.Tensor:
    """Runs one step, and gives the whole gradient of this rank's stage."""
    mesh = init_device_mesh(device_type, (2, 2), mesh_dim_names=("stage", "tensor"))
    columns, first = mesh["tensor"], mesh["stage"].get_local_rank() == 0
    peer = (dist.get_rank() + 2) % 4  # The rank of the other stage that holds the same shard.
    weight = nn.Parameter(distribute_tensor(torch.ones(2, 2), columns, [Shard(0)]))

    def layer(x: torch.Tensor) -> torch.Tensor:
        assert isinstance(x, DTensor)
        return nn.functional.linear(x.redistribute(placements=[Replicate()]), weight).relu()

    if first:
        x = distribute_tensor(torch.tensor([[1.0, 2.0]]), columns, [Replicate()]).requires_grad_()
        # The token stands for the loss of the next stage.
        loss = shiplap.compile(lambda x: send(layer(x), peer), strict=True)(x)
    else:
        x = recv(distribute_tensor(torch.empty(1, 2), columns, [Shard(1)]), peer)
        loss = shiplap.compile(lambda x: layer(x).sum().full_tensor(), strict=True)(x)

    if by_hand:
        # The input's gradient comes first, since the stage before is waiting for it.
        torch.autograd.grad(loss, x, retain_graph=True)
        (weight.grad,) = torch.autograd.grad(loss, weight)
    else:
        loss.backward()
    return weight.grad.full_tensor()


if __name__ == "__main__":
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    for by_hand in (False, True):
        gradient = weight_gradient(by_hand, "cuda" if has_gpus else "cpu").tolist()
        if dist.get_rank() % 2 == 0:
            how = "by hand" if by_hand else "by backward()"
            print(f"stage {dist.get_rank() // 2}, {how}: {gradient}\n", end="")
    dist.destroy_process_group()
