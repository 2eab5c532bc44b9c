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
    """From `postpone` until `deliver`, Python's handlers of Ctrl-C and SIGTERM wait."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrived: dict[int, FrameType | None] = {}

    def postpone(self) -> None:
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._arrived.__setitem__)

    def deliver(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            signal.signal(number, handler)
        while self._arrived:
            number, frame = self._arrived.popitem()
            handlers[number](number, frame)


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
