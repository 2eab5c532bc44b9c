"""Attributes, and the escaping that keeps any name a plain string."""

from __future__ import annotations

import functools
import math
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from .sizes import Sizes, Symbols


@dataclass(frozen=True)
class Raw:
    """An attribute that is already MLIR text, such as `#lap<reduction sum>`."""

    text: str


# True is a unit attribute; False and None leave the attribute out. An int is i64, a float f64.
Attribute: TypeAlias = "bool | int | float | str | Raw | Sizes | list[Attribute] | None"


def i32(value: int) -> Raw:
    return Raw(f"{value} : i32")


def i32_array(values: Iterable[int]) -> Raw:
    return _array("i32", values)


def i64_array(values: Iterable[int]) -> Raw:
    return _array("i64", values)


def _array(element: str, values: Iterable[int]) -> Raw:
    body = ", ".join(map(str, values))
    return Raw(f"array<{element}: {body}>" if body else f"array<{element}>")


@functools.lru_cache(maxsize=4096)
def quote(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    plain = lambda byte: 32 <= byte < 127 and byte not in b'"\\'
    return '"' + "".join(chr(byte) if plain(byte) else f"\\{byte:02X}" for byte in data) + '"'


def unquote(text: str) -> bytes:
    """Undoes `quote`, for what stands between the quotes."""
    return re.sub(rb"\\([0-9A-F]{2})", lambda escape: bytes([int(escape[1], 16)]), text.encode())


def float_literal(value: float, element: str) -> str:
    if math.isfinite(value):
        mantissa, e, exponent = repr(float(value)).partition("e")
        return mantissa + ("" if "." in mantissa else ".0") + e + exponent
    # MLIR spells infinities and NaN by their bits.
    bits = struct.pack({"f64": ">d", "f16": ">e"}.get(element, ">f"), value)
    return "0x" + (bits[:2] if element == "bf16" else bits).hex().upper()


def dictionary(attributes: Mapping[str, Attribute] | None, symbols: Symbols) -> str:
    """` {name = value, ...}`, or nothing if there are no entries."""
    entries = [
        name if value is True else f"{name} = {_text(value, symbols)}"
        for name, value in (attributes or {}).items()
        if value is not None and value is not False
    ]
    return " {" + ", ".join(entries) + "}" if entries else ""


def _text(value: Attribute, symbols: Symbols) -> str:
    if isinstance(value, Raw):
        return value.text
    if isinstance(value, Sizes):
        return f"#lap.sizes<{', '.join(map(symbols.text, value.values))}>"
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, float):
        return f"{float_literal(value, 'f64')} : f64"
    if isinstance(value, list):
        return "[" + ", ".join(_text(item, symbols) for item in value) + "]"
    if isinstance(value, int):
        return f"{int(value)} : i64"
    raise TypeError(f"{value!r} is not an attribute")
