"""`lap.faulted` tells a run of its own faults, before the host knows of them."""

import modules
import pytest
import torch
from shiplap import _runtime
from shiplap._runtime import devices, library

GATHER = """
#same = affine_map<(i) -> (i)>
func.func @gather(%table: tensor<4xf32>, %ids: tensor<2xi64>) -> (tensor<2xf32>, tensor<1xi32>) {
  %e = tensor.empty() : tensor<2xf32>
  %picked = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]}
      ins(%ids : tensor<2xi64>) outs(%e : tensor<2xf32>) {
  ^bb0(%id: i64, %out: f32):
    %at = arith.index_cast %id : i64 to index
    %one = tensor.extract %table[%at] : tensor<4xf32>
    linalg.yield %one : f32
  } -> tensor<2xf32>
  %flag = lap.faulted : tensor<1xi32>
  return %picked, %flag : tensor<2xf32>, tensor<1xi32>
}"""
# The host gets its turn between the gather and the flag.
PAUSED = GATHER.replace("  %flag =", '  lap.call 0 "pause"() : () -> ()\n  %flag =')


def load(text, device):
    module = _runtime.Module(modules.compile_ir(text), device)
    table = torch.arange(4.0, device=device)
    good, bad = (torch.tensor([1, last], device=device) for last in (3, 4))
    return module, [table, good], [table, bad]


@pytest.mark.gpu
def test_only_the_run_that_faults_has_the_flag(device):
    module, good, bad = load(GATHER, device)
    assert module.run(good)[1].item() == 0
    with pytest.raises(IndexError):
        assert module.run(bad)[1].item() == 1
        module.run(good)
    assert module.run(good)[1].item() == 0


def test_a_cpu_can_go_on_past_faults():
    faults = []
    module, good, bad = load(PAUSED, "cpu")
    picked = module.run(bad, calls=[lambda *_: {}["missing"]], faults=faults)[0]
    assert list(map(type, faults)) == [IndexError, KeyError] and picked[0] == 1
    module, good, bad = load(GATHER, "cpu")
    for inputs, kinds in ((bad, [IndexError]), (good, [])):
        module.run(inputs, faults=(faults := []))
        assert list(map(type, faults)) == kinds


@pytest.mark.needs_gpu
def test_raising_a_fault_does_not_hide_it_from_its_own_run(device):
    module, good, bad = load(PAUSED, device)

    def raise_it(*_):
        with pytest.raises(IndexError):
            module.synchronize()

    assert module.run(bad, calls=[raise_it])[1].item() == 1
    assert module.run(good, calls=[lambda *_: None])[1].item() == 0


@pytest.mark.needs_gpu
def test_a_graph_sees_the_faults_of_modules_that_are_loaded_later(device):
    module, good, bad = load(GATHER, device)
    module.run(good)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        flag = module.run(good)[1]
    # There are more of them than the reading kernel has threads.
    others = [_runtime.Module(modules.compile_ir(GATHER), device) for _ in range(300)]
    others[-1].run(bad)
    graph.replay()
    assert flag.item() == 1

    def replay():
        stream = devices.current_stream(module.device.index)
        watch = library.load().shiplap_internal_watch_replay
        library.check(watch(module.device.index, None, b"a replay", stream))
        graph.replay()
        return flag.item()

    with pytest.raises(IndexError):
        replay()
    assert replay() == 0
