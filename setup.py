"""Builds the native part with CMake, and puts it in the package as `_native`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent.resolve()
# The tests name their own build here, whose compiler is not optimised.
BUILD = ROOT / os.environ.get("SHIPLAP_BUILD_DIR", "build-wheel")
LLVM = Path(os.environ.get("SHIPLAP_LLVM_ROOT", "/usr/lib/llvm-22"))
SYSTEM = Path("/usr/lib/x86_64-linux-gnu")
# The matmul library and what it links, with the Debian packages that hold their licences.
BUNDLED = {"libdnnl.so.2": "libdnnl2", "libOpenCL.so.1": "ocl-icd-libopencl1"}


def listed(name: str) -> list[str]:
    return (ROOT / "scripts" / name).read_text().split()


def cuda_includes() -> list[Path]:
    """A toolkit's headers, or else those from NVIDIA's packages; none if neither is there."""
    toolkits = [ROOT / ".venv/cuda", Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    choices = [[toolkit / "include"] for toolkit in toolkits]
    choices += [[Path(p, "nvidia", name, "include") for name in ("cu13", "nccl")] for p in sys.path]
    headers = "cuda.h", "cublasLt.h", "nccl.h", "nvtx3/nvToolsExt.h", "crt/host_defines.h"
    has_all = lambda folders: all(any((f / h).exists() for f in folders) for h in headers)
    return next(filter(has_all, choices), [])


def check_system() -> None:
    def is_installed(package: str) -> bool:
        query = ["dpkg-query", "-W", "-f", "${db:Status-Status}", package]
        return subprocess.run(query, capture_output=True, text=True).stdout == "installed"

    if not shutil.which("dpkg-query"):
        sys.exit(f"Shiplap builds on Debian 12, with: {' '.join(listed('build-packages.txt'))}")
    if missing := [name for name in listed("build-packages.txt") if not is_installed(name)]:
        sys.exit(f"Shiplap's build lacks system packages. Run: apt-get install {' '.join(missing)}")


class BuildNative(build_py):
    def run(self) -> None:
        check_system()
        shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()
        if not (BUILD / "build.ninja").exists():
            settings = {
                "CMAKE_C_COMPILER": LLVM / "bin/clang",
                "CMAKE_CXX_COMPILER": LLVM / "bin/clang++",
                "CMAKE_EXE_LINKER_FLAGS": "-fuse-ld=lld",
                "CMAKE_SHARED_LINKER_FLAGS": "-fuse-ld=lld",
                "SHIPLAP_BUILD_TESTS": "OFF",
                "SHIPLAP_CUDA_INCLUDE_DIRS": ";".join(map(str, cuda_includes())),
                "SHIPLAP_LLVM_ROOT": LLVM,
                "SHIPLAP_OPTIMIZE_COMPILER": "ON",
            }
            options = [f"-D{name}={value}" for name, value in settings.items()]
            subprocess.run(["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *options], check=True)
        subprocess.run(["cmake", "--build", BUILD, "-j", str(os.cpu_count())], check=True)
        native = Path(self.build_lib, "shiplap", "_native")
        subprocess.run(["cmake", "--install", BUILD, "--strip", "--prefix", native], check=True)
        # A wheel holds no links, and a copy would double its size.
        opt = native / "bin/shiplap-opt"
        opt.unlink()
        opt.write_text('#!/bin/bash\nexec -a shiplap-opt "${0%/*}/shiplap-compile" "$@"\n')
        opt.chmod(0o755)
        (native / "licenses").mkdir()
        for library in BUNDLED:
            shutil.copy(SYSTEM / library, native / "lib")
        for package in (
            *BUNDLED.values(),
            "libmlir-22-dev",
            "libflatbuffers-dev",
            "libzstd-dev",
            "nlohmann-json3-dev",
        ):
            shutil.copy(f"/usr/share/doc/{package}/copyright", native / "licenses" / package)
        subprocess.run([sys.executable, ROOT / "scripts/check-portable", native], check=True)


class AnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", "manylinux_2_34_x86_64"


class Native(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    cmdclass={"build_py": BuildNative, "bdist_wheel": AnyPython},
    distclass=Native,
    options={"build": {"build_base": "build/python"}},
    setup_requires=[] if cuda_includes() else listed("cuda-headers.txt"),
)
