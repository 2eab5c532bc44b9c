"""PyTorch's private names for the streams and events in Dynamo's graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

from . import dynamo

_METHODS = ("wait_stream", "wait_event", "record_event", "record_stream", "synchronize")


@dataclasses.dataclass
class StreamUse:
    """Streams and events are known by their indices, which `object_at` takes."""

    objects: set[int] = dataclasses.field(default_factory=set)
    recorded: set[int] = dataclasses.field(default_factory=set)
    switches: bool = False  # whether some op was to run on another stream than the caller's
    blocks_host: bool = False


def object_at(index: int) -> Any:
    """Only while the graph runs."""
    return get_external_object_by_index(index)


def remove_from(modules: Sequence[fx.GraphModule]) -> StreamUse:
    use = StreamUse()
    for module in modules:
        for node in reversed(list(module.graph.nodes)):
            if (index := node.meta.get("custom", {}).get("stream")) is not None:
                node.meta["custom"] = {
                    k: v for k, v in node.meta["custom"].items() if k != "stream"
                }
                use.objects.add(index)
                use.switches = True
            if _note(node, use) and not node.users:
                module.graph.erase_node(node)
    return use


def _note(node: fx.Node, use: StreamUse) -> bool:
    """Whether the node only concerns streams and events."""
    if node.target is get_external_object_by_index:
        is_ours = isinstance(dynamo.example_of(node), torch.Stream | torch.Event)
        use.objects.update(node.args[:is_ours])  # type: ignore[arg-type]
        return is_ours
    if node.op == "call_method" and node.target in _METHODS:
        use.blocks_host |= node.target == "synchronize"
        return True
    space, _, name = getattr(node.target, "_qualified_op_name", "").partition("::")
    if space != "streams" or name in ("fork", "join"):
        return False
    use.blocks_host |= name.startswith("synchronize")
    if name != "synchronize_device":
        use.objects.update(index for index in node.args if isinstance(index, int))
    if name == "record_event":
        use.recorded.add(node.args[0])  # type: ignore[arg-type]
    return True


def current_handle(index: int) -> int:
    """The current `CUstream` of that GPU. This is thirty times cheaper than building a Stream."""
    return torch._C._cuda_getCurrentRawStream(index)
