"""The output folder, and the record that tells whether a command continues the run in it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from outrider.drafters.prior import PRIOR_FILE
from outrider.files import make_folder, try_lock, unfinished_files, write_text
from outrider.jobs.manifest import model_digest
from outrider.jobs.train.corpus import FORMAT_VERSION, AnswerStore, check_version, digest
from outrider.jobs.train.recipe import TrainOptions
from outrider.llm.llm_engine import LLMEngine
from outrider.text.prompt_files import PromptRow

_WORK = "training"
_PRODUCTS = ("config.json", "model.safetensors", PRIOR_FILE, "README.md", "acceptance.png", "report.json")


class Workspace:
    """Refuses, when it is made, a folder that holds anything but this run.

    Attributes:
        writing_seconds: Of the budget, what writing answers has taken.
        shards: The answers that the run learns from; None until they are all written.
    """

    def __init__(self, llm: LLMEngine, order: TrainOptions, rows: Sequence[PromptRow]) -> None:
        self._order, self._work = order, order.output / _WORK
        self.state_path, self._record_path = self._work / "state.safetensors", self._work / "run.json"
        self.writing_seconds = 0.0
        self.shards: list[str] | None = None
        recipe = order.recipe
        model = model_digest(llm)
        root = order.answers or order.output
        # Answers of another model, template or length lie in another folder, so none is ever stale.
        kind = digest(model, asdict(order.template), recipe.temperature, recipe.max_tokens, recipe.max_length)
        self.store = AnswerStore(root / _WORK / "answers" / kind)
        self.features_root = root / _WORK / "features" / digest(model)
        flags = ("method", "keep_answers", "minutes", "steps", "seed")
        identity = {
            "the model": model,
            "the weight type": llm.weight_type,
            "the prompts": digest(sorted({digest(row.text, row.messages) for row in rows})),
            "--from": order.start_from,
            "--answers": order.answers is not None,
            **{f"--{name.replace('_', '-')}": getattr(order, name) for name in flags},
            **{f"--{name}": value for name, value in asdict(order.template).items()},
            **asdict(recipe),
        }
        self._identity: dict[str, Any] = json.loads(json.dumps(identity))
        self._check_folders()
        if self._record_path.exists() and not order.restart:
            self._resume()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Claim the folder for this process, and clear what an abandoned run left."""
        for folder in (self._work, self.store.folder):
            make_folder(folder)
        with (self._work / "lock").open("w") as lock:
            if not try_lock(lock):
                raise ValueError(f"another run is writing {self._order.output}; wait, or choose another")
            stale = [*unfinished_files(self._work), *unfinished_files(self._order.output)]
            if self._order.restart or not self._record_path.exists():
                stale += [self.state_path, *(self._order.output / name for name in _PRODUCTS)]
            for path in stale:
                path.unlink(missing_ok=True)
            self.save()
            yield

    def save(self) -> None:
        record = {"identity": self._identity, "writing_seconds": self.writing_seconds, "shards": self.shards}
        write_text(self._record_path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1))

    def _check_folders(self) -> None:
        output, answers, start = self._order.output, self._order.answers, self._order.start_from
        if start is not None and os.path.realpath(start) == os.path.realpath(output):
            raise ValueError("--output would overwrite the head of --from; choose another folder")
        is_foreign = os.path.lexists(output) and not self._record_path.exists()
        if is_foreign and (not output.is_dir() or any(path.name != _WORK for path in output.iterdir())):
            raise ValueError(f"--output {output} is neither empty nor a training run; choose another folder")
        if answers is not None and not any(self.store.folder.glob("shard-*.json")):
            raise ValueError(
                f"--answers {answers} has none from this model with the same --raw, --system, temperature, max_tokens "
                "and max_length; give the output folder of such a run"
            )

    def _resume(self) -> None:
        try:
            record = json.loads(self._record_path.read_bytes())
            check_version(self._record_path, record["format_version"])
            changed = [name for name, value in self._identity.items() if record["identity"].get(name) != value]
            self.writing_seconds = record["writing_seconds"] + 0.0
            self.shards = None if record["shards"] is None else list(map(os.fspath, record["shards"]))
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{self._record_path} is damaged; add --restart, which keeps the answers") from None
        if changed:
            raise ValueError(
                f"{self._order.output} holds a run that differs in {', '.join(changed)}; repeat its command to resume, "
                "choose another folder, or add --restart, which keeps the answers that still apply"
            )
