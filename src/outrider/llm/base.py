"""What `LLM` and `AsyncLLM` share: how they are made, and what they tell about their model."""

import os
from typing import Any, Self

from outrider.config import EngineOptions, SamplingParams, checks
from outrider.config.generation_config import model_sampling
from outrider.config.sampling_params import check_together
from outrider.engine.arg_utils import EngineArgs
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.metrics import Metric, RequestTotals


class BaseLLM:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._llm_engine = LLMEngine(EngineOptions(model, **options))  # type: ignore[arg-type]
        self._totals = RequestTotals(self._llm_engine)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """The same as calling the class with the fields of `engine_args`."""
        if not isinstance(engine_args, EngineArgs):
            raise checks.invalid("engine_args", "an EngineArgs", engine_args)
        return cls(**vars(engine_args))

    @property
    def info(self) -> dict[str, Any]:
        """How the model runs: whether it is bit-identical, and its weights, kernels, drafters and parsers."""
        return self._llm_engine.info()

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._llm_engine.max_model_len

    def get_tokenizer(self) -> Any:
        """The tokenizer in use, as Transformers' object."""
        return self._llm_engine.transformers_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """A new `SamplingParams` with the settings of the model's generation_config.json."""
        folder = self._llm_engine.checkpoint.folder
        return SamplingParams(**model_sampling(folder, "correct that file, or make a SamplingParams of your own"))

    def get_metrics(self) -> list[Metric]:
        """Totals over the requests that have ended, and the engine's present load, under vLLM's names."""
        return self._totals.read()


def snapshot(params: SamplingParams) -> SamplingParams:
    """The checked copy that a request works on, so that the caller may change the original."""
    own = params.clone()
    check_together(own)
    return own
