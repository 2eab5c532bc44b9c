"""Runs compiled modules on torch tensors, through libshiplap_runtime.so."""

from .collectives import Collective, Communicator, ProcessGroupCommunicator, communicator_for
from .devices import emulated, target_for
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
    "communicator_for",
    "emulated",
    "record",
    "target_for",
]
