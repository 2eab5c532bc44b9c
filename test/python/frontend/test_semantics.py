"""A compiled function behaves as the eager one does."""

import copy
import json
import warnings
from xml.etree import ElementTree

import pytest
import shiplap
import torch
from compare import check
from torch import nn


@pytest.mark.gpu
def test_mutated_inputs_and_aliased_outputs(device):
    def function(x, y):
        x.mul_(2)
        y[1:].add_(x.sum())
        z = x.sin()
        return x[0], z, z.t(), z.argmax(1), z.sum(), z[:0]

    ours = [torch.randn(3, 4, device=device), torch.randn(5, device=device)]
    theirs = copy.deepcopy(ours)
    got = shiplap.compile(function, strict=True)(*ours)
    torch.testing.assert_close((got, ours), (function(*theirs), theirs))
    assert got[0].data_ptr() == ours[0].data_ptr() and got[1].data_ptr() == got[2].data_ptr()


@pytest.mark.gpu
def test_buffers_are_updated(device):
    model, x = nn.BatchNorm1d(5).to(device), torch.randn(7, 5, device=device)
    reference = copy.deepcopy(model)
    compiled = shiplap.compile(model, strict=True)
    torch.testing.assert_close(compiled(x), reference(x))
    torch.testing.assert_close(compiled.state_dict(), reference.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (1, 1)])
def test_empty_and_0d_tensors(device, shape):
    x = torch.randn(shape, device=device, requires_grad=True)
    check(lambda x: (x.exp() * x.sum(), x.softmax(-1), (x > 0).sum()), x)


