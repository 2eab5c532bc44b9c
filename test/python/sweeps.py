"""Parameters for a sweep, of which a share runs by default and the rest with `--slow`."""

import pytest


def _marked(case, mark):
    values = case if type(case) is tuple else (case,)
    return pytest.param(*values, marks=mark)


def every(count, cases):
    """One case in `count` runs by default."""
    return [_marked(case, pytest.mark.slow if i % count else ()) for i, case in enumerate(cases)]


def on_gpus_every(count, cases):
    """All are `gpu` tests. By default all run on the CPU and on a card, and one in `count` in
    the emulator."""
    return [_marked(case, pytest.mark.gpu(slow=i % count > 0)) for i, case in enumerate(cases)]
