"""The errors and warnings that Shiplap's frontend gives."""


class ShiplapError(RuntimeError):
    """Shiplap cannot compile or run what it was given."""


class CompileError(ShiplapError):
    """The compiler refused the IR, or could not be run."""


class FallbackError(ShiplapError):
    """Strict mode met something that only PyTorch can run."""


class FallbackWarning(UserWarning):
    """Part of a model runs on PyTorch's kernels."""


class OverlapWarning(UserWarning):
    """A gradient's all-reduce starts later than it could."""


class Unsupported(Exception):
    """Raised by a lowering to hand its node to PyTorch. The message says why."""
