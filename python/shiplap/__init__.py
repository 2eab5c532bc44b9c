"""Shiplap: a compiler for PyTorch training steps."""

from . import distributed
from ._api.explain import explain
from ._api.export import export
from ._compile.api import compile, stats
from ._compile.attention_functions import flex_attention, scaled_dot_product_attention
from ._ddp.wrapper import DistributedDataParallel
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
