"""Transformers' own `generate`."""

from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers

from peers.workers.protocol import Reply, serve


class Clock:
    """A streamer. It is handed the prompt first."""

    def __init__(self) -> None:
        self.times = [perf_counter()]

    def put(self, tokens: Any) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        pass


def timed_generate(model: Any, inputs: dict[str, Any], **options: Any) -> Reply:
    clock = Clock()
    text = model.generate(**inputs, do_sample=False, streamer=clock, **options)
    started, _, *times = clock.times
    return {
        "answers": text[:, inputs["input_ids"].shape[1] :].tolist(),
        "seconds": times[-1] - started,
        "first_token_seconds": times[0] - started,
        "decode_seconds": times[-1] - times[0],
    }


def text_inputs(prompt: list[int]) -> dict[str, Any]:
    tokens = torch.tensor([prompt])
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


class Transformers:
    version = f"{transformers.__version__}, torch {torch.__version__}"

    def __init__(self, model: str, threads: int, dtype: str, **options: Any) -> None:
        torch.set_num_threads(threads)
        self._model, self._options = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype), options

    def generate(self, prompts: list[list[int]], max_tokens: int, exact: bool = False) -> Reply:
        [prompt] = prompts
        lengths = {"max_new_tokens": max_tokens} | ({"min_new_tokens": max_tokens} if exact else {})
        return timed_generate(self._model, text_inputs(prompt), **lengths, **self._options)

    @torch.inference_mode()
    def score(self, tokens: list[int], count: int, path: str) -> None:
        np.save(path, self._model(**text_inputs(tokens), logits_to_keep=count).logits[0].float().numpy())


if __name__ == "__main__":
    serve(Transformers)
