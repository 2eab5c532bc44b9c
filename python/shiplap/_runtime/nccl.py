"""The runtime's own NCCL communicators, which queue collectives with no Python in between."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator

import torch

from . import devices, library
from .communicator import Collective, GroupCommunicator


class NcclCommunicator(GroupCommunicator):
    """After an error, or `timeout` seconds without an answer, a background thread aborts it, and
    the device's next run raises CommunicationError."""

    def __init__(self, options: library.CommunicatorOptions, config: int | None = None) -> None:
        runtime, handle = library.load(), ctypes.c_void_p()
        options.struct_size = ctypes.sizeof(options)
        create = runtime.shiplap_internal_communicator_create
        library.check(create(ctypes.byref(options), config, ctypes.byref(handle)))
        self.handle = handle.value
        self.borrowed: int | None = options.nccl
        self._device, self._abort = options.device, options.abort
        # The finalizer holds the options' callbacks for as long as the runtime may call them.
        self._release = weakref.finalize(
            self, lambda _: runtime.shiplap_communicator_release(handle), options
        )

    @classmethod
    def borrow(
        cls, comm: int, device: torch.device, timeout: float, abort: Callable[[], object]
    ) -> NcclCommunicator:
        """On an existing ncclComm_t, which `abort` must abort."""
        return cls(
            library.CommunicatorOptions(
                device=devices.ordinal(device),
                timeout=timeout,
                nccl=comm,
                abort=library.Abort(lambda _: abort()),
            )
        )

    @classmethod
    def join(
        cls,
        rank: int,
        size: int,
        device: torch.device,
        timeout: float,
        broadcast: Callable[[torch.Tensor], object],
        config: int | None = None,
    ) -> NcclCommunicator:
        """A collective. `broadcast` fills a CPU tensor with what rank 0's holds. `config` is the
        address of an ncclConfig_t to follow."""
        errors: list[BaseException] = []

        def share(_: int, address: int, count: int) -> int:
            try:
                memory = (ctypes.c_uint8 * count).from_address(address)
                broadcast(torch.frombuffer(memory, dtype=torch.uint8))
            except BaseException as error:  # It cannot cross the runtime's frames.
                errors.append(error)
            return len(errors)

        options = library.CommunicatorOptions(
            device=devices.ordinal(device),
            timeout=timeout,
            rank=rank,
            world_size=size,
            broadcast=library.Broadcast(share),
        )
        try:
            return cls(options, config)
        except library.CommunicationError:
            if errors:
                raise errors[0] from None
            raise

    def start(self, collective: Collective) -> int:
        tensors = [tensor for tensor in (collective.input, collective.output) if tensor is not None]
        one = ctypes.pointer(ctypes.c_int64(1))
        views = [
            library.View(library.DTYPES.index(t.dtype), 1, ctypes.pointer(size), one, buffer)
            for buffer, t in enumerate(tensors)
            for size in [ctypes.c_int64(t.numel())]
        ]
        command = library.Command(
            kind=library.COMMAND_KINDS.index("start"),
            name=collective.name.encode(),
            input_count=collective.input is not None,
            inputs=ctypes.pointer(views[0]),
            output_count=collective.output is not None,
            outputs=ctypes.pointer(views[-1]),
            collective=library.COLLECTIVES.index(collective.kind),
            reduction=library.REDUCTIONS.index(collective.reduction),
            peer=collective.peer,
        )
        for name in ("input_splits", "output_splits"):
            if splits := getattr(collective, name):
                command.split_count = len(splits)
                setattr(command, name, (ctypes.c_int64 * len(splits))(*splits))
        addresses = (ctypes.c_void_p * 2)(*(tensor.data_ptr() for tensor in tensors))
        ticket, stream = ctypes.c_uint64(), devices.current_stream(self._device)
        start = library.load().shiplap_communicator_start
        library.check(start(self.handle, command, addresses, stream, ctypes.byref(ticket)))
        self.started += 1
        return ticket.value

    def wait(self, started: int) -> None:
        stream = devices.current_stream(self._device)
        library.check(library.load().shiplap_communicator_wait(self.handle, started, stream))

    def oldest_unfinished(self) -> str:
        return library.text(library.load().shiplap_internal_oldest_unfinished(self.handle))

    def abort(self, device: torch.device) -> None:
        if self._abort:
            self._abort(None)

    @contextlib.contextmanager
    def transfer(self, kind: str, name: str, data: torch.Tensor, peer: int) -> Iterator[None]:
        """Starts to "send" or "recv" a vector of bytes, after the work on the current stream.

        Leaving the context blocks until the transfer has succeeded, or raises.
        """
        source, target = (data, None) if kind == "send" else (None, data)
        ticket = self.start(Collective(kind, name, source, target, peer=peer))
        try:
            yield
        finally:
            library.check(library.load().shiplap_communicator_finish(self.handle, ticket))

    def release(self) -> None:
        """Of a joined group, this is a collective."""
        self._release()

    def leak(self) -> None:
        """For when a rank has gone, which a release might wait for."""
        self._release.detach()
