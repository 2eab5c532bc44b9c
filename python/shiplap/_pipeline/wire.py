"""An ordered connection to one rank, on which neither sending nor arriving blocks the caller.

It is a Gloo group of the two ranks, with a `lane` for tensors on a GPU. So nothing here can be
mistaken for the user's own traffic.
"""

from __future__ import annotations

import datetime
import json
import queue
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .._runtime import devices, library
from .._torch import pipeline
from .lane import Lane, bytes_of

Header = dict[str, Any]

_HEADER_BYTES = 1024
_TICK_SECONDS = 0.1
_FOREVER = datetime.timedelta(days=3650)


@dataclass(frozen=True)
class Payload:
    """A dense tensor. On a GPU it is filled once `ready` has passed."""

    tensor: torch.Tensor
    ready: Any = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Payload:
        """Takes over a tensor that the current stream fills."""
        if not tensor.is_cuda:
            return cls(tensor)
        ready = torch.cuda.Event(blocking=True)
        ready.record(torch.cuda.current_stream(tensor.device))
        return cls(tensor, ready)

    def take(self) -> torch.Tensor:
        """The tensor, for use on the current stream."""
        if self.tensor.is_cuda:
            stream = torch.cuda.current_stream(self.tensor.device)
            if self.ready:
                stream.wait_event(self.ready)
            self.tensor.record_stream(stream)
        return self.tensor

    def wait(self) -> None:
        if self.ready:
            with torch.cuda.device(self.tensor.device):
                self.ready.synchronize()


Message = tuple[Header, Payload | None]


class Listener(Protocol):
    """Called on the wire's threads."""

    def arrived(self, header: Header, payload: Payload | None) -> None: ...

    def idle(self) -> None: ...

    def leaving(self) -> None:
        """The last chance to post: this process is done with the group."""

    def ended(self, reason: str) -> None: ...


class Wire:
    """Closes when the main thread ends or the group is destroyed, once all has been delivered."""

    def __init__(self, group: Any, peer: int, device: torch.device, listener: Listener) -> None:
        """Tensors that leave a GPU arrive on `device`."""
        self.timeout = pipeline.timeout_of(group)
        self._group, self._peer, self._device, self._listener = group, peer, device, listener
        self._rank: int = group.rank()
        self._other = int(peer > self._rank)  # The peer's rank within the pair.
        # A message waits in the first queue until its payload is filled. None ends a queue.
        self._unfilled: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._posted = self._peer_finished = False
        self._earlier_error = getattr(sys, "last_value", None)
        self._reader = threading.Thread(target=self._read, name="shiplap-recv", daemon=True)
        store = pipeline.default_store()
        threading.Thread(target=self._run, args=[store], name="shiplap-send", daemon=False).start()

    def post(self, header: Header, payload: Payload | None = None) -> None:
        self._posted = True
        self._unfilled.put((header, payload))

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
        self._gloo: Any = dist.ProcessGroupGloo(store, 1 - self._other, 2, self.timeout)
        return True

    def _converse(self) -> None:
        self._lane = Lane(self._gloo, self._rank, self._peer, self._device, self.timeout)
        threading.Thread(target=self._await_payloads, name="shiplap-fill", daemon=True).start()
        self._reader.start()
        try:
            self._write()
        finally:
            self._unfilled.put(None)
            self._lane.close(together=self._peer_finished)

    def _await_payloads(self) -> None:
        try:
            for header, payload in iter(self._unfilled.get, None):
                if payload:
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
        # The peer's wire answers at once. A thread left inside Gloo would abort the exit.
        self._reader.join(self.timeout.total_seconds())

    def _transmit_next(self, seconds: float) -> bool:
        if message := self._outbox.get(timeout=seconds):
            self._transmit(*message)
        return message is not None

    def _transmit(self, header: Header, payload: Payload | None) -> None:
        on_gpu = payload and devices.ordinal(payload.tensor.device) != library.DEVICE_CPU
        if payload:
            dtype = str(payload.tensor.dtype).removeprefix("torch.")
            header = {**header, "tensor": [payload.tensor.shape, dtype, on_gpu]}
        text = bytearray(json.dumps(header).encode().ljust(_HEADER_BYTES))
        works = [self._gloo.send([torch.frombuffer(text, dtype=torch.uint8)], self._other, 0)]
        if payload and on_gpu:
            self._lane.send(payload.tensor)
        elif payload and payload.tensor.numel():
            works.append(self._gloo.send([bytes_of(payload.tensor)], self._other, 1))
        for work in works:
            work.wait(self.timeout)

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

    def _fetch(self, shape: list[int], dtype: str, on_gpu: bool) -> Payload:
        if on_gpu:
            return Payload(self._lane.recv(shape, getattr(torch, dtype)))
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        if tensor.numel():
            self._gloo.recv([bytes_of(tensor)], self._other, 1).wait(self.timeout)
        return Payload(tensor)
