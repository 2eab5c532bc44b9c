"""Trains a Llama on packed documents, with each sequence spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/long_llama.py FILE...

Each file is a document, and its bytes are the tokens.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import shiplap
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM


def pack(
    documents: Sequence[torch.Tensor], length: int, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    """One row of random documents. Transformers starts a new one wherever a position is 0."""
    chosen: list[torch.Tensor] = []
    while sum(map(len, chosen)) < length:
        chosen.append(documents[int(torch.randint(len(documents), (), generator=generator))])
    ids = torch.cat(chosen)[None, :length]
    positions = torch.cat([torch.arange(len(document)) for document in chosen])[None, :length]
    labels = ids.masked_fill(positions == 0, -100)  # No document predicts the next one.
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def main() -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--context", type=int, default=ranks, help="the ranks of one sequence")
    options = parser.parse_args()
    texts = filter(None, map(Path.read_bytes, options.files))
    documents = [torch.tensor(list(text[: options.length])) for text in texts]
    if not documents:
        parser.error("the files are empty")
    if options.context < 1 or ranks % options.context:
        parser.error(f"--context must divide the {ranks} ranks")

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    shape = ranks // options.context, options.context
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "context"))

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=options.length,
        use_cache=False,  # With a cache, Transformers does not look for documents.
    )
    model = LlamaForCausalLM(config).to(device)  # type: ignore[arg-type]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    step = shiplap.TrainingStep(
        model, optimizer, max_grad_norm=1.0, context_group=mesh.get_group("context")
    )

    # The ranks of one context group must draw the same batches.
    generator = torch.Generator().manual_seed(mesh.get_local_rank("data"))
    for number in range(options.steps):
        batch = pack(documents, options.length, generator)
        loss = step(**{name: tensor.to(device) for name, tensor in batch.items()})
        if dist.get_rank() == 0:
            print(f"step {number:3}: loss {loss.item():.5f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
