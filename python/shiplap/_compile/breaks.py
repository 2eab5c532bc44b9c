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
    "convert args/kwargs to proxy": "an op is given a Python object, such as a torch.Generator",
    "Unsupported context manager": "it enters a `with` block that Dynamo does not know",
    "requires_grad_": "it changes requires_grad",
}


def plainly(reason: str) -> str:
    return next((words for mark, words in _REASONS.items() if mark in reason), reason)
