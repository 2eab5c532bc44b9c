"""What the compiler's report says of each distinct kernel of a GPU module."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..._torch.fused_attention import METHODS, FusedAttention

_LOOP_OPS = ("fusion", "scatter", "scan", "sort")
_SIZE_FUNCTIONS = {
    "floordiv": lambda a, b: b and a // b,
    "mod": lambda a, b: b and operator.mod(a, b),
    "min": min,
    "max": max,
}


@dataclasses.dataclass(frozen=True)
class Candidate:
    text: str  # a `#lap.kernel`

    @property
    def family(self) -> str:
        return self.text.split('"')[1]

    @property
    def has_settings(self) -> bool:
        return "," in self.text

    @property
    def method(self) -> int | None:
        """Which of PyTorch's kernels it is, if it is one."""
        found = re.search(r"method = (\d+)", self.text)
        return int(found[1]) if found else None

    def __str__(self) -> str:
        if self.method is not None:
            return f"PyTorch's {METHODS[self.method]} attention"
        return self.text.removeprefix("#lap.kernel<")[:-1].replace('"', "")


@dataclasses.dataclass(frozen=True)
class Trial:
    """op: the `lap` op, such as "attention_backward". A loop kernel's is one of `_LOOP_OPS`.
    family: the kind of a loop kernel, or of a matmul's epilogue.
    candidates: the first is what the compiler takes unasked.
    program: IR with the op alone. A loop kernel has one only if it has several candidates.
    forward: for a backward op, IR that gives the forward results that it reads.
    plain: those two for attention without its score function and its masks.
    symbols: the value of each of the program's symbols in the user's call. A matmul has its rows,
        depth and columns here.
    roles: which symbol is the "batch", the "queries" and so on.
    fixed: the roles whose sizes are the same in every call.
    matmul: the arguments of `families.matmul`.
    stock: the same attention, as PyTorch computes it.
    is_update: it computes from averaged gradients, so all ranks must get the same bits from it.
    """

    op: str
    family: str
    candidates: list[Candidate]
    program: str = ""
    forward: str = ""
    plain: Mapping[str, str] = dataclasses.field(default_factory=dict)
    symbols: list[int] = dataclasses.field(default_factory=list)
    roles: Mapping[str, int] = dataclasses.field(default_factory=dict)
    fixed: frozenset[str] = frozenset()
    matmul: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    stock: FusedAttention | None = None
    is_update: bool = False
    name: str = ""  # with its source line, for messages

    @property
    def is_attention(self) -> bool:
        return self.op.startswith("attention")

    @property
    def is_loops(self) -> bool:
        return self.op in _LOOP_OPS

    @property
    def checked_code(self) -> Any:
        """Trials that agree in this share their verdicts."""
        if self.is_loops or self.matmul:
            return self.family, sorted(self.matmul.items())
        return self.program, self.stock


def read_trials(
    report: Mapping[str, Any], symbols: Sequence[int], calls: Sequence[Any]
) -> dict[int, Trial]:
    """By number, those that some command runs. `symbols` and `calls` are the module's."""
    commands: dict[int, list[Any]] = {}
    for command in report["commands"]:
        if "trial" in command:
            commands.setdefault(command["trial"], []).append(command)
    values = {"__builtins__": {}, **_SIZE_FUNCTIONS, **{f"s{i}": n for i, n in enumerate(symbols)}}

    def read(fields: dict[str, Any], users: list[Any]) -> Trial:
        sizes, call = fields.pop("symbols", []), fields.pop("call", None)
        what = fields["op"].replace("_", " ")
        if what in _LOOP_OPS:
            what = f"the {fields['family']} kernel '{users[0]['name']}'"
        return Trial(
            candidates=list(map(Candidate, fields.pop("candidates"))),
            symbols=[eval(size, values) for size in sizes],
            fixed=frozenset(r for r, at in fields.get("roles", {}).items() if sizes[at].isdigit()),
            stock=None if call is None else calls[call].attention,
            is_update=any(user.get("update") for user in users),
            name=what + (f" at {users[0]['source']}" if users[0]["source"] else ""),
            **fields,
        )

    return {n: read(dict(report["trials"][n]), users) for n, users in commands.items()}
