"""PyTorch's private names for AOTAutograd."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import (
    _core_aten_decompositions_post_autograd,
    get_decompositions,
)
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd import descriptors
from torch._functorch.partitioners import min_cut_rematerialization_partition

from . import core, patches, speedups, traces

__all__ = ["get_decompositions"]


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    """Without those of composite ops, which autograd has already taken apart."""
    return dict(_core_aten_decompositions_post_autograd())


@dataclasses.dataclass
class Halves:
    """The ATen graphs of one of Dynamo's. Without a backward half, it is for inference."""

    forward: fx.GraphModule
    backward: fx.GraphModule | None
    # From what runs each half on a list of arguments, it makes what runs Dynamo's graph.
    join: Callable[[Any, Any], Callable[..., Any]]
    wrappers: bytes | None = None  # what `rejoin` takes, if PyTorch can store them


class _Later:
    """AOTAutograd asks for each half's callable before Shiplap has made it."""

    module: Any = None
    run: Any

    def take(self, module: fx.GraphModule, _: Any) -> Any:
        self.module = module
        return core.takes_list(lambda args: self.run(args))


def _settings(dense_outputs: bool) -> Any:
    settings: dict[str, Any] = {"force_non_lazy_backward_lowering": True, "donated_buffer": True}
    # As in eager PyTorch, where backward runs outside autocast and follows forward's dtypes.
    settings["backward_pass_autocast"] = "off"
    # Without a backward pass nothing is recomputed, yet this would refuse a checkpoint's dropout.
    settings["remat_using_tags_for_fwd_loss_bwd_graph"] = False
    if not dense_outputs:
        # PyTorch would copy a gradient to its output's strides, and lose it where they overlap.
        settings["guess_tangent_strides_as_outputs"] = False
    return config.patch(settings)


def split(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    *,
    partition: Callable[..., tuple[fx.GraphModule, fx.GraphModule]],
    rewrite_inference: Callable[[fx.GraphModule], fx.GraphModule],
    dense_outputs: bool,
) -> Halves:
    """Traces Dynamo's graph to ATen."""
    forward, backward = _Later(), _Later()

    def take_forward(module: fx.GraphModule, examples: Any) -> Any:
        patches.allow_retain_graph()
        if has_subclasses(module):
            patches.keep_sizes_symbolic_in_backward()
        return forward.take(module, examples)

    compiler = aot_autograd(
        fw_compiler=take_forward,
        bw_compiler=backward.take,
        inference_compiler=lambda module, _: forward.take(rewrite_inference(module), _),
        partition_fn=partition,
        decompositions=dict(decompositions),
        keep_inference_input_mutations=False,
    )
    with (
        _settings(dense_outputs),
        patches.unused_floats_stay_symbolic(),
        speedups.for_aot_autograd(),
        traces.recording_wrappers() as recorded,
    ):
        run = compiler(graph, inputs)

    def join(*runs: Any) -> Callable[..., Any]:
        forward.run, backward.run = runs
        return run

    return Halves(forward.module, backward.module, join, recorded[-1] if recorded else None)


def rejoin(forward: fx.GraphModule, backward: fx.GraphModule | None, wrappers: bytes) -> Halves:
    """The halves that `split` gave, with no tracing."""

    def join(*runs: Any) -> Callable[..., Any]:
        with _settings(dense_outputs=True):
            return traces.apply_wrappers(wrappers, backward, *runs)

    return Halves(forward, backward, join, wrappers)


def backward_nodes(joint: fx.GraphModule) -> set[fx.Node]:
    # Nothing marks the nodes of a custom function's backward, but they follow from its gradients.
    backward: set[fx.Node] = set()
    for node in joint.graph.nodes:
        is_marked = node.meta.get("partitioner_tag") == "is_backward" or is_tangent(node)
        if is_marked or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    return backward


def tell_checkpoints_apart(node: fx.Node, copy: int) -> None:
    """For a node in one of several copies of a graph. `number_checkpoints` must follow."""
    if "ac_graph_id" in node.meta:
        node.meta["ac_graph_id"] = copy, node.meta["ac_graph_id"]


def number_checkpoints(joint: fx.GraphModule) -> None:
    """The cut saves what one checkpoint gives to another whose number is higher."""
    numbers: dict[Any, int] = {}
    for node in joint.graph.nodes:
        if "ac_graph_id" in node.meta:
            node.meta["ac_graph_id"] = numbers.setdefault(node.meta["ac_graph_id"], len(numbers))


