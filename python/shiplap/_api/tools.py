"""The commands that a wheel installs. Each becomes the native tool of its name."""

import os
import sys
from pathlib import Path


def main() -> None:
    tool = Path(__file__).parents[1] / "_native" / "bin" / Path(sys.argv[0]).name
    os.execv(tool, [str(tool), *sys.argv[1:]])
