"""`shiplap.explain` of a training step, and its modelled time on a cluster."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._distributed import machine
from .._distributed.costs import Costs
from .._distributed.plan import GROUP
from .._step import microbatches
from .._step.collectives import gather_label
from .._step.exchange import Exchange
from .._step.shares import Shares
from .._step.step import TrainingStep
from .._step.variants import ALONE, StepGraph, Variant
from .report import Bucket, Kernel, Report
from .wrapper_forecast import Prediction, costs_of_ring


def explain_step(step: TrainingStep, args: Any, kwargs: Any) -> Report:
    step._refresh()
    optimizers, peers = step._optimizers, step._peers
    parts = list(microbatches.split((args, kwargs), step._options.microbatches))
    joint, values = step._tracer.trace(*parts[-1][1])
    forecast = _Forecast(
        step, StepGraph(joint, optimizers.find(values), optimizers, None), len(parts)
    )
    agreed = [e for e, _, _ in step._exchanges.values() if e.used >= forecast.graph.trained]  # type: ignore[operator]
    if agreed:
        exchange = agreed[-1]
    elif peers:
        exchange = forecast.plan(
            peers.costs().snapped_to_cache(optimizers.device), optimizers.shares
        )
    else:
        exchange = step._options.exchange(forecast.graph.trained, ALONE, {}, optimizers.names, None)
    variants = forecast.variants(exchange)
    kernels: list[Kernel] = []
    spans: dict[str, list[int]] = {}
    for variant in variants:
        for command in variant.program.report["commands"]:
            if kernel := Kernel._of(variant.program, command):
                kernels.append(kernel)
            elif command["kind"] in ("start", "wait"):
                spans.setdefault(command["name"], []).append(len(kernels))
    report = variants[-1].program.report
    sent = [(b["label"], b["parameters"], b["bytes"]) for b in report["buckets"] if b["parameters"]]
    if exchange.shares is not None:
        gathers = [transfer for listed in exchange.gathers.values() for transfer in listed]
        groups = [(t.label, t.members) for t in exchange.transfers] + _gathers(exchange, gathers)
        parameters, names = optimizers.parameters, optimizers.names
        sent = [(n, [names[i] for i in m], sum(parameters[i].nbytes for i in m)) for n, m in groups]
    buckets = [Bucket(*b, kernels[slice(*spans.get(b[0], [0]))]) for b in sent] if peers else []
    programs = list(dict.fromkeys(variant.program for variant in variants))
    ir = "\n// -----\n\n".join(program.report["ir"] for program in programs)
    return Report(report["target"], ir, kernels, buckets, programs[-1].fallbacks, [], forecast)


def _gathers(exchange: Exchange, transfers: Any) -> list[tuple[str, tuple[int, ...]]]:
    """The label and the parameters of each collective."""
    return [
        (gather_label(exchange, transfer, members[0]), members)
        for transfer in transfers
        for members in (
            [(i,) for i in transfer.members] if transfer.is_owned else [transfer.members]
        )
    ]


@dataclasses.dataclass
class _Forecast:
    step: TrainingStep
    graph: StepGraph
    microbatches: int
    late: dict[str, str] = dataclasses.field(default_factory=dict)

    def plan(self, costs: Costs, shares: Shares | None) -> Exchange:
        costs, used = costs if shares is None else costs.halved(), self.graph.trained
        plan, names = self.graph.propose(used, costs), self.step._optimizers.names
        return self.step._options.exchange(used, costs, plan, names, shares)

    def variants(self, exchange: Exchange) -> list[Variant]:
        earlier = [self.graph.variant(None) for _ in range(self.microbatches - 1)]
        return [
            *earlier,
            self.graph.variant(exchange, self.graph.trained if earlier else frozenset()),
        ]

    def predict(
        self, ranks: int | None, bandwidth: float | None, latency: float | None
    ) -> Prediction:
        optimizers, peers = self.step._optimizers, self.step._peers
        if (ranks, bandwidth, latency) == (None, None, None) and peers:
            costs, ranks = peers.costs(machine.FOR_A_PREDICTION), peers.control.size
            share = peers.control.link_cpu_share
        else:
            costs, share = costs_of_ring(optimizers.device, ranks, bandwidth, latency), 0.0
        shares = None
        if self.step._options.shard:
            shares = Shares(0, ranks or 1)
            shares.add(optimizers.to_share())
        return self._play(self.plan(costs, shares), share)

    def _play(self, exchange: Exchange, cpu_share: float) -> Prediction:
        """The second of two steps, since the first leaves it gathers to wait for."""
        assert exchange.costs
        variants, link = self.variants(exchange), exchange.costs.link
        last = variants[-1].program.report
        # The report's kernels are priced for the target, and its total for this device.
        scale = last["compute"] / sum(c.get("seconds", 0) for c in last["commands"])
        late = _gathers(exchange, exchange.gathers[None]) if exchange.overlaps else []
        now = free = compute = 0.0
        sent, arrivals = 0, dict[Any, float]()

        def send(size: int) -> float:
            nonlocal free, sent
            free, sent = max(free, now) + link["latency"] + size / link["bandwidth"], sent + 1
            return free

        for _ in range(2):
            begin, compute, sent = now, 0.0, 0
            for variant in variants:
                report, needed = variant.program.report, dict[int, float]()
                for i, position in variant.ports.items():
                    first = report["first_uses"].get(variant.names[position], 0)
                    needed[first] = max(needed.get(first, 0), arrivals.get(i, 0))
                for number, command in enumerate(report["commands"]):
                    now = max(now, needed.get(number, 0))
                    if command["kind"] == "start" and command["group"] == GROUP:
                        arrivals[command["name"]] = send(command["bytes"])
                    elif command["kind"] == "wait":
                        now = max(now, arrivals.get(command["name"], 0))
                    elif command["kind"] != "spare":
                        seconds = scale * command.get("seconds", 0) * (1 + cpu_share * (free > now))
                        now, compute = now + seconds, compute + seconds
            for _, members in late:
                size = sum(self.step._optimizers.parameters[i].nbytes for i in members)
                arrivals.update(dict.fromkeys(members, send(size)))
        return Prediction(max(now - begin, compute), compute, sent)
