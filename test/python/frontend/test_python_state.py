"""Python's own generators and copies mean in compiled code what they mean outside it."""

import copy
import functools
import inspect
import itertools
import random

import numpy
import pytest
import shiplap
import torch
from torch import nn

OWN = random.Random()


def shuffled(shuffle):
    order = list(range(6))
    shuffle(order)
    return order


DRAWS = {
    "shuffle": lambda x: x[shuffled(random.shuffle)],
    "own shuffle": lambda x: x[shuffled(OWN.shuffle)],
    "numpy": lambda x: x[shuffled(numpy.random.shuffle)],
    "sample": lambda x: x[random.sample(range(6), 3)],
    "numbers": lambda x: x * random.random() + OWN.uniform(0, 1) + random.gauss(0, 1),
    "uniform": lambda x: x * random.uniform(1, 2),
    "a draw after a shuffle": lambda x: x[shuffled(random.shuffle)] * random.random(),
}


@pytest.mark.filterwarnings("ignore:Shiplap falls back")
@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_pythons_generators(name):
    def run(function):
        random.seed(0), OWN.seed(1), numpy.random.seed(2)
        return [function(torch.arange(6.0)) for _ in range(6)], random.random(), OWN.random()

    torch.testing.assert_close(run(shiplap.compile(DRAWS[name])), run(DRAWS[name]))


def test_a_generator_that_is_made_inside_needs_a_seed_to_repeat():
    for seed, count in ((None, 4), (3, 1)):
        compiled = shiplap.compile(lambda x, seed: x * random.Random(seed).random())
        assert len({compiled(torch.ones(()), seed).item() for _ in range(4)}) == count


@pytest.mark.filterwarnings("ignore:.*`counter`")
def test_a_counter_object_takes_few_compiles():
    counter, before = itertools.count(1000), shiplap.stats().compiles
    compiled = shiplap.compile(lambda x: x * next(counter))
    assert [compiled(torch.ones(())).item() for _ in range(12)] == list(range(1000, 1012))
    assert shiplap.stats().compiles - before <= 4


class Caller:
    def __init__(self, model):
        self.model = model

    def __call__(self, input):
        return nn.Linear.forward(self.model, input)


@pytest.mark.parametrize(
    "forward_of", [lambda m: m.forward, lambda m: functools.partial(nn.Linear.forward, m), Caller]
)
def test_a_copy_with_a_compiled_forward_uses_its_own_weights(forward_of):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    model.forward = shiplap.compile(forward_of(model), strict=True)
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    before, twin = model(x), copy.deepcopy(model)
    twin.weight.data.zero_()
    with shiplap.record() as recording:
        torch.testing.assert_close(twin(x), twin.bias.expand(2, 3))
    assert recording.events and torch.equal(model(x), before)
    twin(x).sum().backward()
    assert model.weight.grad is None and twin.weight.grad is not None
    twin.forward = shiplap.compile(twin.forward, strict=True)
    torch.testing.assert_close(shiplap.compile(twin, strict=True)(x), twin.bias.expand(2, 3))
