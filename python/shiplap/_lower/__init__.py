"""From ATen graphs to `lap` IR."""

from .context import Context
from .float_bits import frexp
from .registry import lowers
from .scalar import Scalar, compute_dtype, scalar
from .scalar_ops import is_scalar_op, lower_scalar

__all__ = [
    "Context",
    "Scalar",
    "compute_dtype",
    "frexp",
    "is_scalar_op",
    "lower_scalar",
    "lowers",
    "scalar",
]
