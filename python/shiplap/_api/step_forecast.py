"""`shiplap.explain` of a training step, and its modelled time on a cluster."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._distributed import machine
from .._distributed.costs import Costs
from .._distributed.plan import GROUP
from .._programs.program import Program
from .._step.function import Update
from .._step.runner import ALONE, Runner
from .._step.step import TrainingStep
from .._step.variants import StepGraph
from .report import Bucket, Kernel, Report
from .wrapper_forecast import Prediction, costs_of_ring


def explain_step(step: TrainingStep, args: Any, kwargs: Any) -> Report:
    runner = step._runner
    runner.gathers.finish()
    runner.refresh()
    optimizers, peers = runner.optimizers, runner.peers
    joint, values = step._tracer.trace(args, kwargs)
    graph = StepGraph(joint, optimizers.find(values), optimizers, None, runner.options.microbatches)
    forecast = _Forecast(runner, graph)
    if agreed := [u for u in runner.updates.values() if u.reduces and u.used >= graph.trained]:
        update = agreed[-1]
    elif peers:
        costs = peers.costs().snapped_to_cache(optimizers.device)
        update = forecast.plan(costs, peers.control.size, peers.control.rank)
    else:
        update = forecast.plan(ALONE, 1, 0)
    programs, stages = forecast.programs(update), graph.variant(update).stages
    kernels: list[Kernel] = []
    buckets: list[Bucket] = []
    for program in programs:
        own = [Kernel._of(program, command) for command in program.report["commands"]]
        kernels += filter(None, own)
        for sent in program.report["buckets"] if peers else ():
            beside = list(filter(None, map(own.__getitem__, sent["overlaps"])))
            if sent["parameters"]:
                buckets.append(Bucket(sent["label"], sent["parameters"], sent["bytes"], beside))
    ir = "\n// -----\n\n".join(program.report["ir"] for program in dict.fromkeys(programs))
    return Report(stages.main.target, ir, kernels, buckets, stages.main.fallbacks, [], forecast)


@dataclasses.dataclass
class _Forecast:
    runner: Runner
    graph: StepGraph
    late: dict[str, str] = dataclasses.field(default_factory=dict)

    def plan(self, costs: Costs, ranks: int, rank: int) -> Update:
        used, plan = self.graph.trained, costs.attributes()
        if ranks > 1:
            plan["lap.messages"] = self.graph.propose(used, costs)
        return self.runner.describe(
            used, not self.runner.optimizers.must_be_called(), ranks, rank, plan
        )

    def programs(self, update: Update) -> list[Program]:
        """Each run of a step, in order."""
        stages = self.graph.variant(update).stages
        runs = [program for program, _ in stages.in_order(stages.main.traced_rows)]
        return [*runs, stages.gathers] if stages.gathers else runs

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
        return self._play(self.plan(costs, ranks or 1, 0), costs.link, share)

    def _play(self, update: Update, link: dict[str, float], cpu_share: float) -> Prediction:
        """The second of two steps, since the first leaves it gathers to wait for."""
        stages = self.graph.variant(update).stages
        last = stages.main.report
        # The report's kernels are priced for the target, and its total for this device.
        scale = last["compute"] / sum(c.get("seconds", 0) for c in last["commands"])
        now = free = compute = 0.0
        sent, arrivals, whole = 0, dict[str, float](), dict[str, float]()
        for _ in range(2):
            begin, compute, sent = now, 0.0, 0
            for program in self.programs(update):
                report, needed = program.report, dict[int, float]()
                is_late = program is stages.gathers
                for name, first in report["first_uses"].items():
                    needed[first] = max(needed.get(first, 0), whole.get(name, 0))
                for number, command in enumerate(report["commands"]):
                    now = max(now, needed.get(number, 0))
                    if command["kind"] == "start" and command["group"] == GROUP:
                        seconds = link["latency"] + command["bytes"] / link["bandwidth"]
                        is_half = command["collective"] != "all_reduce"
                        free, sent = max(free, now) + seconds / (1 + is_half), sent + 1
                        arrivals[command["name"]] = free
                    elif command["kind"] == "wait" and is_late:
                        ended = (n for n, at in report["last_uses"].items() if at >= number)
                        whole.update(dict.fromkeys(ended, arrivals[command["name"]]))
                    elif command["kind"] == "wait":
                        now = max(now, arrivals.get(command["name"], 0))
                    elif command["kind"] != "spare":
                        seconds = scale * command.get("seconds", 0) * (1 + cpu_share * (free > now))
                        now, compute = now + seconds, compute + seconds
        return Prediction(max(now - begin, compute), compute, sent)
