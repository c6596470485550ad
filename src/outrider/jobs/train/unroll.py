"""Drafting several steps deep from every position of some texts, and scoring the drafts against the target."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.jobs.train.autograd import Memory, Rows
from outrider.jobs.train.features import Features
from outrider.jobs.train.recipe import Recipe
from outrider.jobs.train.store import Sample
from outrider.jobs.train.student import Student

_LK_SHARPNESS = 3.0  # how soon the loss turns from KL to acceptance as drafts improve


class Pack:
    """Texts end to end, with one entry of each tensor for each token.

    The row at place p reads the target's state at p and the token at p + 1, and foretells the token at p + 2. Each
    further step moves both tokens on by one.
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
        return Rows(self.tokens[places + 1 + depth], self.offsets[places], depth, counts)


class Level(NamedTuple):
    places: Tensor  # [rows]: where each row's path started
    logits: Tensor  # [rows, draft vocabulary]
    labels: Tensor  # [rows]: indices into the pack's top tokens
    hits: Tensor  # [rows]: whether the head's likeliest token is the target's


def unroll(student: Student, pack: Pack, depth: int, follows: Tensor | None = None) -> Iterator[Level]:
    """A path goes on after a hit, or else where `follows` says: [2, depth, tokens], for after a miss and a hit."""
    head = student.head()
    memory: Any = Memory(student.design.decoder)

    def read(places: Tensor) -> Tensor:
        return head.forward(pack.rows(places, 0), head.features(pack.states[places].float()), memory)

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
            y = head.forward(pack.rows(places, step), head.feedback(y), memory)
        logits, labels = head.logits(y), pack.label_of[places + 2 + step]
        hits = student.target_ids[logits.argmax(1)] == pack.top_tokens[labels, 0]
        yield Level(places, logits, labels, hits)
        kept = pack.labelled[places + 3 + step] & (hits if follows is None else follows[hits.long(), step, places])


def row_losses(student: Student, pack: Pack, level: Level, recipe: Recipe) -> Tensor:
    """[rows]. What the target gives to tokens outside the head's vocabulary carries no weight."""
    ids = student.draft_ids[pack.top_tokens[level.labels]]
    teacher = (pack.top_logprobs[level.labels] / recipe.teacher_temperature).softmax(1) * (ids >= 0)
    logprobs = level.logits.log_softmax(1).gather(1, ids.clamp_min(0))
    divergence = (torch.xlogy(teacher, teacher) - teacher * logprobs).sum(1)
    if recipe.loss == "kl":
        return divergence
    acceptance = torch.minimum(teacher, logprobs.exp()).sum(1)
    # By text, so that a text's loss does not depend on its company or on the number of processes.
    member = (pack.texts[level.places, None] == torch.arange(pack.num_texts, device=ids.device)).float()
    mean = member @ (acceptance.detach() @ member / member.sum(0).clamp_min(1))
    share = (-_LK_SHARPNESS * mean).exp()
    return share * divergence + (1 - share) * (1 - acceptance)
