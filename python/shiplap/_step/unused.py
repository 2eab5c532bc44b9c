"""Gives a parameter that has never had a gradient a state in PyTorch's distributed checkpoints.

Their loaders ask for the state of every trainable parameter, and fail if one is missing.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.optim import Optimizer

from .._torch import core, optim
from . import twins


def fill_checkpoints_of(optimizer: Optimizer) -> None:
    """A plain `state_dict()` stays as it is."""
    if optim.runs_hooks(optimizer) and not optim.has_state_dict_hook(optimizer, _fill):
        optimizer.register_state_dict_post_hook(_fill)
        optimizer.register_load_state_dict_post_hook(_drop)


def _fill(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if not optim.is_making_a_checkpoint():
        return
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    missing = {
        number: parameter
        for number, parameter in zip(numbers, twins.parameters_of(optimizer))
        if parameter.requires_grad and not saved["state"].get(number)
    }
    # An optimizer that cannot be copied gets the checkpoint that it would without Shiplap.
    with contextlib.suppress(Exception):
        states = twins.first_states(optimizer, missing.values()) if missing else []
        saved["state"].update(zip(missing, map(_before_any_step, states)))


def _before_any_step(state: dict[str, Any]) -> dict[str, Any]:
    """Its zeros are negative, which marks it as unused."""
    state = {**state, "step": state["step"] * 0} if "step" in state else state
    return core.map_tensors(lambda t: t if t.any() else t.abs().neg(), state)


def _drop(optimizer: Optimizer) -> None:
    """The optimizer then makes the state itself, if the parameter is ever used."""
    for parameter in twins.parameters_of(optimizer):
        step = optimizer.state.get(parameter, {}).get("step")
        if torch.is_tensor(step) and step.dim() == 0 and step.signbit():
            del optimizer.state[parameter]
