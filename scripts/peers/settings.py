"""The ways in which each engine can be run."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

OURS, OPENVINO, TRANSFORMERS = "Outrider", "OpenVINO GenAI", "Transformers"
LLAMA, IK_LLAMA = "llama.cpp", "ik_llama.cpp"
SAME_FILE = "Q4_K_M"  # the type of GGUF file that we run too
_GGUF = {16: ["BF16"], 8: ["Q8_0"], 4: ["Q4_0", SAME_FILE]}
WEIGHTS = {  # each engine's types, by their bits
    OURS: {16: ["bfloat16"], 8: ["int8"], 4: ["int4"]},
    LLAMA: _GGUF,
    IK_LLAMA: _GGUF,
    OPENVINO: {16: [], 8: ["int8"], 4: ["int4"]},
    # It has no quantised type for the CPU without further packages, so its floats stand in at 8 bits.
    TRANSFORMERS: {16: ["bfloat16"], 8: ["float32", "bfloat16"], 4: []},
}
_IK_SIMPLE = "ngram-simple:n_max=5,ngram_size_n=2,ngram_size_m=5"
_IK_MOD = "ngram-mod:n_max=7,n_min=1,ngram_size_n=3"
_IK_SUFFIX = "suffix:n_max=7,suffix_min_match_len=2"
_IK_DRAFT = "draft:n_max=3,p_min=0"


@dataclass(frozen=True)
class Setting:
    """What is fixed when an engine starts. `options` are its own, and `draft` is a model and its weights.

    Among command-line options, True stands for a flag with no value, and a list for a flag that is repeated.
    """

    engine: str
    model: str
    weights: str
    options: dict[str, Any] = field(default_factory=dict)
    draft: tuple[str, str] | None = None
    concurrency: int = 1

    def __str__(self) -> str:
        options = [_option(name, value) for name, value in self.options.items()]
        draft = [f"draft {_brief(self.draft[0])} {self.draft[1]}"] if self.draft else []
        return ", ".join([f"{self.engine} {self.weights}", *draft, *options])

    def plus(self, options: dict[str, Any], draft: tuple[str, str] | None = None) -> Self:
        return replace(self, options=self.options | options, draft=draft)


def _option(name: str, value: Any) -> str:
    return name if value is True else f"{name}{' ' if name[0] == '-' else '='}{_brief(value)}"


def _brief(value: Any) -> str:
    return "+".join(map(_brief, value)) if isinstance(value, list) else Path(str(value)).name


def ours(model: str, bits: int, drafter: str | list[str] | None = None, **options: Any) -> Setting:
    return Setting(OURS, model, WEIGHTS[OURS][bits][0], ({"drafter": drafter} if drafter else {}) | options)


def plain_settings(engine: str, model: str, bits: int) -> list[Setting]:
    stateful, wide = {"ATTENTION_BACKEND": "SDPA"}, {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}
    choices: dict[str, list[dict[str, Any]]] = {
        OPENVINO: [{}, wide, stateful, stateful | wide, wide | {"KV_CACHE_PRECISION": "f16"}],
        LLAMA: [{"-fa": "off", "-lm": "none"}, {"-fa": "on", "-lm": "none"}],
        IK_LLAMA: [{"-fa": "on", "-rtr": True}, {"-fa": "on", "--no-mmap": True}, {"-fa": "off", "-rtr": True}],
        TRANSFORMERS: [{}],
    }
    types = WEIGHTS[engine][bits]
    return [Setting(engine, model, weights, options) for weights in types for options in choices[engine]]


def paged(setting: Setting) -> Setting:
    """OpenVINO batches and speculates on the CPU in its default back end."""
    return replace(setting, options={k: v for k, v in setting.options.items() if k != "ATTENTION_BACKEND"})


def lookup_settings(plain: Setting) -> list[Setting]:
    """The defaults of both llama.cpps match and draft long runs, which suits a GPU; these suit dear rows."""
    choices: dict[str, list[dict[str, Any]]] = {
        OPENVINO: [{"max_ngram_size": 3, "num_assistant_tokens": count} for count in (2, 5)],
        LLAMA: [
            _ngram("simple", 2, 3),
            {
                "--spec-type": "ngram-mod",
                "--spec-ngram-mod-n-match": 3,
                "--spec-ngram-mod-n-min": 1,
                "--spec-ngram-mod-n-max": 3,
            },
        ],
        IK_LLAMA: [{"--spec-type": stage} for stage in (_IK_SIMPLE, _IK_MOD, _IK_SUFFIX)],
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
            (4, simple),
            (8, simple | {"--spec-draft-n-max": 7, "--spec-draft-p-min": 0.6}),
            (8, simple | _ngram("simple", 3, 3) | {"--spec-type": "ngram-simple,draft-simple"}),
        ],
        IK_LLAMA: [
            (8, {"--spec-type": _IK_DRAFT}),
            (4, {"--spec-type": _IK_DRAFT}),
            (4, {"--spec-type": "draft:n_max=7,p_min=0.5"}),
            (4, {"--spec-type": [_IK_MOD, _IK_DRAFT]}),
        ],
        TRANSFORMERS: [],
    }
    types = WEIGHTS[plain.engine]
    return [paged(plain).plus(options, (small, types[bits][0])) for bits, options in choices[plain.engine]]


def _ngram(kind: str, matched: int, drafted: int) -> dict[str, Any]:
    prefix = f"--spec-ngram-{kind}-size"
    return {"--spec-type": f"ngram-{kind}", f"{prefix}-n": matched, f"{prefix}-m": drafted}
