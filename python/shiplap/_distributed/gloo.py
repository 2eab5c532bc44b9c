"""The Gloo groups on which Shiplap's own small messages travel, on GPUs too."""

from __future__ import annotations

import datetime
from typing import Any

import torch.distributed as dist

from .._runtime import CommunicationError


def connect(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """A collective."""
    try:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    except RuntimeError as error:
        raise CommunicationError(
            "Shiplap sends small messages between ranks over Gloo, which could not connect. If all "
            "ranks are running, set GLOO_SOCKET_IFNAME to a network interface on which the nodes "
            f"reach each other; Gloo does not read NCCL_SOCKET_IFNAME. The cause: {error}"
        ) from error
