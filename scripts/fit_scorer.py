"""Fit the lookup drafter's scorer to what a model really answers.

    python scripts/fit_scorer.py reset
    python scripts/fit_scorer.py record WORK --prompts train-prompts.jsonl [--model ID] [--rounds 0 10]
    python scripts/fit_scorer.py fit WORK

`reset` writes random weights, which is the way to start after a change to csrc/lookup/features.h. The examples depend
on the trees that were verified, so record a little, fit, then record more and fit again. Never give it benchmark
prompts.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import torch

from outrider import LLM, SamplingParams
from outrider.drafters.lookup import SCORER_PATH
from outrider.files import atomic_path
from outrider.ops.native import core

NUM_FEATURES, WIDE, NARROW = core.SCORER_WIDTHS
SHAPES = [(NUM_FEATURES, WIDE), (WIDE, NARROW), (NARROW,), (NARROW,)]
PROMPTS_PER_ROUND = 24
LONGEST_PROMPT = 2400  # characters
SOURCES = {
    "oasst": 4, "dolly-15k": 3, "nq-open-efficientqa": 3, "gsm8k-train": 3, "ntrex": 4, "xquad": 2, "ud-german-pud": 2,
    "adversarialqa": 1, "onestopenglish": 1, "mbpp-train": 1, "gpteacher": 1,
}  # fmt: skip


def edited(text: str, chance: random.Random) -> str:
    """The text as a user might predict it: with runs of words dropped, added and replaced."""
    words, rate = text.split(" "), chance.choice([0, 0.03, 0.1, 0.3])
    for _ in range(int(rate * len(words) / 2)):
        at = chance.randrange(len(words) + 1)
        words[at : at + chance.choice([0, 1, 1, 2, 8])] = chance.choices(text.split(" "), k=chance.choice([0, 1, 1, 5]))
    return " ".join(words)


def record(work: Path, prompts: Path, model: str, rounds: range) -> None:
    rows = [json.loads(line) for line in prompts.read_bytes().splitlines()]
    # The phrase prior answers prompts from the start of the file.
    rows = [row for row in rows[len(rows) * 2 // 3 :] if len(row["prompt"]) <= LONGEST_PROMPT]
    pools = {source: [row["prompt"] for row in rows if row["source"] == source] for source in SOURCES}
    work.mkdir(parents=True, exist_ok=True)
    llm = LLM(model, quantization="int8")
    drafter = llm._llm_engine.engine.drafter
    drafter.wait_until_ready()
    drafter.native.take_examples()
    for number in rounds:
        if (path := work / f"round-{number:04}.npz").exists():
            continue
        chance, answer = random.Random(number), ""
        for index, source in enumerate(chance.choices(list(SOURCES), list(SOURCES.values()), k=PROMPTS_PER_ROUND)):
            messages = [{"role": "user", "content": chance.choice(pools[source])}]
            temperature = chance.choice([0, 0, 0, 0, 0, 0.6, 0.8, 1])
            params = {"temperature": temperature, "seed": chance.getrandbits(63), "max_tokens": 128}
            salt = chance.choice(["long-lived", "long-lived", f"{number}", f"{number} {index}"])
            if chance.random() < 0.1:
                if chance.random() < 0.8:  # otherwise the answer to another prompt stands in for a useless prediction
                    plain = SamplingParams(**params, speculate=False, cache_salt=salt)
                    answer = llm.chat(messages, plain)[0].outputs[0].text
                params["prediction"] = edited(answer, chance) or None
            answer = llm.chat(messages, SamplingParams(**params, cache_salt=salt))[0].outputs[0].text
        features, sizes, chosen = drafter.native.take_examples()
        with atomic_path(path) as temporary:
            np.savez(temporary, features=np.frombuffer(features, np.float32), sizes=sizes, chosen=chosen)


class Examples:
    def __init__(self, paths: list[Path]) -> None:
        files = [np.load(path) for path in paths]
        features, self.sizes, self.chosen = (
            torch.from_numpy(np.concatenate([file[name] for file in files])) for name in ("features", "sizes", "chosen")
        )
        self.features = features.view(-1, NUM_FEATURES)
        self.starts = self.sizes.cumsum(0) - self.sizes

    def log_probs(self, weights: list[torch.Tensor], which: torch.Tensor) -> torch.Tensor:
        """[examples, 1 + candidates]: "none of them" comes first."""
        first, second, bias, third = weights
        columns = torch.arange(int(self.sizes[which].max()))
        real = columns < self.sizes[which, None]
        rows = self.features[(self.starts[which, None] + columns)[real]]
        scores = torch.full(real.shape, -torch.inf).masked_scatter(
            real, ((rows @ first).relu() @ second + bias).relu() @ third
        )
        return torch.nn.functional.pad(scores, (1, 0)).log_softmax(1)

    def loss(self, weights: list[torch.Tensor], which: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.nll_loss(self.log_probs(weights, which), self.chosen[which] + 1)

    @torch.no_grad()
    def report(self, weights: list[torch.Tensor]) -> str:
        everything = torch.arange(len(self.sizes))
        claimed, ranked = self.log_probs(weights, everything)[:, 1:].exp().topk(4)
        right = (ranked == self.chosen[:, None]).float()
        return (
            f"loss {self.loss(weights, everything):.3f}; first guess right {right[:, 0].mean():.1%} "
            f"(claimed {claimed[:, 0].mean():.1%}); one of four {right.sum(1).mean():.1%}"
        )


def random_weights() -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [torch.randn(shape) * scale for shape, scale in zip(SHAPES, (0.15, 0.2, 0.0, 0.3), strict=True)]


def save(weights: list[torch.Tensor]) -> None:
    with atomic_path(SCORER_PATH) as temporary:
        np.save(temporary, torch.cat([part.detach().flatten() for part in weights]).numpy())


def fit(work: Path, epochs: int = 10, batch_size: int = 128) -> None:
    paths = sorted(work.glob("round-*.npz"))
    train, held_out = Examples(paths[:-1]), Examples(paths[-1:])
    weights = [part.requires_grad_() for part in random_weights()]
    optimizer = torch.optim.AdamW(weights, weight_decay=0.05)
    steps = epochs * -(-len(train.sizes) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps, pct_start=0.1)
    for _ in range(epochs):
        for which in torch.randperm(len(train.sizes)).split(batch_size):
            optimizer.zero_grad()
            train.loss(weights, which).backward()
            optimizer.step()
            schedule.step()
    print(f"{len(train.sizes)} tokens: {train.report(weights)}\nheld out: {held_out.report(weights)}")
    save(weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("reset")
    actions.add_parser("fit").add_argument("work", type=Path)
    recording = actions.add_parser("record")
    recording.add_argument("work", type=Path, help="folder for the examples")
    recording.add_argument("--prompts", type=Path, required=True)
    recording.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    recording.add_argument("--rounds", type=int, nargs=2, default=(0, 10), help="the first, and one past the last")
    arguments = parser.parse_args()
    if arguments.action == "reset":
        save(random_weights())
    elif arguments.action == "fit":
        fit(arguments.work)
    else:
        record(arguments.work, arguments.prompts, arguments.model, range(*arguments.rounds))
