"""From the rows of a prompt file to the samples that will be extracted. This needs no weights."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from outrider.config import SamplingParams
from outrider.jobs.loss_mask import answer_mask, spans_of
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import PromptRow

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine

Spans = list[tuple[int, int]]  # the ranges of positions that the loss covers


@dataclass(frozen=True, slots=True)
class ExtractSample:
    line: int
    tokens: "array[int]"
    spans: Spans
    max_new_tokens: int = 0  # above 0 for a prompt that the model has yet to answer


@dataclass
class ExtractPlan:
    samples: list[ExtractSample] = field(default_factory=list)  # by row of the data set
    cut_lines: list[int] = field(default_factory=list)  # conversations that lose their end to the context limit
    skipped_lines: list[int] = field(default_factory=list)  # conversations with no answer within that limit


def choose_layers(llm: "LLMEngine", given: Sequence[int] | None) -> tuple[int, ...]:
    """Ascending, and ending with the last layer's output, from which a trainer rebuilds the target's logits."""
    from outrider.llm.input_processor import check_layers

    depth = llm.spec.num_layers
    if given is None:
        given = [layer for layer in (2, depth // 2, depth - 3) if 0 <= layer <= depth]
    check_layers("--layers", given, llm.input_processor.num_tapped_layers)
    return tuple(sorted({*given, depth}))


def plan_samples(
    llm: "LLMEngine",
    source: Path,
    rows: Iterable[PromptRow],
    template: Template,
    params: SamplingParams,
    *,
    regenerate: bool,
) -> ExtractPlan:
    """Check every row, naming the first bad one by its line in `source`."""
    plan = ExtractPlan()
    for row in rows:
        try:
            turns = row.messages or []
            if any(not isinstance(turn.get("content", ""), str) for turn in turns):
                raise ValueError("the row holds an image, and the extracted layout has only token ids; remove the row")
            if not regenerate and any(turn["role"] == "assistant" for turn in turns):
                _add_conversation(plan, llm, row, template)
            else:
                plan.samples.append(_prompt(llm, row, template, params))
        except ValueError as error:
            raise ValueError(f"{source}, line {row.line}: {error}") from None
    if not plan.samples:
        raise ValueError(
            f"no conversation in {source} has an answer within max_model_len ({llm.max_model_len}); "
            "raise --max-model-len, or use shorter conversations"
        )
    return plan


def _longest(llm: "LLMEngine") -> int:
    return llm.max_model_len - 1  # a sample's last token runs as the end of a prompt


def _prompt(llm: "LLMEngine", row: PromptRow, template: Template, params: SamplingParams) -> ExtractSample:
    tokens = template.prepare(llm, row.messages or row.text or "", params).prompt_token_ids
    room = _longest(llm) - len(tokens)
    if room < max(params.min_tokens, 1):
        raise ValueError(f"the prompt's {len(tokens)} tokens leave no room for an answer; shorten it")
    return ExtractSample(row.line, array("i", tokens), [], min(params.max_tokens or room, room))


def _add_conversation(plan: ExtractPlan, llm: "LLMEngine", row: PromptRow, template: Template) -> None:
    tokens, mask = answer_mask(llm.input_processor, template.conversation(row.messages or []))
    limit = _longest(llm)
    if not (spans := spans_of(mask[:limit])):
        plan.skipped_lines.append(row.line)
        return
    llm.prepare({"prompt_token_ids": tokens[:limit]}, SamplingParams())  # a tokenizer can outgrow its model
    if len(tokens) > limit:
        plan.cut_lines.append(row.line)
    plan.samples.append(ExtractSample(row.line, array("i", tokens[:limit]), spans))
