"""Which nodes of a backward graph are proportional to the gradients that they read.

Autograd's own all are, but a hook or a custom function may clamp or normalise a gradient.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from torch import fx

from ..._torch import core

_VIEWS = """
    view _unsafe_view reshape expand permute t transpose squeeze unsqueeze slice select alias detach
    clone _to_copy convert_element_type
"""
_OF_THE_FIRST = "div neg sum mean cumsum flip gather index index_select repeat"
# The positions of the terms, each of which must be a gradient or zero.
_TERMS = {
    **dict.fromkeys(f"{_VIEWS} {_OF_THE_FIRST} cat stack".split(), (0,)),
    **dict.fromkeys(("add", "sub", "slice_scatter", "select_scatter"), (0, 1)),
    **dict.fromkeys(("constant_pad_nd", "masked_fill", "index_put"), (0, 2)),
    **dict.fromkeys(("scatter", "scatter_add", "index_add"), (0, 3)),
    "where": (1, 2),
    "copy": (1,),
}
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0}  # the value's position


def _name_of(node: fx.Node) -> str:
    space, _, rest = core.op_name(node.target).partition(".")
    return rest.partition(".")[0] if space in ("aten", "prims") else ""


def _is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return value == 0
    name = _name_of(value)
    if name in _VIEWS.split():
        return _is_zero(value.args[0])
    return name in ("zeros", "new_zeros") or (name in _FILLS and _is_zero(value.args[_FILLS[name]]))


def is_linear(node: fx.Node, gradients: Container[fx.Node]) -> bool:
    name = _name_of(node)
    is_gradient = lambda value: isinstance(value, fx.Node) and value in gradients
    count = sum(map(is_gradient, core.leaves((node.args, node.kwargs))))
    if name in ("mul", "mm", "bmm"):
        return count == 1
    positions = (0,) if name.endswith(("_backward", "_backward_data")) else _TERMS.get(name, ())
    terms = core.leaves([node.args[at] for at in positions if at < len(node.args)])
    return (
        bool(terms)
        and sum(map(is_gradient, terms)) == count
        and all(is_gradient(term) or _is_zero(term) for term in terms)
        and not (node.kwargs.get("rounding_mode") or node.kwargs.get("reduce"))
        and core.fake_of(node).is_floating_point()
    )
