"""What tracing assumed of the sizes, as conditions that the module checks."""

from __future__ import annotations

from typing import Any

import sympy

from ..._ir import Attribute, Raw, Symbols, quote
from ..._lower.boundary import Lowered
from ..._support.errors import ShiplapError, Unsupported


def requirements(lowered: Lowered) -> list[Attribute]:
    """The entries of `lap.requires`."""
    symbols = lowered.function.builder.symbols
    for source in symbols.sources:
        if not source.is_Symbol:
            raise ShiplapError(f"an exported step cannot compute the size {source} without Python")
    names = {source: sympy.Symbol(symbols.text(source)) for source in symbols.sources}
    conditions = [*lowered.symbols.assumptions(), *(check for check, _ in lowered.checks)]
    entries: dict[str, Attribute] = {}
    for condition in map(sympy.sympify, conditions):
        if condition is sympy.true or not condition.free_symbols <= names.keys():
            continue
        if not _can_spell(condition):  # Only the sizes that were traced are known to meet it.
            traced = (sympy.Eq(s, lowered.symbols.hint(s)) for s in condition.free_symbols)
            condition = sympy.And(*traced)
        value = _margin(condition, symbols)
        message = quote(f"the model was exported for sizes with {condition.xreplace(names)}")
        entries[value] = Raw(f"#lap.requirement<<{value}>, {message}>")
    return list(entries.values())


def _can_spell(condition: Any) -> bool:
    trial = Symbols()
    try:
        _margin(condition, trial)
    except Unsupported:
        return False
    return all(source.is_Symbol for source in trial.sources)


def _margin(condition: Any, symbols: Symbols) -> str:
    """A size that is negative exactly where the condition fails."""
    if isinstance(condition, sympy.And | sympy.Or):
        text, *others = (_margin(part, symbols) for part in condition.args)
        for other in others:
            text = f"{'min' if isinstance(condition, sympy.And) else 'max'}({text}, {other})"
        return text
    if not getattr(condition, "is_Relational", False):
        raise Unsupported(str(condition))
    left, right = (f"({symbols.text(side)})" for side in condition.args)
    above, below = f"{left} - {right}", f"{right} - {left}"
    return {
        ">=": above,
        ">": f"{above} - 1",
        "<=": below,
        "<": f"{below} - 1",
        "==": f"min({above}, {below})",
        "!=": f"max({above}, {below}) - 1",
    }[condition.rel_op]
