"""Appends the exchange of gradients, the clipping and the update to a lowered joint graph.

All of it is written with whole shapes. The compiler cuts it into microbatches and shards.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from .._compile.joint import NO_LOSS, Joint
from .._distributed.plan import GROUP
from .._ir import Attribute, Location, Raw, TensorType, Value, i64_array, product, quote
from .._ir.builder import Port
from .._lower.boundary import Lowered, Output, Slot
from .._lower.collectives import communicate, declare_group
from .._lower.context import Context
from .._lower.scalar import Scalar, compute_dtype
from .._support.errors import ShiplapError
from .optimizers import SKIPPED, STEPS, Group, Optimizers, setting_name, strides_like
from .rules import widened
from .shares import cut_of

_TYPICAL_RANKS = 8  # for which a step that serves any number is tuned
_FACTORS = 8  # in a row of the table, which keeps each column's alignment the same


@dataclasses.dataclass(eq=False)
class Update:
    """What follows the backward pass. It is the same on all ranks.

    used: the numbers of the parameters for which some rank has a gradient.
    ranks: how many there are. None serves any number.
    reduces: False if the gradients are the ranks' mean already.
    checks_faults: False if the ranks know already that no GPU has faulted in this step.
    applies: False gives the clipped gradients back, and writes no parameter.
    shard: this rank, if each keeps a share of the state. For any number of ranks it is ignored.
    attributes: of the function. They tell the compiler of the link and the plan.
    """

    used: frozenset[int]
    ranks: int | None
    max_norm: float | None = None
    skips_nonfinite: bool = False
    reduces: bool = True
    checks_faults: bool = True
    applies: bool = True
    shard: int | None = None
    attributes: Mapping[str, Attribute] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Positions:
    """Among the graph's outputs.

    is_sound: of a flag that says whether the gradients which are given back may be applied.
    """

    norm: int | None = None
    is_sound: int | None = None
    gradients: dict[int, int] = dataclasses.field(default_factory=dict)


class _Table(NamedTuple):
    """A group's factors, with a row for each parameter."""

    flat: Value
    own: list[str]  # the names of the first columns, in which rows differ
    shared: dict[str, Value]  # the other factors, which all updates read from one row


