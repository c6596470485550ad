"""A training run's settings: `Recipe` for --recipe, and `TrainOptions` for the other flags."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Self

from outrider.config import MAX_LOGPROBS, checks
from outrider.jobs.prompts import Template

_CHOICES = {
    "loss": ("kl", "lk"),
    "optimizer": ("muon", "adamw"),
    "lm_head": ("frozen", "trained", "random"),
    "fc_init": ("identity", "random"),
    "attention_init": ("copy", "self", "random"),
}
_COUNTS = ("max_tokens", "depth", "head_dim", "muon_rows", "max_epochs")
_OPTIONAL_COUNTS = ("num_answers", "vocab_size", "mlp_width", "num_heads", "num_kv_heads", "batch_tokens", "window")
_SHARES = ("generate_share", "unroll_hits", "unroll_misses", "depth_decay", "weight_decay")
_WRITING = ("generate_share", "num_answers", "temperature", "max_tokens", "max_length")
_SHAPE = ("taps", "vocab_size", "mlp_width", "num_heads", "num_kv_heads", "head_dim", "window", "normed")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters, which docs/training.md explains. A size left at None is chosen by `sized`."""

    generate_share: float = 0.5
    num_answers: int | None = None
    temperature: float = 0.6
    max_tokens: int = 256
    max_length: int = 2048
    top_k: int = 16

    taps: tuple[int, ...] | None = None
    vocab_size: int | None = None
    mlp_width: int | None = None
    num_heads: int | None = None
    num_kv_heads: int | None = None
    head_dim: int = 128
    window: int | None = None
    normed: bool = False
    lm_head: str = "frozen"
    fc_init: str = "identity"
    attention_init: str = "copy"

    loss: str = "lk"
    teacher_temperature: float = 0.7
    depth: int = 3
    depth_decay: float = 0.8
    unroll_hits: float = 1.0
    unroll_misses: float = 0.05
    optimizer: str = "muon"
    muon_rows: int = 256
    learning_rate: float | None = None
    weight_decay: float = 0.05
    batch_tokens: int | None = None
    max_epochs: int = 12

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            checks.choice(name, getattr(self, name), choices)
        for name in _COUNTS:
            checks.integer(name, getattr(self, name), 1)
        for name in _OPTIONAL_COUNTS:
            checks.optional_integer(name, getattr(self, name), 1)
        for name in _SHARES:
            checks.number(name, getattr(self, name), 0, 1)
        checks.integer("top_k", self.top_k, 1, MAX_LOGPROBS)
        checks.integer("max_length", self.max_length, 4)
        checks.number("temperature", self.temperature, 0)
        checks.positive("teacher_temperature", self.teacher_temperature)
        checks.flag("normed", self.normed)
        if self.learning_rate is not None:
            checks.positive("learning_rate", self.learning_rate)
        if self.taps is not None:
            taps = [checks.integer("each of taps", tap, 0) for tap in checks.items("taps", self.taps, "a list")]
            if not taps or len(set(taps)) < len(taps):
                raise checks.invalid("taps", "a list of different layer ids", taps)
            object.__setattr__(self, "taps", tuple(sorted(taps)))

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            values = json.loads(text)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise ValueError(f"""--recipe takes a JSON object, as in '{{"depth": 2}}', not {text!r}""")
        checks.refuse_unknown("--recipe", values, [one.name for one in fields(cls)])
        try:
            return cls(**values)
        except ValueError as error:
            raise ValueError(f"--recipe: {error}") from None

    def sized(self, width: int, num_tokens: int) -> Self:
        """Fill in the sizes for a target of this width and this many tokens of answers. More text, larger head."""
        tier = sum(num_tokens > bound for bound in (300_000, 5_000_000, 50_000_000))
        wanted = max(round(width * (0.55, 0.55, 0.7, 1)[tier] / self.head_dim), 2)
        group = self.num_kv_heads or 1
        # Transformers refuses a number of heads that does not divide the width.
        counts = [count for count in range(group, width + 1, group) if width % count == 0] or [group]
        heads = self.num_heads or min(counts, key=lambda count: (abs(count - wanted), -count))
        return replace(
            self,
            vocab_size=self.vocab_size or (4096, 8192, 16384, 32000)[tier],
            mlp_width=self.mlp_width or width * (1, 1, 2, 3)[tier],
            num_heads=heads,
            num_kv_heads=self.num_kv_heads or heads,
            batch_tokens=self.batch_tokens or (768, 1536, 4096, 8192)[tier],
        )


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The flags of `outrider train`, except the engine's."""

    output: Path
    method: str = "eagle3"
    prompts: Path | None = None
    keep_answers: bool = False
    template: Template = field(default_factory=Template)
    minutes: float | None = None
    steps: int | None = None
    start_from: str | None = None
    answers: Path | None = None
    disk_budget: float = 20.0  # GB
    recipe: Recipe = field(default_factory=Recipe)
    seed: int = 0
    restart: bool = False
    speed: bool = True

    def __post_init__(self) -> None:
        checks.choice("--method", self.method, ("eagle3", "lookup"))
        checks.number("--disk-budget", self.disk_budget, 0)
        checks.optional_integer("--steps", self.steps, 1)
        if self.minutes is not None:
            checks.positive("--minutes", self.minutes)
            if self.steps is not None:
                raise ValueError("--minutes and --steps both set the budget; give only one of them")
        if self.keep_answers and self.prompts is None:
            raise ValueError("--keep-answers needs conversations; give them with --prompts")
        self._check_combinations()

    def _check_combinations(self) -> None:
        changed = [one.name for one in fields(Recipe) if getattr(self.recipe, one.name) != one.default]
        for_heads: dict[str, object] = {"--from": self.start_from, "--steps": self.steps, "--seed": self.seed or None}
        for_heads["--disk-budget"] = None if self.disk_budget == TrainOptions.disk_budget else self.disk_budget
        for flag, value in (for_heads | {f"{name} in --recipe": 1 for name in changed if name not in _WRITING}).items():
            if self.method == "lookup" and value is not None:
                raise ValueError(f"{flag} is for heads, and --method lookup trains none; leave one of them out")
        shares_time = "generate_share" in changed and self.recipe.generate_share > 0
        for name, is_idle, cause in (
            ("generate_share above 0", shares_time and self.steps is not None, "--steps"),
            ("generate_share above 0", shares_time and self.method == "lookup", "--method lookup"),
            ("max_epochs", "max_epochs" in changed and self.steps is not None, "--steps"),
            ("muon_rows", "muon_rows" in changed and self.recipe.optimizer != "muon", "AdamW"),
            ("num_answers", "num_answers" in changed and not self.recipe.generate_share, "generate_share 0"),
        ):
            if is_idle:
                raise ValueError(f"--recipe: {name} has no effect with {cause}; leave one of them out")
        if self.method == "eagle3" and self.recipe.generate_share > 0.9:
            raise ValueError("--recipe: generate_share above 0.9 leaves too little time to train; lower it")
        if self.start_from is not None:
            for name in (*_SHAPE, "fc_init", "attention_init"):
                if name in changed:
                    raise ValueError(f"--from keeps the head's shape and weights; leave {name} out of --recipe")
            if self.recipe.lm_head == "random":
                raise ValueError("--from keeps the head's weights; set lm_head to 'frozen' or 'trained'")

    @property
    def seconds(self) -> float | None:
        """The time for writing and training together, unless steps are counted."""
        return None if self.steps is not None else 60 * (self.minutes or 10)
