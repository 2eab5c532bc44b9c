"""The commands that a wheel installs. Each becomes the native tool of its name."""

import importlib.util
import os
import sys
from pathlib import Path


def with_pips_cuda() -> dict[str, str]:
    """The variable with which a program also finds the cuBLASLt and NCCL that came with PyTorch."""
    spec = importlib.util.find_spec("nvidia")
    homes = spec.submodule_search_locations or [] if spec else []
    folders = [str(folder) for home in homes for folder in sorted(Path(home).glob("*/lib"))]
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    return {"LD_LIBRARY_PATH": path}


def main() -> None:
    tool = Path(__file__).parents[1] / "_native" / "bin" / Path(sys.argv[0]).name
    os.execve(tool, [str(tool), *sys.argv[1:]], os.environ | with_pips_cuda())
