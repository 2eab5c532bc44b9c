"""The `torch.compile` backend: from Dynamo's graph to forward and backward graphs."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._ir import Location
from .._lower import bilinear, grouped, random
from .._lower.boundary import Fallback, Layout
from .._lower.decompositions import decompositions
from .._lower.graph import output_nodes
from .._support import progress, versions
from .._support.errors import BUGS, raise_as_internal
from .._torch import aot, autograd, core, dynamo, patches, watcher
from . import (
    aliases,
    equal_layers,
    one_stream,
    saved_inputs,
    segments,
    trace_cache,
    written_attention,
)
from .attention import capture, routing
from .fallbacks import Announcer
from .graphs import BackwardGraph, Graph, Traced, first_line
from .rewrites import cross_entropy, loss_head, one_hot, padded_sums, repeated_heads, sharded_random

# The key under which an autograd node's metadata holds its `BackwardGraph`.
GRAPH_LABEL = "shiplap.graph"
_FROM_DATA = "its size or value depends on data"


@functools.cache
def prepare() -> None:
    """Runs once, before the first trace."""
    versions.warn_if_untested()
    patches.let_dynamo_trace_random_ops()


def backend(graph: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """The entry point of `torch.compile(backend="shiplap")`. `options={"strict": True}` works."""
    given = dict(options.get("options") or {})
    strict = bool(given.pop("strict", False))
    if given:
        raise ValueError(f"Shiplap's one option is 'strict', but it got {sorted(given)}")
    if dynamo.is_inside_stock_ddp():
        _advise_on_buckets()
    return Backend(Announcer(strict))(graph, inputs)


@functools.cache
def _advise_on_buckets() -> None:
    warnings.warn(
        "PyTorch's DistributedDataParallel cuts the graph to overlap its all-reduces. For planned "
        "buckets, use shiplap.DistributedDataParallel(model) in place of it and of torch.compile",
        stacklevel=1,
    )


class Backend:
    """Compiles the graphs of one model. Without an announcer, fallbacks pass unremarked."""

    def __init__(self, announcer: Announcer | None) -> None:
        self.announcer = announcer
        self.graphs = 0  # how many Dynamo has handed over
        self.labels = False  # whether every backward node gets a GRAPH_LABEL
        self.unfused: dict[Fallback, None] = {}  # each softmax between matmuls that stays one
        self.is_data_parallel = False
        self.runs_backward_at_once = False  # so nothing can write an input in between
        self.before_tracing: Callable[[], None] = lambda: None  # once all guards have failed
        self.__name__ = "shiplap"

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        prepare()
        self.graphs += 1
        try:
            with routing.to_shiplap(), progress.stage("tracing the gradients"):
                run = dynamo.with_draws_as_traced(graph, self._compile(graph, inputs))
                return watcher.unwatched(run)
        except BUGS as error:
            raise_as_internal(error, "tracing the graph that begins", first_line(graph))

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        readers = segments.find_readers(graph)
        if readers and segments.can_cut(graph):
            return self.compile_in_segments(graph, inputs, readers)
        fallback = _find_obstacle(graph, inputs, readers)
        entry = trace_cache.Entry(graph, inputs)
        self.unfused |= dict.fromkeys([] if fallback else written_attention.fuse(graph))
        layers = [] if fallback else equal_layers.outline(graph)
        modules = [module for module in graph.modules() if isinstance(module, fx.GraphModule)]
        for module in modules:
            repeated_heads.rewrite(module)
            capture.rewrite(module)
            if fallback:
                routing.leave_to_pytorch(module)
            module.recompile()
        if fallback:
            return self.run_in_pytorch(graph, fallback)
        in_order = one_stream.join(modules)
        for module in modules:
            cross_entropy.rewrite(module)
            grouped.rewrite(module)
            bilinear.rewrite(module)
            one_hot.rewrite(module)
            _keep_assertions(module)
            sharded_random.rewrite(module)
            module.recompile()
        exposed = [] if self.runs_backward_at_once else saved_inputs.likely_written(graph, inputs)
        trace = functools.partial(self._trace, graph, inputs, exposed)
        choices = (
            self.is_data_parallel,
            self.is_for_gpu(inputs),
            exposed,
            self.runs_backward_at_once,
        )
        halves, donated = entry.get(lambda: equal_layers.trace_with(layers, trace), choices)
        return in_order(self.wrap(graph, inputs, halves, donated))

    def compile_in_segments(
        self, graph: fx.GraphModule, inputs: Sequence[Any], readers: Sequence[fx.Node]
    ) -> Callable[..., Any]:
        return segments.compose(graph, inputs, readers, self._compile_segment)

    @staticmethod
    def data_dependence(reader: fx.Node) -> Fallback:
        return _fallback_at(reader, _FROM_DATA)

    def _compile_segment(
        self, segment: fx.GraphModule, inputs: Sequence[Any], reader: fx.Node | None
    ) -> Callable[..., Any]:
        if reader:
            return self.run_in_pytorch(segment, self.data_dependence(reader))
        return self(segment, inputs)

    def wrap(
        self, graph: fx.GraphModule, inputs: Sequence[Any], halves: aot.Halves, donated: set[str]
    ) -> Callable[..., Any]:
        """What runs in the place of Dynamo's graph."""
        written = dynamo.written_inputs(graph)
        mutated = map(aot.mutated_input, aot.output_descriptions(halves.forward))
        written.update(index for index in mutated if index is not None)
        name = "forward" if halves.backward else "inference"
        forward = self.made(Graph(halves.forward, name, self.announcer))
        backward = None
        if not (halves.backward or written) and _needs_no_wrappers(graph, inputs, halves.forward):
            return lambda *args: forward([*args])
        if halves.backward:
            backward = BackwardGraph(halves.backward, self.announcer, Traced(inputs), donated)
        run = halves.join(forward, backward and self.made(backward))
        if written:
            run = aliases.guarded(run, self._in_pytorch(graph, overlap_in(graph)), inputs, written)
        if not backward:
            return run
        prunes = len(backward.tangents) > 1 and not aot.has_subclasses(backward.module)

        def run_and_label(*args: Any) -> Any:
            if not (prunes or self.labels):
                return run(*args)
            since = autograd.next_position()
            outputs = run(*args)
            if node := autograd.compiled_node(outputs, since):
                node.metadata[GRAPH_LABEL] = backward
                # An output that the loss does not use then has no gradient, rather than zeros.
                node.set_materialize_grads(not prunes)
            return outputs

        return run_and_label

    def _trace(
        self, graph: fx.GraphModule, inputs: Sequence[Any], exposed: list[int]
    ) -> trace_cache.Trace:
        donated: set[str] = set()
        if any(isinstance(value, torch.Tensor) and value.is_meta for value in inputs):
            patches.differentiate_composites_on_meta()

        def partition(joint: fx.GraphModule, joint_inputs: Any, **options: Any) -> Any:
            _rewritten(joint)
            loss_head.rewrite(joint, options["num_fwd_outputs"], self.is_data_parallel)
            if not self.runs_backward_at_once:
                saved_inputs.protect(joint, exposed)
            forward, backward = aot.min_cut(joint, joint_inputs, self.is_for_gpu(inputs), **options)
            aot.copy_saved_inputs(forward, options["num_fwd_outputs"])
            donated.update(_unshared_activations(forward, options["num_fwd_outputs"]))
            return forward, backward

        halves = aot.split(
            graph,
            inputs,
            decompositions(),
            partition=partition,
            rewrite_inference=_for_inference,
            dense_outputs=_has_dense_outputs(graph),
        )
        return halves, donated

    def is_for_gpu(self, inputs: Sequence[Any]) -> bool:
        return any(isinstance(value, torch.Tensor) and value.is_cuda for value in inputs)

    def made(self, graph: Graph) -> Callable[[list[Any]], list[Any]]:
        """What AOTAutograd is to call for a graph."""
        return graph

    def run_in_pytorch(self, graph: fx.GraphModule, fallback: Fallback) -> Callable[..., Any]:
        """For a graph that is never compiled."""
        return self._in_pytorch(graph, fallback)

    def _in_pytorch(self, graph: fx.GraphModule, fallback: Fallback) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            if self.announcer:
                self.announcer.announce([fallback])
            return graph(*args)

        return run


