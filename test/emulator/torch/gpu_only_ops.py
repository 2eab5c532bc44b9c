"""Common ops that PyTorch has only for a GPU, written with ops that a CPU has too."""

import importlib

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")

_PYTORCHS = [
    aten.cudnn_batch_norm.default,
    aten.cudnn_batch_norm_backward.default,
    aten._fused_rms_norm.default,
    aten._fused_rms_norm_backward.default,
]
# The tests compare these with the CPU's recurrent layers, which take another path.
_SHIPLAPS = [
    aten._thnn_fused_lstm_cell.default,
    aten._thnn_fused_lstm_cell_backward_impl.default,
    aten._thnn_fused_gru_cell.default,
    aten._thnn_fused_gru_cell_backward.default,
]


def _kernel(op):
    @torch._disable_dynamo
    def run(*args, **kwargs):
        table = decomposition_table
        if op in _SHIPLAPS:
            table = importlib.import_module("shiplap._lower.recurrent").DECOMPOSITIONS
        with torch._C._DisableAutocast():
            return table[op](*args, **kwargs)

    return run


def register():
    for op in _PYTORCHS + _SHIPLAPS:
        _LIBRARY.impl(op, _kernel(op), "CUDA")
