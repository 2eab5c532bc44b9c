"""The `gpu` tests, as jobs."""

import collections
import itertools
import json
import tempfile
from pathlib import Path

from shiplap._api.check.isolation import Job
from shiplap._api.check.jobs import UNCHECKED
from shiplap._api.tools import with_pips_cuda

COLLECTION = "collection"
PYTEST = ["-q", "--tb=short", "-p", "no:cacheprovider", "-W", "ignore"]
# These have no test for a card, and import what the bundle lacks.
PYTEST += ["--ignore=test/python/emulator", "--ignore=test/python/frontend/test_opinfo.py"]


class _Observer:
    """A pytest plugin."""

    def __init__(self):
        self.has_ranks, self.outcome = {}, "passed"

    def pytest_collection_finish(self, session):
        self.has_ranks = {item.nodeid: _has_ranks(item) for item in session.items}

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            self.outcome = "unavailable" if report.longrepr[2].endswith(" GPUs") else "skipped"


def _has_ranks(item):
    calls_ranks = {"ranks", "run"} <= set(item.function.__code__.co_names)
    return calls_ranks or bool(item.get_closest_marker("starts_program"))


def _list_tests(selection, path):
    import pytest

    observer = _Observer()
    options = ["-q", "--collect-only", "--continue-on-collection-errors", "-m", "gpu"]
    status = pytest.main([*PYTEST, *options, "-k", selection, "test/python"], [observer])
    Path(path).write_text(json.dumps(observer.has_ranks))
    return "failed" if status else "passed"


def _run_test(name):
    import pytest
    import torch

    torch.set_num_threads(1)
    observer = _Observer()
    return "failed" if pytest.main([*PYTEST, "-rs", name], [observer]) else observer.outcome


def _interleave(names):
    """One case of each test function in turn, so that a run cut short has tried them all."""
    functions = collections.defaultdict(list)
    for name in names:
        functions[name.partition("[")[0]].append(name)
    return [name for turn in itertools.zip_longest(*functions.values()) for name in turn if name]


def collect(runner, selection, limit, seconds):
    """The result of listing them, the jobs of one process, and the jobs that start more."""
    with tempfile.NamedTemporaryFile("r") as listing:
        job = Job(COLLECTION, _list_tests, (selection, listing.name), 300)
        (result,) = runner.run([job], seconds=seconds)
        has_ranks = json.loads(listing.read() or "{}")
    # Some tests start the native tools themselves, and not through a wheel's commands.
    environment = UNCHECKED | with_pips_cuda()
    jobs = [Job(n, _run_test, (n,), limit, environment=environment) for n in _interleave(has_ranks)]
    return result, *([job for job in jobs if has_ranks[job.name] == kind] for kind in (False, True))
