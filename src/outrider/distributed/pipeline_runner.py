"""The engine of a pipeline's last stage. While it finishes one pass, earlier stages run the next ones."""

from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from outrider.batch import Batch
from outrider.engine.engine import Engine, StepState
from outrider.engine.planner import Planner
from outrider.engine.request import Request
from outrider.engine.scheduler import Scheduler
from outrider.interfaces import AuxHiddenStates, Drafter, Model
from outrider.interrupts import held_interrupts
from outrider.kv_cache import KvCache
from outrider.ops import Ops
from outrider.ops.devices import using


class Stages(Protocol):
    def start(self, model: Model, batch: Batch, cache: KvCache, taps: AuxHiddenStates | None) -> int:
        """Send a pass into the first stage, and return its number."""

    def finish(self, number: int, taps: AuxHiddenStates | None) -> tuple[Tensor, float]:
        """Run the last stage. Returns the states for `logits`, and the seconds that all stages computed for."""

    def forget(self, number: int) -> None:
        """Never run the last stage."""


class _Flight(NamedTuple):
    one: StepState
    number: int
    planner: Planner
    seconds: float  # that choosing and sending its rows took


class PipelineEngine(Engine):
    """A request is in at most one pass at a time, and passes end in the order in which they began.

    A planner remembers what it bought until it is charged, so each pass in flight has its own.
    """

    def __init__(
        self,
        model: Model,
        ops: Ops,
        cache: KvCache,
        scheduler: Scheduler,
        drafter: Drafter | None,
        planners: Sequence[Planner],
        stages: Stages,
    ) -> None:
        super().__init__(model, ops, cache, scheduler, drafter, planners[0])
        self._stages, self._planners = stages, planners
        self._flights = deque[_Flight]()
        self._busy = set[Request]()
        scheduler.busy, scheduler.num_lanes = self._busy, len(planners)

    def abort(self, request: Request) -> None:
        """Its pages stay its own until the pass that writes them has ended, in which others may gain tokens."""
        with held_interrupts(), using(self.ops.device), torch.inference_mode():
            try:
                while request in self._busy:
                    self._land()
            except ChildProcessError:  # the next step tells of it
                self._recover()
            except BaseException:
                self._recover()
                raise
            finally:
                super().abort(request)

    def step(self) -> None:
        with held_interrupts():  # so that no pass is lost between the stages' books and ours
            super().step()

    def _step(self) -> None:
        while self._has_room() and self._take_off():
            pass
        if self._flights:
            self._land()

    def _has_room(self) -> bool:
        return not self._flights or (len(self._flights) < len(self._planners) and not self.scheduler.must_preempt())

    def _take_off(self) -> bool:
        flying = [flight.planner for flight in self._flights]
        self.planner = next(planner for planner in self._planners if planner not in flying)
        if (one := self._begin()) is None:
            return False
        number = self._stages.start(self.model, one.batch, self.cache, one.taps)
        self._flights.append(_Flight(one, number, self.planner, perf_counter() - one.started))
        self._busy.update(item.request for item in one.work)
        return True

    def _land(self) -> None:
        one, number, self.planner, seconds = self._flights.popleft()
        self._busy.difference_update(item.request for item in one.work)
        hidden, computed = self._stages.finish(number, one.taps)
        one.started = perf_counter() - seconds - computed  # waiting behind other passes is no cost of these rows
        self._finish(one, hidden)

    def _recover(self) -> None:
        self._busy.clear()
        while self._flights:
            self._stages.forget(self._flights.pop().number)
        super()._recover()
