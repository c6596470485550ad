"""Write the samples into a new folder: `PYTHONPATH=tests python tests/samples/make.py tests/samples/v2`.

A folder of samples stands for files that users have, so it is never written again. A new format gets a new folder.
"""

import os
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from shutil import copytree, rmtree
from unittest import mock

import torch
from support.commands import outrider
from support.sample_commands import BATCH, DRAFT, EXTRACT, PHRASES, REPORTS, TRAIN
from support.tiny import make_model

from outrider.engine.engine import Engine
from outrider.jobs.train.trainer import Trainer

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
PROMPTS = [f"w{3 + index} w{20 + index} w{40 + index}" for index in range(6)]


@contextmanager
def ctrl_c(kind, nth):
    """Pressed during this step of the engine or the trainer."""
    step, counts = kind.step, iter(range(1, 10**6))

    def counting(*arguments):
        if next(counts) == nth:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    with mock.patch.object(kind, "step", counting):
        yield


def run(*arguments, status=0):
    result = outrider(*arguments)
    assert result.status == status, result.err
    return result.out


def write_samples():
    make_model(Path("model"), dtype=torch.bfloat16, num_key_value_heads=1, max_position_embeddings=1024, **SIZES)
    Path("prompts.txt").write_text("".join(f"{prompt}\n" for prompt in PROMPTS))
    run(*BATCH, "--output", "finished.jsonl")
    with ctrl_c(Engine, 20):
        run(*BATCH, "--output", "stopped.jsonl", status=130)
    run(*EXTRACT, "--output", "extraction-finished")
    with ctrl_c(Engine, 10):
        run(*EXTRACT, "--output", "extraction-stopped", status=130)
    with ctrl_c(Trainer, 30):
        run(*TRAIN, "--output", "training-stopped", "--no-speed", status=130)
    copytree("training-stopped", "head")
    run(*TRAIN, "--output", "head")
    Path("drafts.jsonl").write_text(run(*DRAFT))
    run(*PHRASES, "--output", "prior")
    for name, command in REPORTS.items():
        Path(name).write_text(run(*command))
    for folder in ("head/training", "prior/training", "prior/index"):
        rmtree(folder, ignore_errors=True)
    for pattern in ("*/README.md", "*/*.png", "*/training/lock"):
        for path in Path().glob(pattern):
            path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as os.environ["OUTRIDER_CACHE"]:
        write_samples()
