"""A compiled graph, run in the graph's place."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _runtime
from .._lower.boundary import (
    Drawn,
    Fallback,
    Layout,
    Lowered,
    Output,
    Slot,
    from_carried,
    send_to,
    to_carried,
)
from .._runtime.rerun import Rerun
from .._support import settings
from .._support.picking import picker
from .._torch import core
from .compiler_process import Compiled, compile_ir
from .trials import Choice, choose_kernels

_MAX_SHAPES = 256


def microbatch_symbols(rows: int, most: int) -> list[list[int]]:
    """For each microbatch, the values of the symbols that `-lap-split-batch` adds."""
    parts = min(rows, most)
    ends = itertools.pairwise(rows * part // parts for part in range(parts + 1))
    return [[part, parts, begin, end - begin] for part, (begin, end) in enumerate(ends)]


@dataclass
class _Bound:
    """All that depends on the symbols' values."""

    evaluate: Callable[[Any], Any]
    symbols: list[int]
    calls: list[Any]
    layouts: list[Layout | None]
    numbers: list[Any]
    runs: int = 0
    rerun: Rerun | None = None
    # The outputs that may differ from their slots' tensors, in dtype or in layout.
    changed: Sequence[int] = ()


@dataclass(frozen=True)
class Footprint:
    """The bytes of a run.

    workspace: with room for the results of one host call.
    gradients, activations: what lies in it when it is fullest, if that is known.
    """

    inputs: list[int]
    outputs: int
    workspace: int
    gradients: int = 0
    activations: dict[str, int] = field(default_factory=dict)