def run_renamed(module: fx.GraphModule, inputs: Sequence[Any], rename: Callable[[str], str]) -> Any:
    """Runs a graph within a trace, whose nodes get its source lines and other modules' names."""

    class Renaming(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            meta, node.meta = node.meta, dict(node.meta)
            core.set_origin(node, core.source_line(node), rename(core.module_of(node)))
            try:
                return super().run_node(node)
            finally:
                node.meta = meta

    return Renaming(module).run(*inputs)


def min_cut(joint: fx.GraphModule, inputs: Any, on_gpu: bool, **options: Any) -> Any:
    """Saves the fewest bytes that it can without recomputing a matmul."""
    # Autograd detaches a result that it saves, and the cut would take that for a reader in memory.
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        if "recompute" not in node.meta and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.all_input_nodes[0])
            joint.graph.erase_node(node)
    backward = backward_nodes(joint)
    # Shards may differ in size. Left free, ranks would then move or repeat different collectives.
    for node in joint.graph.nodes:
        if getattr(node.target, "namespace", "").startswith(("_c10d_functional", "_dtensor")):
            if node in backward:
                node.meta["partitioner_tag"] = "must_be_in_backward"
            elif "recompute" not in node.meta:
                node.meta["partitioner_tag"] = "must_be_in_forward"
    # PyTorch would repeat a checkpoint's draw from a saved generator, which no module can hold.
    for node in joint.graph.nodes:
        if node not in backward and core.is_random(core.wrapped_op(node)):
            for kept in (node, *(user for user in node.users if user.target is operator.getitem)):
                must_save(kept)
    # With a budget of exactly 0, PyTorch would not even save a draw.
    budget = max(config.activation_memory_budget, 1e-9)
    # On a CPU a saved tensor is fresh pages, which cost as much as computing it again for a matmul.
    with config.patch(ban_recompute_materialized_backward=on_gpu, activation_memory_budget=budget):
        return min_cut_rematerialization_partition(joint, inputs, **options)


def copy_saved_inputs(forward: fx.GraphModule, user_outputs: int) -> None:
    """The cut may save an input's old value, which PyTorch overwrites before backward reads it."""
    graph = forward.graph
    written = set(map(mutated_input, output_descriptions(forward))) - {None}
    placeholders = graph.find_nodes(op="placeholder")
    inputs = {node for node in placeholders if _plain_input(node.meta.get("desc")) in written}
    outputs: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    for position, node in enumerate(outputs[user_outputs:], user_outputs):
        if inputs and isinstance(core.fake_of(node), torch.Tensor) and core.base_of(node) in inputs:
            with graph.inserting_before(graph.output_node()):
                outputs[position] = graph.call_function(torch.ops.aten.clone.default, (node,))
            with core.fake_of(node).fake_mode:
                outputs[position].meta["val"] = core.fake_of(node).clone()
            graph.output_node().args = (tuple(outputs),)


def output_descriptions(graph: fx.GraphModule) -> list[Any]:
    output = graph.graph.output_node()
    return list(output.meta.get("desc") or [None] * len(output.args[0]))  # type: ignore[arg-type]


def _plain_input(description: Any) -> int | None:
    return description.idx if isinstance(description, descriptors.PlainAOTInput) else None


def differentiated_input(description: Any) -> int | None:
    """The input of Dynamo's graph whose gradient a backward output is."""
    if getattr(description, "attr", None) == "_local_tensor":  # of a DTensor
        description = description.base
    return _plain_input(getattr(description, "grad_of", None))


def is_tangent(placeholder: fx.Node) -> bool:
    """Whether a backward graph's input is the gradient of an output."""
    return isinstance(placeholder.meta.get("desc"), descriptors.TangentAOTInput)


def input_of(placeholder: fx.Node) -> int | None:
    """The input of Dynamo's graph that a forward graph's input is."""
    return _plain_input(placeholder.meta.get("desc"))


def is_token(placeholder: fx.Node) -> bool:
    """Whether it only orders side effects."""
    return "Token" in type(placeholder.meta.get("desc")).__name__


def is_plain_or_token(placeholder: fx.Node) -> bool:
    return input_of(placeholder) is not None or is_token(placeholder)


def is_saved(description: Any) -> bool:
    """Whether a forward graph's output is for the backward graph."""
    return type(description).__name__.startswith("SavedForBackwards")


def is_plain_output(description: Any) -> bool:
    """Whether an output is one of Dynamo's graph."""
    return isinstance(description, descriptors.PlainAOTOutput)


def is_of_plain_output(tangent: fx.Node) -> bool:
    """Whether it is the gradient of such an output, rather than of an input that is written."""
    return is_plain_output(tangent.meta["desc"].output)


def has_subclasses(graph: fx.GraphModule) -> bool:
    """Whether some input or output is a part of a tensor such as a DTensor."""
    inputs = [node.meta.get("desc") for node in graph.graph.find_nodes(op="placeholder")]
    descriptions = (*inputs, *output_descriptions(graph))
    return any(type(description).__name__.startswith("Subclass") for description in descriptions)


def mutated_input(description: Any) -> int | None:
    """The input of Dynamo's graph whose new value a forward output is."""
    return _plain_input(getattr(description, "mutated_input", None))


def must_save(node: fx.Node) -> None:
    node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def must_recompute(node: fx.Node) -> None:
    """As if a checkpoint were around it."""
    node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE
    node.meta.setdefault("ac_graph_id", 0)


def origin_of(node: fx.Node) -> dict[str, Any]:
    """The part of its `meta` that gives its source line and its module."""
    keys = "stack_trace", "nn_module_stack", "fwd_nn_module_stack"
    return {key: node.meta[key] for key in keys if key in node.meta}


def is_recomputed(node: fx.Node) -> bool:
    """Whether a checkpoint says so."""
    policy = torch.utils.checkpoint.CheckpointPolicy
    return node.meta.get("recompute") in (policy.MUST_RECOMPUTE, policy.PREFER_RECOMPUTE)
