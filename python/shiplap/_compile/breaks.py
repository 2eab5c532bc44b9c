"""Says why Dynamo broke a graph, in the user's terms."""

from __future__ import annotations

_REASONS = {
    "Data-dependent branching": "Python branches on a tensor's value; torch.where does not",
    "generic_jump": "Python branches on a tensor's value; torch.where does not",
    "Data dependent": "Python needs a tensor's value",
    "Tensor.item": "Python needs a tensor's value, through .item()",
    "Tensor.tolist": "Python needs a tensor's values, through .tolist()",
    "Dynamic shape operator": "the size of a result depends on a tensor's values",
    "compiler.disable": "it calls a function that is marked torch.compiler.disable",
    "builtin operator": "it calls a builtin with an effect, such as print",
    "marked as skipped": "it calls a library that Dynamo does not trace",
    "Observed exception": "the code raises an exception while it is traced",
    "trace generator": "it is a generator",
    "`out=` tensor": "an op writes into a view, through out=",
    "Unsupported method call": "it calls a method that Dynamo does not know",
    "Unsupported function call": "it calls a function that Dynamo does not know",
    "graph_break()": "it asks for a graph break",
    "Tensor.backward": "it calls backward()",
    "autograd.grad": "it calls autograd.grad",
    "convert args/kwargs to proxy": "an op is given a Python object, such as a torch.Generator",
    "Unsupported context manager": "it enters a `with` block that Dynamo does not know",
    "requires_grad_": "it changes requires_grad",
}


def plainly(reason: str) -> str:
    """`reason` is a `core.headline`."""
    kind, colon, said = reason.partition(": ")
    if "compiler.disable" in kind and said:
        return said
    words = next((words for mark, words in _REASONS.items() if mark in kind), kind)
    return f"{words}{colon}{said}"
