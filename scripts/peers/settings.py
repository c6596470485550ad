"""The ways in which each engine can be run."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

OURS, OPENVINO, LLAMA, TRANSFORMERS = "Outrider", "OpenVINO GenAI", "llama.cpp", "Transformers"
WEIGHTS = {OURS: {8: "int8", 4: "int4"}, OPENVINO: {8: "int8", 4: "int4"}, LLAMA: {8: "Q8_0", 4: "Q4_0"}}


@dataclass(frozen=True)
class Setting:
    """What is fixed when an engine starts. `options` are its own, and `draft` is a model and its weights."""

    engine: str
    model: str
    weights: str
    options: dict[str, Any] = field(default_factory=dict)
    draft: tuple[str, str] | None = None
    concurrency: int = 1

    def __str__(self) -> str:
        options = [f"{name}{' ' if name[0] == '-' else '='}{_brief(value)}" for name, value in self.options.items()]
        draft = [f"draft {_brief(self.draft[0])} {self.draft[1]}"] if self.draft else []
        return ", ".join([f"{self.engine} {self.weights}", *draft, *options])

    def plus(self, options: dict[str, Any], draft: tuple[str, str] | None = None) -> Self:
        return replace(self, options=self.options | options, draft=draft)


def _brief(value: Any) -> str:
    return "+".join(map(_brief, value)) if isinstance(value, list) else Path(str(value)).name


def ours(model: str, bits: int, drafter: str | list[str] = "auto", **options: Any) -> Setting:
    return Setting(OURS, model, WEIGHTS[OURS][bits], {"drafter": drafter, **options})


def plain_settings(engine: str, model: str) -> list[Setting]:
    """At 8 bits."""
    if engine == TRANSFORMERS:  # it has no quantised type for the CPU without further packages
        return [Setting(engine, model, dtype) for dtype in ("float32", "bfloat16")]
    stateful, wide = {"ATTENTION_BACKEND": "SDPA"}, {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}
    choices: dict[str, list[dict[str, Any]]] = {
        OPENVINO: [{}, wide, stateful, stateful | wide, wide | {"KV_CACHE_PRECISION": "f16"}],
        LLAMA: [{"-fa": "off", "-lm": "none"}, {"-fa": "on", "-lm": "none"}],
    }
    return [Setting(engine, model, WEIGHTS[engine][8], options) for options in choices[engine]]


def at_four_bits(settings: list[Setting]) -> list[Setting]:
    return [replace(one, weights=WEIGHTS[one.engine][4]) for one in settings if one.engine in WEIGHTS]


def paged(setting: Setting) -> Setting:
    """OpenVINO batches and speculates on the CPU in its default back end."""
    return replace(setting, options={k: v for k, v in setting.options.items() if k != "ATTENTION_BACKEND"})


def lookup_settings(plain: Setting) -> list[Setting]:
    """llama.cpp's defaults match 12 to 24 tokens and draft 48 or more, which suits a GPU; these suit dear rows."""
    choices: dict[str, list[dict[str, Any]]] = {
        OPENVINO: [{"max_ngram_size": 3, "num_assistant_tokens": count} for count in (2, 5)],
        LLAMA: [
            _ngram("simple", 2, 3),
            _ngram("map-k", 3, 7),
            {
                "--spec-type": "ngram-mod",
                "--spec-ngram-mod-n-match": 3,
                "--spec-ngram-mod-n-min": 1,
                "--spec-ngram-mod-n-max": 3,
            },
            {"--spec-type": "ngram-cache"},
        ],
        TRANSFORMERS: [{"prompt_lookup_num_tokens": 3}],
    }
    return [paged(plain).plus(options) for options in choices[plain.engine]]


def draft_settings(plain: Setting, small: str) -> list[Setting]:
    simple = {"--spec-type": "draft-simple", "--spec-draft-n-max": 3}
    choices: dict[str, list[tuple[int, dict[str, Any]]]] = {
        OPENVINO: [
            (8, {"num_assistant_tokens": 3}),
            (8, {"num_assistant_tokens": 5}),
            (8, {"assistant_confidence_threshold": 0.4}),
            (4, {"num_assistant_tokens": 3}),
        ],
        LLAMA: [
            (8, simple),
            (4, simple),
            (8, simple | {"--spec-draft-n-max": 7, "--spec-draft-p-min": 0.6}),
            (8, simple | _ngram("simple", 3, 3) | {"--spec-type": "ngram-simple,draft-simple"}),
        ],
        TRANSFORMERS: [],
    }
    return [paged(plain).plus(options, (small, WEIGHTS[plain.engine][bits])) for bits, options in choices[plain.engine]]


def _ngram(kind: str, matched: int, drafted: int) -> dict[str, Any]:
    prefix = f"--spec-ngram-{kind}-size"
    return {"--spec-type": f"ngram-{kind}", f"{prefix}-n": matched, f"{prefix}-m": drafted}
