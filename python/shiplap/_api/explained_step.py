"""`shiplap.explain` of a training step, and its modelled time on a cluster."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from .._distributed import machine
from .._distributed.costs import Costs
from .._distributed.plan import GROUP
from .._lower.boundary import Fallback
from .._programs.compiler_process import replay_step
from .._programs.program import Program
from .._step.function import Update
from .._step.runner import ALONE, Runner
from .._step.stages import Stages
from .._step.step import TrainingStep
from .._step.variants import StepGraph
from .masks import skipped_by_masks
from .prediction import Prediction, costs_of_ring
from .pricing import Pricer
from .report import Bucket, Kernel, Report, find_whole_logits


def explain_step(step: TrainingStep, args: Any, kwargs: Any) -> Report:
    runner = step._runner
    runner.gathers.finish()
    runner.refresh()
    optimizers, peers = runner.optimizers, runner.peers
    joint, values = step._tracer.trace(args, kwargs)
    step._refuse_hooks(joint, values)
    graph = StepGraph(
        joint,
        optimizers.find(values),
        optimizers,
        None,
        runner.options.microbatches,
        runner.context,
    )
    forecast = _Forecast(runner, graph, graph.arguments(values))
    if agreed := [u for u in runner.updates.values() if u.reduces and u.used >= graph.trained]:
        update = agreed[-1]
    elif peers:
        update = forecast.plan(peers.costs(), peers.control.size, peers.control.rank)
    else:
        update = forecast.plan(ALONE, 1, 0)
    variant, peak = runner.fitter.plan(graph, update, forecast.arguments)
    programs, stages = _runs_of(variant.stages), variant.stages
    kernels: list[Kernel] = []
    buckets: list[Bucket] = []
    with torch.random.fork_rng([optimizers.device] if optimizers.device.type == "cuda" else []):
        skipped = skipped_by_masks(joint.module, forecast.arguments)
    pricers = [Pricer(each, each.symbols_of(forecast.arguments), skipped) for each in programs]
    for program, pricer in zip(programs, pricers):
        own = [Kernel._of(pricer, command) for command in program.report["commands"]]
        kernels += filter(None, own)
        for sent in program.report["buckets"] if peers else ():
            beside = list(filter(None, map(own.__getitem__, sent["overlaps"])))
            if sent["parameters"]:
                buckets.append(Bucket(sent["label"], sent["parameters"], sent["bytes"], beside))
    ir = "\n// -----\n\n".join(program.report["ir"] for program in dict.fromkeys(programs))
    main, logits = stages.main, find_whole_logits(programs)
    report = Report(
        main.target, ir, kernels, buckets, main.fallbacks, [], forecast, [], logits, peak
    )
    return dataclasses.replace(report, _call_seconds=sum(map(Pricer.price_calls, pricers)))


def _runs_of(stages: Stages) -> list[Program]:
    """Each run of a step, in order."""
    runs = [program for program, _ in stages.in_order(stages.main.traced_rows)]
    return [*runs, stages.gathers] if stages.gathers else runs


def with_update(report: Report, step: TrainingStep, obstacle: Fallback) -> Report:
    """Adds a step's update to the report of a loss that autograd differentiates."""
    runner = step._runner
    optimizers, peers = runner.optimizers, runner.peers
    trained = {i: p for i, p in enumerate(optimizers.parameters) if p.requires_grad and p.numel()}
    graph, _ = runner.graph_of_gradients(trained)
    rank, ranks = (peers.control.rank, peers.control.size) if peers else (0, 1)
    costs = (peers.costs() if peers else ALONE).attributes()
    update = runner.describe(graph.trained, not optimizers.must_be_called(), ranks, rank, costs)
    program = graph.variant(dataclasses.replace(update, reduces=not peers)).stages.main
    pricer = Pricer(program, [], {})
    kernels = (Kernel._of(pricer, command) for command in program.report["commands"])
    return dataclasses.replace(
        report,
        ir=f"{report.ir}\n// -----\n\n{program.report['ir']}",
        kernels=[*report.kernels, *filter(None, kernels)],
        # An obstacle that has a line is in the report already.
        fallbacks=report.fallbacks + [obstacle] * (not obstacle.source),
    )


@dataclasses.dataclass
class _Forecast:
    runner: Runner
    graph: StepGraph
    arguments: list[Any]
    late: dict[str, str] = dataclasses.field(default_factory=dict)

    def plan(self, costs: Costs, ranks: int, rank: int, may_reuse: bool = True) -> Update:
        used, plan = self.graph.trained, costs.attributes()
        if ranks > 1:
            costs, messages = self.graph.propose(used, costs, may_reuse)
            plan = {**costs.attributes(), "lap.messages": messages}
        return self.runner.describe(
            used, not self.runner.optimizers.must_be_called(), ranks, rank, plan
        )

    def predict(
        self, ranks: int | None, bandwidth: float | None, latency: float | None
    ) -> Prediction:
        peers = self.runner.peers
        if (ranks, bandwidth, latency) == (None, None, None) and peers:
            costs, ranks = peers.costs(machine.FOR_A_PREDICTION), peers.control.size
            share = peers.control.link_cpu_share
        else:
            costs = costs_of_ring(self.runner.optimizers.device, ranks, bandwidth, latency)
            share = 0.0
        update = self.plan(costs, ranks or 1, 0, may_reuse=False)
        variant, _ = self.runner.fitter.plan(self.graph, update, self.arguments)
        reports = [program.report for program in _runs_of(variant.stages)]
        times = replay_step([report["ir"] for report in reports], share)
        starts = [c for report in reports for c in report["commands"] if c["kind"] == "start"]
        return Prediction(times["step"], times["compute"], sum(c["group"] == GROUP for c in starts))
