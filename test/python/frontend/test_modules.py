"""A compiled module is an ordinary instance of its class, and leaves the process as it was."""

import concurrent.futures
import copy
import gc
import pickle
import threading
import weakref

import pytest
import shiplap
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import flex_attention as stock
from torch.nn.utils import parametrize


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


def runs_compiled(model, *args):
    with shiplap.record() as recording:
        result = model(*args)
    assert recording.events
    return result


def test_slices_and_new_instances_run_themselves():
    plain, x = layers(), torch.randn(3, 4)
    compiled, other = shiplap.compile(plain, strict=True), nn.Linear(4, 2)
    torch.testing.assert_close(runs_compiled(compiled, x), plain(x))
    torch.testing.assert_close(runs_compiled(compiled[:-1], x), plain[:-1](x))
    torch.testing.assert_close(runs_compiled(type(compiled)(other).forward, x), other(x))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_has_attributes_of_its_own(duplicate):
    compiled, x = shiplap.compile(nn.Dropout(1.0), strict=True), torch.ones(3, 4)
    twin = duplicate(compiled).eval()
    assert compiled.training and not runs_compiled(compiled, x).any()
    assert twin(x).all() and not runs_compiled(twin.train(), x).any()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("through", ["compiled", "plain"])
def test_a_parametrization_of_the_root(through):
    plain, x = nn.Linear(4, 4, bias=False), torch.randn(3, 4)
    compiled, before = shiplap.compile(plain, strict=True), plain(x)
    compiled(x)
    owner = compiled if through == "compiled" else plain
    parametrize.register_parametrization(owner, "weight", Doubled())
    torch.testing.assert_close(runs_compiled(compiled, x), 2 * before)
    torch.testing.assert_close(runs_compiled(shiplap.compile(compiled), x), 2 * before)
    torch.testing.assert_close(runs_compiled(copy.deepcopy(compiled), x), 2 * before)
    assert shiplap.explain(compiled, x).kernels
    parametrize.remove_parametrizations(owner, "weight", leave_parametrized=False)
    torch.testing.assert_close(runs_compiled(compiled, x), before)


def test_from_pretrained(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, use_cache=False)
    first, second = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    second.save_pretrained(tmp_path)
    loaded, ids = shiplap.compile(first).from_pretrained(tmp_path), torch.randint(9, (2, 5))
    torch.testing.assert_close(loaded(ids).logits, second(ids).logits)


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.slope = nn.Linear(4, 4), nn.Parameter(torch.ones(()))

    def forward(self, x):
        q = self.layer(x)[None, None]
        torch._dynamo.graph_break()
        return stock.flex_attention(q, q, q, lambda s, b, h, i, j: s * self.slope)


@pytest.mark.parametrize("make", [layers, Scored])
def test_a_dropped_model_is_freed(make):
    def train():
        model = shiplap.compile(make())
        model(torch.randn(3, 4)).sum().backward()
        return [weakref.ref(p.untyped_storage()) for p in model.parameters()]

    weights = [weight for _ in range(3) for weight in train()]
    gc.collect()
    assert [weight() for weight in weights] == [None] * len(weights)


class Attend(nn.Module):
    def forward(self, q):
        return F.scaled_dot_product_attention(q, q, q)


def stock_programs():
    q, graphs = torch.arange(64.0).view(1, 1, 4, 16).sin(), []
    keep = lambda graph, _: graphs.append(str(graph.graph)) or graph
    flex = lambda q: stock.flex_attention(q, q, q)
    results = [
        torch.compile(Attend(), backend="aot_eager")(q),
        flex(q.double()),
        torch.compile(flex, backend=keep, fullgraph=True)(q.double()),
    ]
    graphs.append(str(torch.export.export(Attend(), (q,)).run_decompositions().graph))
    return results, graphs, torch.backends.mha.get_fastpath_enabled(), stock.flex_attention.__code__


def test_other_threads_see_stock_pytorch():
    alone = stock_programs()
    torch.compiler.reset()
    inside, done = threading.Event(), threading.Event()
    pause = torch.compiler.disable(lambda: (inside.set(), done.wait(120)))

    def ours(q):
        q = stock.flex_attention(q, q, q)
        pause()
        return Attend()(q)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(shiplap.compile(ours, strict=True), torch.randn(1, 1, 4, 16))
        try:
            assert inside.wait(120), future.result()
            beside = stock_programs()
        finally:
            done.set()
        future.result()
    torch.testing.assert_close(beside[0], alone[0], rtol=0, atol=0)
    assert beside[1:] == alone[1:] and "shiplap" not in "".join(beside[1])


def test_stock_flex_attention_in_a_frame_that_dynamo_skips():
    @torch.compiler.disable(recursive=False)
    def attend(q):
        return stock.flex_attention(q, q, q)

    q = torch.randn(1, 1, 4, 16, requires_grad=True)
    got = torch.autograd.grad(shiplap.compile(attend)(q).sum(), q)
    torch.testing.assert_close(got, torch.autograd.grad(Attend()(q).sum(), q))
