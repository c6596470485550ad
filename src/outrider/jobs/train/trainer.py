"""Training steps: drafting several levels deep, the loss, the optimizer, and the state from which a run resumes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.functional import pad

from outrider.jobs.train.corpus import FORMAT_VERSION, Corpus, Sample, check_version, digest, in_groups
from outrider.jobs.train.features import FeatureCache, Features
from outrider.jobs.train.ranks import Ranks
from outrider.jobs.train.recipe import Recipe
from outrider.jobs.train.student import Student, TrainingBatch, TrainingCache
from outrider.models.heads.head_source import LM_HEAD
from outrider.models.heads.head_writer import save_tensors

_LK_SHARPNESS = 3.0  # how soon the loss turns from KL to acceptance as drafts improve

_MOMENTUM, _BETAS = 0.9, (0.9, 0.95)
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_GAIN_BOOST = 4.0  # a norm's gains are far larger than a matrix's entries

CHAIN = 4  # the drafts a step for which acceptance is reported

_WARM_UP_STEPS = 10
_MAX_SKIPPED = 10  # A run fails once it has skipped more steps than this, and more than half of all steps.
_DECAY_SHARE = 0.7  # of the run, at its end
_PASS_TOKENS = {"cpu": 2048, "cuda": 16384}


class PackedSamples:
    """Samples joined end to end for one pass. A *place* is a token's index in the joined tensors.

    The row at place p reads the target's state at p and the token at p + 1, and predicts the token at p + 2. Each
    deeper draft moves both tokens on by one.
    """

    def __init__(self, samples: Sequence[Sample], features: Sequence[Features], device: torch.device) -> None:
        def join(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(parts)).to(device)

        lengths = [len(sample.tokens) for sample in samples]
        self.num_texts = len(samples)
        self.tokens = join([torch.from_numpy(sample.tokens) for sample in samples]).long()
        self.texts = join([torch.full((length,), index) for index, length in enumerate(lengths)])
        self.offsets = join([torch.arange(length) for length in lengths])
        self.states = join([pad(one.states, (0, 0, 0, 0, 0, 1)) for one in features])
        self.top_tokens = join([one.top_tokens for one in features]).long()
        self.top_logprobs = join([one.top_logprobs for one in features]).float()
        masks = [torch.from_numpy(sample.mask) for sample in samples]
        # A text's first token is no label, so no path runs from one text into the next.
        self.labelled = pad(join(masks), (0, 1))
        self.label_of = self.labelled.cumsum(0) - 1
        self.before_labels = join([pad(mask[2:].cumsum(0) == 0, (0, 2)) for mask in masks])
        self.among_labels = join([pad(mask[2:].cumsum(0) > 0, (0, 2)) for mask in masks])

    def rows(self, places: Tensor, depth: int) -> Any:
        counts = self.texts[places].bincount(minlength=self.num_texts).tolist()
        return TrainingBatch(self.tokens[places + 1 + depth], self.offsets[places], depth, counts)


class Level(NamedTuple):
    places: Tensor  # [rows]: where each row's path started
    logits: Tensor  # [rows, draft vocabulary]
    labels: Tensor  # [rows]: indices into the pack's top tokens
    hits: Tensor  # [rows]: whether the head's likeliest token is the target's


def unroll(student: Student, pack: PackedSamples, depth: int, follows: Tensor | None = None) -> Iterator[Level]:
    """Draft `depth` levels from every labelled place, feeding the head its own output as the engine does.

    A path goes on while its drafts are right. If `follows` is given, it decides instead: it is [2, depth, tokens], with
    index 0 for after a wrong draft and 1 for after a right one.
    """
    head = student.head()
    cache: Any = TrainingCache(student.design.decoder)

    def read(places: Tensor) -> Tensor:
        return head.forward(pack.rows(places, 0), head.features(pack.states[places].float()), cache)

    # In a pass of their own, the prompts' rows get gradients only through their keys and values.
    if len(prompts := pack.before_labels.nonzero()[:, 0]):
        read(prompts)
    places = pack.among_labels.nonzero()[:, 0]
    y, kept = read(places), pack.labelled[places + 2]
    for step in range(depth):
        places, y = places[kept], y[kept]
        if not len(places):
            return
        if step:
            y = head.forward(pack.rows(places, step), head.feedback(y), cache)
        logits, labels = head.logits(y), pack.label_of[places + 2 + step]
        hits = student.target_ids[logits.argmax(1)] == pack.top_tokens[labels, 0]
        yield Level(places, logits, labels, hits)
        kept = pack.labelled[places + 3 + step] & (hits if follows is None else follows[hits.long(), step, places])


def row_losses(student: Student, pack: PackedSamples, level: Level, recipe: Recipe) -> Tensor:
    """Each row's distillation loss, [rows]. The target's tokens outside the head's vocabulary are ignored."""
    ids = student.draft_ids[pack.top_tokens[level.labels]]
    teacher = (pack.top_logprobs[level.labels] / recipe.teacher_temperature).softmax(1) * (ids >= 0)
    logprobs = level.logits.log_softmax(1).gather(1, ids.clamp_min(0))
    divergence = (torch.xlogy(teacher, teacher) - teacher * logprobs).sum(1)
    if recipe.loss == "kl":
        return divergence
    acceptance = torch.minimum(teacher, logprobs.exp()).sum(1)
    # Acceptance is averaged for each text, so that its loss depends neither on the batch nor on the number of ranks.
    member = (pack.texts[level.places, None] == torch.arange(pack.num_texts, device=ids.device)).float()
    mean = member @ (acceptance.detach() @ member / member.sum(0).clamp_min(1))
    share = (-_LK_SHARPNESS * mean).exp()
    return share * divergence + (1 - share) * (1 - acceptance)


