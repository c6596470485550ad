"""Runs `outrider` in this process."""

import io
import signal
import sys
from typing import NamedTuple

import pytest

from outrider.cli import commands, main
from outrider.cli.flags import Flags
from outrider.engine.engine import Engine
from outrider.jobs.train.recipe import Recipe
from outrider.llm.llm_engine import LLMEngine


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Screen(io.StringIO):
    def isatty(self):
        return True


def outrider(*arguments, stdin="", out=None):
    out, err = out or io.StringIO(), io.StringIO()
    data = stdin if isinstance(stdin, bytes) else stdin.encode()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        main([str(argument) for argument in arguments])
    return Result(ended.value.code or 0, out.getvalue(), err.getvalue())


def refusal(*arguments, **streams):
    """The message of a command that must be refused before any weights load."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LLMEngine, "load", lambda *_: pytest.fail("the weights were loaded"))
        status, out, err = outrider(*arguments, **streams)
    assert (status, out) == (2, "")
    return err


def press_ctrl_c(monkeypatch, *, at_step):
    step, steps = Engine.step, []

    def counting(engine):
        steps.append(None)
        if len(steps) == at_step:
            signal.raise_signal(signal.SIGINT)
        return step(engine)

    monkeypatch.setattr(Engine, "step", counting)


def stream_instead(monkeypatch, pieces):
    stream = LLMEngine.stream
    monkeypatch.setattr(LLMEngine, "stream", lambda llm, generation: (pieces for _ in stream(llm, generation)))


def user(text):
    return {"role": "user", "content": text}


def parse_outrider(arguments):
    """Check a command's flags and the values of its options, and start nothing."""
    given = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(commands._Command, "invoke", lambda self, context: given.update(context.params))
        status, _, err = outrider(*arguments)
    assert status == 0, err
    given = {name: value for name, value in given.items() if value is not None and value not in ((), [])}
    Recipe.from_json(given.get("recipe", "{}"))
    if "extract_hidden_states" in given.get("speculative_config", ""):
        del given["speculative_config"]  # `serve` reads it, and the engine does not
    return Flags(given).engine_options(given.get("model", "MODEL"))
