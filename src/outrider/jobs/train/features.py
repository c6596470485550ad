"""The target's hidden states and top logprobs for each sample, cached on disk within a budget."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.interfaces import AuxHiddenStates
from outrider.jobs.train.corpus import FORMAT_VERSION, Sample, digest
from outrider.kv_cache import KvCache
from outrider.llm.llm_engine import LLMEngine
from outrider.models.heads.head_writer import save_tensors

_ROWS = 256  # in one pass
_SPARE_BYTES = 2**30  # left on the disk for answers and training state

_log = logging.getLogger("outrider")


class Features(NamedTuple):
    states: Tensor  # [tokens - 1, taps, hidden] bfloat16, whose range holds any activation
    top_tokens: Tensor  # [labels, top_k] int32, likeliest first
    top_logprobs: Tensor  # [labels, top_k] float16

    @classmethod
    def narrowed(cls, states: Tensor, tokens: Tensor, logprobs: Tensor) -> "Features":
        return cls(states.bfloat16().cpu(), tokens.int().cpu(), logprobs.half().cpu())


class FeatureCache:
    def __init__(
        self, root: Path, llm: LLMEngine, taps: Sequence[int], top_k: int, budget: float, num_ranks: int
    ) -> None:
        """`budget` bytes cover everything under `root`. What is left of them is divided among `num_ranks` ranks."""
        self.taps, self.top_k = tuple(taps), min(top_k, llm.spec.vocab_size)
        self._llm = llm
        self._folder = root / digest(FORMAT_VERSION, self.taps, self.top_k, llm.weight_type)
        self._folder.mkdir(parents=True, exist_ok=True)
        used = sum(path.stat().st_size for path in root.glob("*/[!.]*.safetensors"))
        self._room = min(budget - used, shutil.disk_usage(root).free - _SPARE_BYTES) / num_ranks

    def get(self, sample: Sample) -> Features:
        path = self._path(sample)
        with suppress(FileNotFoundError):
            content = path.read_bytes()
            with suppress(SafetensorError, TypeError):
                if self._is_valid(stored := Features(**load(content)), sample):
                    return stored
            _log.warning("%s is damaged, so it is computed again", path)
            path.unlink(missing_ok=True)
        features = self._compute(sample)
        self.put(sample, features)
        return features

    def put(self, sample: Sample, features: Features) -> None:
        size = sum(tensor.nbytes for tensor in features) + 512  # with the header
        if size > self._room:
            return
        try:
            save_tensors(self._path(sample), features._asdict(), {"format_version": str(FORMAT_VERSION)})
            self._room -= size
        except OSError:
            _log.warning("%s takes no more features, so the rest are computed when needed", self._folder)
            self._room = 0

    def _is_valid(self, features: Features, sample: Sample) -> bool:
        """Check shapes and ranges. The files have no checksum, so only impossible values reveal damage."""
        spec, (states, tokens, logprobs) = self._llm.spec, features
        return bool(
            states.shape == (len(sample.tokens) - 1, len(self.taps), spec.hidden_size)
            and tokens.shape == logprobs.shape == (sample.num_labels, self.top_k)
            and states.sum(dtype=torch.float32).isfinite()
            and -1 <= tokens.min() <= tokens.max() < spec.vocab_size
            and logprobs.float().exp().sum(1).max() < 1.1
        )

    def _path(self, sample: Sample) -> Path:
        return self._folder / f"{digest(sample.tokens.tolist(), sample.spans)}.safetensors"

    @torch.no_grad()
    def _compute(self, sample: Sample) -> Features:
        engine, tokens = self._llm.engine, sample.tokens[:-1].tolist()
        pages = list(range(len(tokens) // PAGE_SIZE + 1))
        cache = KvCache(engine.ops, self._llm.cache_shape, len(pages))
        labelled = torch.from_numpy(sample.mask[1:]).to(cache.device)
        states, tops = torch.empty(len(tokens), len(self.taps), self._llm.spec.hidden_size, device=cache.device), []
        with torch.inference_mode():
            for start in range(0, len(tokens), _ROWS):
                rows = tokens[start : start + _ROWS]
                batch = Batch.build([Segment(Tree.chain(rows), start, pages, num_known=len(rows))], cache.device)
                hidden = engine.model.forward(batch, cache, AuxHiddenStates(self.taps, states[start:]))
                cache.settle(0, start + len(rows), [])
                if len(wanted := hidden[labelled[start : start + _ROWS]]):
                    tops.append(engine.ops.top_tokens(engine.model.logits(wanted), self.top_k))
        return Features.narrowed(states, torch.cat([t.tokens for t in tops]), torch.cat([t.logprobs for t in tops]))