class Optimizer:
    """Muon for the matrices and AdamW for the rest, or AdamW for all.

    torch's own Muon multiplies whole matrices in bfloat16, which on most CPUs takes longer than the step itself.
    """

    def __init__(self, parameters: dict[str, Tensor], recipe: Recipe) -> None:
        self._parameters, self._recipe = parameters, recipe
        self.state = {f"momentum.{name}": torch.zeros_like(weight) for name, weight in parameters.items()}
        for name, weight in parameters.items():
            if recipe.optimizer == "adamw" or weight.ndim != 2 or name == LM_HEAD:
                self.state[f"variance.{name}"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor], rate: float, number: int) -> None:
        """`number` counts from 1."""
        for name, weight in self._parameters.items():
            gradient, momentum = gradients[name], self.state[f"momentum.{name}"]
            if (variance := self.state.get(f"variance.{name}")) is None:
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                update = orthogonalize(gradient.lerp(momentum, _MOMENTUM), self._recipe.muon_rows)
            else:
                momentum.lerp_(gradient, 1 - _BETAS[0])
                variance.lerp_(gradient.square(), 1 - _BETAS[1])
                spread = (variance / (1 - _BETAS[1] ** number)).sqrt_().add_(1e-8)
                update = momentum / spread.mul_(1 - _BETAS[0] ** number)
            if weight.ndim == 2:
                weight.mul_(1 - rate * self._recipe.weight_decay)
            weight.sub_(update, alpha=rate * (1 if weight.ndim == 2 else _GAIN_BOOST))


def orthogonalize(matrix: Tensor, most_rows: int) -> Tensor:
    """Even out the singular values of each block of rows, at the size of a typical AdamW update."""
    blocks = []
    for block in matrix.tensor_split(-(-len(matrix) // most_rows)):
        is_tall = block.shape[0] > block.shape[1]
        x = (block.T if is_tall else block) / block.norm().clamp_min(1e-12)
        linear, cubic, quintic = _NEWTON_SCHULZ
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        blocks.append((x.T if is_tall else x) * (0.2 * max(block.shape) ** 0.5))
    return torch.cat(blocks)


@dataclass
class TrainingProgress:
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
        self.student, self.progress = student, TrainingProgress()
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
        flat = self._ranks.all_reduce(torch.cat([part.flatten() for part in parts]))
        for weight in parameters.values():
            weight.grad = None
        progress.steps += 1
        progress.cursor += len(samples)
        progress.tokens += num_labels
        if not (size := flat.norm()).isfinite():
            progress.skipped_steps += 1
            if progress.skipped_steps > max(_MAX_SKIPPED, progress.steps // 2):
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
        """Measure how often the first draft is right, and the tokens a step that a chain of drafts would give.

        It measures the head as it is stored. Rounding to bfloat16 changes some drafts, so figures from the float32
        weights would describe a head that no engine ever runs.
        """
        student, counts = self.student.as_stored(), torch.zeros(4, dtype=torch.int64)
        for group in self._own_groups(samples):
            pack = self._pack(group)
            runs = torch.zeros_like(pack.tokens)
            for level in unroll(student, pack, CHAIN):
                runs[level.places] += level.hits
            for sample, own in zip(group, runs.cpu().split([len(one.tokens) for one in group]), strict=True):
                counts += torch.tensor(
                    [int((own > 0).sum()), sample.num_labels, *_simulate_decoding(sample, own.tolist())]
                )
        hits, labels, tokens, steps = self._ranks.all_reduce(counts).tolist()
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
                self.progress = TrainingProgress(**json.loads(metadata["progress"]))
                for name, tensor in (self.student.weights | self._optimizer.state).items():
                    tensor.copy_(saved.get_tensor(name))
                if "token_ids" in metadata:
                    self.student.set_vocabulary(torch.tensor(json.loads(metadata["token_ids"])))
        except (SafetensorError, KeyError, TypeError, IndexError, RuntimeError, json.JSONDecodeError):
            raise ValueError(f"{path} is damaged; add --restart, which keeps the answers") from None

    def _own_groups(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        ranks = self._ranks
        return list(in_groups(samples[ranks.rank :: ranks.size], _PASS_TOKENS[ranks.device.type]))

    def _pack(self, samples: Sequence[Sample]) -> PackedSamples:
        return PackedSamples(samples, [self._features.get(sample) for sample in samples], self.student.device)

    def _follows(self, samples: Sequence[Sample]) -> Tensor:
        """Draw which paths `unroll` follows. Seeds come from the sample and step, so resuming changes nothing."""
        recipe, draws = self._recipe, []
        for sample in samples:
            seed = int(digest(self._seed, self.progress.steps, sample.key)[:15], 16)
            draws.append(torch.rand(recipe.depth, len(sample.tokens), generator=torch.Generator().manual_seed(seed)))
        chances = torch.tensor([recipe.unroll_misses, recipe.unroll_hits])
        return (torch.cat(draws, dim=1) < chances[:, None, None]).to(self.student.device)


@contextmanager
def tf32_matmuls(device: torch.device) -> Iterator[None]:
    """Allow TensorFloat-32 on a GPU. It is switched off again afterwards, when the target is timed."""
    if device.type != "cuda":
        yield
        return
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def _simulate_decoding(sample: Sample, runs: list[int]) -> tuple[int, int]:
    """Simulate decoding, given how many drafts in a row are right from each place, and count tokens and steps.

    An answer's first token comes from the prefill, so it is not counted.
    """
    tokens = steps = 0
    for start, end in sample.spans:
        known = max(start, 1)
        tokens += max(end - 1 - known, 0)
        while known < end - 1:
            known, steps = known + runs[known - 1] + 1, steps + 1
    return tokens, steps
