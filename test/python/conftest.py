import os
import runpy
import sys
from pathlib import Path

import pytest

STARTUP = Path(__file__).parent / "startup"
runpy.run_path(STARTUP / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)]))
# Each of the many processes would compile Shiplap and the tests again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A test must see a wrong kernel, not its replacement. Those of the check itself turn it on.
os.environ.setdefault("SHIPLAP_CHECK_KERNELS", "0")
# Tests run side by side, so a thread that spins takes another test's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import ranks  # noqa: E402
import torch  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if mark := item.get_closest_marker("needs_gpu"):
            item.add_marker("gpu")
            if torch.cuda.device_count() < (count := mark.kwargs.get("count", 1)):
                item.add_marker(pytest.mark.skip(f"it needs {count} GPUs"))
    is_left_out = lambda item: not all(can_run(config, mark) for mark in item.iter_markers())
    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def can_run(config, mark):
    if mark.name == "needs_gpu":
        return torch.cuda.is_available()
    if mark.name == "needs_emulator":
        return "emulated_torch" in sys.modules
    is_slow = mark.name == "slow" or (mark.kwargs.get("slow") and "emulated_torch" in sys.modules)
    return not is_slow or config.getoption("--slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: run only with --slow")
    config.addinivalue_line(
        "markers", "gpu(slow=False): runs on a GPU too; if slow, the emulator needs --slow"
    )
    config.addinivalue_line(
        "markers", "needs_gpu(count=1): a gpu test that has no form for the CPU"
    )
    config.addinivalue_line("markers", "needs_emulator: it relies on the emulator's own checks")
    config.addinivalue_line("markers", "starts_program: another process uses the GPU for it")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """One empty cache for the whole run, which its workers and the ranks of tests share."""
    with pytest.MonkeyPatch.context() as patch:
        if "SHIPLAP_CACHE_DIR" not in os.environ:
            own = tmp_path_factory.getbasetemp()
            run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
            patch.setenv("SHIPLAP_CACHE_DIR", str(run / "cache"))
        yield os.environ["SHIPLAP_CACHE_DIR"]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """A GPU for a `gpu` test, if there is one. The ranks that the test starts then get GPUs too."""
    if not (request.node.get_closest_marker("gpu") and torch.cuda.is_available()):
        yield torch.device("cpu")
        return
    monkeypatch.setattr(ranks, "use_gpus", True)
    before = ranks.gpu_uses()
    yield torch.device("cuda", 0)
    torch.cuda.synchronize()  # A fault belongs to this test.
    starts_program = request.node.get_closest_marker("starts_program")
    assert starts_program or ranks.gpu_uses() > before, "a gpu test must use the GPU"
