"""The speeds that Shiplap aims for on a card, and whether a report's figures reach them."""

import dataclasses
from collections.abc import Sequence

import attention_gpu
import gpt2_gpu
from gpu_timing import AGREES, OURS, TIME


@dataclasses.dataclass(frozen=True)
class Bar:
    """In each case of the part whose name has one of those beginnings, `ours` must be `ratio`
    times as fast as the fastest of `peers`."""

    name: str
    ratio: float
    part: str
    beginnings: tuple[str, ...]
    ours: str
    peers: Sequence[str]

    def judge(self, results):
        """Its row of the summary."""
        cases = [result for result in results if result.name.startswith(self.beginnings)]
        ratios, wrong = {}, []
        for case in cases:
            rows = {row["System"]: row for row in case.rows if TIME in row}
            if self.ours in rows and rows[self.ours][AGREES].startswith("no"):
                wrong.append(case.name)
            elif rows.keys() >= {self.ours, *self.peers}:
                fastest = min(float(rows[peer][TIME]) for peer in self.peers)
                ratios[case.name] = fastest / float(rows[self.ours][TIME])
        reached = sum(ratio >= self.ratio for ratio in ratios.values())
        if wrong:
            verdict = f"not met: wrong results in {wrong[0]}"
        elif reached < len(ratios):
            verdict = "not met"
        else:
            verdict = (
                "not measured" if not ratios else "met so far" if reached < len(cases) else "met"
            )
        least = min(ratios, key=ratios.get, default=None)
        return {
            "Bar": f"{self.name}: {self.ratio}x",
            "Measured": f"{len(ratios)} of {len(cases)}",
            "Reach it": str(reached),
            "Least": f"{ratios[least]:.2f}x ({least})" if least else "",
            "Verdict": verdict,
        }


_INDUCTOR = list(gpt2_gpu.INDUCTOR)
BARS = [
    Bar(
        "TrainingStep over the faster Inductor", 1.15, "gpt2", ("",), gpt2_gpu.WHOLE_STEP, _INDUCTOR
    ),
    Bar("shiplap.compile over Inductor", 1.15, "gpt2", ("",), gpt2_gpu.COMPILED, _INDUCTOR[:1]),
    Bar(
        "Attention over compiled flex_attention",
        1.3,
        "attention",
        ("causal", "ALiBi", "window", "document", "softcap"),
        OURS,
        [attention_gpu.FLEX],
    ),
    Bar(
        "Causal attention over the faster SDPA",
        1.0,
        "attention",
        ("causal",),
        OURS,
        list(attention_gpu.SDPA),
    ),
]
