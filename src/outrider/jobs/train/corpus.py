"""Which samples are held out, and the order in which the others are learned."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from outrider.jobs.train.store import Sample

_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.02, 2_000, 16_000  # tokens


class Corpus:
    def __init__(self, samples: Iterable[Sample], seed: int) -> None:
        ordered = sorted(samples, key=lambda sample: sample.key)
        self.endings = Counter(sample.ending.partition(":")[0] for sample in ordered)
        usable = list({sample.tokens.tobytes(): sample for sample in ordered if sample.num_labels}.values())
        self.num_skipped = len(ordered) - len(usable)
        if len(usable) < 2:
            if cause := next((sample.failure for sample in ordered if sample.failure), None):
                raise ValueError(f"{self.endings['failed']} of {len(ordered)} prompts could not be answered: {cause}")
            raise ValueError(
                f"only {len(usable)} of {len(ordered)} samples hold an answer to learn from, and one must be held out; "
                "give more prompts, or raise generate_share or max_length in --recipe"
            )
        total = sum(sample.num_labels for sample in usable)
        wanted = min(max(total * _HELD_OUT_SHARE, _FEWEST_HELD_OUT), _MOST_HELD_OUT, total / 10)
        count = held = 0
        while held < wanted and count < len(usable) - 1:
            held, count = held + usable[count].num_labels, count + 1
        self.held_out, self.training = usable[:count], usable[count:]
        self.num_tokens, self.num_held_out_tokens = total - held, held
        self._seed, self._epoch, self._order = seed, -1, self.training

    def batch(self, cursor: int, num_tokens: int) -> list[Sample]:
        """The samples after the first `cursor` of an endless series of epochs, with at least so many labels."""
        samples: list[Sample] = []
        while num_tokens > 0 and len(samples) < len(self.training):
            epoch, index = divmod(cursor + len(samples), len(self.training))
            if epoch != self._epoch:
                chance = random.Random(f"{self._seed} {epoch}")
                self._epoch, self._order = epoch, chance.sample(self.training, len(self.training))
            samples.append(self._order[index])
            num_tokens -= samples[-1].num_labels
        return samples


def in_groups(samples: Sequence[Sample], most_tokens: int) -> Iterator[list[Sample]]:
    """Groups that bound the memory of one pass. A longer sample goes alone."""
    group: list[Sample] = []
    for sample in samples:
        if group and sum(len(one.tokens) for one in (*group, sample)) > most_tokens:
            yield group
            group = []
        group.append(sample)
    if group:
        yield group
