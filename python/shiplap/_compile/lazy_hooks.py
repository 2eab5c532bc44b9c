"""Transformers hooks a model's layers when it is first asked for their outputs, under a lock."""

from __future__ import annotations

import sys
import weakref

from torch import nn

from .._support.wrappers import files_of

_HOOKED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def install_lazy_hooks(model: nn.Module | None, file: str) -> bool:
    """Does that now, if a graph has broken in that file. Gives whether anything has changed."""
    library = sys.modules.get("transformers.utils.output_capturing")
    if model is None or library is None or file != library.__file__:
        return False
    modules = (module for module in model.modules() if module not in _HOOKED)
    lazy = [module for module in modules if file in files_of(type(module).forward)]
    for module in lazy:
        library.maybe_install_capturing_hooks(module)
    _HOOKED.update(lazy)
    return bool(lazy)
