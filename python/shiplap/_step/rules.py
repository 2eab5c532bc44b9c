"""What each optimizer does to one parameter, as IR.

A rule holds the settings that change the code. The others are read at each step.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from .._ir import TensorType, Value
from .._lower.context import Context
from .._lower.scalar import Scalar, compute_dtype
from .._torch import optim

Values = Mapping[str, Value]
Update = tuple[Value, dict[str, Value]]  # the new parameter, and the new state


def widened(
    ctx: Context, body: Callable[..., Scalar], *inputs: Value, dtype: torch.dtype | None = None
) -> Value:
    """`Context.map`, with each element in the dtype that the first input is computed in."""
    wide = compute_dtype(inputs[0].dtype)
    return ctx.map(lambda *elements: body(*(x.to(wide) for x in elements)), *inputs, dtype=dtype)


@dataclasses.dataclass(frozen=True)
class Rule:
    SETTINGS: ClassVar[tuple[str, ...]] = ()

    keys: tuple[str, ...]  # of the state that has the parameter's shape

    @staticmethod
    def read(group: Mapping[str, Any]) -> tuple[Any, ...]:
        """The value of each of `SETTINGS`."""
        return ()

    def factors(self, *settings: Scalar) -> dict[str, Scalar]:
        """All that is the same for each parameter of a group."""
        raise NotImplementedError

    def factors_at(self, step: Scalar, *settings: Scalar) -> dict[str, Scalar]:
        """All else that is the same for each element. A parameter's first step is 1."""
        return {}

    def update(self, ctx: Context, p: Value, g: Value, state: Values, f: Values) -> Update:
        """For a parameter and its gradient. `f` has the factors, each of shape [1]."""
        raise NotImplementedError


FOREIGN = Rule(())  # of an optimizer that runs its own `step()`


def _descent(ctx: Context, p: Value, g: Value, maximize: bool, decay: Value | None) -> Value:
    g = ctx.map(lambda g: -g, g) if maximize else g
    # A weight may be infinite, and zero times that is NaN.
    decayed = lambda g, p, decay: decay.eq(0).select(g, g + decay * p)
    return widened(ctx, decayed, g, p, decay) if decay else g


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    SETTINGS = "lr", "beta1", "beta2", "eps", "weight_decay"

    maximize: bool
    is_decoupled: bool

    @staticmethod
    def read(group: Mapping[str, Any]) -> tuple[Any, ...]:
        return group["lr"], *group["betas"], group["eps"], group["weight_decay"]

    def factors_at(self, step: Scalar, *settings: Scalar) -> dict[str, Scalar]:
        lr, beta1, beta2, _, _ = settings
        return {
            "rate": lr / (1 - beta1.math("powf", step)),
            "correction": 1 / (1 - beta2.math("powf", step)).math("sqrt"),
        }

    def factors(self, *settings: Scalar) -> dict[str, Scalar]:
        lr, beta1, beta2, eps, decay = settings
        return {
            "new1": 1 - beta1,
            "old2": beta2,
            "new2": 1 - beta2,
            "eps": eps,
            "decay": 1 - lr * decay if self.is_decoupled else decay,
        }

    def update(self, ctx: Context, p: Value, g: Value, state: Values, f: Values) -> Update:
        g = _descent(ctx, p, g, self.maximize, None if self.is_decoupled else f["decay"])
        mean = widened(ctx, lambda m, g, new: m + new * (g - m), state["exp_avg"], g, f["new1"])
        decayed = lambda v, g, old, new: v * old + new * g * g
        square = widened(ctx, decayed, state["exp_avg_sq"], g, f["old2"], f["new2"])
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if "max_exp_avg_sq" in state:
            square = new["max_exp_avg_sq"] = ctx.map(
                Scalar.maximum, state["max_exp_avg_sq"], square
            )

        def move(p: Scalar, m: Scalar, v: Scalar, *factors: Scalar) -> Scalar:
            rate, correction, eps, decay = factors
            change = rate * (m / (v.math("sqrt") * correction + eps))
            return (p * decay if self.is_decoupled else p) - change

        factors = (f[name] for name in ("rate", "correction", "eps", "decay"))
        return widened(ctx, move, p, mean, square, *factors), new


