"""One engine over several processes, by tensor and pipeline parallelism.

The user's process is the leader: rank 0 of the last stage. It runs the ordinary engine and decides everything.
"""

from outrider.config import EngineOptions
from outrider.llm.runner import Runner
from outrider.llm.shards.runner import ShardedRunner


def open_shards(options: EngineOptions, sharers: int = 1) -> Runner:
    """`sharers` engines like this one divide the machine's memory."""
    return ShardedRunner(options, sharers)
