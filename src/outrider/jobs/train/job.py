"""One training run from start to end."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

import torch

from outrider.drafters.prior import PRIOR_FILE, SEPARATOR, write_prior
from outrider.files import naming_failure
from outrider.jobs.export import describe_target, open_eagle3
from outrider.jobs.train import initialization
from outrider.jobs.train.answers import Answers, Watcher
from outrider.jobs.train.corpus import Corpus, Sample
from outrider.jobs.train.features import FeatureCache
from outrider.jobs.train.ranks import Ranks
from outrider.jobs.train.recipe import Recipe, TrainOptions
from outrider.jobs.train.student import Student
from outrider.jobs.train.trainer import Trainer, rounded_products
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
_FINE_TUNING = 0.2  # of those rates


class TrainJob:
    """Checks everything that needs no weights when it is made."""

    def __init__(self, llm: LLMEngine, order: TrainOptions, rows: Sequence[PromptRow], ranks: Ranks) -> None:
        self._llm, self._order, self._ranks = llm, order, ranks
        self.workspace = Workspace(llm, order, rows)
        self._start = None if order.start_from is None else open_eagle3(order.start_from, llm.loader)
        self._taps: tuple[int, ...] = ()
        if self._start is not None:
            self._taps = self._start[1].taps
        elif order.method == "eagle3":
            self._taps = initialization.new_design(self._sized(0), llm.spec).taps
        self._answers = Answers(llm, order, rows, ranks, self.workspace)

    def run(self, watcher: Watcher) -> tuple[dict[str, Any], list[Sample]]:
        """On a loaded runner. Writes the drafter, and returns its report and the samples that it has not seen."""
        order, ranks, work, features = self._order, self._ranks, self.workspace, None
        if self._taps:
            budget = order.disk_budget * 1e9
            features = FeatureCache(work.features_root, self._llm, self._taps, order.recipe.top_k, budget, ranks.size)
        if work.shards is None:
            self._answers.write(features, watcher)
        corpus = self._answers.corpus(warns=ranks.leads)
        report = {
            "method": order.method,
            "answers": {"tokens": corpus.num_tokens, "held_out_tokens": corpus.num_held_out_tokens}
            | {"samples": len(corpus.training), "skipped": corpus.num_skipped, "endings": dict(corpus.endings)}
            | {"invented": order.prompts is None and order.answers is None, "seconds": work.writing_seconds},
        }
        if features is not None:
            with using(ranks.device, "in training"), rounded_products(ranks.device):
                report |= self._train(corpus, features, watcher)
        elif ranks.leads:
            decode = self._llm.tokenizer.decode
            answers = (decode(one.tokens[start:end].tolist()) for one in corpus.training for start, end in one.spans)
            with naming_failure(order.output / PRIOR_FILE):
                write_prior(order.output, phrase_texts(answers))
        return report, corpus.held_out

    def _sized(self, num_tokens: int) -> Recipe:
        recipe = self._order.recipe.sized(self._llm.spec.hidden_size, num_tokens)
        rate = _LEARNING_RATES[recipe.optimizer] * (_FINE_TUNING if self._order.start_from else 1)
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
            # Eigenvectors can differ between machines, so the leader's serve all.
            arguments = design, start, llm, token_ids, states, texts, self._order.seed
            weights = self._ranks.agree(initialization.new_weights(*arguments) if self._ranks.leads else {})
        return initialization.make_student(design, weights, token_ids, recipe, llm)

    def _train(self, corpus: Corpus, features: FeatureCache, watcher: Watcher) -> dict[str, Any]:
        recipe, path = self._sized(corpus.num_tokens), self.workspace.state_path
        resumes = self._ranks.agree(path.exists())
        student = self._student(corpus, features, recipe, resumes)
        trainer = Trainer(student, corpus, features, recipe, self._ranks, self._order.seed)
        if resumes:
            trainer.restore(path)
        progress, spent, saved = trainer.progress, self._budget(trainer, corpus), perf_counter()
        while (before := spent()) < 1:
            started = perf_counter()
            trainer.step(before)
            progress.seconds += self._ranks.agree(perf_counter() - started)
            if evaluates := min(int(spent() * _NUM_EVALUATIONS), _NUM_EVALUATIONS) > int(before * _NUM_EVALUATIONS):
                started = perf_counter()
                progress.curve.append({"tokens": progress.tokens, **trainer.evaluate(corpus.held_out)})
                # Charged only while the run goes on after it, so that the last point is of the final weights.
                extra = self._ranks.agree(perf_counter() - started)
                progress.seconds += extra if spent(extra) < 1 else 0
            stops = self._ranks.anyone(watcher.interrupted())
            if self._ranks.leads and (evaluates or stops or perf_counter() - saved > _SAVE_SECONDS):
                self._save(trainer)
                saved = perf_counter()
            watcher.show("Training", min(spent(), 1), _describe(progress.tokens, progress.curve))
            if stops:
                raise KeyboardInterrupt
        if self._ranks.leads:
            self._write_head(trainer.student)
        return {"head": _measure(trainer.student), "recipe": asdict(recipe), "training": asdict(progress)}

    def _budget(self, trainer: Trainer, corpus: Corpus) -> Callable[..., float]:
        """The share that is spent, perhaps after some more seconds. It depends only on what the state records."""
        steps, whole = self._order.steps, self._order.seconds
        if whole is None:
            return lambda extra=0: trainer.progress.steps / (steps or 1)
        # Answers that ran over take at most half of training's time.
        seconds = max(whole - self.workspace.writing_seconds, whole * (1 - self._order.recipe.generate_share) / 2)
        most_tokens = self._order.recipe.max_epochs * corpus.num_tokens  # beyond which the head only memorises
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
        with naming_failure(self._order.output / "config.json"):
            files.write(self._order.output, "speculators" if student.design.norm_before_head else "sglang")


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
    """Without repeats and loops, which would outvote everything else."""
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
