"""From a model to ATen graphs, and `shiplap.compile`."""

# A compiled module that `torch.save` has stored names this function, by this path.
from .api import compile

__all__ = ["compile"]
