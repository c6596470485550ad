"""The counts and timings that close a response."""

from outrider.server.driver import Job
from outrider.server.protocol import Object


def usage(job: Job, num_tokens: int) -> Object:
    num_prompt_tokens = sum(len(generation.prompt_token_ids) for generation in job.generations)
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_tokens,
        "total_tokens": num_prompt_tokens + num_tokens,
    }


def usage_details(job: Job, prediction: list[int] | None) -> Object:
    num_cached = sum(generation.requests[0].num_cached_tokens or 0 for generation in job.generations)
    details: Object = {"prompt_tokens_details": {"cached_tokens": num_cached}}
    if prediction is not None:
        answers = [r.tokens[r.num_prompt_tokens :] for generation in job.generations for r in generation.requests]
        num_accepted = sum(common_length(prediction, answer) for answer in answers)
        details["completion_tokens_details"] = {
            "accepted_prediction_tokens": num_accepted,
            "rejected_prediction_tokens": len(prediction) * len(answers) - num_accepted,
        }
    return details


def common_length(first: list[int], second: list[int]) -> int:
    """The length of the longest common subsequence, with a whole row of the usual table in one integer."""
    short, long = sorted((first, second), key=len)
    places: dict[int, int] = {}
    for place, token in enumerate(short):
        places[token] = places.get(token, 0) | 1 << place
    row = ones = (1 << len(short)) - 1  # a zero marks a place where the row's value rises
    for token in long:
        if matches := row & places.get(token, 0):
            row = ((row + matches) | (row - matches)) & ones
    return len(short) - row.bit_count()


def response_metrics(job: Job) -> Object:
    """Counts are summed over the answers. Times run from the request's arrival."""
    each = [request.metrics for generation in job.generations for request in generation.requests]
    num_drafted, num_accepted = sum(m.num_draft_tokens for m in each), sum(m.num_accepted_tokens for m in each)
    num_steps, num_rounds, longest = sum(m.num_steps for m in each), job.runs.total(), max(job.runs, default=0)
    num_later_tokens = sum(r.num_generated - 1 for generation in job.generations for r in generation.requests)
    first = min(m.first_token_seconds for m in each)
    decode = max(m.first_token_seconds + m.decode_seconds for m in each) - first
    return {
        "queue_seconds": job.queue_seconds,
        "first_token_seconds": first,
        "decode_seconds": decode,
        "tokens_per_second": num_later_tokens / decode if decode > 0 else None,
        "num_steps": num_steps,
        "speculative_decoding": {
            "mean_acceptance_length": 1 + num_accepted / max(num_rounds, 1),
            "draft_acceptance_rate": num_accepted / max(num_drafted, 1),
            "acceptance_histogram": [job.runs[length] for length in range(longest + 1)],
            "num_spec_steps": num_rounds,
            "num_spec_tokens": longest,
            "num_draft_tokens": num_drafted,
            "num_verified_draft_tokens": num_drafted,
            "num_accepted_draft_tokens": num_accepted,
        },
    }
