"""PyTorch's private names for seeing which ops it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from . import core, patches


class OpWatcher(TorchDispatchMode):
    """Sees the ops that run in PyTorch, without keeping Dynamo from compiling."""

    supports_higher_order_operators = True

    def __init__(self, see: Callable[[Any], None]) -> None:
        super().__init__()
        self._see = see

    def __enter__(self) -> OpWatcher:
        patches.TENSOR_NEW.replace(_new_tensor)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        patches.TENSOR_NEW.restore()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._see(op)
        # A mode's ops run without these keys, so a kernel that conjugates inside would be wrong.
        with contextlib.ExitStack() as stack:
            for key in (DispatchKey.Conjugate, DispatchKey.Negative):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            return op(*args, **(kwargs or {}))


class Interceptor(TorchDispatchMode):
    """Hands each op and its arguments to a function, ahead of any tensor subclass."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(op, *args, **(kwargs or {}))


def without_modes() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd watches a graph's first run with a mode, under which a kernel that conjugates
    inside gives wrong results."""
    return core.real_tensors() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its ops hidden from every `OpWatcher`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        depth = torch._C._len_torch_dispatch_stack()
        if not depth:
            return function(*args, **kwargs)
        modes = [torch._C._get_dispatch_stack_at(i) for i in range(depth)]
        first = next((i for i, mode in enumerate(modes) if isinstance(mode, OpWatcher)), depth)
        others = [mode for mode in modes[first:] if not isinstance(mode, OpWatcher)]
        _replace_modes(depth - first, others)
        try:
            return function(*args, **kwargs)
        finally:
            _replace_modes(len(others), modes[first:])

    return run


_new_tensor = torch.compiler.disable(unwatched(torch._C.TensorBase.__new__))


def _replace_modes(count: int, modes: list[Any]) -> None:
    for _ in range(count):
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def is_metadata_only(op: Any) -> bool:
    """Whether an op computes no elements: it makes a view, or gives no tensor."""
    if core.is_higher_order(op):
        return False
    gives_tensors = any("Tensor" in str(result.type) for result in op._schema.returns)
    changes_view = torch.Tag.inplace_view in op.tags
    return op.is_view or changes_view or not (gives_tensors or op._schema.is_mutable)
