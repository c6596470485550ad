"""Outrider, through its public interface."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

import outrider
from outrider import LLM, SamplingParams, __version__
from outrider.jobs.bench.machine import measure_row_costs
from outrider.ops.native import core
from peers.workers.protocol import Reply, serve


class Stopwatch:
    """Times every call into the compiled module. Its own cost falls outside the calls."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, float, float]] = []
        core.Kernel.__call__ = self._timed("kernel_seconds", core.Kernel.__call__)
        core.Tape.play = self._timed("kernel_seconds", core.Tape.play)
        for owner in (core.Lookup, core.Sequence, core.Corpus):
            for name, method in list(vars(owner).items()):
                if type(method).__name__ == "nb_method" and not name.startswith("_"):
                    setattr(owner, name, self._timed("lookup_seconds", method))

    def _timed(self, kind: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = perf_counter()
            result = method(*arguments, **keywords)
            self.calls.append((kind, started, perf_counter()))
            return result

        return call

    def take(self, start: float, end: float) -> dict[str, float]:
        totals = {"kernel_seconds": 0.0, "lookup_seconds": 0.0}
        for kind, started, ended in self.calls:
            totals[kind] += max(min(ended, end) - max(started, start), 0)
        self.calls.clear()
        return totals


def _build() -> str:
    """A digest of the installed code, which changes more often than its version."""
    # In an editable install, the compiled modules are in another folder.
    files = sorted(Path(outrider.__file__).parent.rglob("*.py")) + sorted(Path(core.__file__).parent.rglob("*.so"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]


class Outrider:
    def __init__(self, model: str, threads: int, profile: bool = False, **options: Any) -> None:
        torch.set_num_threads(threads)
        self._llm = LLM(model, device="cpu", **options)
        engine = self._engine = self._llm._llm_engine.engine
        if engine.drafter is not None:
            engine.drafter.wait_until_ready()
        self.version = f"{__version__}, {engine.ops.name} kernels, build {_build()}"
        self._stopwatch = Stopwatch() if profile else None

    def generate(self, prompts: list[list[int]], max_tokens: int, exact: bool = False) -> Reply:
        params = SamplingParams(temperature=0, max_tokens=max_tokens, min_tokens=max_tokens if exact else 0)
        started = perf_counter()
        results = self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        seconds, metrics = perf_counter() - started, results[0].outputs[0].metrics
        first = started + metrics.first_token_seconds
        return {
            "answers": [result.outputs[0].token_ids for result in results],
            "seconds": seconds,
            "first_token_seconds": metrics.first_token_seconds,
            "decode_seconds": metrics.decode_seconds,
            "drafters": list(self._llm.info["drafters"]),
            "num_steps": metrics.num_steps,
            "num_draft_tokens": metrics.num_draft_tokens,
            "num_cached_tokens": results[0].num_cached_tokens,
            **(self._stopwatch.take(first, first + metrics.decode_seconds) if self._stopwatch else {}),
        }

    def row_costs(self, rows: int) -> Reply:
        """The median time of a pass of one row, that of a pass of this many, and their median ratio."""
        one, many = measure_row_costs(self._llm._llm_engine, lambda done, total: None, (1, rows))["passes"]
        return {"one_row_seconds": one["seconds"], **many}

    def score(self, tokens: list[int], count: int, path: str) -> None:
        """Save the logits after each of the last `count` tokens."""
        model: Any = self._engine.model
        logits, rows = model.logits, []

        def keeping(hidden: torch.Tensor) -> torch.Tensor:
            rows.append(logits(hidden).clone())
            return rows[-1].clone()

        model.logits = keeping
        self._llm.generate({"prompt_token_ids": tokens}, SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0))
        model.logits = logits
        assert sum(map(len, rows)) == len(tokens)
        np.save(path, torch.cat(rows)[-count:].numpy())


if __name__ == "__main__":
    serve(Outrider)
