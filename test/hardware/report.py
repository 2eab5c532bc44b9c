"""The results of a hardware check, which may take several runs."""

import collections
import dataclasses
import json
import sys

from bars import BARS
from shiplap._api.check.isolation import Result

COMPILING = "compiling"  # a part that only has figures, since each case is also run in another
UNFINISHED = "not run", "running"
GOOD = "passed", "unavailable"
FAILED_STATUS, UNFINISHED_STATUS = 1, 3


class Report:
    """It is written at every change, since the whole run may be stopped from outside."""

    def __init__(self, path, machine, revision, is_rehearsal):
        self.path, self.machines = path, [machine]
        self.revision, self.is_rehearsal = revision, is_rehearsal
        self.parts = collections.defaultdict(dict)

    def resume(self, path):
        earlier = json.loads(path.read_text())
        if earlier["revision"] != self.revision:
            sys.exit(f"{path} is of revision {earlier['revision']}, not {self.revision}")
        if earlier["is_rehearsal"] != self.is_rehearsal:
            sys.exit(f"{path} cannot hold both a rehearsal and a real run")
        card = self.machines[0].splitlines()[0]
        self.machines[:0] = [m for m in earlier["machines"] if not m.startswith(card)]
        for part, results in earlier["parts"].items():
            self.parts[part] = {result["name"]: Result(**result) for result in results}

    def record(self, part, *results):
        """A job that has not ended never replaces a result with as many figures."""
        for result in results:
            earlier = self.parts[part].get(result.name)
            if earlier and result.outcome in UNFINISHED and len(result.rows) <= len(earlier.rows):
                continue
            is_plain_pass = result.outcome == "passed" and not result.rows
            self.parts[part][result.name] = (
                dataclasses.replace(result, log="") if is_plain_pass else result
            )
        content = {
            "machines": self.machines,
            "revision": self.revision,
            "is_rehearsal": self.is_rehearsal,
            "bars": self._bars(),
            "parts": {p: list(map(dataclasses.asdict, r.values())) for p, r in self.parts.items()},
        }
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(content, indent=1))
        draft.replace(self.path)

    def outcome(self, part, name):
        return self.parts[part][name].outcome

    def _bars(self):
        rows = [bar.judge(self.parts[bar.part].values()) for bar in BARS if bar.part in self.parts]
        rehearsed = {"Verdict": "none: a rehearsal"} if self.is_rehearsal else {}
        return [row | rehearsed for row in rows]

    def summarise(self):
        """Prints it, and gives the exit status. What matters most comes last."""
        judged = {part: list(r.values()) for part, r in self.parts.items() if part != COMPILING}
        results = [result for results in judged.values() for result in results]
        tables = collections.defaultdict(list)
        for row in (row for result in results for row in result.rows):
            tables[tuple(row)].append(row)
        for rows in tables.values():
            _print_table(rows)
        bad = [result for result in results if result.outcome not in (*GOOD, *UNFINISHED)]
        for result in bad[:10]:
            errors = [line[:160] for line in result.log.splitlines() if "Error:" in line]
            print(f"\n{result.outcome}: {result.name}", *errors[-1:], sep="\n  ")
        print("", *self.machines, sep="\n")
        _print_table([{"Part": part, "Outcome": _tally(each)} for part, each in judged.items()])
        _print_table(self._bars())
        print(f"\nThe report is {self.path}")
        if is_unfinished := any(result.outcome in UNFINISHED for result in results):
            print("Some of it has not run. Go on with --resume.")
        return FAILED_STATUS if bad else UNFINISHED_STATUS if is_unfinished else 0


def _tally(results):
    counts = collections.Counter(result.outcome for result in results)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())


def _print_table(rows):
    if rows:
        lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
        print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")
