"""A warning comes once for each place in a job, with its cause, and only if it is of use."""

import warnings

import ranks
import shiplap
import torch
from torch import nn


def said_by(action):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in said if "Shiplap" in str(warning.message)]


def in_a_loop(x):
    for _ in range(2):
        x = (x.sin() + 1).clone()
        if x.sum() > 0:
            x = x.cos()
    return x


def test_a_function_that_is_not_captured_gets_one_warning_with_the_cause():
    (said,) = said_by(lambda: shiplap.compile(in_a_loop)(torch.ones(3)))
    assert "`in_a_loop`: Python branches on a tensor's value" in said


def refuses_tracing(x):
    if torch.compiler.is_compiling():
        raise ValueError("not for compilers")
    return x.sin()


def test_an_exception_during_tracing_is_quoted():
    (said,) = said_by(lambda: shiplap.compile(refuses_tracing)(torch.ones(3)))
    assert "raises an exception while it is traced" in said and "not for compilers" in said


def test_a_convolution_is_listed_but_not_warned_of():
    model, x = nn.Conv2d(2, 2, 3), torch.randn(2, 2, 5, 5)
    assert not said_by(lambda: shiplap.compile(model)(x).sum().backward())
    assert "aten.convolution" in str(shiplap.explain(model, x))


def invert(rank, size):
    return len(said_by(lambda: shiplap.compile(torch.linalg.pinv)(torch.eye(3))))


def test_one_rank_warns():
    assert sorted(ranks.run(invert, 2)) == [0, 1]


def test_a_report_fits_one_screen_and_starts_with_the_slowest():
    model = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True)
    lines = str(shiplap.explain(model, torch.randn(4, 64, 16))).splitlines()
    kernels = lines[next(at for at, line in enumerate(lines) if line.startswith("Graph")) + 2 :]
    shares = [float(word[:-1]) for line in kernels for word in line.split()[:3] if "%" in word]
    assert len(lines) <= 30 and shares[:-1] == sorted(shares[:-1], reverse=True)
    assert abs(sum(shares) - 100) < 1
