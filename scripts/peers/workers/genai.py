"""OpenVINO GenAI. Its telemetry is turned off by the environment that the worker is given."""

from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from peers.workers.protocol import Reply, serve


class OpenVino:
    """Options in capitals are properties of the device or the pipeline, and the rest belong to a request."""

    version = genai.get_version()

    def __init__(
        self, model: str, threads: int, draft: str | None = None, concurrency: int = 1, **options: Any
    ) -> None:
        self._model, self._draft, self._concurrency = model, draft, concurrency
        # Without hyper-threading it would take one thread for each core, whatever was asked for.
        self._threads = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": threads > options.pop("cores")}
        self._properties = self._threads | {name: value for name, value in options.items() if name.isupper()}
        self._request = {name: value for name, value in options.items() if not name.isupper()}

    @cached_property
    def _pipeline(self) -> Any:
        properties = dict(self._properties)
        if self._concurrency > 1:
            scheduler = genai.SchedulerConfig()
            scheduler.enable_prefix_caching, scheduler.cache_size, scheduler.max_num_batched_tokens = True, 2, 512
            return genai.ContinuousBatchingPipeline(self._model, scheduler, "CPU", properties)
        if self._draft:
            properties["draft_model"] = genai.draft_model(self._draft, "CPU", **self._threads)
        if "max_ngram_size" in self._request:
            properties["prompt_lookup"] = True
        return genai.LLMPipeline(self._model, "CPU", **properties)

    def generate(self, prompts: list[list[int]], max_tokens: int, exact: bool = False) -> Reply:
        pipeline = self._pipeline
        config = pipeline.get_config() if self._concurrency > 1 else pipeline.get_generation_config()
        lengths = {"max_new_tokens": max_tokens, "min_new_tokens": max_tokens if exact else 0}
        config.update_generation_config(do_sample=False, **lengths, **self._request)
        inputs = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        started = perf_counter()
        if self._concurrency > 1:
            results = pipeline.generate(inputs, [config] * len(inputs))
            return {"answers": [result.m_generation_ids[0] for result in results], "seconds": perf_counter() - started}
        [tokens] = inputs
        result = pipeline.generate(tokens, config)  # its own clock, since a streamer would cost it a thread
        seconds, metrics = perf_counter() - started, result.perf_metrics
        first, last = metrics.get_ttft().mean / 1000, metrics.get_generate_duration().mean / 1000
        return {
            "answers": result.tokens,
            "seconds": seconds,
            "first_token_seconds": first,
            "decode_seconds": last - first,
        }

    @cached_property
    def _network(self) -> Any:
        compiled = openvino.Core().compile_model(f"{self._model}/openvino_model.xml", "CPU", self._properties)
        return compiled.create_infer_request()

    def score(self, tokens: list[int], count: int, path: str) -> None:
        ids = np.array([tokens], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(tokens))[None]}
        self._network.reset_state()
        np.save(path, self._network.infer(inputs | {"beam_idx": np.zeros(1, dtype=np.int32)})["logits"][0, -count:])


if __name__ == "__main__":
    serve(OpenVino)
