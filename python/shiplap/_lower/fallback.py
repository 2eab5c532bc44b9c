"""Hands a node to PyTorch, as one `lap.call` in the schedule."""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from .._ir import Value, i32, i32_array
from .._support.errors import ShiplapError
from .._torch import core, watcher
from .boundary import Layout, Lowered, Slot, carried_type, from_carried, to_carried

# Each of their tensors has the batch first, and none of their numbers depends on its size.
_ROW_BY_ROW = re.compile(
    r"aten\._?((adaptive_)?(max|avg)_pool|(reflection|replication)_pad|grid_sampler_)\dd\w*"
)


@dataclasses.dataclass(frozen=True)
class _Operand:
    index: int
    layout: Layout


class Call:
    """Runs one op on the module's buffers."""

    can_be_captured = False  # in a CUDA graph

    def __init__(self, node: fx.Node, arguments: Any) -> None:
        self._target = node.target
        self._arguments = arguments
        self.slots = [leaf for leaf in core.leaves(arguments) if isinstance(leaf, Slot)]
        # A fake kernel may be wrong about a result that only the real backward op would read.
        readers = [user.args[1] for user in node.users if user.target is operator.getitem]
        is_flat = isinstance(node.meta.get("val"), tuple) and len(readers) == len(node.users)
        self._read = (
            set(readers) if is_flat and all(map(torch.is_tensor, node.meta["val"])) else None
        )
        self._wanted = [isinstance(v, torch.Tensor) for v in core.leaves(node.meta.get("val"))]

    def bind(self, evaluate: Callable[[Any], Any]) -> Callable[..., None]:
        """The callback for one set of symbol values. If it has `slots`, it needs the run's too."""

        def fix(argument: Any) -> Any:
            if isinstance(argument, _Operand):
                return _Operand(argument.index, argument.layout.evaluated(evaluate))
            return evaluate(argument)

        arguments = fx.node.map_aggregate(self._arguments, fix)
        return functools.partial(self._run, arguments)

    def _run(
        self,
        arguments: Any,
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
        slots: Mapping[str, Any] | None = None,
    ) -> None:
        def fill(argument: Any) -> Any:
            if isinstance(argument, Slot) and slots:
                return slots[argument.kind][argument.index]
            if not isinstance(argument, _Operand):
                return argument
            # An op may depend on the strides that it was traced with.
            tensor = from_carried(inputs[argument.index], argument.layout.dtype)
            return dataclasses.replace(argument.layout, shape=tensor.shape).imitate(tensor)

        args, kwargs = fx.node.map_aggregate(arguments, fill)
        with torch.no_grad(), core.without_autocast(), watcher.without_modes():
            results = core.leaves(self._target(*args, **kwargs))  # type: ignore[operator]
            results = [result for result, wanted in zip(results, self._wanted) if wanted]
            for index, (output, result) in enumerate(zip(outputs, results)):
                is_read = self._read is None or index in self._read
                if result is None or output.numel() == 0 or not is_read:
                    continue
                result = to_carried(result)
                if result.shape != output.shape:
                    raise ShiplapError(
                        f"{core.op_name(self._target)} gave a tensor of shape "
                        f"{tuple(result.shape)}, but its fake kernel promised {tuple(output.shape)}"
                    )
                from_carried(
                    output, result.dtype if result.dtype == torch.uint8 else output.dtype
                ).copy_(result)


def rows_of(node: fx.Node) -> list[int] | None:
    """As `lap.call` has them, for the library calls that only queue work on each row of a batch."""
    if node.target is torch.ops.aten.convolution.default:
        return [0, -1, *([] if node.args[2] is None else [-1]), 0]
    if node.target is torch.ops.aten.convolution_backward.default:
        results = zip((0, -1, -1), node.meta["val"])
        return [0, 0, -1, *(dim for dim, fake in results if fake is not None)]
    if _ROW_BY_ROW.fullmatch(core.op_name(node.target)):
        fakes = core.leaves(fx.node.map_arg((node.args, node), core.fake_of))
        return [0 for fake in fakes if isinstance(fake, torch.Tensor)]
    return None


def lower_call(lowered: Lowered, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    operands: list[Value] = []

    def place(argument: fx.Node) -> Any:
        def one(value: Any, fake: Any) -> Any:
            if isinstance(value, list | tuple):
                return [one(*pair) for pair in zip(value, fake)]
            if not isinstance(value, Value):
                return value
            operands.append(value)
            return _Operand(len(operands) - 1, Layout.of(fake))

        return one(value_of(argument), core.fake_of(argument))

    call = Call(node, fx.node.map_arg((node.args, node.kwargs), place))
    fakes = node.meta.get("val")
    types = [carried_type(fake) for fake in core.leaves(fakes) if isinstance(fake, torch.Tensor)]
    pure = bool(types) and not core.is_random(node.target) and not core.is_higher_order(node.target)
    attributes = {"id": i32(len(lowered.calls)), "callee": core.op_name(node.target), "pure": pure}
    if rows := rows_of(node):
        attributes["rows"], call.can_be_captured = i32_array(rows), True
    results = iter(lowered.function.builder.op("lap.call", operands, types, attributes))  # type: ignore[arg-type]
    lowered.calls.append(call)
    return core.map_tensors(lambda _: next(results), fakes)