def _needs_no_wrappers(graph: fx.GraphModule, inputs: Sequence[Any], aten: fx.GraphModule) -> bool:
    """Whether an inference graph takes and gives just what Dynamo's does. AOTAutograd's wrappers
    would then only take time, a fifth of a small call's."""
    placeholders, outputs = aten.graph.find_nodes(op="placeholder"), output_nodes(aten)
    is_new = lambda node: (
        isinstance(node, fx.Node)
        and isinstance(core.fake_of(node), torch.Tensor)
        and core.base_of(node).op == "call_function"
    )
    # They also tell the next graph which of its inputs' sizes are symbols.
    has_symbols = any(isinstance(value, core.SYMBOLIC) for value in inputs)
    return (
        all(core.is_plain(value) for value in inputs if isinstance(value, torch.Tensor))
        and list(map(aot.input_of, placeholders)) == list(range(len(inputs)))
        and all(map(aot.is_plain_output, aot.output_descriptions(aten)))
        and len(outputs) == len(output_nodes(graph))
        and all(map(is_new, outputs))
        and not any(map(dynamo.sets_grad_mode, graph.graph.nodes))
        and (dynamo.is_whole_call(graph) or not has_symbols)
    )


def _rewritten(graph: fx.GraphModule) -> fx.GraphModule:
    equal_layers.stamp(graph)
    graph.graph.eliminate_dead_code()
    padded_sums.rewrite(graph)
    random.share_seeds(graph)
    return graph


