"""The model runner of a pipeline's last stage. While it finishes one step, the earlier stages run the next ones."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

from outrider.batch import Batch
from outrider.distributed.shard_leader import ShardLeader
from outrider.engine.model_runner import ModelOutput, ModelRunner, StepState
from outrider.interfaces import AuxHiddenStates, Model
from outrider.interrupts import held_interrupts
from outrider.kv_cache import KvCache
from outrider.ops import Ops


class _Launched(NamedTuple):
    number: int  # By which the stages know the pass.
    aux: AuxHiddenStates | None
    time: float


class PipelineRunner(ModelRunner):
    """Steps are run in the order in which they were launched, and a request is in at most one of them."""

    def __init__(
        self, model: Model, ops: Ops, cache: KvCache, max_rows: int, aux_layers: tuple[int, ...], leader: ShardLeader
    ) -> None:
        super().__init__(model, ops, cache, max_rows, aux_layers)
        self.max_in_flight = leader.rank.shard.num_stages
        self._leader, self._launched = leader, deque[_Launched]()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Ctrl-C waits for the end of the step, so that the stages and this runner agree on what is in flight."""
        with held_interrupts(), super().stepping():
            yield

    def launch(self, state: StepState) -> None:
        batch, aux = Batch.build([item.segment for item in state.work], self.cache.device), self._aux_for(state.work)
        self._launched.append(_Launched(self._leader.start(self.model, batch, self.cache, aux), aux, perf_counter()))

    def run(self, state: StepState) -> ModelOutput:
        number, aux, launched = self._launched.popleft()
        hidden, computed_seconds = self._leader.finish(number, aux)
        queued_seconds = perf_counter() - launched - computed_seconds
        return ModelOutput(self._logits(state.work, hidden), aux, queued_seconds=queued_seconds)

    def discard(self) -> None:
        while self._launched:
            self._leader.forget(self._launched.pop().number)