@pytest.mark.parametrize("index", [10, -11, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    table, indices = torch.randn(10, 4), torch.tensor([1, index])
    for function in (lambda t, i: t[i] + 1, lambda t, i: t.index_put((i,), t[:2] + 1)):
        with pytest.raises(IndexError, match="test_semantics.py"):
            shiplap.compile(function, strict=True)(table, indices)


def test_an_unused_output_adds_no_gradient():
    a, b = (torch.zeros(3, requires_grad=True) for _ in range(2))
    compiled = shiplap.compile(lambda a, b: (a.sin(), b.sqrt(), a.sqrt() + b), strict=True)
    compiled(a, b)[0].sum().backward()
    assert a.grad.tolist() == [1, 1, 1] and b.grad is None


def test_an_unused_part_of_a_concatenation_adds_zeros():
    def function(x):
        left, right = (x * 2).split([2, 3], -1)
        return left.exp(), right.sin()

    compiled, x = shiplap.compile(function, strict=True), torch.randn(4, 5, requires_grad=True)
    for used in range(2):
        gradients = [torch.autograd.grad(f(x)[used].sum(), x) for f in (compiled, function)]
        torch.testing.assert_close(*gradients)


@torch.library.custom_op("shiplap_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_custom_op_falls_back_with_one_warning():
    function, x = lambda x: cube(cube(x.sin()) + 1).cos(), torch.randn(4, 5, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(function, x, compiled=check(function, x, strict=False))
    assert sum("shiplap_test.cube" in str(warning.message) for warning in caught) == 1
    (fallback,) = shiplap.explain(function, x).fallbacks
    assert fallback.op == "shiplap_test.cube" and "test_semantics.py" in fallback.source
    with pytest.raises(RuntimeError, match="strict mode.*shiplap_test.cube"):
        shiplap.compile(function, strict=True)(x)


def test_an_unsupported_dtype_is_named():
    with pytest.raises(RuntimeError, match="unsupported dtype torch.complex64"):
        shiplap.compile(lambda x: x / x, strict=True)(torch.ones(3, dtype=torch.complex64))


def test_a_recording_and_the_profiler_name_kernels(tmp_path):
    compiled, x = shiplap.compile(lambda x: (x @ x).tanh()), torch.randn(8, 8)
    compiled(x)
    with shiplap.record() as recording, torch.profiler.profile() as profile:
        compiled(x)
    assert any("tanh" in event.name and "shiplap" in event.name for event in profile.events())
    title = '<b> & "quoted"'
    for name in ("step.json", "step.svg"):
        recording.save(tmp_path / name, title)
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    assert [event["cat"] for event in events if event["ph"] == "X"] == ["matmul", "launch"]
    assert title in "".join(ElementTree.parse(tmp_path / "step.svg").getroot().itertext())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, first: first * x,
        lambda x, first: first.expand_as(x) + first.squeeze(0),
        lambda x, first: (first @ x.mT, x.mT @ first),
        lambda x, first: x[first.argmax(2) % 2, x.argmax(2) % 2],
        lambda x, first: torch.nn.functional.scaled_dot_product_attention(
            first, x, x, first[..., :1] * first[..., 0][:, None]
        ),
    ],
)
def test_a_computed_size_of_one_broadcasts(function):
    model, compiled = lambda x: function(x, x[::4].sin()), None
    for batch in (3, 4, 2):
        compiled = check(model, torch.randn(batch, 5, 8, requires_grad=True), compiled=compiled)


def test_attention_takes_a_width_that_is_computed_from_a_batch():
    def attend(x):
        q = x[::2].permute(1, 2, 0)
        return torch.nn.functional.scaled_dot_product_attention(q, q.sin(), q.cos())

    for batch in (7, 9):
        check(attend, torch.randn(batch, 5, 8, requires_grad=True))


def test_a_strided_slice_that_turns_out_empty_has_a_gradient_of_zeros():
    function = lambda x: torch.cat(
        [x.unflatten(1, (x.shape[1] // 2, -1))[:, :, 1:-1:3], x[..., None, :].sin()[:, ::2]], 2
    )
    check(function, torch.randn(3, 6, 4, requires_grad=True))


@pytest.mark.parametrize(
    "view", [lambda x: x.unfold(1, 3, 1), lambda x: x.expand(2, 4, 6), lambda x: x[:, ::2]]
)
def test_an_output_that_overlaps_itself_keeps_its_whole_gradient(view):
    function = lambda x: view(x.sin())
    compiled = torch.compile(function, backend="shiplap", dynamic=False)
    check(function, torch.randn(4, 6, requires_grad=True), compiled=compiled)


def test_one_hot_checks_its_classes():
    compiled = shiplap.compile(lambda x: nn.functional.one_hot(x, 3), strict=True)
    assert compiled(torch.tensor([2, 0])).tolist() == [[0, 0, 1], [1, 0, 0]]
    for wrong in (-1, 3):
        with pytest.raises(IndexError):
            compiled(torch.tensor([2, wrong]))


def test_a_tensor_subclass_can_be_made_between_graphs():
    class Marker(torch.Tensor):
        pass

    size = torch.compiler.disable(lambda: len(Marker(3)))
    assert shiplap.compile(lambda x: x * 2 + size(), strict=True)(torch.ones(1)).item() == 5
    assert "__new__" not in vars(torch.Tensor)


def test_a_hook_that_comes_after_the_first_call_takes_effect():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    compiled = shiplap.compile(model, strict=True)
    plain = compiled(x)
    for module in (model[1], model):
        with module.register_forward_hook(lambda module, args, output: 2 * output):
            torch.testing.assert_close(compiled(x), 2 * plain)
        torch.testing.assert_close(compiled(x), plain)


@pytest.mark.parametrize(
    "read",
    [
        lambda z, queue: z @ queue.clone().T,
        lambda z, queue: z * (queue[2:6] * 2),
        lambda z, queue: z.sin() * queue[:1].expand(4, 5).double(),
        lambda z, queue: z @ queue.softmax(1).T,
    ],
)
@pytest.mark.parametrize("kind", ["buffer", "activation", "outside"])
def test_what_eager_does_not_save_may_be_written_before_backward(read, kind):
    def loss(z, queue):
        queue = queue + z.sum() if kind == "activation" else queue
        if kind == "outside":
            return read(z, queue).square().sum()
        torch._dynamo.graph_break()
        result = read(z, queue).square().sum()
        torch._dynamo.graph_break()
        queue[:4] = z.detach()
        return result

    z, queue, gradients = torch.randn(4, 5, requires_grad=True), torch.randn(8, 5), []
    for function in (loss, shiplap.compile(loss, strict=True)):
        result = function(z, own := queue.clone())
        own.zero_()
        gradients.append(torch.autograd.grad(result, z))
    torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("ignore:Shiplap falls back")
@pytest.mark.parametrize("writes", [False, True])
def test_parameters_that_come_to_share_memory(writes):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Parameter(torch.arange(4.0) + start) for start in (1, 2))

        def forward(self, x):
            if writes:
                with torch.no_grad():
                    self.a.mul_(0.5)
            return (x * self.a).sin() * self.b

    def overlap(model):
        memory = torch.arange(6.0)
        model.a.data, model.b.data = memory[:4], memory[2:]

    def run(prepare):
        model, seen = Pair(), []
        call = prepare(model)
        for change in (lambda _: None, overlap, lambda model: setattr(model, "b", model.a)):
            change(model), model.zero_grad()
            call(torch.ones(4)).sum().backward()
            seen.append([tensor.clone() for p in model.parameters() for tensor in (p, p.grad)])
        return seen

    torch.testing.assert_close(run(shiplap.compile), run(lambda model: model))


@pytest.mark.parametrize("written", [None, 0, 1])
def test_views_of_one_tensor_that_cross_a_graph_break(written):
    def function(x):
        parts = (x * 2).chunk(3, -1)
        torch._dynamo.graph_break()
        if written is not None:
            parts[written].add_(1)
        return parts[0] * parts[1] + parts[2]

    x = torch.randn(4, 6)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.testing.assert_close(shiplap.compile(function)(x), function(x))
    assert written is not None or not any("shares its memory" in str(w.message) for w in said)
