"""The runtime's own NCCL communicators, which queue collectives with no Python in between."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator

import torch

from . import devices, library


class NcclCommunicator:
    """After an error, or `timeout` seconds without an answer, a background thread aborts it, and
    the device's next run raises CommunicationError."""

    def __init__(self, options: library.CommunicatorOptions) -> None:
        runtime, handle = library.load(), ctypes.c_void_p()
        options.struct_size = ctypes.sizeof(options)
        library.check(
            runtime.shiplap_communicator_create(ctypes.byref(options), ctypes.byref(handle))
        )
        self.handle = handle.value
        self.borrowed: int | None = options.nccl
        self.started = 0  # how many collectives runs have started on it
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
    ) -> NcclCommunicator:
        """A collective. `broadcast` fills a CPU tensor with what rank 0's holds."""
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
            return cls(options)
        except library.CommunicationError:
            if errors:
                raise errors[0] from None
            raise

    @contextlib.contextmanager
    def transfer(self, kind: str, name: str, data: torch.Tensor, peer: int) -> Iterator[None]:
        """Starts to "send" or "recv" a vector of bytes, after the work on the current stream.

        Leaving the context blocks until the transfer has succeeded, or raises.
        """
        runtime, ticket = library.load(), ctypes.c_uint64()
        size, stride = ctypes.c_int64(data.numel()), ctypes.c_int64(1)
        view = library.View(
            library.DTYPES.index(data.dtype), 1, ctypes.pointer(size), ctypes.pointer(stride)
        )
        command = library.Command(
            kind=library.COMMAND_KINDS.index("start"),
            name=name.encode(),
            collective=library.COLLECTIVES.index(kind),
            peer=peer,
        )
        if kind == "send":
            command.input_count, command.inputs = 1, ctypes.pointer(view)
        else:
            command.output_count, command.outputs = 1, ctypes.pointer(view)
        address = ctypes.c_void_p(data.data_ptr())
        stream = devices.current_stream(data.device.index)
        library.check(
            runtime.shiplap_communicator_start(
                self.handle, command, ctypes.byref(address), stream, ctypes.byref(ticket)
            )
        )
        try:
            yield
        finally:
            library.check(runtime.shiplap_communicator_finish(self.handle, ticket))

    def release(self) -> None:
        """Of a joined group, this is a collective."""
        self._release()

    def leak(self) -> None:
        """For when a rank has gone, which a release might wait for."""
        self._release.detach()
