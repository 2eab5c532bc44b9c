"""A ticket is a tensor that stands for a transfer, so that autograd can save it for backward."""

from __future__ import annotations

import itertools
import weakref

import torch

from .link import Transfer

_numbers = itertools.count()
_transfers: dict[int, Transfer] = {}


def blank() -> torch.Tensor:
    return torch.tensor(next(_numbers), device="cpu")


def assign(ticket: torch.Tensor, transfer: Transfer) -> torch.Tensor:
    """The transfer is forgotten when the ticket's memory is freed."""
    number = int(ticket)
    _transfers[number] = transfer
    weakref.finalize(ticket.untyped_storage(), _forget, number).atexit = False
    return ticket


def transfer_of(ticket: torch.Tensor) -> Transfer:
    if (transfer := _transfers.get(int(ticket))) is None:
        raise RuntimeError(
            "a compiled send or recv cannot be differentiated after a saved-tensor hook has "
            "copied its saved tensors"
        )
    return transfer


def _forget(number: int) -> None:
    _transfers.pop(number).forget()
