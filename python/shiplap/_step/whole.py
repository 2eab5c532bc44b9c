"""Keeps a step from being seen half done."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn

from .._support.errors import ShiplapError


class Signals:
    """Makes Python's handlers of Ctrl-C and SIGTERM wait. A step ends with `restore`."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrived: dict[int, FrameType | None] = {}
        self._waits = False

    def postpone(self) -> None:
        self._waits = True
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._arrived[number] = frame
        if not self._waits:
            self.deliver()

    def deliver(self) -> None:
        """Those that have arrived, and from now on each as it does."""
        self._waits = False
        while self._arrived:
            number, frame = self._arrived.popitem()
            self._handlers[number](number, frame)

    def restore(self) -> None:
        self._waits = True
        try:
            for number, handler in reversed(self._handlers.items()):
                if signal.getsignal(number) == self._receive:  # A hook may have set its own.
                    signal.signal(number, handler)
            self.deliver()
        finally:
            self._handlers.clear()
            self._arrived.clear()


class Torn:
    """A model or an optimizer that has half of a step. It cannot be saved until it is loaded."""

    def __init__(self, cause: BaseException) -> None:
        self._message = (
            "a step failed while the ranks were exchanging their new parameters, so this state "
            f"has half of it. Load a checkpoint. The failure was: {cause}"
        )

    def __call__(self, *_: Any) -> NoReturn:
        raise ShiplapError(self._message)

    __reduce_ex__ = __call__

    def mark(self, model: nn.Module, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self._until_loaded(model, model.modules())
        for optimizer in optimizers:
            self._until_loaded(optimizer, [optimizer])

    def _until_loaded(self, whole: Any, parts: Iterable[Any]) -> None:
        hooks = [part.register_state_dict_pre_hook(self) for part in parts]

        def mend(*_: Any) -> None:
            while hooks:
                hooks.pop().remove()

        whole.register_load_state_dict_post_hook(mend)
