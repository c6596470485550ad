"""`generate --prompts`: order, refusals, interruption and resumption."""

import json
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from support.commands import outrider, press_ctrl_c, refusal, user
from support.tiny import make_model

from outrider import LLM, SamplingParams
from outrider.jobs.batch_job import Journal
from outrider.llm.llm_engine import LLMEngine

PROMPTS = [f"Question {number} is this" for number in range(12)]
# Stop tokens give the answers different lengths, so that they finish out of order.
STOPS = list(range(100, 130))
FLAGS = ("--max-tokens", 40, "--stop-token-ids", ",".join(map(str, STOPS)), "--drafter", "none")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model, drafter="none") as llm:
        params = SamplingParams(temperature=0, max_tokens=40, stop_token_ids=STOPS)
        results = llm.chat([[user(prompt)] for prompt in PROMPTS], params)
    return {index: result.outputs[0].token_ids for index, result in enumerate(results)}


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(PROMPTS))
    return path


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "out.jsonl.journal"


@pytest.fixture
def command(model, prompts, output):
    return ("generate", model, "--prompts", prompts, "--output", output, *FLAGS)


def answers(lines):
    return [(record["index"], record["token_ids"]) for record in map(json.loads, lines)]


def interrupt(command, expected):
    """Stop the run just after its shortest answers, which are not the first."""
    with pytest.MonkeyPatch.context() as patch:
        press_ctrl_c(patch, at_step=len(expected[0]) - 1)
        result = outrider(*command)
    assert result.status == 130
    return result


def test_lines_come_in_input_order(model, prompts, expected):
    status, out, err = outrider("generate", model, "--prompts", prompts, *FLAGS)
    assert status == 0 and answers(out.splitlines()) == list(expected.items())
    assert json.loads(out.splitlines()[0]).keys() >= {"index", "text", "token_ids", "finish_reason", "metrics"}
    assert err.splitlines()[1].startswith("12 answers")


def test_ctrl_c_writes_answers_that_were_waiting_their_turn(model, prompts, expected):
    kept = dict(answers(interrupt(("generate", model, "--prompts", prompts, *FLAGS), expected).out.splitlines()))
    assert kept and 0 not in kept and kept.items() <= expected.items()


def test_ctrl_c_then_resume(command, output, journal, expected):
    assert "same command resumes" in interrupt(command, expected).err
    kept = journal.read_text().splitlines()[1:]
    assert kept and not output.exists()
    status, _, err = outrider(*command, "--max-num-seqs", 3)
    lines = output.read_text().splitlines()
    assert status == 0 and f"Resuming: {len(kept)} of 12" in err
    assert answers(lines) == list(expected.items()) and set(kept) < set(lines)


def test_kill_then_resume(command, output, journal, expected):
    script = """
import os, signal, sys
from outrider.cli import main
from outrider.engine.engine import Engine
step, steps_left = Engine.step, iter(range(int(sys.argv[1])))
Engine.step = lambda engine: os.kill(os.getpid(), signal.SIGKILL) if next(steps_left, None) is None else step(engine)
main(sys.argv[2:])
"""
    done = subprocess.run([sys.executable, "-c", script, *map(str, (len(expected[0]) - 1, *command))])
    assert done.returncode == -signal.SIGKILL
    kept = journal.read_text().splitlines()[1:]
    assert kept and 0 not in dict(answers(kept))
    with journal.open("a") as file:
        file.write('{"index": 0, "text": "cut sh')
    assert outrider(*command).status == 0
    lines = output.read_text().splitlines()
    assert answers(lines) == list(expected.items()) and set(kept) < set(lines)  # the same timings, so not redone


def test_a_kill_while_finishing_loses_nothing(output, journal):
    with closing(Journal(output, {}, 2, overwrite=False)) as first:
        first.add({1: '{"index": 1}\n', 0: '{"index": 0}\n'})
        full = journal.read_bytes()
        first.finish()
    journal.write_bytes(full)
    with closing(Journal(output, {}, 2, overwrite=False)) as second:
        second.finish()
    assert output.read_text() == '{"index": 0}\n{"index": 1}\n'


def test_a_finished_run_is_not_repeated(command, output, journal, monkeypatch):
    outrider(*command)
    written = output.read_bytes()
    monkeypatch.delattr(LLMEngine, "load")
    assert outrider(*command).status == 0
    assert output.read_bytes() == written and len(journal.read_text().splitlines()) == 1


@pytest.mark.parametrize("finished", [False, True])
def test_another_run_is_never_mixed_in(command, prompts, output, journal, expected, tmp_path, finished):
    outrider(*command) if finished else interrupt(command, expected)
    before = {path: path.read_bytes() for path in tmp_path.glob("out*")}
    assert "--temperature" in refusal(*command, "--temperature", 1)
    assert "--quantization" in refusal(*command, "--quantization", "int8")
    assert "the model" in refusal("generate", make_model(tmp_path / "retrained", seed=1), *command[2:])
    prompts.write_text("Another\nfile")
    assert "the prompts" in refusal(*command)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("out*")}
    assert outrider(*command, "--overwrite").status == 0
    assert len(output.read_text().splitlines()) == 2


def test_other_files_are_left_alone(command, output, journal):
    output.write_text("mine")
    assert "--overwrite" in refusal(*command)
    assert output.read_text() == "mine" and not journal.exists()
    output.unlink()
    journal.write_text("diary")
    assert "not a journal" in refusal(*command)
    journal.write_text(json.dumps({"format": "outrider-journal", "format_version": 99, "run": {}}) + "\n{}\n")
    assert "format 99" in refusal(*command)


def test_two_runs_cannot_share_an_output(command, output):
    with closing(Journal(output, {}, 1, overwrite=False)):
        assert "another run" in refusal(*command, "--overwrite")


def test_bad_destinations(model, prompts, tmp_path):
    (tmp_path / "link").symlink_to(prompts)
    for output, named in (
        (prompts, "file of prompts"),
        (tmp_path / "link", "file of prompts"),
        (tmp_path, "folder"),
        (tmp_path / "absent" / "out.jsonl", "create it"),
    ):
        assert named in refusal("generate", model, "--prompts", prompts, "--output", output, "--overwrite")


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"prompt": "x " * 600}, []),
        ({"answer": "no prompt"}, []),
        ({"messages": [user("Hi")]}, ["--raw"]),
        ({"prompt": "Hi", "system": "One"}, ["--system", "Two"]),
    ],
)
def test_a_bad_row_is_named_before_work_starts(model, tmp_path, output, journal, row, flags):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"prompt": "Fine"}\n\n' + json.dumps(row))
    assert "line 3" in refusal("generate", model, "--prompts", path, "--output", output, *flags)
    assert not output.exists() and not journal.exists()
