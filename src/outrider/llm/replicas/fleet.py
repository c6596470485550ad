"""Starting and ending the replicas' processes."""

import os
import threading
from functools import partial
from time import monotonic

import torch

from outrider.config import EngineOptions
from outrider.llm.replicas.dispatch import Dispatcher
from outrider.llm.replicas.link import Neighbour, Peer, Rank
from outrider.llm.replicas.worker import Assignment, Replica, work
from outrider.parallel import first_gpu, launch, torchrun

_FAREWELL_SECONDS = 10


class Fleet:
    """Launches the replicas when it is made, and does not wait for them."""

    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        count, size = options.data_parallel_size, options.num_ranks
        # torchrun has no rank to spare for the front, which then shares rank 0 with the first replica.
        self._is_apart = torchrun.joined() is None
        gpu = first_gpu(options.device, device, count * size) if device.type == "cuda" else None
        self._assignment = Assignment(options, gpu, int(self._is_apart))
        threads = max(torch.get_num_threads() // count, 1)
        self.crew = launch(work, self._assignment, count + self._is_apart, stride=size, threads=threads)
        self._owner = os.getpid()
        self._dispatcher: Dispatcher | None = None
        self._threads: list[threading.Thread] = []

    def connect(self) -> Dispatcher:
        self.crew.connect()
        peers: list[Peer] = [Rank(self.crew.world, rank) for rank in range(1, self.crew.size)]
        if not self._is_apart:
            peers.insert(0, own := Neighbour())
            serve = partial(Replica(Neighbour(own)).serve, partial(self._assignment.open, 0))
            self._threads.append(thread := threading.Thread(target=serve, name="outrider-replica", daemon=True))
            thread.start()
        self._dispatcher = Dispatcher(peers, self.close)
        self._threads += [thread for link in self._dispatcher.links for thread in link.threads]
        return self._dispatcher

    def close(self) -> None:
        if os.getpid() != self._owner:  # a fork
            return
        if self._dispatcher is not None:
            self._dispatcher.close()
        if self._is_apart:
            self.crew.close()
        # A thread that comes back from torch while the interpreter ends would abort the process.
        deadline = monotonic() + _FAREWELL_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - monotonic(), 0))
        self.crew.close()
