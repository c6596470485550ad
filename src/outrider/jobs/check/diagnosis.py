"""Trying the usual causes of low acceptance."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from outrider.jobs.bench.figures import loops
from outrider.jobs.check.acceptance import first_draft_hits
from outrider.jobs.check.evidence import Evidence, paired, unpaired
from outrider.jobs.check.replay import Replay, Text
from outrider.jobs.check.variants import variants
from outrider.llm.runner import Runner
from outrider.models.draft_source import HeadSource, ModelSource, Source
from outrider.results import CompletionOutput

Trial = dict[str, Any]

LOW_ACCEPTANCE = 0.35  # of first drafts


def head_trials(
    runner: Runner, source: HeadSource, texts: Sequence[Text], progress: Callable[[int, int], None]
) -> Iterator[Trial]:
    others = variants(source, runner.spec)
    progress(0, len(others))
    replay = Replay(runner, texts, [*source.taps, *(tap for other in others for tap in other.source.taps)])
    own = replay.hits(source)
    for done, other in enumerate(others, 1):
        if evidence := paired(own, replay.hits(other.source)):
            yield _trial(other.cause, other.change, other.remedy, evidence)
        progress(done, len(others))


def template_trials(
    own: Sequence[CompletionOutput], other: Sequence[CompletionOutput], *, raw: bool
) -> Iterator[Trial]:
    """Text without its template often loops, and any drafter is right about a loop."""
    before, after = ([first_draft_hits(one) for one in side if not loops(one.token_ids)] for side in (own, other))
    if not (evidence := unpaired(before, after)):
        return
    if raw:
        yield _trial("template", "with the chat template", "leave --raw out", evidence)
    else:
        remedy = "add --raw, or for chat use a drafter that was trained with this model's template"
        yield _trial("template", "without the chat template", remedy, evidence)


def best_trial(trials: Sequence[Trial]) -> Trial | None:
    """A gain on the same text comes before the template's, which may only have found easier text."""
    helpful = [trial for trial in trials if trial["helps"]]
    return max(helpful, key=lambda one: (one["cause"] != "template", one["after"] - one["before"]), default=None)


def last_resort(source: Source, coverage: float | None) -> dict[str, str]:
    if isinstance(source, ModelSource):
        cause, finding = "another_family", "probably a model of another family"
        remedy = "use a smaller model that was trained and tuned as the target was"
    elif not isinstance(source, HeadSource):
        cause, finding = "another_target", "the model was probably tuned without its MTP layers"
        remedy = "use 'lookup' alone, or a head that was trained for this model"
    elif coverage is not None and coverage < LOW_ACCEPTANCE:
        cause, finding = "coverage", f"its vocabulary holds only {coverage:.0%} of these answers' tokens"
        remedy = "use a head that was made for this model and this kind of text"
    else:
        recorded = f"it records {source.trained_for}" if source.trained_for else "it records none"
        cause, finding = "another_target", f"probably made for another target ({recorded})"
        remedy = "use a head that was trained for this model"
    return {"cause": cause, "finding": finding, "remedy": remedy}


def _trial(cause: str, change: str, remedy: str, evidence: Evidence) -> Trial:
    return {"cause": cause, "change": change, "remedy": remedy, **evidence._asdict()}
