"""What replicas run in tests. It imports little, since every replica's process imports it."""

from concurrent.futures import Future

from outrider.distributed import dp_replica
from outrider.drafters import loader


def work_without_prior(worker_group, options):
    """As the fixture `no_prior` does in the tests' own process."""
    (absent := Future()).set_result(None)
    loader.start_indexing = lambda encoder: absent
    dp_replica.run_replica(worker_group, options)
