"""The fused cells that `nn.LSTMCell` and `nn.GRUCell` become on a GPU.

Each cell hands its backward a workspace. These keep PyTorch's layout of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = keep * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat([admit, keep, candidate, emit], 1)


def _lstm_backward(
    hidden_grad: Tensor | None,
    cell_grad: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    if hidden_grad is None and cell_grad is None:
        return None, None, None
    admit, keep, candidate, emit = workspace.chunk(4, 1)
    hidden_grad = torch.zeros_like(cell) if hidden_grad is None else hidden_grad
    squashed = new_cell.tanh()
    total = _biased(aten.tanh_backward(hidden_grad * emit, squashed), cell_grad)
    parts = [
        aten.sigmoid_backward(total * candidate, admit),
        aten.sigmoid_backward(total * cell, keep),
        aten.tanh_backward(total * admit, candidate),
        aten.sigmoid_backward(hidden_grad * squashed, emit),
    ]
    gates = torch.cat(parts, 1)
    return gates, total * keep, gates.sum(0) if has_bias else None


def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    inputs = _biased(from_input, input_bias).chunk(3, 1)
    hiddens = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    workspace = torch.cat([reset, update, candidate, hidden, hiddens[2]], 1)
    return candidate + update * (hidden - candidate), workspace


def _gru_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, update, candidate, hidden, recalled = workspace.chunk(5, 1)
    new = aten.tanh_backward(grad * (1 - update), candidate)
    shared = [
        aten.sigmoid_backward(new * recalled, reset),
        aten.sigmoid_backward(grad * (hidden - candidate), update),
    ]
    gates = torch.cat([*shared, new], 1), torch.cat([*shared, new * reset], 1)
    return *gates, grad * update, *(part.sum(0) if has_bias else None for part in gates)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._thnn_fused_lstm_cell.default: _lstm,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_backward,
    aten._thnn_fused_gru_cell.default: _gru,
    aten._thnn_fused_gru_cell_backward.default: _gru_backward,
}
