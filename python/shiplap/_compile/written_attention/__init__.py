"""Finds attention that is written as matmuls around a softmax, and makes it the one op.

`excerpts` cuts each candidate out of Dynamo's graph, and `tracing` reduces its many spellings to
functional ATen ops. `matching` reads the op's operands off those, and `scores` its score function.
Masks stay in that function, where `-lap-find-attention-masks` finds them.
"""

from .excerpts import fuse

__all__ = ["fuse"]
