"""Traces equal layers once.

Each becomes one call in Dynamo's graph. AOTAutograd traces one of them apart, and then the whole
with an op for each call. Copies of that one trace replace those ops before the graph is cut into
its halves, so nothing later knows of layers: saving, fusion and buckets all cross them.
"""

from .outline import outline
from .stamping import stamp
from .template import trace_with

__all__ = ["outline", "stamp", "trace_with"]
