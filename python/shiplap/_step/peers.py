"""The other ranks of a training step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._distributed.replicas import Replicas


class Peers(Replicas):
    """Making it is a collective, after which all ranks have the first one's model."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        model: nn.Module,
        parameters: dict[str, Any],
        entries: Sequence[str],
        replays: bool,
    ) -> None:
        """`entries` describe the step, beyond its model."""
        super().__init__(group, device, model)
        self.connect(parameters | self.buffers(), {"training steps": entries}, replays=replays)
