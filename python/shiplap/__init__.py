"""Shiplap: a compiler for PyTorch training steps."""

from . import distributed
from ._attention.functions import flex_attention, scaled_dot_product_attention
from ._compile import compile, stats
from ._ddp.wrapper import DistributedDataParallel
from ._explain import explain
from ._export import export
from ._runtime import record
from ._step import TrainingStep

__all__ = [
    "DistributedDataParallel",
    "TrainingStep",
    "compile",
    "distributed",
    "explain",
    "export",
    "flex_attention",
    "record",
    "scaled_dot_product_attention",
    "stats",
]