class Program:
    """Compiles when it is made, and loads the module when it first runs."""

    def __init__(self, lowered: Lowered, target: str) -> None:
        self.name = lowered.function.name
        self.target = target
        self.device = lowered.device
        self.fallbacks: list[Fallback] = lowered.fallbacks
        self.has_host_calls = bool(lowered.calls)
        self.choices: dict[int, Choice] = {}  # by the report's number of each trial
        self._lowered = lowered
        self._sources = lowered.function.builder.symbols.sources
        self._compiled = self._compile(lowered.text())
        lowered.function.builder.lines.clear()
        self._call_slots = [slot for call in lowered.calls for slot in call.slots]
        self._place_slots()
        self._host = lowered.host and Program(lowered.host, _runtime.target_for("cpu"))
        self._constants: dict[int, torch.Tensor] = {}  # inputs that needed converting only once
        self._bound: dict[tuple[Any, ...], _Bound] = {}
        self._is_backward = self.name == "backward"
        self._ends_first_step = self.name in ("backward", "step") and self.device.type == "cpu"

    def _place_slots(self) -> None:
        """A run picks its inputs from its own values and its arguments. It picks the outputs from
        its own values, the arguments that it passes on, the numbers and the results."""
        lowered = self._lowered
        held, outputs = len(lowered.held), [output.slot for output in lowered.outputs]
        self._own_count = own = held + (len(lowered.host.outputs) if lowered.host else 0)
        kept = (s.index for s in outputs + self._call_slots if s and s.kind == "argument")
        self._passed_on = {index: at for at, index in enumerate(dict.fromkeys(kept), own)}
        numbers = own + len(self._passed_on)
        starts = {"held": 0, "host": held, "argument": own, "result": numbers + len(outputs)}

        def place(at: int, slot: Slot | None) -> int:
            if slot is None:
                return numbers + at
            is_given = slot.kind == "argument"
            return self._passed_on[slot.index] if is_given else starts[slot.kind] + slot.index

        self._pick_inputs = picker(starts[slot.kind] + slot.index for slot in lowered.inputs)
        self._pick_passed_on = picker(self._passed_on)
        self._pick_outputs = picker(itertools.starmap(place, enumerate(outputs)))

    def _compile(self, ir: str) -> Compiled:
        """For a card that is at hand, with the kernels that are right and fastest on it."""
        label, device = f"{self.name} graph", self.device
        compiled = compile_ir(ir, self.target, label)
        has_card = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
        if not (
            has_card and settings.checks_kernels() and _runtime.target_for(device) == self.target
        ):
            return compiled
        symbols = self._symbols_of(compiled, self._lowered.symbols.hint)
        self.choices = choose_kernels(compiled.report, device, symbols, self._lowered.calls)
        others = [f"{n}={c.candidate.text}" for n, c in self.choices.items() if not c.is_default]
        return compile_ir(ir, self.target, label, others) if others else compiled

    def _symbols_of(self, compiled: Compiled, evaluate: Callable[[Any], int]) -> list[int]:
        """With those of the last microbatch, which is the largest."""
        symbols = list(map(evaluate, self._sources))
        if rows := self._rows_of(compiled, evaluate):
            parts: Any = self._lowered.function.attributes["lap.microbatches"]
            symbols += microbatch_symbols(rows, parts)[-1]
        return symbols + [0] * compiled.report["stage"].get("shifts", 0)

    def _rows_of(self, compiled: Compiled, evaluate: Callable[[Any], int]) -> int:
        function = self._lowered.function
        if "lap.microbatches" not in function.attributes or "batch" not in compiled.report["stage"]:
            return 0
        batch = function.arguments[compiled.report["stage"]["batch"]].value
        return evaluate(batch.shape[0])

    @property
    def traced_rows(self) -> int:
        """Those of the batch that was traced, if the module runs a microbatch of it, or else 0."""
        return self._rows_of(self._compiled, self._lowered.symbols.hint)

    def footprint(self) -> Footprint:
        """At the typical sizes. It needs no device."""
        memory = dict(self.report["memory"])
        memory["workspace"] += memory.pop("calls")
        return Footprint(**memory)

    def footprint_at(self, numbers: Sequence[Any]) -> Footprint:
        """`numbers` are as `SymbolValues.read` gives them."""
        evaluate = self._lowered.symbols.evaluator(numbers)
        binding = self.module.describe(self._symbols_of(self._compiled, evaluate))
        calls = [c for c in binding.commands if c.kind == "call"] if self.has_host_calls else []
        results = [sum(math.prod(v.sizes) * v.dtype.itemsize for v in c.outputs) for c in calls]
        *buffers, workspace = binding.bytes
        count = len(binding.inputs)
        return Footprint(buffers[:count], sum(buffers[count:]), workspace + max(results, default=0))

    def symbols_of(self, args: Sequence[Any] | None = None) -> list[int]:
        """Their values for these arguments, or else in the call that was traced. A microbatch's are
        those of the last."""
        symbols = self._lowered.symbols
        evaluate = symbols.hint if args is None else symbols.evaluator(symbols.read(args))
        return self._symbols_of(self._compiled, evaluate)

    @property
    def report(self) -> dict[str, Any]:
        return self._compiled.report

    @functools.cached_property
    def module(self) -> _runtime.Module:
        return _runtime.Module(self._compiled.module, self.device, self._compiled.module_of)

    def run(self, args: list[Any], run: Any = None, **options: Any) -> list[Any]:
        """The graph's outputs. It empties `args`. `options` are those of `Module.run`.

        `run` stands in for that method, and gets the module too.
        A group that has no communicator among them is looked up in torch.distributed.
        """
        lowered = self._lowered
        numbers = lowered.symbols.read(args)
        bound = self._bound.get(numbers) or self._bind(numbers)
        own = self._own_values(args) if self._own_count else []
        inputs, passed_on = self._pick_inputs(own + args), self._pick_passed_on(args)
        if lowered.converted:
            inputs = self._converted(inputs)
        is_plain = not (run or options or (self._is_backward and core.keeps_graph()))
        results = bound.rerun.run(inputs) if is_plain and bound.rerun else None
        if results is None:
            inputs = list(inputs)
            if is_plain and not bound.calls:
                bound.runs += 1
                if bound.runs == 2:
                    bound.rerun = self.module.make_rerun(inputs, bound.symbols, self._is_backward)
            results = self._run_module(args, own, inputs, bound, run, options)
        args.clear()
        outputs = [*self._pick_outputs([*own, *passed_on, *bound.numbers, *results])]
        if bound.changed:
            self._change(outputs, results, bound)
        return outputs

    def _own_values(self, args: list[Any]) -> list[Any]:
        """Those that the program holds, and then the outputs of its host part."""
        held = [value.draw() if isinstance(value, Drawn) else value for value in self._lowered.held]
        return held + self._host.run(list(args)) if self._host else held

    def _run_module(
        self,
        args: list[Any],
        own: list[Any],
        inputs: list[torch.Tensor],
        bound: _Bound,
        run: Any,
        options: dict[str, Any],
    ) -> list[Any]:
        module, held = self.module, len(self._lowered.held)
        passed_on = {index: args[index] for index in self._passed_on}
        slots = {"held": own[:held], "host": own[held:], "argument": passed_on}
        if module.groups:
            options["communicators"] = self._communicators(
                {**slots, "argument": args}, bound, options.get("communicators") or {}
            )
        args.clear()
        if self._is_backward:  # A forward graph's caller holds on to its inputs.
            options = {"donate": not core.keeps_graph(), "consume": True, **options}
        calls = bound.calls
        if self._call_slots:
            calls = [functools.partial(call, slots=slots) for call in calls]
        run = run or _runtime.Module.run
        results = run(module, inputs, bound.symbols, calls=calls, **options)
        if self._ends_first_step:
            self._ends_first_step = False
            _runtime.memory.return_free_pages()
        return results

    def _change(self, outputs: list[Any], results: Sequence[Any], bound: _Bound) -> None:
        """Gives the outputs the dtypes and the layouts that the graph has promised."""
        for at in bound.changed:
            layout, value = bound.layouts[at], outputs[at]
            assert layout
            if self._lowered.outputs[at].view:
                outputs[at] = _view(value, layout)
            else:
                outputs[at] = layout.arrange(from_carried(value, layout.dtype))
        if bound.runs == 1:  # The module lays out its own results in the same way at each run.
            own = set(map(id, results))
            bound.changed = [at for at in bound.changed if id(outputs[at]) not in own]

    def _communicators(
        self, slots: dict[str, Any], bound: _Bound, chosen: dict[str, Any]
    ) -> dict[str, Any]:
        makers = self._lowered.communicators.items()
        given = {name: make(slots, bound.evaluate) for name, make in makers} | chosen
        return {
            name: given[name] if name in given else self._communicator(name)
            for name in self.module.groups
        }

    def blank_outputs(self, args: Sequence[Any]) -> list[Any]:
        """The graph's outputs without running it: every element is zero."""
        evaluate = self._lowered.symbols.evaluator(self._lowered.symbols.read(args))

        def blank(output: Output, layout: Layout | None) -> Any:
            if layout:
                return layout.evaluated(evaluate).zeros()
            return args[output.slot.index] if output.slot else evaluate(output.number)

        return list(map(blank, self._lowered.outputs, self._lowered.layouts))

    def _converted(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = list(given)
        for index in self._lowered.converted:
            inputs[index] = self._convert(index, inputs[index])
        return inputs

    def _convert(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """Gives an input the device and the dtype that the module takes."""
        slot = self._lowered.inputs[index]
        if slot.kind != "held" or self._lowered.held[slot.index] is not tensor:
            return send_to(self.device, to_carried(tensor))
        if index not in self._constants:  # The copy blocks, so any stream may read it.
            self._constants[index] = to_carried(tensor).contiguous().to(self.device)
        return self._constants[index]

    def _bind(self, numbers: tuple[Any, ...]) -> _Bound:
        lowered = self._lowered
        evaluate = lowered.symbols.evaluator(numbers)
        for condition, message in lowered.checks:
            if not evaluate(condition):
                raise RuntimeError(message)
        layouts = [output.view or output.promised for output in lowered.outputs]
        bound = _Bound(
            evaluate,
            [evaluate(source) for source in self._sources],
            [call.bind(evaluate) for call in lowered.calls],
            [layout and layout.evaluated(evaluate) for layout in layouts],
            [evaluate(output.number) for output in lowered.outputs],
            changed=[at for at, layout in enumerate(layouts) if layout],
        )
        if len(self._bound) >= _MAX_SHAPES:
            self._bound.clear()
        self._bound[numbers] = bound
        return bound

    def _communicator(self, name: str) -> Any:
        return _runtime.communicator_for(core.process_group(name), self.device)


def _view(base: torch.Tensor, layout: Layout) -> torch.Tensor:
    """It shares the base's version counter, yet autograd takes it for a tensor of its own."""
    if base.dtype != layout.dtype:
        start = int(base.storage_offset()) * base.element_size() // layout.dtype.itemsize
        view = base.new_empty(0, dtype=layout.dtype)
        return view.set_(
            base.untyped_storage(), start + layout.offset, layout.shape, layout.strides
        )
    offset = base.storage_offset() + layout.offset
    return base.as_strided(layout.shape, layout.strides, offset).detach()
