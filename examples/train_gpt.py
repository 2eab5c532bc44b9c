"""Trains a small GPT on the bytes of Python's standard library.

torchrun --standalone --nproc-per-node 2 examples/train_gpt.py

With a GPU for each rank it trains on those, over NCCL and under bf16 autocast.
"""

import argparse
import os
import sysconfig
from pathlib import Path

import shiplap
import torch
import torch.distributed as dist
from gpt import Gpt, causal_mask
from tqdm import trange


def read_text() -> torch.Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"steps": 300, "batch": 8, "length": 128, "layers": 4, "width": 128, "heads": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"({default})")
    parser.add_argument("--log-every", type=int, default=50, help="steps between losses (50)")
    parser.add_argument("--save", metavar="FILE", help="for each rank's weights; may hold {rank}")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    steps, length = options.steps, options.length
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=has_gpus)
    is_first = dist.get_rank() == 0
    torch.manual_seed(dist.get_rank())
    text, mask = read_text(), causal_mask(length, device)

    def sample() -> tuple[torch.Tensor, torch.Tensor]:
        starts = torch.randint(len(text) - length, (options.batch, 1))
        window = text[starts + torch.arange(length + 1)].long().to(device, non_blocking=True)
        return window[:, :-1], window[:, 1:]

    model = Gpt(256, options.layers, options.width, options.heads).to(device)
    model = shiplap.DistributedDataParallel(model, strict=True)  # The one line that is Shiplap's.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    if is_first:
        with autocast:
            report = shiplap.explain(model, *sample(), mask)
        attention = next(k.variant for k in report.kernels if k.variant and "attention" in k.name)
        print(f"Attention: {attention}")
        print(f"{len(report.kernels)} kernels for {report.target}, and these buckets:")
        for bucket in report.buckets:
            size, beside = bucket.bytes / 2**10, len(bucket.overlaps)
            print(f"  {size:7.1f} KiB, beside {beside:3} kernels: {bucket.name}")

    progress = trange(steps, disable=not is_first, unit="step", mininterval=1)
    for step in progress:
        optimizer.zero_grad()
        with autocast:
            loss = model(*sample(), mask)
        loss.backward()
        optimizer.step()
        if is_first and (step % options.log_every == 0 or step == steps - 1):
            progress.write(f"step {step:4}: loss {loss.item():.3f}")
    if options.save:
        torch.save(model.module.state_dict(), options.save.format(rank=dist.get_rank()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
