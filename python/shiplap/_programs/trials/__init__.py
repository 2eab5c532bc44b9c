"""Checks a GPU module's kernels on the card that will run them, and chooses among candidates."""

from .choosing import Choice, choose_kernels

__all__ = ["Choice", "choose_kernels"]
