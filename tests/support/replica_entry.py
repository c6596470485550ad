"""What replicas run in tests. It imports little, since every replica's process imports it."""

from concurrent.futures import Future

from outrider.drafters import plan
from outrider.llm.replicas import worker


def work_without_prior(crew, assignment):
    """As the fixture `no_prior` does in the tests' own process."""
    (absent := Future()).set_result(None)
    plan.start_indexing = lambda encoder: absent
    worker.work(crew, assignment)
