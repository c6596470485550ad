"""The training job: it has the answers written, then trains a head or builds a phrase prior from them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

import torch

from outrider.drafters.prior import PRIOR_FILE, SEPARATOR, write_prior
from outrider.files import naming_failure
from outrider.jobs.export_job import describe_target, open_eagle3
from outrider.jobs.train import initialization
from outrider.jobs.train.answers import AnswerWriter, TrainingMonitor
from outrider.jobs.train.corpus import Corpus, Sample
from outrider.jobs.train.features import FeatureCache
from outrider.jobs.train.ranks import Ranks
from outrider.jobs.train.recipe import Recipe, TrainOptions
from outrider.jobs.train.student import Student
from outrider.jobs.train.trainer import Trainer, tf32_matmuls
from outrider.jobs.train.workspace import Workspace
from outrider.llm.llm_engine import LLMEngine
from outrider.models.heads.head_source import LM_HEAD
from outrider.models.heads.head_writer import HeadFiles
from outrider.ops.devices import using
from outrider.text.prompt_files import PromptRow

_SAVE_SECONDS = 120
_NUM_EVALUATIONS = 10
_CALIBRATION_SAMPLES = 8
_LEARNING_RATES = {"muon": 2e-3, "adamw": 1e-3}
_FINE_TUNING = 0.2  # Fine-tuning multiplies the learning rate by this.


class TrainJob:
    """The constructor checks everything that needs no weights."""

    def __init__(self, llm: LLMEngine, options: TrainOptions, rows: Sequence[PromptRow], ranks: Ranks) -> None:
        self._llm, self._options, self._ranks = llm, options, ranks
        self.workspace = Workspace(llm, options, rows)
        self._start = None if options.start_from is None else open_eagle3(options.start_from, llm.loader)
        self._taps: tuple[int, ...] = ()
        if self._start is not None:
            self._taps = self._start[1].taps
        elif options.method == "eagle3":
            self._taps = initialization.new_design(self._sized(0), llm.spec).taps
        self._answers = AnswerWriter(llm, options, rows, ranks, self.workspace)

    def run(self, monitor: TrainingMonitor) -> tuple[dict[str, Any], list[Sample]]:
        """Train and write the drafter, once the weights are loaded. Return its report and the held-out samples."""
        options, ranks, workspace, features = self._options, self._ranks, self.workspace, None
        if self._taps:
            budget = options.disk_budget * 1e9
            features = FeatureCache(
                workspace.features_root, self._llm, self._taps, options.recipe.top_k, budget, ranks.size
            )
        if workspace.shards is None:
            self._answers.write(features, monitor)
        corpus = self._answers.corpus(warns=ranks.is_leader)
        report = {
            "method": options.method,
            "answers": {"tokens": corpus.num_tokens, "held_out_tokens": corpus.num_held_out_tokens}
            | {"samples": len(corpus.training), "skipped": corpus.num_skipped, "endings": dict(corpus.endings)}
            | {"invented": options.prompts is None and options.answers is None, "seconds": workspace.writing_seconds},
        }
        if features is not None:
            with using(ranks.device, "in training"), tf32_matmuls(ranks.device):
                report |= self._train(corpus, features, monitor)
        elif ranks.is_leader:
            decode = self._llm.tokenizer.decode
            answers = (decode(one.tokens[start:end].tolist()) for one in corpus.training for start, end in one.spans)
            with naming_failure(options.output / PRIOR_FILE):
                write_prior(options.output, phrase_texts(answers))
        return report, corpus.held_out

    def _sized(self, num_tokens: int) -> Recipe:
        recipe = self._options.recipe.sized(self._llm.spec.hidden_size, num_tokens)
        rate = _LEARNING_RATES[recipe.optimizer] * (_FINE_TUNING if self._options.start_from else 1)
        return replace(recipe, learning_rate=recipe.learning_rate or rate)

    def _student(self, corpus: Corpus, features: FeatureCache, recipe: Recipe, resumes: bool) -> Student:
        llm, some = self._llm, corpus.training[:_CALIBRATION_SAMPLES]
        states = torch.cat([features.get(one).states[torch.from_numpy(one.mask[1:])] for one in some]).float()
        if self._start is not None:
            source, design = self._start
            token_ids, weights = source.token_ids, initialization.stored_weights(source, design, llm, states)
        else:
            design = initialization.new_design(recipe, llm.spec)
            token_ids = initialization.choose_vocabulary(corpus.training, recipe.vocab_size or 1, llm.spec.vocab_size)
            texts = ((torch.from_numpy(one.tokens).long(), features.get(one).states) for one in corpus.training)
            # Solving for the copying heads reads much of the corpus, and a saved state would overwrite the result.
            start = replace(recipe, attention_init="random") if resumes else recipe
            # Eigenvectors can differ between machines, so rank 0 computes the weights for all.
            arguments = design, start, llm, token_ids, states, texts, self._options.seed
            weights = self._ranks.broadcast(initialization.new_weights(*arguments) if self._ranks.is_leader else {})
        return initialization.make_student(design, weights, token_ids, recipe, llm)

    def _train(self, corpus: Corpus, features: FeatureCache, monitor: TrainingMonitor) -> dict[str, Any]:
        recipe, path = self._sized(corpus.num_tokens), self.workspace.state_path
        resumes = self._ranks.broadcast(path.exists())
        student = self._student(corpus, features, recipe, resumes)
        trainer = Trainer(student, corpus, features, recipe, self._ranks, self._options.seed)
        if resumes:
            trainer.restore(path)
        progress, spent, saved = trainer.progress, self._budget(trainer, corpus), perf_counter()
        while (before := spent()) < 1:
            started = perf_counter()
            trainer.step(before)
            progress.seconds += self._ranks.broadcast(perf_counter() - started)
            if evaluates := min(int(spent() * _NUM_EVALUATIONS), _NUM_EVALUATIONS) > int(before * _NUM_EVALUATIONS):
                started = perf_counter()
                progress.curve.append({"tokens": progress.tokens, **trainer.evaluate(corpus.held_out)})
                # An evaluation's time is not counted if it would use up the budget. The run then ends on a later
                # step, which is evaluated too, so the curve's last point describes the final weights.
                extra = self._ranks.broadcast(perf_counter() - started)
                progress.seconds += extra if spent(extra) < 1 else 0
            stops = self._ranks.any(monitor.interrupted())
            if self._ranks.is_leader and (evaluates or stops or perf_counter() - saved > _SAVE_SECONDS):
                self._save(trainer)
                saved = perf_counter()
            monitor.show("Training", min(spent(), 1), _describe(progress.tokens, progress.curve))
            if stops:
                raise KeyboardInterrupt
        if self._ranks.is_leader:
            self._write_head(trainer.student)
        return {"head": _measure(trainer.student), "recipe": asdict(recipe), "training": asdict(progress)}

    def _budget(self, trainer: Trainer, corpus: Corpus) -> Callable[..., float]:
        """Return a function that gives the share of the budget spent, optionally after `extra` more seconds.

        It depends only on the saved progress, so a resumed run follows the same schedule.
        """
        steps, whole = self._options.steps, self._options.seconds
        if whole is None:
            return lambda extra=0: trainer.progress.steps / (steps or 1)
        # If writing answers overran its share, training still gets at least half of its own.
        seconds = max(whole - self.workspace.writing_seconds, whole * (1 - self._options.recipe.generate_share) / 2)
        most_tokens = self._options.recipe.max_epochs * corpus.num_tokens  # beyond which the head only memorises
        return lambda extra=0: max((trainer.progress.seconds + extra) / seconds, trainer.progress.tokens / most_tokens)

    def _save(self, trainer: Trainer) -> None:
        try:
            trainer.save(self.workspace.state_path)
            self._write_head(trainer.student)
        except OSError as error:
            features = self.workspace.features_root
            raise OSError(f"{error}. Deleting {features} and lowering --disk-budget costs only time") from None

    def _write_head(self, student: Student) -> None:
        tensors = {name: tensor.cpu() for name, tensor in student.stored_tensors().items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("the head's weights are not finite; lower learning_rate in --recipe, and add --restart")
        files = HeadFiles(student.design, tensors, student.token_ids, *describe_target(self._llm.loader))
        # Only one layout can state that a head has no final norm.
        with naming_failure(self._options.output / "config.json"):
            files.write(self._options.output, "speculators" if student.design.norm_before_head else "sglang")


def _describe(tokens: int, curve: list[dict[str, Any]]) -> str:
    if not curve:
        return f"{tokens:,} tokens"
    return "{:,} tokens; held out: first draft {first_draft:.0%}, {tokens_per_step:.2f} a step".format(
        tokens, **curve[-1]
    )


def _measure(student: Student) -> dict[str, Any]:
    decoder = student.design.decoder
    return {
        "num_parameters": sum(student.weights[name].numel() for name in student.tensors),
        "taps": list(student.design.taps),
        "vocab_size": len(student.weights[LM_HEAD]),
        "mlp_width": decoder.intermediate_size,
        "num_heads": decoder.num_heads,
    }


def phrase_texts(answers: Iterable[str]) -> list[str]:
    """The texts for a phrase prior. Repeated answers and loops are dropped, as they would dominate its counts."""
    texts = dict.fromkeys(_before_loop(answer).replace(SEPARATOR, "").strip() for answer in answers)
    return [text for text in texts if text]


def _before_loop(text: str, length: int = 14) -> str:
    """The text up to where it first repeats a run of this many words."""
    words, seen = text.split(" "), set()
    for start in range(len(words) - length + 1):
        run = tuple(words[start : start + length])
        if run in seen:
            return " ".join(words[:start])
        seen.add(run)
    return text
