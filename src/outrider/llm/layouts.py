"""The runner for a layout of processes."""

from outrider.config import EngineOptions
from outrider.llm.runner import Runner


def open_runner(options: EngineOptions) -> Runner:
    if options.data_parallel_size > 1:
        from outrider.llm.replicas import open_replicas

        return open_replicas(options)
    if options.tensor_parallel_size * options.pipeline_parallel_size > 1:
        from outrider.llm.shards import open_shards

        return open_shards(options)
    return Runner(options)
