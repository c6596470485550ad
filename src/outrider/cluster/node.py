"""How a node of the cluster starts an engine on the same model as the command checked its input with."""

import gc
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from outrider.cluster.connection import Placement
from outrider.config import EngineOptions
from outrider.jobs.manifest import describe_files
from outrider.llm.llm_engine import LLMEngine


@dataclass(frozen=True)
class NodeOptions:
    options: EngineOptions
    num_threads: int
    folder: str  # The command's working directory, for relative paths.
    files: dict[str, Any] | None = None  # digests that the node's copies must have

    @classmethod
    def of(cls, options: EngineOptions, placement: Placement) -> Self:
        device = "cuda" if placement.num_gpus else "cpu"
        return cls(replace(options, data_parallel_size=1, device=device), placement.num_cpus, os.getcwd())

    @classmethod
    def matching(cls, checker: LLMEngine, placement: Placement) -> Self:
        """Pin the revision, context length and file digests to `checker`'s, so that all nodes give the same rows."""
        options = replace(checker.options, max_model_len=checker.max_model_len, revision=checker.checkpoint.commit)
        return replace(cls.of(options, placement), files=describe_files(checker))

    def start(self) -> LLMEngine:
        """Load the engine. Call this on the thread that will step it, as OpenMP keeps a thread pool per thread."""
        with suppress(OSError):
            os.chdir(self.folder)
        torch.set_num_threads(self.num_threads)
        try:
            llm = LLMEngine(self.options)
            found = describe_files(llm)
            if changed := [name for name, digest in (self.files or {}).items() if found[name] != digest]:
                raise ValueError(f"its copy of {changed[0]} is not the command's; put the same files on every node")
            llm.load()
        except (ValueError, OSError, MemoryError) as error:
            cause = str(error) or "out of memory"
            raise ValueError(f"an engine cannot start on node {socket.gethostname()}: {cause}") from None
        gc.freeze()  # Garbage collection over the imports' objects would stall a step.
        return llm
