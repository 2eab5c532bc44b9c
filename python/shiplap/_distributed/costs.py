"""What the compiler's cost model is told."""

from __future__ import annotations

import dataclasses

from .._ir import Raw
from .._ir.attributes import float_literal


@dataclasses.dataclass(frozen=True)
class Costs:
    """The entries of `lap.link` and `lap.machine`."""

    link: dict[str, float]
    machine: dict[str, float]
    link_name: str = ""  # as in `Control`

    def with_faster_compute(self, factor: float) -> Costs:
        rates = {name: rate * factor for name, rate in self.machine.items() if name != "launch"}
        return dataclasses.replace(self, machine={**self.machine, **rates})

    def attributes(self, backlog: float = 0.0) -> dict[str, Raw]:
        """For a function. `backlog` is for how long earlier buckets keep the link busy."""
        link = _attribute("link", {**self.link, "backlog": backlog})
        machine = {"lap.machine": _attribute("machine", self.machine)} if self.machine else {}
        return {"lap.link": link, **machine}


def _attribute(kind: str, entries: dict[str, float]) -> Raw:
    pairs = (f"{name} = {float_literal(value, 'f64')}" for name, value in entries.items())
    return Raw(f"#lap.{kind}<{', '.join(pairs)}>")
