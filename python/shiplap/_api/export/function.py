"""Turns a traced step into a function that needs nothing from Python."""

from __future__ import annotations

import sympy
import torch

from ... import _runtime
from ..._distributed.plan import gradient_mark
from ..._ir import Raw, quote
from ..._lower import random
from ..._lower.boundary import Lowered, Seeds
from ..._lower.graph import lower_graph
from ..._step.context import ContextGroup
from ..._step.function import StepFunction, Update
from ..._step.optimizers import Optimizers
from ..._step.options import Options
from ..._support.errors import ShiplapError
from .requirements import requirements
from .state import read_from_rank0
from .trace import Trace, constant_name

Tensors = dict[str, torch.Tensor]
_SEEDS = "random.seeds"


def build(trace: Trace) -> tuple[str, Tensors, Tensors]:
    """The IR, the state and the inputs."""
    lowered, joint = _lower(trace), trace.joint
    results = lowered.function.results
    kept = {"loss": results[0]}
    kept.update({trace.names[i]: results[_result(lowered, at)] for i, at in joint.written.items()})
    for index, position in joint.gradients.items():
        if (name := trace.names[index]) in trace.parameters:
            trace.reserve(f"{name}.grad")
            kept[f"{name}.grad"] = result = results[_result(lowered, position)]
            result.attributes["lap.gradient"] = gradient_mark(name)
    for name, result in kept.items():
        result.name = name
    results[:] = kept.values()
    return _text(trace, lowered), trace.state, trace.inputs


def build_step(
    trace: Trace, optimizers: Optimizers, options: Options, context: ContextGroup | None
) -> tuple[str, Tensors, Tensors]:
    """The same for a function that also updates the state, all of which is among its results."""
    lowered, state = _lower(trace), trace.state
    step = StepFunction(lowered, trace.joint, optimizers, optimizers.find(trace.values))
    function = lowered.function
    loss = function.results[0]
    new = {
        trace.names[index]: function.results[_result(lowered, position)].value
        for index, position in trace.joint.written.items()
    }
    used, shard = frozenset(step.gradients), 0 if options.shard else None
    update = Update(used, None, options.max_grad_norm, options.skip_nonfinite, shard=shard)
    step.append(update)
    trace.reserve("loss", *(name for name in step.extras if name not in trace.parameters))
    loss.name = "loss"
    function.results[:] = [loss, *step.tied.values()]
    arguments = {argument.name: argument for argument in function.arguments}
    whole = optimizers.whole_arguments()
    for name in step.extras:
        if name not in state:
            value = arguments[name].value
            zeros = torch.zeros(value.shape, dtype=value.dtype, device="cpu")  # type: ignore[arg-type]
            state[name] = whole.get(name, zeros)
    if _SEEDS in trace.inputs:
        state[_SEEDS] = trace.inputs.pop(_SEEDS)
        new[_SEEDS] = random.advance(step.ctx, arguments[_SEEDS].value)
    for name in dict.fromkeys([*state, *new]):
        argument = arguments.get(name) or step.argument(name, state[name].shape, state[name].dtype)
        argument.strides = None  # as in the files
        if argument not in step.tied:
            step.tie(argument, new.get(name, argument.value))
        step.tied[argument].strides = None
    if context:
        context.mark(lowered, step.declare_group(update) % context.group.size())
    return _text(trace, lowered), state, trace.inputs


def _result(lowered: Lowered, position: int) -> int:
    return lowered.outputs[position].slot.index  # type: ignore[union-attr]


def _lower(trace: Trace) -> Lowered:
    """Its first result is the loss."""
    joint = trace.joint
    trace.reserve("__metadata__", *{"loss"} & {*trace.names})
    read_from_rank0(joint, (i for i in joint.written if trace.names[i] not in trace.parameters))
    wanted = [joint.loss, *joint.written.values(), *joint.gradients.values()]
    output = joint.module.graph.output_node()
    output.args = (tuple(n if at in wanted else None for at, n in enumerate(output.args[0])),)  # type: ignore[arg-type]
    joint.module.graph.eliminate_dead_code()
    lowered = lower_graph(joint.module, "step", separate=set(wanted), keeps_unread=True)
    if lowered.fallbacks:
        raise trace.tracer.refusal(lowered.fallbacks[0])
    if lowered.host or lowered.communicators:
        raise ShiplapError("an exported step must compute on one device, with no send or recv")
    for argument, slot in zip(lowered.function.arguments, lowered.inputs):
        if slot.kind == "argument":
            argument.name = trace.names[joint.inputs[slot.index]]  # type: ignore[index]
        elif isinstance(held := lowered.held[slot.index], Seeds):
            trace.reserve(_SEEDS)
            argument.name = _SEEDS
            trace.inputs[argument.name] = held.draw()
        else:
            argument.name = constant_name(trace.state | trace.inputs, len(trace.names) + slot.index)
            trace.state[argument.name] = held
    return lowered


def _text(trace: Trace, lowered: Lowered) -> str:
    function = lowered.function
    if lowered.device.type == "cuda":
        target = quote(_runtime.target_for(lowered.device))
        function.attributes["lap.target"] = Raw(f"#lap.target<{target}>")
    lowered.checks += [
        (sympy.Ne(size, 1), "") for size in trace.tracer.squeezed if not isinstance(size, int)
    ]
    function.attributes["lap.requires"] = requirements(lowered) or None
    return function.text(lowered.symbols.hint)
