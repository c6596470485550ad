"""The universal drafter as part of "auto": when it is added, which model it is, and fetching it without a wait."""

import atexit
import logging
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

import torch
from huggingface_hub import constants

from outrider.drafters.ensemble import Ensemble
from outrider.interfaces import DraftBudget, Drafter, Proposal, RequestView, StepResult
from outrider.models.loader import ModelLoader, Progress
from outrider.ops.threads import using_threads

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_BYTES = {SMALL: 500 << 20, LARGE: 1000 << 20}  # of weights, embedding and a full cache

# In the target's active weights. Below the first, the small model's passes cost about what they save.
_LEAST_WEIGHTS, _LEAST_FOR_LARGE = 0.95e9, 7e9
_DOWNLOAD = "import sys, outrider.models.hub as hub; hub.locate(sys.argv[1]).fetch(['model.safetensors'])"

_log = logging.getLogger("outrider")


def model_for(target: ModelLoader) -> str:
    return LARGE if target.num_active_parameters >= _LEAST_FOR_LARGE else SMALL


def pays_for(target: ModelLoader) -> bool:
    return target.num_active_parameters >= _LEAST_WEIGHTS


def may_download(target: ModelLoader) -> bool:
    """Someone who gave a folder or a file may not expect any use of the network."""
    return target.checkpoint.commit is not None and not constants.HF_HUB_OFFLINE


class _CancelledError(Exception):
    """The process is ending."""


class LateDrafter(Drafter):
    """Drafts with lookup while a model downloads and loads, and from then on with both.

    The download has a process of its own, which may outlive this one. A thread could not be left at exit, and a short
    command would never see it finish.
    """

    def __init__(self, lookup: Drafter, name: str, load: Callable[[Progress], Drafter]) -> None:
        self.num_top_tokens, self._current, self._loaded = lookup.num_top_tokens, lookup, lookup
        self._ending, self._loading = threading.Event(), threading.Lock()
        _log.warning("downloading %s in the background, to draft with; drafter 'lookup' declines it", name)
        load = using_threads(torch.get_num_threads())(load)  # The engine's count, which a new thread would not have.
        self._thread = threading.Thread(target=self._fetch, args=(name, load), name="outrider-drafter", daemon=True)
        self._thread.start()

    def _fetch(self, name: str, load: Callable[[Progress], Drafter]) -> None:
        def progress(done: int, total: int) -> None:
            if self._ending.is_set():
                raise _CancelledError

        try:
            none = subprocess.DEVNULL
            command = [sys.executable, "-P", "-c", _DOWNLOAD, name]
            if subprocess.run(command, stdin=none, stdout=none, stderr=none, start_new_session=True).returncode:
                raise ValueError("it could not be downloaded; drafter 'universal' would show why")
            atexit.register(self._stop)
            with self._loading:
                self._loaded = load(progress)
        except _CancelledError:
            pass
        except Exception as error:  # only speed depends on it
            _log.warning("drafting goes on without %s: %s", name, error)
        finally:
            atexit.unregister(self._stop)

    def _stop(self) -> None:
        """The interpreter must not end while a thread is in a kernel, so wait for the layer that is being packed."""
        self._ending.set()
        with self._loading:
            pass

    @property
    def has_arrived(self) -> bool:
        return isinstance(self._loaded, Ensemble)

    def propose(self, requests: Sequence[RequestView], budget: DraftBudget) -> Proposal:
        self._current = self._loaded
        return self._current.propose(requests, budget)

    def observe(self, done: StepResult) -> None:
        self._current.observe(done)

    def release(self, request: RequestView) -> None:
        self._current.release(request)

    def wait_until_ready(self) -> None:
        self._thread.join()
        self._loaded.wait_until_ready()
