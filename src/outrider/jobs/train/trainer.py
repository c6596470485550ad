"""Steps, held-out acceptance, and the state from which a run resumes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from outrider.jobs.train.corpus import Corpus, in_groups
from outrider.jobs.train.features import FeatureCache
from outrider.jobs.train.optimizer import Optimizer
from outrider.jobs.train.ranks import Ranks
from outrider.jobs.train.recipe import Recipe
from outrider.jobs.train.store import FORMAT_VERSION, Sample, check_version, digest
from outrider.jobs.train.student import Student
from outrider.jobs.train.unroll import Pack, row_losses, unroll
from outrider.models.heads.saving import save_tensors

CHAIN = 4  # the drafts a step for which acceptance is reported

_WARM_UP_STEPS = 10
_MOST_SKIPPED = 10  # and a half of all steps
_DECAY_SHARE = 0.7  # of the run, at its end
_PASS_TOKENS = {"cpu": 2048, "cuda": 16384}


@dataclass
class Progress:
    steps: int = 0
    cursor: int = 0  # samples taken
    tokens: int = 0  # labels learned, counted again in each epoch
    seconds: float = 0.0
    skipped_steps: int = 0  # whose gradients were not finite
    curve: list[dict[str, Any]] = field(default_factory=list)


class Trainer:
    def __init__(
        self, student: Student, corpus: Corpus, features: FeatureCache, recipe: Recipe, ranks: Ranks, seed: int
    ) -> None:
        self.student, self.progress = student, Progress()
        self._corpus, self._features, self._recipe, self._ranks, self._seed = corpus, features, recipe, ranks, seed
        self._optimizer = Optimizer(student.parameters, recipe)

    def step(self, fraction: float) -> None:
        """One update, with this much of the budget spent."""
        progress, recipe, parameters = self.progress, self._recipe, self.student.parameters
        assert recipe.batch_tokens is not None and recipe.learning_rate is not None
        samples = self._corpus.batch(progress.cursor, recipe.batch_tokens)
        num_labels = sum(sample.num_labels for sample in samples)
        for group in self._own_groups(samples):
            pack = self._pack(group)
            levels = enumerate(unroll(self.student, pack, recipe.depth, self._follows(group)))
            losses = [recipe.depth_decay**i * row_losses(self.student, pack, one, recipe).sum() for i, one in levels]
            (torch.stack(losses).sum() / num_labels).backward()
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters.values()]
        flat = self._ranks.total(torch.cat([part.flatten() for part in parts]))
        for weight in parameters.values():
            weight.grad = None
        progress.steps += 1
        progress.cursor += len(samples)
        progress.tokens += num_labels
        if not (size := flat.norm()).isfinite():
            progress.skipped_steps += 1
            if progress.skipped_steps > max(_MOST_SKIPPED, progress.steps // 2):
                raise ValueError(
                    f"{progress.skipped_steps} of {progress.steps} steps had gradients that were not finite; "
                    "lower learning_rate in --recipe, or use --dtype float32, and add --restart"
                )
            return
        pieces = flat.div_(size.clamp_min(1)).split([part.numel() for part in parts])
        gradients = {name: piece.view_as(parameters[name]) for name, piece in zip(parameters, pieces, strict=True)}
        rate = recipe.learning_rate * min(progress.steps / _WARM_UP_STEPS, 1) * min((1 - fraction) / _DECAY_SHARE, 1)
        self._optimizer.step(gradients, rate, progress.steps - progress.skipped_steps)

    @torch.no_grad()
    def evaluate(self, samples: Sequence[Sample]) -> dict[str, float]:
        """How often the first draft is the target's likeliest token, and the tokens a step that a chain would give."""
        counts = torch.zeros(4, dtype=torch.int64)
        for group in self._own_groups(samples):
            pack = self._pack(group)
            runs = torch.zeros_like(pack.tokens)
            for level in unroll(self.student, pack, CHAIN):
                runs[level.places] += level.hits
            for sample, own in zip(group, runs.cpu().split([len(one.tokens) for one in group]), strict=True):
                counts += torch.tensor([int((own > 0).sum()), sample.num_labels, *_walk(sample, own.tolist())])
        hits, labels, tokens, steps = self._ranks.total(counts).tolist()
        return {"first_draft": hits / labels, "tokens_per_step": tokens / steps if steps else 1.0}

    def save(self, path: Path) -> None:
        metadata = {"format_version": str(FORMAT_VERSION), "progress": json.dumps(asdict(self.progress))}
        # The LM head's rows belong to these ids, and a template that holds today's date could choose others tomorrow.
        if (token_ids := self.student.token_ids) is not None:
            metadata["token_ids"] = json.dumps(token_ids.tolist())
        save_tensors(path, self.student.weights | self._optimizer.state, metadata)

    @torch.no_grad()
    def restore(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as saved:
                metadata = saved.metadata() or {}
                check_version(path, metadata["format_version"])
                self.progress = Progress(**json.loads(metadata["progress"]))
                for name, tensor in (self.student.weights | self._optimizer.state).items():
                    tensor.copy_(saved.get_tensor(name))
                if "token_ids" in metadata:
                    self.student.set_vocabulary(torch.tensor(json.loads(metadata["token_ids"])))
        except (SafetensorError, KeyError, TypeError, IndexError, RuntimeError, json.JSONDecodeError):
            raise ValueError(f"{path} is damaged; add --restart, which keeps the answers") from None

    def _own_groups(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        ranks = self._ranks
        return list(in_groups(samples[ranks.rank :: ranks.size], _PASS_TOKENS[ranks.device.type]))

    def _pack(self, samples: Sequence[Sample]) -> Pack:
        return Pack(samples, [self._features.get(sample) for sample in samples], self.student.device)

    def _follows(self, samples: Sequence[Sample]) -> Tensor:
        """Drawn for each sample and step, so that neither resuming nor the number of ranks changes it."""
        recipe, draws = self._recipe, []
        for sample in samples:
            seed = int(digest(self._seed, self.progress.steps, sample.key)[:15], 16)
            draws.append(torch.rand(recipe.depth, len(sample.tokens), generator=torch.Generator().manual_seed(seed)))
        chances = torch.tensor([recipe.unroll_misses, recipe.unroll_hits])
        return (torch.cat(draws, dim=1) < chances[:, None, None]).to(self.student.device)


@contextmanager
def rounded_products(device: torch.device) -> Iterator[None]:
    """TensorFloat-32 on a GPU. It must not outlast training, since the target is timed afterwards."""
    if device.type != "cuda":
        yield
        return
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def _walk(sample: Sample, runs: list[int]) -> tuple[int, int]:
    """The tokens and steps of decoding, given how many drafts are right from each place. Prefill gives the first."""
    tokens = steps = 0
    for start, end in sample.spans:
        known = max(start, 1)
        tokens += max(end - 1 - known, 0)
        while known < end - 1:
            known, steps = known + runs[known - 1] + 1, steps + 1
    return tokens, steps
