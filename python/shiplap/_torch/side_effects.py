"""What the function that Dynamo is tracing does to Python objects. Call these from a backend."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx
from torch._dynamo import symbolic_convert
from torch._dynamo.variables import TensorVariable

from . import dynamo

_UNKNOWN = object()


class Change(NamedTuple):
    """`constant` has the object, the attribute's name and its new value, if tracing knows that."""

    source: str
    constant: tuple[Any, str, Any] | None = None


def draws_python_numbers() -> bool:
    """Whether a number from Python's `random` is an input of the graph."""
    return bool(symbolic_convert.tls.current_tx.output.random_calls)


def carried_state(graph: fx.GraphModule) -> list[Change]:
    """Each Python variable that one call changes and the next may read."""
    output = symbolic_convert.tls.current_tx.output
    effects, finder = output.side_effects, _Finder(graph, list(output.guards))
    objects = {id(value): value for value in effects.keepalive}
    found: list[Change] = []
    for key, variable in list(effects.id_to_variable.items()):
        is_older = type(variable.mutation_type).__name__.endswith("Existing")
        # `create_block_mask` pushes a mode and pops it again.
        is_dynamos = type(variable).__name__ == "TorchFunctionModeStackVariable"
        if is_older and not is_dynamos and effects.is_modified(variable):
            old, stores = objects.get(key), effects.store_attr_mutations.get(variable)
            if stores:
                found += finder.in_attributes(variable, old, stores)
            else:
                found += map(Change, finder.in_items(variable, old))
    return found


class _Finder:
    """Dynamo puts a guard on whatever the function has read."""

    def __init__(self, graph: fx.GraphModule, guards: list[Any]) -> None:
        examples = map(dynamo.example_of, graph.graph.find_nodes(op="placeholder"))
        self._inputs = dict(zip(map(id, examples), dynamo.sources_of(graph)))
        self._read = set[str]()
        for guard in guards:
            name = _as_attributes(guard.name)
            # A guard on `a.b[0]` means that `a.b` was read too.
            self._read.update(name[: end.start()] for end in re.finditer(r"[.[]|$", name))
            if asked := getattr(guard.create_fn, "keywords", {}).get("attr"):  # as by hasattr
                self._read.add(f"{name}.{asked}")

    def in_attributes(self, variable: Any, old: Any, stores: dict[str, Any]) -> Iterator[Change]:
        is_global = type(variable).__name__ == "NewGlobalVariable"
        source = dynamo.name_of(variable.source)
        for name, new in stores.items():
            place = source if is_global else f"{source}.{name}"
            before = inspect.getattr_static(old, name, _UNKNOWN)
            # The first read of a counter may find it in the class.
            is_inherited = before is not _UNKNOWN and name not in getattr(old, "__dict__", [name])
            if (is_inherited or self._is_read(place)) and not self._holds(new, place, before):
                is_known = hasattr(old, "__dict__") and new.is_python_constant()
                yield Change(place, (old, name, new.as_python_constant()) if is_known else None)

    def in_items(self, variable: Any, old: Any) -> Iterator[str]:
        source, items = dynamo.name_of(variable.source), getattr(variable, "items", None)
        if isinstance(items, list) and type(old) is list and len(items) == len(old):
            changes = [(f"{source}[{i}]", new, old[i]) for i, new in enumerate(items)]
        elif isinstance(items, dict) and isinstance(old, dict) and len(items) == len(old):
            originals = getattr(variable, "original_items", {})
            if not all(key.vt in originals for key in items):
                yield source
                return
            changes = [
                (dynamo.name_of(originals[key.vt].source), new, before)
                for (key, new), before in zip(items.items(), old.values())
                if new is not originals[key.vt]
            ]
        else:  # It has grown or shrunk, or is an iterator or the like.
            yield source
            return
        for place, new, before in changes:
            if self._is_read(place) and not self._holds(new, place, before):
                yield place

    def _is_read(self, place: str) -> bool:
        return _as_attributes(place) in self._read

    def _holds(self, new: Any, place: str, before: Any) -> bool:
        """Whether the variable gets back what it had, as `self.total += x` gives a tensor."""
        if new.source is not None and dynamo.name_of(new.source) == place:
            return True
        if isinstance(new, TensorVariable):
            origin = self._inputs.get(id(dynamo.example_of(new.as_proxy().node)), "")
            return _as_attributes(origin) == _as_attributes(place)
        if not new.is_python_constant():
            return False
        value = new.as_python_constant()
        is_plain = type(value) is type(before) and isinstance(value, int | float | str)
        return value is before or (is_plain and value == before)


def _as_attributes(source: str) -> str:
    return re.sub(r"\.__dict__\['(\w+)'\]", r".\1", source)
