"""A whole training step as one module."""

from .step import TrainingStep

__all__ = ["TrainingStep"]
