"""The errors and warnings that Shiplap's frontend gives."""

from typing import NoReturn

WAY_ROUND = (
    "To run that part in PyTorch, move it into a function decorated with torch.compiler.disable"
)


class ShiplapError(RuntimeError):
    """Shiplap cannot compile or run what it was given."""


class CompileError(ShiplapError):
    """The compiler refused the IR, or could not be run."""


class InternalError(ShiplapError):
    """A fault of Shiplap's own."""


class FallbackError(ShiplapError):
    """Strict mode met something that only PyTorch can run."""


class MemoryLimitError(ShiplapError):
    """A memory limit cannot be met. `least` is the lowest that can, if any can."""

    def __init__(self, message: str, least: int | None = None) -> None:
        super().__init__(message)
        self.least = least


class KernelError(ShiplapError):
    """No kernel for some op passed its check on this GPU."""


class KernelWarning(UserWarning):
    """A kernel failed its check on this GPU, and another runs in its place."""


class FallbackWarning(UserWarning):
    """Part of a model runs on PyTorch's kernels."""


class OverlapWarning(UserWarning):
    """A gradient's all-reduce starts later than it could."""


class Unsupported(Exception):
    """Raised by a lowering to hand its node to PyTorch. The message says why."""


# Neither PyTorch nor Shiplap tells a user of a mistake with one of these while it compiles.
BUGS = AssertionError, AttributeError, KeyError, NameError, StopIteration


def raise_as_internal(error: Exception, action: str, place: object) -> NoReturn:
    """One that is already meant for the user passes as it is."""
    if isinstance(error, ShiplapError | MemoryError):
        raise error
    raise InternalError(
        f"a bug in Shiplap, while {action}{f' at {place}' if str(place) else ''} "
        f"({type(error).__name__}: {error}). {WAY_ROUND}, and please report this"
    ) from error
