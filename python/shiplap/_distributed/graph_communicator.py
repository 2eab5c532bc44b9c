"""The NCCL communicator whose collectives CUDA graphs hold.

NCCL will not close a communicator while a CUDA graph has its collectives. So graphs get one that is
never closed, and `destroy_process_group` cannot hang on them.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .._runtime import NcclCommunicator
from .._torch import groups
from .control import Control

_BY_GROUP: weakref.WeakKeyDictionary[Any, NcclCommunicator] = weakref.WeakKeyDictionary()


def configure_nccl() -> None:
    """NCCL would register a graph's whole workspace with the network. That has hung all-gathers
    between nodes, and faults with expandable segments. NCCL reads the setting once."""
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def connect(control: Control, group: dist.ProcessGroup, device: torch.device) -> NcclCommunicator:
    """A collective, the first time for a group. It has the options of the group's own."""

    def broadcast(identifier: torch.Tensor) -> None:
        first = control.all_gather_object(identifier.tolist())[0]
        identifier.copy_(torch.tensor(first, dtype=torch.uint8, device="cpu"))

    if group not in _BY_GROUP:
        seconds = control.timeout.total_seconds()
        with groups.nccl_config(group, device) as config:
            _BY_GROUP[group] = NcclCommunicator.join(
                control.rank, control.size, device, seconds, broadcast, config
            )
        _BY_GROUP[group].leak()
    return _BY_GROUP[group]
