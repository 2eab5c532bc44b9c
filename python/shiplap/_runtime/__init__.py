"""Runs compiled modules on torch tensors, through libshiplap_runtime.so."""

from .collectives import ProcessGroupCommunicator, collectives_issued, communicator_for
from .communicator import Alone, Collective, Communicator
from .devices import target_for
from .execution import HostCall, Run
from .library import CommunicationError, ModuleError
from .module import Module
from .nccl import NcclCommunicator
from .recording import Recording, record

__all__ = [
    "Alone",
    "Collective",
    "CommunicationError",
    "Communicator",
    "HostCall",
    "Module",
    "ModuleError",
    "NcclCommunicator",
    "ProcessGroupCommunicator",
    "Recording",
    "Run",
    "collectives_issued",
    "communicator_for",
    "record",
    "target_for",
]
