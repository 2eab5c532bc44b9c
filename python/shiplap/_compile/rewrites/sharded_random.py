"""Gives each shard of a DTensor its own random numbers, and its replicas the same ones.

PyTorch does that by moving the GPU's generator around the op, which leaves a traced graph either
nothing or an op that hides the draw.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor, Replicate

from ..._lower import random
from ..._torch import core, dtensor, dynamo, watcher

aten = torch.ops.aten

_MAY_DRAW = re.compile("bernoulli|dropout|exponential|gumbel|multi_head|normal_$|rand|uniform")
_DRAWS = {
    aten.bernoulli.default,
    aten.bernoulli_.float,
    aten.exponential_.default,
    aten.native_dropout.default,
    aten.normal_.default,
    aten.rand_like.default,
    aten.randint_like.default,
    aten.randint_like.low_dtype,
    aten.randn_like.default,
    aten.uniform_.default,
}


def rewrite(module: fx.GraphModule) -> None:
    """A pass over Dynamo's graph."""
    for node in module.graph.nodes:
        if (
            node.op in ("call_function", "call_method")
            and _MAY_DRAW.search(core.op_name(node.target))
            and any(isinstance(dynamo.example_of(x), DTensor) for x in node.all_input_nodes)
        ):
            node.op, node.target = "call_function", _drawing_by_shard(node.target)


def _drawing_by_shard(target: Any) -> Callable[..., Any]:
    def draw_by_shard(*args: Any, **kwargs: Any) -> Any:
        with watcher.Interceptor(_run):
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)

    return draw_by_shard


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else None
    if op not in _DRAWS or not isinstance(x, DTensor) or kwargs.get("generator"):
        return op(*args, **kwargs)
    in_place, mesh = core.op_name(op).endswith("_"), x.device_mesh
    coordinates = mesh.get_coordinate()
    if coordinates is None or (in_place and any(p.is_partial() for p in x.placements)):
        return op(*args, **kwargs)
    placements = [Replicate() if p.is_partial() else p for p in x.placements]
    if placements != list(x.placements):
        x = x.redistribute(placements=placements)
    shard = 0
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            shard = shard * mesh.size(axis) + coordinates[axis]
    with random.for_shard(shard):
        results = op(core.local_of(x), *args[1:], **kwargs)
    return (
        x if in_place else core.map_tensors(lambda local: dtensor.sharded_like(x, local), results)
    )