def _for_inference(graph: fx.GraphModule) -> fx.GraphModule:
    loss_head.rewrite(_rewritten(graph), len(output_nodes(graph)), is_data_parallel=False)
    return graph


def _keep_assertions(module: fx.GraphModule) -> None:
    """Tracing drops the form that has no message."""
    for node in module.graph.nodes:
        if (
            core.op_name(node.target).endswith("_assert_async")
            and len(node.args) + len(node.kwargs) == 1
        ):
            node.target = torch.ops.aten._assert_async.msg
            node.args = *node.args, *node.kwargs.values(), "torch._assert_async got a zero"
            node.kwargs = {}


def _find_obstacle(
    graph: fx.GraphModule, inputs: Sequence[Any], readers: Sequence[fx.Node]
) -> Fallback | None:
    """What sends the whole graph to PyTorch."""
    if readers:
        reason = f"{_FROM_DATA}, in a graph that changes a tensor's shape in place"
        return _fallback_at(readers[0], reason)
    if fallback := _find_sparse(graph) or _find_second_gpu(graph):
        return fallback
    return overlap_in(graph) if aliases.is_beyond_tracing(graph, inputs) else None


def _find_sparse(graph: fx.GraphModule) -> Fallback | None:
    for node in graph.graph.nodes:
        if core.is_sparse(node):
            reason = "its result or its gradient is sparse, so its whole graph runs in PyTorch"
            return _fallback_at(node, reason)
    return None


def _find_second_gpu(graph: fx.GraphModule) -> Fallback | None:
    gpus: set[str] = set()
    for node in graph.graph.nodes:
        tensors = [x for x in core.leaves(dynamo.example_of(node)) if isinstance(x, torch.Tensor)]
        gpus.update(str(tensor.device) for tensor in tensors if tensor.is_cuda)
        if len(gpus) > 1 and node.op != "placeholder":
            reason = f"it uses {' and '.join(sorted(gpus))}, so its whole graph runs in PyTorch"
            return _fallback_at(node, reason)
    return None


def overlap_in(graph: fx.GraphModule) -> Fallback:
    reason = "it writes an input that shares its memory with another"
    return Fallback("the graph that begins", reason, first_line(graph))


def _fallback_at(node: fx.Node, reason: str) -> Fallback:
    return Fallback(core.op_name(node.target), reason, Location("", *core.source_line(node)))


def _has_dense_outputs(graph: fx.GraphModule) -> bool:
    fakes = map(dynamo.example_of, graph.graph.output_node().all_input_nodes)
    return all(
        Layout.of(fake).dense_order() is not None
        for fake in fakes
        if isinstance(fake, torch.Tensor) and fake.requires_grad and fake.layout == torch.strided
    )


def _unshared_activations(forward: fx.GraphModule, user_outputs: int) -> list[str]:
    """The saved tensors whose memory nothing but the backward graph can reach."""
    outputs = output_nodes(forward)
    given = [node for node in forward.graph.nodes if node.op in ("placeholder", "get_attr")]
    tensors = [
        (node, fake)
        for node in (*given, *outputs)
        if isinstance(node, fx.Node) and isinstance(fake := core.fake_of(node), torch.Tensor)
    ]
    holders = Counter(core.base_of(node) for node, _ in tensors)
    saved = set(outputs[user_outputs:])
    return [
        node.name
        for node, fake in tensors
        if node in saved
        and holders[core.base_of(node)] == 1
        and Layout.of(fake).dense_order() is not None
    ]
