"""Types. Elements keep their torch dtype, since MLIR's `i8` does not say whether it is signed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

import torch

from .._torch import core
from .sizes import Size, size_of

ELEMENTS = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "i8",
    torch.bool: "i1",
}

INDEX: Final = "index"


@dataclass(frozen=True, init=False)
class TensorType:
    shape: tuple[Size, ...]
    dtype: torch.dtype

    def __init__(self, shape: Iterable[Size | torch.SymInt], dtype: torch.dtype) -> None:
        object.__setattr__(self, "shape", tuple(map(size_of, shape)))
        object.__setattr__(self, "dtype", dtype)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorType:
        """A size that the guards fix at 1 is 1, however it is spelt: it may be broadcast."""
        return cls((1 if core.is_always_one(n) else n for n in tensor.shape), tensor.dtype)


@dataclass(frozen=True)
class FutureType:
    tensors: tuple[TensorType, ...]


ScalarType: TypeAlias = torch.dtype | Literal["index"]
Type: TypeAlias = TensorType | FutureType | ScalarType