class StepFunction:
    """`roles` is `Optimizers.find` of the graph's inputs.

    extras: the names of the arguments that follow the graph's own.
    tied: the result that overwrites each argument.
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
        self.positions = Positions()
        self._named: dict[str, Port] = {}
        self._tables: dict[tuple[Group, torch.dtype], _Table] = {}
        self._is_sound: Value | None = None
        self._ports = {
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

    def argument(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, strides: Any = None
    ) -> Port:
        if name not in self._named:
            type = TensorType(shape, dtype)
            self._named[name] = self._function.add_argument(type, name, strides)
            self._lowered.inputs.append(Slot("argument", self._given + len(self.extras)))
            self.extras.append(name)
        return self._named[name]

    def tie(self, argument: Port, value: Value, name: str | None = None) -> None:
        value = self.ctx.reshape(value, argument.value.shape)
        result = self._function.add_result(value, name or argument.name, argument.strides)
        argument.attributes["lap.storage"] = i64_array([len(self.tied), 0])
        result.attributes.update(argument.attributes)
        self.tied[argument] = result

    def append(self, update: Update) -> None:
        if not update.used:
            raise ValueError(f"{NO_LOSS} that the optimizer has")
        self._function.attributes.update(update.attributes)
        if update.shard is not None:
            self.declare_group(update)
        gradients = {i: self.gradients.get(i) or self._zeros(i) for i in self._in_order(update)}
        if update.reduces:
            gradients = {i: self._mean(i, own, update.ranks) for i, own in gradients.items()}
        if update.checks_faults and update.ranks and self.ctx.device.type == "cuda":
            self._require_no_fault(update.ranks)
        # Ranks whose graphs differ must still add up the norm, and share out updates, alike.
        gradients = dict(sorted(gradients.items()))
        scale = self._measure(gradients, update)
        if not update.applies:
            self._give_back(gradients, scale)
            return
        self._count_step(update.used)
        for i, gradient in gradients.items():
            self._apply(
                i, gradient, scale, None if update.shard is None else update.ranks or _TYPICAL_RANKS
            )

    def declare_group(self, update: Update) -> Any:
        """Gives this rank, which may be a symbol."""
        size, rank = update.ranks, update.shard
        if size is None:  # Whoever runs the module gives these symbols.
            size, rank = sympy.symbols("ranks rank", integer=True, nonnegative=True)
            self._lowered.symbols.hints.update(
                {size: sympy.Integer(_TYPICAL_RANKS), rank: sympy.Integer(0)}
            )
        declare_group(self._function, GROUP, size, rank)
        return rank

    def _in_order(self, update: Update) -> list[int]:
        own = [i for i in self.gradients if i in update.used]
        return own + sorted(set(update.used) - set(own))

    def _at(self, action: str, i: int | None = None) -> None:
        module = "" if i is None else self._optimizers.names[i].rpartition(".")[0]
        self.ctx.builder.location = Location(action, module=module)

    def _output(self, value: Value, strides: Any = None) -> int:
        self._function.add_result(value, strides=strides)
        self._lowered.outputs.append(Output(Slot("result", len(self._function.results) - 1)))
        return len(self._lowered.outputs) - 1

    def _zeros(self, i: int) -> Value:
        self._at("zeros", i)
        parameter = self._optimizers.parameters[i]
        return self.ctx.full(parameter.shape, 0, parameter.dtype)

    def _mean(self, i: int, gradient: Value, ranks: int | None) -> Value:
        self._at("all_reduce", i)
        name = self._optimizers.names[i]
        # Dynamo may have made symbols of a weight's sizes, which its guards then fix.
        gradient = self.ctx.conform(gradient, self._optimizers.parameters[i].shape)
        if ranks and ranks > 1:  # The kernel that computes a gradient can divide it for free.
            divisor = {"divisor": Raw(f"#lap.size<{ranks}>")}
            gradient = self.ctx.builder.op1("lap.scaled_sum", [gradient], gradient.type, divisor)
        attributes = {
            "reduction": Raw(f"#lap<reduction {'sum' if ranks else 'mean'}>"),
            "label": name,
            "lap.parameters": [name],
        }
        types = [gradient.tensor_type]
        return communicate(self.ctx, "all_reduce", [gradient], types, GROUP, attributes)[0]

    def _require_no_fault(self, ranks: int) -> None:
        """A GPU goes on after a kernel has faulted, and after a collective has been aborted. Only
        an all-reduce that ends, on sound ranks, gives their number."""
        self._at("faults")
        ctx, flag = self.ctx, TensorType([1], torch.int32)
        own = ctx.map(lambda faulted: 1 - faulted, ctx.builder.op1("lap.faulted", [], flag))
        attributes = {"reduction": Raw("#lap<reduction sum>"), "label": "faults"}
        (sound,) = communicate(ctx, "all_reduce", [own], [flag], GROUP, attributes)
        self._require(ctx.map(lambda sound: sound.eq(ranks), sound, dtype=torch.bool))

    def _measure(self, gradients: Mapping[int, Value], update: Update) -> Value | None:
        """Finds their norm, and gives the factor that `clip_grad_norm_` would apply."""
        limit, ctx = update.max_norm, self.ctx
        if limit is None and not update.skips_nonfinite:
            return None
        self._at("gradient_norm")
        is_double = any(gradient.dtype == torch.float64 for gradient in gradients.values())
        wide = torch.float64 if is_double else torch.float32

        def square(element: Scalar) -> Scalar:
            element = element.to(wide)
            if not update.skips_nonfinite:
                return element * element
            # An infinite total then means only that finite squares have overflowed.
            return (abs(element) < math.inf).select(element * element, math.nan)

        flats = (ctx.reshape(g, [product(g.shape)]) for g in gradients.values())
        sums = [ctx.reduce("sum", ctx.map(square, flat, dtype=wide), [0]) for flat in flats]
        total = ctx.reduce("sum", ctx.concat(sums, 0), [0])
        if update.skips_nonfinite:
            is_finite = ctx.map(lambda total: total.eq(total), total, dtype=torch.bool)
            skipped = self.argument(SKIPPED, [], torch.int64)
            add = lambda count, is_finite: is_finite.select(count, count + 1)
            self.tie(skipped, ctx.map(add, skipped.value, is_finite))
            self._require(is_finite)
        if limit is None:
            return None
        norm = ctx.map(lambda total: total.math("sqrt"), total)
        self.positions.norm = self._output(ctx.reshape(norm, []))
        if limit == math.inf:
            return None
        return ctx.map(lambda norm: (float(limit) / (norm + 1e-6)).minimum(1), norm)

    def _require(self, condition: Value) -> None:
        """Unless that holds, everything keeps its old value."""
        earlier = self._is_sound
        self._is_sound = self.ctx.map(operator.and_, earlier, condition) if earlier else condition

    def _if_sound(self, new: Value, old: Value) -> Value:
        choose = lambda new, old, is_sound: is_sound.select(new, old)
        return self.ctx.map(choose, new, old, self._is_sound) if self._is_sound else new

    def _clipped(self, gradient: Value, scale: Value | None) -> Value:
        gradient = self._with_a_dim(gradient)
        return widened(self.ctx, operator.mul, gradient, scale) if scale else gradient

    def _with_a_dim(self, value: Value) -> Value:
        return self.ctx.reshape(value, value.shape or [1])

    def _give_back(self, gradients: Mapping[int, Value], scale: Value | None) -> None:
        for i, gradient in gradients.items():
            self._at("clip", i)
            clipped = self.ctx.reshape(self._clipped(gradient, scale), gradient.shape)
            strides = strides_like(self._optimizers.parameters[i])
            self.positions.gradients[i] = self._output(clipped, strides)
        if self._is_sound:
            self.positions.is_sound = self._output(self._is_sound)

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

        self._steps = self._if_sound(self.ctx.map(body, steps.value), steps.value)
        self.tie(steps, self._steps)

    def _factors(self, i: int, dtype: torch.dtype) -> dict[str, Value]:
        group = self._optimizers.group_of[i]
        if (group, dtype) not in self._tables:
            self._tables[group, dtype] = self._tabulate(group, dtype)
        table, own, shared = self._tables[group, dtype]
        row = (i - group.members.start) * _FACTORS
        return shared | {name: self.ctx.slice(table, 0, row + at, 1) for at, name in enumerate(own)}

    def _tabulate(self, group: Group, dtype: torch.dtype) -> _Table:
        """One kernel computes the factors for a whole group, in float64 as Python would."""
        self._at("optimizer_factors")
        ctx, count = self.ctx, len(group.members)
        own, shared = list[str](), list[str]()

        def body(step: Scalar, *settings: Scalar) -> Scalar:
            counted = group.rule.factors_at(step.to(torch.float64), *settings)
            factors = group.rule.factors(*settings)
            own[:], shared[:] = counted, factors
            chosen, column = settings[0], ctx.position(1)
            for number, factor in enumerate((*counted.values(), *factors.values())):
                chosen = column.eq(number).select(factor, chosen)
            return chosen

        steps = ctx.reshape(ctx.slice(self._steps, 0, group.members.start, count), [count, 1])
        labels = (setting_name(group.number, name) for name in group.rule.SETTINGS)
        settings = [self.argument(label, [], torch.float64).value for label in labels]
        table = ctx.map(body, steps, *settings, dtype=dtype, shape=[count, _FACTORS])
        flat = ctx.reshape(table, [count * _FACTORS])
        # Or each update would compute its own factors for every element.
        flat = ctx.builder.op1("lap.saved", [flat], flat.type)
        first_row = {name: ctx.slice(flat, 0, at, 1) for at, name in enumerate(shared, len(own))}
        return _Table(flat, own, first_row)

    def _apply(self, i: int, gradient: Value, scale: Value | None, shards: int | None) -> None:
        optimizers = self._optimizers
        rule, name, like = (
            optimizers.group_of[i].rule,
            optimizers.names[i],
            optimizers.parameters[i],
        )
        factors = self._factors(i, compute_dtype(like.dtype))
        self._at(type(rule).__name__.lower(), i)
        dim, strides = cut_of(like.shape, shards), strides_like(like)
        port = self._ports.get(i) or self.argument(name, like.shape, like.dtype, strides)
        states = {key: self.argument(f"{name}.{key}", like.shape, like.dtype) for key in rule.keys}
        for state in states.values():
            if dim is None:
                state.strides = strides
            else:
                state.attributes["lap.sharded"] = Raw(f"#lap.sharded<{quote(GROUP)}, dim {dim}>")
        old = self._with_a_dim(self._changed.get(i) or port.value)
        olds = {key: self._with_a_dim(state.value) for key, state in states.items()}
        new, news = rule.update(self.ctx, old, self._clipped(gradient, scale), olds, factors)
        for key, state in states.items():
            self.tie(state, self._if_sound(news[key], olds[key]))
        self.tie(port, self._if_sound(new, old), name)
