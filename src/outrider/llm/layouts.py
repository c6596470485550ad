"""The runner for a layout of processes."""

from outrider.config import EngineOptions
from outrider.llm.runner import Runner


def open_runner(options: EngineOptions) -> Runner:
    size = options.data_parallel_size * options.num_ranks
    if size > 1:
        from outrider.parallel import join_torchrun

        join_torchrun(size)
    if options.data_parallel_size > 1:
        from outrider.llm.replicas.front import Front

        return Front(options)
    return open_engine(options)


def open_engine(options: EngineOptions, sharers: int = 1) -> Runner:
    """One engine, of so many that divide this machine's memory."""
    if options.num_ranks > 1:
        from outrider.llm.shards.runner import ShardedRunner

        return ShardedRunner(options, sharers)
    return Runner(options, sharers)
