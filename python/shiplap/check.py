"""Checks Shiplap's kernels on this machine, and prints a report to attach to a bug.

Run it as `python -m shiplap.check`. It has nothing to import.
"""

from __future__ import annotations

import argparse as _argparse
import os as _os
import sys as _sys
import tempfile as _tempfile

from ._api.check import isolation as _isolation
from ._api.check import jobs as _jobs

__all__: list[str] = []


def _main() -> None:
    parser = _argparse.ArgumentParser("python -m shiplap.check", description=__doc__.split("\n")[0])
    parser.add_argument(
        "--device", default="", help="cpu, cuda or cuda:N (the GPU if there is one)"
    )
    device = parser.parse_args().device
    runner = _isolation.Runner.that_passes(_jobs.describe_machine, device)
    print(runner.first.log.strip(), flush=True)
    if runner.first.outcome != "passed":
        _sys.exit(f"shiplap.check: cannot use the device {device or 'of this machine'}")

    print("\n| Case | Error | Allowed | Outcome |\n|---|---|---|---|", flush=True)

    def show(result: _isolation.Result) -> None:
        row = result.rows[0] if result.rows else {}
        figures = (row.get(heading, "") for heading in ("Error", "Allowed"))
        print("|", " | ".join([result.name, *figures, result.outcome]), "|", flush=True)

    workers, gib = min(4, len(_os.sched_getaffinity(0))), _jobs.usable_gib(runner.first.log)
    results = runner.run(_jobs.comparisons(device), workers=workers, gib=gib, on_result=show)
    results += runner.run([_jobs.timing(device)])
    print("", *_isolation.table_lines(results[-1].log), sep="\n")
    bad = [result for result in results if result.outcome != "passed"]
    for result in bad:
        print(f"\n{result.name}: {result.outcome}\n{result.log.strip()}")
    print(f"\n{len(results) - len(bad)} of {len(results)} passed.")
    _sys.exit(bool(bad))


if __name__ == "__main__":
    # An empty cache, so that the compiler is checked too.
    with _tempfile.TemporaryDirectory(prefix="shiplap-check-") as _cache:
        _os.environ["SHIPLAP_CACHE_DIR"] = _cache
        _main()
