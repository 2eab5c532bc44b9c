"""Runs compiled modules on torch tensors, through libshiplap_runtime.so."""

from .collectives import (
    Collective,
    Communicator,
    ProcessGroupCommunicator,
    collectives_issued,
    communicator_for,
)
from .devices import target_for
from .execution import HostCall
from .library import CommunicationError, ModuleError
from .module import Module
from .nccl import NcclCommunicator
from .recording import Recording, record

__all__ = [
    "Collective",
    "CommunicationError",
    "Communicator",
    "HostCall",
    "Module",
    "ModuleError",
    "NcclCommunicator",
    "ProcessGroupCommunicator",
    "Recording",
    "collectives_issued",
    "communicator_for",
    "record",
    "target_for",
]
