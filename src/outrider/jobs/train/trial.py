"""The finished drafter in the engine, on prompts that it has not seen."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from outrider.config import SamplingParams
from outrider.drafters import DrafterPlan
from outrider.jobs.bench.figures import loops
from outrider.jobs.check.acceptance import count_acceptance
from outrider.jobs.check.speed import LOOKUP, PLAIN, Side, measure_speed
from outrider.jobs.check.workload import Prompt, answer, start
from outrider.jobs.train.store import Sample
from outrider.jobs.train.trainer import CHAIN
from outrider.llm.runner import Runner

NUM_ENGINES = 5  # at once: the one that wrote the answers, and one for each side

_NUM_PROMPTS, _MAX_TOKENS, _WARM_UP_TOKENS = 5, 64, 16


def try_drafter(
    plain: Runner, folder: Path, held_out: Sequence[Sample], progress: Callable[[int, int], None]
) -> dict[str, Any]:
    name, params = str(folder.absolute()), SamplingParams(temperature=0, max_tokens=_MAX_TOKENS)
    prompts = [Prompt(_opening(one), params) for one in held_out[:_NUM_PROMPTS]]
    options = replace(plain.options, drafter=name)
    own = DrafterPlan(options, plain.blueprint, plain.weight_type, plain.cache_shape.dtype)
    runners: dict[Side, Runner] = {side: start(plain.drafters, plain, side) for side in (PLAIN, LOOKUP)}
    tokens_per_step = None
    if own.sources:
        chained = start(own, plain, [name], CHAIN)
        outputs = [answer(chained, prompt, trace=True) for prompt in prompts]
        chained.close()
        counted = [one for one in outputs if not loops(one.token_ids)]
        tokens_per_step = count_acceptance(counted, CHAIN)["tokens_per_step"]
        runners[("DIR",)] = start(own, plain, [name])
        runners["lookup", "DIR"] = start(own, plain, ["lookup", name])
    else:
        runners[("DIR",)] = start(own, plain, LOOKUP)
    warm_up = Prompt(prompts[0].token_ids[:1], replace(params, max_tokens=_WARM_UP_TOKENS, ignore_eos=True))
    sides = measure_speed(runners, prompts, warm_up, progress)
    keys = ("drafters", "speedup", "speedup_interval", "identical", "num_looping")
    return {
        "num_prompts": len(prompts),
        "chain_tokens_per_step": tokens_per_step,
        "sides": [{key: side[key] for key in keys} for side in sides],
    }


def _opening(sample: Sample) -> list[int]:
    """Its prompt. A bare text has none, so its start stands in."""
    return sample.tokens[: sample.spans[0][0] or min(len(sample.tokens) // 2, _MAX_TOKENS)].tolist()
