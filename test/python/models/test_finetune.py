import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


def losses(ranks, *command):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    environment = {**os.environ, "SHIPLAP_STRICT": "1"}
    output = subprocess.check_output([*torchrun, *command], env=environment)
    return [float(loss) for loss in re.findall(rb"loss (\S+)", output)]


@pytest.mark.slow
def test_distilgpt2_follows_eager_for_thirty_steps():
    command = EXAMPLES / "finetune_gpt2.py", argparse.__file__, "--dropout", "0"
    ours = losses(2, *command)
    assert len(ours) == 30 and ours == pytest.approx(losses(2, *command, "--stock"), abs=1e-3)


def test_the_long_llama_learns_alike_on_one_rank_and_on_two():
    files = EXAMPLES / "gpt.py", EXAMPLES / "pipeline.py"
    command = EXAMPLES / "long_llama.py", *files, "--length", "3000", "--steps", "3"
    shared = losses(2, *command)
    assert shared[2] < shared[0] and shared == pytest.approx(losses(1, *command), abs=1e-3)
