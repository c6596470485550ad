"""From answers to the texts of a phrase prior."""

from collections.abc import Iterable

from outrider.drafters.prior import SEPARATOR


def phrase_texts(answers: Iterable[str]) -> list[str]:
    """Without repeats and loops, which would outvote everything else."""
    texts = dict.fromkeys(_before_loop(answer).replace(SEPARATOR, "").strip() for answer in answers)
    return [text for text in texts if text]


def _before_loop(text: str, length: int = 14) -> str:
    """The text up to where it first repeats a run of this many words."""
    words, seen = text.split(" "), set()
    for start in range(len(words) - length + 1):
        run = tuple(words[start : start + length])
        if run in seen:
            return " ".join(words[:start])
        seen.add(run)
    return text
