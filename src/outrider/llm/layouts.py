"""The runner for a layout of processes."""

from outrider.config import EngineOptions
from outrider.llm.budget import MemoryBudget, plan_memory
from outrider.llm.runner import Runner


def open_runner(options: EngineOptions) -> Runner:
    size = options.data_parallel_size * options.num_ranks
    if size > 1:
        from outrider.parallel import join_torchrun

        join_torchrun(size)
    if options.data_parallel_size > 1:
        from outrider.llm.replicas import open_replicas

        return open_replicas(options)
    return open_engine(options)


def open_engine(options: EngineOptions, sharers: int = 1) -> Runner:
    """One engine, of so many that divide this machine's memory."""
    if options.num_ranks > 1:
        from outrider.llm.shards import open_shards

        return open_shards(options, sharers=sharers)
    return Runner(options) if sharers == 1 else _Sharer(options, sharers)


def failure_of(runner: Runner) -> str | None:
    """Why its worker processes have stopped, if it has any. Any thread may ask."""
    return runner.failure() if hasattr(runner, "failure") else None


class _Sharer(Runner):
    def __init__(self, options: EngineOptions, sharers: int) -> None:
        self._sharers = sharers
        super().__init__(options)

    def _plan_memory(self) -> MemoryBudget:
        return plan_memory(self.options, self._memory_needs(), self.device, self._sharers)
