"""A training run's output folder, and the manifest that tells whether a command continues the run in it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from outrider.drafters.prior import PRIOR_FILE
from outrider.files import make_folder, unfinished_files, write_text
from outrider.jobs.manifest import RunManifest, as_flags, model_digest
from outrider.jobs.train.corpus import FORMAT_VERSION, AnswerStore, digest
from outrider.jobs.train.recipe import TrainOptions
from outrider.llm.llm_engine import LLMEngine
from outrider.text.prompt_files import PromptRow

_SUBFOLDER = "training"
_PRODUCTS = ("config.json", "model.safetensors", PRIOR_FILE, "README.md", "acceptance.png", "report.json")


class Workspace:
    """The paths and saved progress of a run. The constructor refuses a folder that holds anything but this run.

    Attributes:
        writing_seconds: How much of the time budget has gone into writing answers.
        shards: The files of answers that the run learns from, or None until they are all written.
    """

    def __init__(self, llm: LLMEngine, options: TrainOptions, rows: Sequence[PromptRow]) -> None:
        self._options, self._folder = options, options.output / _SUBFOLDER
        self.state_path, self._manifest_path = self._folder / "state.safetensors", self._folder / "run.json"
        self.writing_seconds = 0.0
        self.shards: list[str] | None = None
        recipe = options.recipe
        model = model_digest(llm)
        root = options.answers or options.output
        # Answers of another model, template or length lie in another folder, so none is ever stale.
        splits = {"split_special_tokens": llm.options.split_special_tokens or None}
        prompting = options.template.given() | {name: value for name, value in splits.items() if value}
        kind = digest(model, prompting, recipe.temperature, recipe.max_tokens, recipe.max_length)
        self.store = AnswerStore(root / _SUBFOLDER / "answers" / kind)
        self.features_root = root / _SUBFOLDER / "features" / digest(model)
        flags = ("method", "keep_answers", "minutes", "steps", "seed")
        identity = {
            "the model": model,
            "the weight type": llm.weight_type,
            "the prompts": digest(sorted({digest(row.text, row.messages) for row in rows})),
            "--from": options.start_from,
            "--answers": options.answers is not None,
            **as_flags({name: getattr(options, name) for name in flags} | asdict(options.template) | splits),
            **asdict(recipe),
        }
        self._manifest = RunManifest(options.output, identity, FORMAT_VERSION, run_key="identity")
        self._check_folders()
        if self._manifest_path.exists() and not options.restart:
            self._resume()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Claim the folder for this process, and clear what an abandoned run left."""
        for folder in (self._folder, self.store.folder):
            make_folder(folder)
        with (self._folder / "lock").open("w") as lock:
            self._manifest.lock(lock)
            folders = (self._options.output, *(Path(folder) for folder, _, _ in os.walk(self._folder)))
            stale = [path for folder in folders for path in unfinished_files(folder)]
            if self._options.restart or not self._manifest_path.exists():
                stale += [self.state_path, *(self._options.output / name for name in _PRODUCTS)]
            for path in stale:
                path.unlink(missing_ok=True)
            self.save()
            yield

    def save(self) -> None:
        record = self._manifest.to_json() | {"writing_seconds": self.writing_seconds, "shards": self.shards}
        write_text(self._manifest_path, json.dumps(record, indent=1))

    def _check_folders(self) -> None:
        output, answers, start = self._options.output, self._options.answers, self._options.start_from
        if start is not None and os.path.realpath(start) == os.path.realpath(output):
            raise ValueError("--output would overwrite the head of --from; choose another folder")
        is_foreign = os.path.lexists(output) and not self._manifest_path.exists()
        if is_foreign and (not output.is_dir() or any(path.name != _SUBFOLDER for path in output.iterdir())):
            raise ValueError(f"--output {output} is neither empty nor a training run; choose another folder")
        if answers is not None and not any(self.store.folder.glob("shard-*.json")):
            raise ValueError(
                f"--answers {answers} has none from this model with the same flags for the chat template, "
                "temperature, max_tokens and max_length; give the output folder of such a run"
            )

    def _resume(self) -> None:
        stored = self._manifest.parse(self._manifest_path.read_bytes())
        if "format_version" in stored and (conflict := self._manifest.version_conflict(stored, self._manifest_path)):
            raise ValueError(f"{conflict}; upgrade Outrider, or choose another folder")
        match stored:
            case {"format_version": _, "identity": dict(), "writing_seconds": int() | float(), "shards": None | list()}:
                self.writing_seconds, self.shards = float(stored["writing_seconds"]), stored["shards"]
                is_sound = all(isinstance(name, str) for name in self.shards or ())
            case _:
                is_sound = False
        if not is_sound:
            raise ValueError(f"{self._manifest_path} is damaged; add --restart, which keeps the answers")
        if conflict := self._manifest.run_conflict(stored):
            raise ValueError(
                f"{conflict}; repeat its command to resume, "
                "choose another folder, or add --restart, which keeps the answers that still apply"
            )
