"""From a sample to its shard, on any engine."""

from collections.abc import Generator
from dataclasses import dataclass, replace

import torch

from outrider.config import SamplingParams
from outrider.jobs.extract.samples import Sample
from outrider.jobs.extract.shards import Shard
from outrider.llm.budget import available_memory
from outrider.llm.generation import Generation
from outrider.llm.runner import Runner

_MEMORY_SHARE = 0.2  # of what is free, for the states of the samples in the engine


@dataclass(frozen=True)
class Extractor:
    layers: tuple[int, ...]
    dtype: str
    params: SamplingParams  # for the model's answers
    longest: int  # the most tokens that a sample can reach

    def concurrency(self, runner: Runner) -> int:
        fitting = available_memory() * _MEMORY_SHARE // (self.longest * len(self.layers) * runner.spec.hidden_size * 4)
        return max(min(int(fitting), runner.options.max_num_seqs * runner.options.data_parallel_size), 1)

    def process(self, runner: Runner, index: int, row: Sample) -> Generator[Generation, None, Shard]:
        reading = SamplingParams(temperature=0, max_tokens=1, speculate=False, hidden_state_layers=self.layers)
        spans, unfinished = row.spans, False
        if row.max_new_tokens:
            answering = replace(self.params, hidden_state_layers=self.layers, max_tokens=row.max_new_tokens)
            generation = runner.prepare({"prompt_token_ids": row.tokens}, answering)
            yield generation
            [output] = generation.result().outputs
            tokens = generation.prompt_token_ids + output.token_ids
            spans, unfinished = [(len(row.tokens), len(tokens))], output.finish_reason == "length"
            # An answer's last token has not run, yet ending a turn must be learned too. The rest is a prefix hit.
            generation = runner.prepare({"prompt_token_ids": tokens}, replace(reading, cache_salt=answering.cache_salt))
            generation.known_states = output.hidden_states
        else:
            generation = runner.prepare({"prompt_token_ids": row.tokens}, reading)
        yield generation
        [output] = generation.result().outputs
        assert output.hidden_states is not None
        states = output.hidden_states.to(getattr(torch, self.dtype))
        if not states.isfinite().all():
            raise ValueError(f"its states are not finite in {self.dtype}; check the weights, or try --dtype float32")
        return Shard(torch.tensor(generation.prompt_token_ids), states, spans, unfinished)
