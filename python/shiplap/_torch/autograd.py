"""PyTorch's private names for the autograd engine."""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward
from torch.distributed.utils import _to_kwargs

Node = Any


def current_node() -> Node:
    return torch._C._current_autograd_node()


def current_task() -> int:
    """The number of the running backward pass, or -1 outside any."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_position() -> int:
    """The position of the next node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def compiled_node(outputs: Iterable[Any], since: int) -> Node:
    """The node that a compiled call has made since that position, if its outputs lead to it."""
    tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
    tensors += [tensor._base for tensor in tensors if tensor._base is not None]
    nodes = [node for tensor in tensors if (node := tensor.grad_fn) and position_of(node) >= since]
    return next((node for node in nodes if node.name() == "CompiledFunctionBackward"), None)


def position_of(node: Node) -> int:
    """The engine runs the ready node for which this is largest."""
    return node._sequence_nr()


def is_custom(node: Node) -> bool:
    """Whether the node is of an `autograd.Function`, other than the one behind a module's hooks."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return type(node).__name__ != "BackwardHookFunctionBackward"
    return "CppNode" in node.name()


def has_hooks(tensor: torch.Tensor, own: int) -> bool:
    """Whether anything but the hook with the id `own` is to see this tensor's gradient."""
    return bool(tensor._backward_hooks) or any(
        key != own for key in tensor._post_accumulate_grad_hooks or ()
    )


def with_hooks_or_history(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [t for t in tensors if t.grad_fn or t._backward_hooks or t._post_accumulate_grad_hooks]


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_last_hook(tensor: torch.Tensor, own: int) -> bool:
    return next(reversed(tensor._post_accumulate_grad_hooks or ()), None) == own


def storage_id(tensor: torch.Tensor) -> int:
    """The same number for tensors that share their memory."""
    return tensor.untyped_storage()._cdata


def users_of(tensor: torch.Tensor) -> int:
    """How many tensors use this one's memory, itself included."""
    return torch._C._storage_Use_Count(storage_id(tensor)) - 1


def is_held(tensor: torch.Tensor) -> bool:
    """Whether C++ code, such as a saved graph, holds the tensor."""
    return tensor._use_count() > 1


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether anything outside Python, or another tensor, holds its memory."""
    local = getattr(tensor, "_local_tensor", tensor)
    return is_held(tensor) or users_of(local) > 1


def steps_in_backward(parameter: torch.Tensor) -> bool:
    """Whether `_apply_optimizer_in_backward` has been called on the parameter."""
    return hasattr(parameter, "_in_backward_optimizers")


@dataclasses.dataclass
class Task:
    """The running backward pass."""

    nodes: list[Node]  # all that its roots lead to
    accumulates: bool  # False for `autograd.grad`
    inputs: tuple[Any, ...]  # if any, the only tensors that get gradients


def describe_task() -> Task | None:
    """The engine does not tell its roots, so they are read from the call that started it.

    For a GPU's tensors that call is on another thread. None if it cannot be told for sure.
    """
    node, frames = current_node(), sys._current_frames()
    # A frame that referred to itself would keep all its callers' tensors until a collection.
    del frames[threading.get_ident()]
    for stacks in ([sys._getframe(1)], frames.values()):
        tasks = [task for stack in stacks for task in _innermost_task(stack)]
        tasks = [task for task in tasks if any(other is node for other in task.nodes)]
        if len(tasks) == 1:
            return tasks[0]
    return None


def _innermost_task(frame: FrameType | None) -> Iterator[Task]:
    while frame and frame.f_code is not _engine_run_backward.__code__:
        frame = frame.f_back
    if frame is None:
        return
    call = frame.f_locals
    edge_of = lambda root: root if not torch.is_tensor(root) else _edge_of(root)
    pending = [edge_of(root).node for root in call["t_outputs"]]
    nodes = dict.fromkeys(pending)
    while pending:
        for child, _ in pending.pop().next_functions:
            if child is not None and child not in nodes:
                nodes[child] = None
                pending.append(child)
    inputs = call["args"][3] if len(call["args"]) > 3 else call["kwargs"].get("inputs", ())
    yield Task(list(nodes), call["kwargs"].get("accumulate_grad", True), tuple(inputs))


def _edge_of(tensor: torch.Tensor) -> Any:
    if tensor.grad_fn is not None:
        return torch.autograd.graph.GradientEdge(tensor.grad_fn, tensor.output_nr)
    return torch.autograd.graph.get_gradient_edge(tensor)


def inputs_to(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Moves a call's arguments to the device, as PyTorch's wrapper does."""
    moved_args, moved_kwargs = _to_kwargs(args, kwargs, device, True)
    return (moved_args[0], moved_kwargs[0]) if moved_args else ((), {})


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    """The names of the parameters and buffers that PyTorch's wrapper is told to leave alone."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
