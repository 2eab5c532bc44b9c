"""Appends the exchange of gradients, the clipping and the update to a lowered joint graph."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from .._compile.joint import NO_LOSS, Joint
from .._distributed.plan import GROUP, messages
from .._ir import Location, Raw, TensorType, Value, i64_array, quote
from .._ir.builder import Port
from .._lower.boundary import Lowered, Output, Slot
from .._lower.collectives import communicate
from .._lower.context import Context
from .._lower.scalar import Scalar, compute_dtype
from .._support.errors import ShiplapError
from . import collectives
from .exchange import Exchange, Transfer
from .optimizers import STEPS, Group, Optimizers, setting_name
from .rules import widened

_FACTORS = 8  # in a row of the table, which keeps each column's alignment the same


def accumulator_name(name: str) -> str:
    return f"{name}.grad"


class StepFunction:
    """The function then gives no gradient. `roles` is `Optimizers.find` of the graph's inputs.

    extras: the names of the arguments that follow the graph's own.
    tied: the result that overwrites each argument.
    late: for each gather that is left to the caller, the outputs that hold this rank's part.
    """

    def __init__(
        self, lowered: Lowered, joint: Joint, optimizers: Optimizers, roles: Sequence[int | None]
    ) -> None:
        if lowered.device != optimizers.device:
            raise ShiplapError(
                f"the parameters lie on {optimizers.device}, but the loss uses {lowered.device}"
            )
        self.ctx = Context(lowered, dict[Any, Any]().__getitem__)
        self._lowered, self._optimizers, self._function = lowered, optimizers, lowered.function
        self._given = len(joint.module.graph.find_nodes(op="placeholder"))
        self.extras: list[str] = []
        self.tied: dict[Port, Port] = {}
        self.late: dict[Transfer, list[int | None]] = {}
        self._named: dict[str, Port] = {}
        self._tables: dict[tuple[Group, torch.dtype], tuple[Value, list[str]]] = {}
        self.ports = {
            roles[index]: argument
            for argument, slot in zip(self._function.arguments, lowered.inputs)
            if slot.kind == "argument" and slot.index < len(joint.inputs)
            if (index := joint.inputs[slot.index]) is not None and roles[index] is not None
        }
        result = lambda at: self._function.results[lowered.outputs[at].slot.index].value  # type: ignore[union-attr]
        self.gradients: dict[int, Value] = {
            role: result(at)
            for index, at in joint.gradients.items()
            if (role := roles[index]) is not None and optimizers.parameters[role].numel()
        }
        # The forward pass may have changed a parameter, as an embedding with `max_norm` does.
        self._changed = {roles[index]: result(at) for index, at in joint.written.items()}
        del self._function.results[len(self._function.results) - len(joint.gradients) :]
        del lowered.outputs[len(lowered.outputs) - len(joint.gradients) :]

    def argument(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Port:
        if name not in self._named:
            self._named[name] = self._function.add_argument(TensorType(shape, dtype), name)
            self._lowered.inputs.append(Slot("argument", self._given + len(self.extras)))
            self.extras.append(name)
        return self._named[name]

    def tie(self, argument: Port, value: Value) -> None:
        value = self.ctx.reshape(value, argument.value.shape)
        result = self._function.add_result(value, argument.name, argument.strides)
        storage = i64_array([len(self.tied), 0])
        argument.attributes["lap.storage"] = result.attributes["lap.storage"] = storage
        self.tied[argument] = result

    def _like(self, i: int, name: str) -> Port:
        parameter = self._optimizers.parameters[i]
        return self.argument(name, parameter.shape, parameter.dtype)

    def _port(self, i: int) -> Port:
        if i not in self.ports:
            self.ports[i] = self._like(i, self._optimizers.names[i])
        return self.ports[i]

    def _old(self, i: int) -> Value:
        return self._changed.get(i) or self._port(i).value

    def _at(self, action: str, i: int | None = None) -> None:
        module = "" if i is None else self._optimizers.names[i].rpartition(".")[0]
        self.ctx.builder.location = Location(action, module=module)

    def add_earlier(self, numbers: Iterable[int]) -> None:
        """Adds what the step's earlier microbatches have accumulated for these parameters."""
        for i in sorted(numbers):
            self._at("accumulate", i)
            earlier = self._like(i, accumulator_name(self._optimizers.names[i])).value
            if own := self.gradients.get(i):
                earlier = self.ctx.builder.op1("lap.scaled_sum", [own, earlier], own.type)
            self.gradients[i] = earlier

    def accumulate(self) -> None:
        self.add_earlier(self.gradients)
        for i, total in self.gradients.items():
            self.tie(self._like(i, accumulator_name(self._optimizers.names[i])), total)

    def update(self, exchange: Exchange) -> None:
        if not exchange.used:
            raise ValueError(f"{NO_LOSS} that the optimizer has")
        self._count_step(exchange.used)
        for i in sorted(set(exchange.used) - self.gradients.keys()):
            parameter = self._optimizers.parameters[i]
            self.gradients[i] = self.ctx.full(parameter.shape, 0, parameter.dtype)
        if exchange.costs:
            self._function.attributes.update(exchange.costs.attributes())
        if exchange.shares is None:
            self._update_whole(exchange)
        else:
            self._update_shares(exchange, exchange.shares)

    def _update_whole(self, exchange: Exchange) -> None:
        names, reduced = self._optimizers.names, {}
        for i, gradient in self.gradients.items():
            self._at("all_reduce", i)
            attributes = {
                "reduction": Raw(f"#lap<reduction {exchange.reduction}>"),
                "label": names[i],
                "lap.parameters": Raw(f"[{quote(names[i])}]"),
            }
            types = [gradient.tensor_type]
            (reduced[i],) = communicate(
                self.ctx, "all_reduce", [gradient], types, GROUP, attributes
            )
        if exchange.buckets:
            buckets = ([names[i] for i in bucket] for bucket in exchange.buckets)
            self._function.attributes["lap.messages"] = messages((b, 0) for b in buckets)
        scale = self._clipping(reduced.values(), exchange)
        for i, gradient in reduced.items():
            self.tie(self._port(i), self._apply(i, self._old(i), gradient, scale))

    def _update_shares(self, exchange: Exchange, by_name: Mapping[str, Any]) -> None:
        ctx, shares = self.ctx, {i: by_name[self._optimizers.names[i]] for i in exchange.used}
        reduced: dict[int, Value] = {}

        def parts_of(transfer: Transfer, scale: Value | None) -> dict[int, Value]:
            return {
                i: self._apply(
                    i, collectives.own_part(ctx, self._old(i), shares[i]), reduced[i], scale
                )
                for i in transfer.members
                if i in reduced
            }

        def gather(transfer: Transfer, scale: Value | None = None) -> None:
            parts, olds = parts_of(transfer, scale), {i: self._old(i) for i in transfer.members}
            self._at("gather", transfer.members[0])
            for i, whole in collectives.gather(ctx, exchange, transfer, parts, olds).items():
                self.tie(self._port(i), whole)

        for transfer in exchange.transfers:
            self._at("reduce_scatter", transfer.members[0])
            reduced.update(collectives.reduce(ctx, exchange, transfer, self.gradients))
            for earlier in exchange.gathers[transfer]:
                gather(earlier)
        scale = self._clipping(reduced.values(), exchange)
        for transfer in exchange.gathers[None]:
            if not exchange.overlaps:
                gather(transfer, scale)
                continue
            parts = parts_of(transfer, scale)
            dtype = self._optimizers.parameters[transfer.members[0]].dtype
            sent = collectives.messages(ctx, exchange, transfer, parts, dtype)
            self.late[transfer] = [self._output(part) if part else None for part in sent]

    def _output(self, value: Value) -> int:
        self._function.add_result(value)
        self._lowered.outputs.append(Output(Slot("result", len(self._function.results) - 1)))
        return len(self._lowered.outputs) - 1

    def _clipping(self, gradients: Collection[Value], exchange: Exchange) -> Value | None:
        """The factor that `clip_grad_norm_` would apply."""
        if (limit := exchange.max_norm) is None:
            return None
        self._at("clip")
        ctx, dtypes = self.ctx, {self._optimizers.parameters[i].dtype for i in exchange.used}
        wide = torch.float64 if torch.float64 in dtypes else torch.float32
        flats = (ctx.reshape(g, [functools.reduce(operator.mul, g.shape, 1)]) for g in gradients)
        squares = (ctx.map(lambda g: g.to(wide) * g, flat, dtype=wide) for flat in flats)
        sums = [ctx.reduce("sum", square, [0]) for square in squares] or [ctx.full([1], 0, wide)]
        total = ctx.reduce("sum", ctx.concat(sums, 0), [0])
        if exchange.shares is not None:
            attributes = {"reduction": Raw("#lap<reduction sum>"), "label": "the gradients' norm"}
            (total,) = communicate(
                ctx, "all_reduce", [total], [total.tensor_type], GROUP, attributes
            )
        return ctx.map(lambda sum: (limit / (sum.math("sqrt") + 1e-6)).minimum(1), total)

    def _count_step(self, used: Collection[int]) -> None:
        self._at("count_step")
        count = len(self._optimizers.parameters)
        steps = self.argument(STEPS, [count], torch.float32)
        runs = itertools.groupby(range(count), used.__contains__)
        gaps = [list(run) for is_used, run in runs if not is_used]

        def body(step: Scalar) -> Scalar:
            at, counted = self.ctx.position(0), step + 1
            for gap in gaps:
                counted = ((at >= gap[0]) & (at <= gap[-1])).select(step, counted)
            return counted

        self._steps = self.ctx.map(body, steps.value)
        self.tie(steps, self._steps)

    def _factors(self, i: int, dtype: torch.dtype) -> dict[str, Value]:
        """One kernel computes them for a whole group, in float64 as Python would."""
        ctx, group = self.ctx, self._optimizers.group_of[i]
        if (group, dtype) not in self._tables:
            self._at("optimizer_factors")
            count, names = len(group.members), list[str]()

            def body(step: Scalar, *settings: Scalar) -> Scalar:
                factors = group.rule.factors(step.to(torch.float64), *settings)
                names[:] = factors
                chosen, column = settings[0], ctx.position(1)
                for number, factor in enumerate(factors.values()):
                    chosen = column.eq(number).select(factor, chosen)
                return chosen

            steps = ctx.reshape(ctx.slice(self._steps, 0, group.members.start, count), [count, 1])
            labels = (setting_name(group.number, name) for name in group.rule.SETTINGS)
            settings = [self.argument(label, [], torch.float64).value for label in labels]
            table = ctx.map(body, steps, *settings, dtype=dtype, shape=[count, _FACTORS])
            flat = ctx.reshape(table, [count * _FACTORS])
            # Or each update would compute its own factors for every element.
            self._tables[group, dtype] = ctx.builder.op1("lap.saved", [flat], flat.type), names
        table, names = self._tables[group, dtype]
        row = (i - group.members.start) * _FACTORS
        return {name: ctx.slice(table, 0, row + at, 1) for at, name in enumerate(names)}

    def _apply(self, i: int, old: Value, gradient: Value, scale: Value | None) -> Value:
        """The new value of a parameter, or of this rank's part of it."""
        ctx, rule, name = self.ctx, self._optimizers.group_of[i].rule, self._optimizers.names[i]
        factors = self._factors(i, compute_dtype(old.dtype))
        self._at(type(rule).__name__.lower(), i)
        shape: Any = old.shape
        ports = {key: self.argument(f"{name}.{key}", shape, old.dtype) for key in rule.keys}
        with_a_dim = lambda value: ctx.reshape(value, shape or [1])
        gradient = with_a_dim(gradient)
        gradient = widened(ctx, operator.mul, gradient, scale) if scale else gradient
        state = {key: with_a_dim(port.value) for key, port in ports.items()}
        new, state = rule.update(ctx, with_a_dim(old), gradient, state, factors)
        for key, port in ports.items():
            self.tie(port, state[key])
        return ctx.reshape(new, shape)
