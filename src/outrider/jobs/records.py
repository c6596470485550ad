"""A prompt's answers as one JSON object."""

from dataclasses import asdict
from typing import Any

from outrider.config import SamplingParams
from outrider.results import CompletionOutput, Logprob, RequestOutput


def needs_record(params: SamplingParams) -> bool:
    """Whether these options ask for more than the text of one answer."""
    return params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None or params.trace


def to_record(index: int, result: RequestOutput) -> dict[str, Any]:
    """The first answer's fields are at the top level. With several answers, `outputs` lists them all."""
    record = {"index": index, **_answer(result.outputs[0])}
    if result.prompt_logprobs is not None:
        record["prompt_token_ids"] = result.prompt_token_ids
        record["prompt_logprobs"] = [_logprobs(entry) if entry else None for entry in result.prompt_logprobs]
    if len(result.outputs) > 1:
        record["outputs"] = [_answer(output) for output in result.outputs]
    return record


def _answer(output: CompletionOutput) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        "metrics": asdict(output.metrics),
    }
    if output.logprobs is not None:
        fields["logprobs"] = [_logprobs(entry) for entry in output.logprobs]
        fields["cumulative_logprob"] = output.cumulative_logprob
    if output.steps is not None:
        fields["steps"] = [asdict(step) for step in output.steps]
    return fields


def _logprobs(entry: dict[int, Logprob]) -> dict[str, Any]:
    return {str(token): asdict(logprob) for token, logprob in entry.items()}
