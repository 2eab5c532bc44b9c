"""An ordered connection to one rank, on which neither sending nor arriving blocks the caller.

It is a Gloo group of the two ranks, with an `NcclChannel` for tensors on a GPU. So nothing here can
be mistaken for the user's own traffic. What the channel declines goes through host memory, which
waits for no collective.
"""

from __future__ import annotations

import datetime
import json
import queue
import sys
import threading
import time
import warnings
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .._distributed import gloo
from .._torch import groups
from . import standstill
from .nccl_channel import NcclChannel
from .payload import Payload, bytes_of

Header = dict[str, Any]

_HEADER_BYTES = 1024
_TICK_SECONDS = 0.1
# So many detours, if they are over a quarter of all transfers, are no longer a slow start.
_MANY_DETOURS = 32
_FOREVER = datetime.timedelta(days=3650)


Message = tuple[Header, Payload | None]


class Listener(Protocol):
    """Called on the connection's threads."""

    def arrived(self, header: Header, payload: Payload | None) -> None: ...

    def idle(self) -> None: ...

    def leaving(self) -> None:
        """The last chance to post: this process is done with the group."""

    def ended(self, reason: str) -> None: ...


class PeerConnection:
    """Closes when the main thread ends or the group is destroyed, once all has been delivered.

    Its threads set their device, since a new thread's is 0 and using that would make a context.
    """

    def __init__(self, group: Any, peer: int, device: torch.device, listener: Listener) -> None:
        """Tensors that leave a GPU arrive on `device`."""
        self.timeout = groups.timeout_of(group)
        self._group, self._peer, self._device, self._listener = group, peer, device, listener
        self._rank: int = group.rank()
        self._other = int(peer > self._rank)  # The peer's rank within the pair.
        # A message waits in the first queue until its payload is filled. None ends a queue.
        self._unfilled: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._posted = self._peer_finished = False
        self._earlier_error = getattr(sys, "last_value", None)
        self._reader = threading.Thread(target=self._read, name="shiplap-recv", daemon=True)
        self._is_connected = threading.Event()
        self._departures: list[Payload] = []  # on a GPU, and posted since the last `see_off`
        self._direct = self._detours = 0
        store = groups.default_store()
        self._writer = threading.Thread(
            target=self._run, args=[store], name="shiplap-send", daemon=False
        )
        self._writer.start()

    def post(self, header: Header, payload: Payload | None = None) -> None:
        self._posted = True
        if payload and payload.tensor.is_cuda and payload.tensor.numel():
            self._departures.append(payload)
        self._unfilled.put((header, payload))

    def see_off(self) -> None:
        """Waits until no later collective can come between a posted tensor and its receiver."""
        departures, self._departures = self._departures, []
        if not departures:
            return
        with standstill.waiting():
            departures[-1].wait()
            has_peer = self._is_connected.wait(standstill.PATIENCE_SECONDS)
            for payload in departures:
                if not has_peer:
                    payload.on_host()
                while self._writer.is_alive() and not payload.has_left.wait(_TICK_SECONDS):
                    pass
        if self._detours >= max(_MANY_DETOURS, self._direct / 3):
            self._detours = -sys.maxsize
            warnings.warn(
                f"many tensors from rank {self._rank} to rank {self._peer} go through host memory, "
                "not NCCL: the receiver is late to its recv, or is in a collective before it",
                stacklevel=1,
            )

    def post_urgently(self, header: Header) -> None:
        """Overtakes payloads that a GPU has yet to fill, which it may not do until the peer has
        this message. Safe in a finalizer."""
        self._outbox.put((header, None))

    def _done(self) -> bool:
        return not threading.main_thread().is_alive() or dist.group.WORLD is not self._group

    def _crashed(self) -> bool:
        return getattr(sys, "last_value", None) is not self._earlier_error and self._done()

    def _run(self, store: Any) -> None:
        try:
            if self._connect(store):
                self._converse()
        except RuntimeError as error:
            self._listener.ended(f"the connection was lost: {error}")
            if self._done():
                print(f"shiplap: rank {self._rank} to rank {self._peer}: {error}", file=sys.stderr)
        self._group = None

    def _connect(self, store: Any) -> bool:
        """Polls for the peer, since waiting on the store would lock other threads out of it."""
        key = "shiplap/pipeline/{}-{}".format
        # A store can outlive its group, so each connection between two ranks has a number.
        number = store.add(key(self._rank, self._peer), 1)
        deadline, pause = time.monotonic(), 0.001
        while store.add(key(self._peer, self._rank), 0) < number:
            if not self._done():
                deadline = time.monotonic() + self.timeout.total_seconds()
            elif not self._posted or self._crashed():
                return False
            elif time.monotonic() > deadline:
                raise RuntimeError("what was sent was never received")
            time.sleep(pause := min(2 * pause, _TICK_SECONDS))
        store = dist.PrefixStore(f"{key(*sorted([self._rank, self._peer]))}/{number}", store)
        self._gloo: Any = gloo.connect(store, 1 - self._other, 2, self.timeout)
        return True

    def _converse(self) -> None:
        self._channel = NcclChannel(self._gloo, self._rank, self._peer, self._device, self.timeout)
        threading.Thread(target=self._await_payloads, name="shiplap-fill", daemon=True).start()
        self._reader.start()
        self._is_connected.set()
        try:
            self._write()
        finally:
            self._unfilled.put(None)
            self._channel.close(together=self._peer_finished)

    def _await_payloads(self) -> None:
        try:
            for header, payload in iter(self._unfilled.get, None):
                if payload and payload.tensor.is_cuda:
                    torch.cuda.set_device(payload.device)
                    payload.wait()
                self._outbox.put((header, payload))
                del payload
        except RuntimeError as error:
            self._listener.ended(f"the GPU has failed: {error}")
        self._outbox.put(None)

    def _write(self) -> None:
        more = True
        while more and self._reader.is_alive() and not self._done():
            try:
                more = self._transmit_next(_TICK_SECONDS)
            except queue.Empty:
                self._listener.idle()
        if self._done() and not self._crashed():
            self._listener.leaving()
        self._unfilled.put(None)
        try:
            while more:
                more = self._transmit_next(self.timeout.total_seconds())
        except queue.Empty:
            raise RuntimeError("the GPU never filled a tensor that was sent") from None
        self._transmit({"kind": "bye"}, None)
        # The peer's connection answers at once. A thread left inside Gloo would abort the exit.
        self._reader.join(self.timeout.total_seconds())

    def _transmit_next(self, seconds: float) -> bool:
        if message := self._outbox.get(timeout=seconds):
            self._transmit(*message)
        return message is not None

    def _transmit(self, header: Header, payload: Payload | None) -> None:
        if not payload:
            return self._send_header(header)
        tensor = payload.tensor
        if tensor.is_cuda:
            torch.cuda.set_device(self._device)
        tries_nccl = tensor.is_cuda and tensor.numel() > 0 and payload.staged is None
        described = tensor.shape, str(tensor.dtype).removeprefix("torch."), tensor.is_cuda
        self._send_header({**header, "tensor": [*described, tries_nccl]})
        if tries_nccl and self._channel.send(payload):
            self._direct += 1
        elif tensor.numel():
            self._detours += tensor.is_cuda
            self._gloo.send([bytes_of(payload.on_host())], self._other, 1).wait(self.timeout)

    def _send_header(self, header: Header) -> None:
        text = bytearray(json.dumps(header).encode().ljust(_HEADER_BYTES))
        message = torch.frombuffer(text, dtype=torch.uint8)
        self._gloo.send([message], self._other, 0).wait(self.timeout)

    def _read(self) -> None:
        text = bytearray(_HEADER_BYTES)
        buffer = torch.frombuffer(text, dtype=torch.uint8)
        try:
            while True:
                self._gloo.recv([buffer], self._other, 0).wait(_FOREVER)
                header = json.loads(text)
                if header["kind"] == "bye":
                    self._peer_finished = True
                    return self._listener.ended(f"rank {self._peer} has finished")
                described = header.get("tensor")
                self._listener.arrived(header, described and self._fetch(*described))
        except RuntimeError as error:
            self._listener.ended(f"the connection was lost: {error}")

    def _fetch(self, shape: list[int], name: str, on_gpu: bool, tries_nccl: bool) -> Payload:
        dtype = getattr(torch, name)
        if tries_nccl:
            torch.cuda.set_device(self._device)
        if tries_nccl and (tensor := self._channel.recv(shape, dtype)) is not None:
            return Payload(tensor)
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if tensor.numel():
            self._gloo.recv([bytes_of(tensor)], self._other, 1).wait(self.timeout)
        return Payload(tensor, self._device if on_gpu else None)
