"""The actor of a batch job. Ray calls it with many small blocks at once, and their rows share one engine's batch."""

import logging
import os
import pickle
import threading
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from time import perf_counter, sleep
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]

from outrider.cluster.recipe import Recipe
from outrider.jobs.engines import Work
from outrider.llm.generation import Generation
from outrider.llm.runner import Runner

_FAREWELL_SECONDS = 2  # for the replies that tell of a broken engine to leave its process


def pack(value: object) -> pa.Table:
    """A block of one cell, so that Ray neither splits it nor converts what it holds."""
    return pa.table({"value": pa.array([pickle.dumps(value, pickle.HIGHEST_PROTOCOL)], pa.large_binary())})


def unpack(block: pa.Table) -> Any:
    [cell] = block["value"]
    return pickle.loads(cell.as_buffer())


@dataclass
class Reply:
    results: dict[int, Any] = field(default_factory=dict)
    seconds: float = 0.0  # that the block spent here
    refusal: str | None = None  # why the engine cannot start
    fault: str | None = None  # why it broke, which leaves some rows without a result


@dataclass(frozen=True)
class _Task:
    index: int
    steps: Generator[Generation, None, Any]
    result: Future[Any]


class Worker:
    def __init__(self, recipe: Recipe, work: Work[Any]) -> None:
        self._work = work
        self._waiting: SimpleQueue[_Task] = SimpleQueue()
        self._active: dict[int, tuple[_Task, Generation]] = {}
        self._ended: list[int] = []
        self._runner: Future[Runner] = Future()
        threading.Thread(target=self._run, args=(recipe,), name="outrider-engine", daemon=True).start()
        self._runner.exception()  # Ray deals out blocks once every constructor has returned

    def __call__(self, block: pa.Table) -> pa.Table:
        started, reply = perf_counter(), Reply()
        if error := self._runner.exception():  # raised in the constructor, it would come wrapped in Ray's traceback
            return pack(Reply(refusal=str(error) if isinstance(error, ValueError) else _describe(error)))
        runner = self._runner.result()
        tasks = [_Task(index, self._work.process(runner, index, row), Future()) for index, row in unpack(block).items()]
        for task in tasks:
            self._waiting.put(task)
        for task in tasks:
            if error := task.result.exception():
                reply.fault = _describe(error)
                break
            reply.results[task.index] = task.result.result()
        reply.seconds = perf_counter() - started
        return pack(reply)

    def _run(self, recipe: Recipe) -> None:
        try:
            runner = recipe.start()
        except BaseException as error:
            self._runner.set_exception(error)
            return
        self._runner.set_result(runner)
        try:
            concurrency = self._work.concurrency(runner)
            while True:
                self._step(runner, concurrency)
        except BaseException as error:
            logging.getLogger("outrider").exception("the engine has stopped")
            for task, _ in self._active.values():
                task.result.set_exception(error)
            sleep(_FAREWELL_SECONDS)
        finally:
            os._exit(1)  # Ray then starts another engine

    def _step(self, runner: Runner, concurrency: int) -> None:
        while not self._active or (len(self._active) < concurrency and not self._waiting.empty()):
            self._advance(runner, self._waiting.get())
        runner.engine.step()
        ended, self._ended[:] = dict.fromkeys(self._ended), []
        for index in ended:
            if index in self._active and self._active[index][1].finished:
                self._advance(runner, self._active.pop(index)[0])

    def _advance(self, runner: Runner, task: _Task) -> None:
        try:
            generation = next(task.steps)
            runner.submit(generation, partial(self._ended.append, task.index), perf_counter())
            self._active[task.index] = task, generation
        except StopIteration as end:
            task.result.set_result(end.value)
        except ValueError as error:
            task.result.set_result(ValueError(str(error)))
        except BaseException as error:
            task.result.set_exception(error)
            raise


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
