"""All that only several processes need: workers, process groups, and tensor, pipeline and data parallelism."""

from outrider.distributed.launcher import first_gpu, join_torchrun, launch
from outrider.distributed.process_group import LostRankError, ProcessGroup
from outrider.distributed.worker_group import WorkerGroup

__all__ = ["LostRankError", "ProcessGroup", "WorkerGroup", "first_gpu", "join_torchrun", "launch"]


# One engine over several processes, by tensor and pipeline parallelism.
#
# The user's process is the leader: rank 0 of the last stage. It runs the ordinary engine and decides everything.