@dataclasses.dataclass(frozen=True)
class Sgd(Rule):
    SETTINGS = "lr", "momentum", "dampening", "weight_decay"

    maximize: bool
    nesterov: bool

    @staticmethod
    def read(group: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(group[name] for name in Sgd.SETTINGS)

    def factors_at(self, step: Scalar, *settings: Scalar) -> dict[str, Scalar]:
        _, _, dampening, _ = settings
        return {"new": (step > 1).select(1 - dampening, 1)}

    def factors(self, *settings: Scalar) -> dict[str, Scalar]:
        lr, momentum, _, decay = settings
        return {"lr": lr, "old": momentum, "decay": decay}

    def update(self, ctx: Context, p: Value, g: Value, state: Values, f: Values) -> Update:
        g, new = _descent(ctx, p, g, self.maximize, f["decay"]), {}
        if state:

            def blend(buffer: Scalar, g: Scalar, old: Scalar, new: Scalar) -> Scalar:
                blended = buffer * old + g * new
                return blended.eq(0).select(0, blended)  # -0.0 marks a buffer as unused.

            kept = widened(ctx, blend, state["momentum_buffer"], g, f["old"], f["new"])
            ahead = lambda g, b, old: g + b * old
            g = widened(ctx, ahead, g, kept, f["old"]) if self.nesterov else kept
            new = {"momentum_buffer": kept}
        return widened(ctx, lambda p, g, lr: p - lr * g, p, g, f["lr"]), new


_MUON_SCALES: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


@dataclasses.dataclass(frozen=True)
class Muon(Rule):
    SETTINGS = "lr", "weight_decay", "momentum", "eps", "ns_a", "ns_b", "ns_c"

    nesterov: bool
    iterations: int
    scale: Callable[[int, int], float]

    @staticmethod
    def read(group: Mapping[str, Any]) -> tuple[Any, ...]:
        return *(group[name] for name in Muon.SETTINGS[:4]), *group["ns_coefficients"]

    def factors(self, *settings: Scalar) -> dict[str, Scalar]:
        lr, decay, momentum, *rest = settings
        named = dict(zip(("eps", "a", "b", "c"), rest))
        return {"lr": lr, "decay": 1 - lr * decay, "old": momentum, "new": 1 - momentum, **named}

    def update(self, ctx: Context, p: Value, g: Value, state: Values, f: Values) -> Update:
        toward = lambda start, end, share: start + share * (end - start)
        kept = widened(ctx, toward, state["momentum_buffer"], g, f["new"])
        x = widened(ctx, toward, g, kept, f["old"]) if self.nesterov else kept
        rows, columns = map(int, p.shape)
        order = [1, 0] if rows > columns else [0, 1]
        x = self._orthogonal(ctx, ctx.permute(ctx.cast(x, torch.bfloat16), order), f)
        scale = self.scale(rows, columns)
        move = lambda p, x, lr, decay: p * decay - lr * scale * x
        moved = widened(ctx, move, p, ctx.permute(x, order), f["lr"], f["decay"])
        return moved, {"momentum_buffer": kept}

    def _orthogonal(self, ctx: Context, x: Value, f: Values) -> Value:
        """Newton-Schulz iterations on a wide matrix. They round to bfloat16 where PyTorch's do."""

        def product(left: Value, right: Value, dtype: torch.dtype = torch.float32) -> Value:
            result = TensorType([left.shape[0], right.shape[1]], dtype)
            return ctx.builder.op1("lap.matmul", [left, right], result)

        squares = ctx.reduce("sum", widened(ctx, lambda x: x * x, x, dtype=torch.float32), [0, 1])
        norm = widened(
            ctx, lambda s, e: s.math("sqrt").maximum(e), squares, f["eps"], dtype=x.dtype
        )
        x = widened(ctx, Scalar.__truediv__, x, norm)
        for _ in range(self.iterations):
            gram = product(x, ctx.permute(x, [1, 0]), x.dtype)
            polynomial = lambda gram, square, b, c: b * gram + c * square
            mixed = widened(ctx, polynomial, gram, product(gram, gram), f["b"], f["c"])
            x = widened(ctx, lambda x, moved, a: a * x + moved, x, product(mixed, x), f["a"])
        return x


def rule_of(optimizer: Any, group: Mapping[str, Any]) -> Rule:
    kind = type(optimizer)
    if group.get("differentiable"):
        raise NotImplementedError(
            f"a TrainingStep cannot take {kind.__name__}(differentiable=True)"
        )
    if not optim.is_pytorchs(kind.step):
        return FOREIGN
    if kind in (torch.optim.AdamW, torch.optim.Adam):
        keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + bool(group["amsgrad"])]
        return Adam(keys, group["maximize"], group["decoupled_weight_decay"])
    if kind is torch.optim.SGD:
        keys = ("momentum_buffer",) if group["momentum"] else ()
        return Sgd(keys, group["maximize"], group["nesterov"])
    if kind is torch.optim.Muon and all(
        each["adjust_lr_fn"] in _MUON_SCALES for each in optimizer.param_groups
    ):
        scale = _MUON_SCALES[group["adjust_lr_fn"]]
        return Muon(("momentum_buffer",), group["nesterov"], group["ns_steps"], scale)
    return FOREIGN
