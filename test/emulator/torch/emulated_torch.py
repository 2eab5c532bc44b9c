"""Makes `import torch` give a PyTorch whose GPUs are the emulator's."""

import ctypes
import fcntl
import importlib.machinery
import os
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
BUILD = SOURCES.parents[2] / "build" / "emulator"


class Finder:
    def find_spec(self, name, path, target=None):
        spec = name == "torch" and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        # Loaded first, its functions hide those of CUDA's runtime and of NCCL.
        ctypes.CDLL(BUILD / "libshiplap-emulator.so", ctypes.RTLD_GLOBAL)
        super().exec_module(module)
        _install(module)


def _install(torch):
    if not torch.version.cuda:
        raise ImportError(f"the emulator needs PyTorch built for CUDA, not {torch.__version__}")
    native = ctypes.CDLL(_library_for(torch))
    native.shiplapRegisterCpuKernels()
    torch.cuda._lazy_call(native.shiplapWatchCachingAllocator)
    # Their kernels are machine code, and a CPU has none like them.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)

    import fused_attention_ops
    import gpu_only_ops

    fused_attention_ops.register()
    gpu_only_ops.register()


def _library_for(torch):
    """Builds it if need be. A bundle has no sources, and only the builds that were packed."""
    folder = BUILD / f"torch-{torch.__version__.partition('+')[0]}"
    library = folder / "libshiplap-emulated-torch.so"
    if not (SOURCES / "CMakeLists.txt").exists():
        if not library.exists():
            raise ImportError(
                f"this copy of the emulator is not built for torch {torch.__version__}"
            )
        return library
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "build.ninja").exists():
            print(f"on-emulator: building for torch {torch.__version__}", file=sys.stderr)
            llvm = os.environ.get("SHIPLAP_LLVM_ROOT", "/usr/lib/llvm-22")
            settings = (
                f"-DTORCH_FOLDER={torch.__path__[0]}",
                f"-DCMAKE_CXX_COMPILER={llvm}/bin/clang++",
            )
            _run("cmake", "-S", SOURCES, "-B", folder, "-G", "Ninja", *settings)
        _run("ninja", "-C", folder)
    return library


def _run(*command):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise ImportError(f"the emulator's kernels for PyTorch did not build:\n{result.stdout}")
