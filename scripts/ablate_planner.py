"""Measure what each part of the planner adds, by replaying recorded step times and drafts.

    python scripts/ablate_planner.py record-times recording.json MODEL --quantization int8 --name small
    python scripts/ablate_planner.py record-times recording.json MODEL --quantization int8 --name small --busy
    python scripts/ablate_planner.py record-drafts recording.json MODEL prompts.jsonl --quantization int8
    python scripts/ablate_planner.py replay recording.json

Recording adds to the file, and runs on the CPU. A replay reads no clock, so a loaded machine gives the same table.
"""

import argparse
import json
import math
import random
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from itertools import cycle, takewhile
from operator import ge, mul
from pathlib import Path
from time import perf_counter
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from outrider import LLM, SamplingParams
from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.engine.planner import AdaptivePlanner, BatchShape, Calibration, CostModel, FixedPlanner, Plan, StepTime
from outrider.interfaces import DraftBudget

BUSY_LOOP = "import numpy\na = numpy.ones(2**25)\nwhile True: a += 1"
MAX_ROWS = 512
TOKENS = {1: 1200, 4: 2000, 16: 3200}  # in a long run, by number of requests
# These costs are assumed: lookup for one request, an update or a prediction of the filter, and a size's first pass.
LOOKUP_SECONDS, MODEL_SECONDS, FIRST_PASS_SECONDS = 1e-4, 2e-4, 3e-3
WITHOUT = {  # the names in the planner's module that switch a part off
    "context terms": {"_PRIOR_TERMS": (1e-17,) * 3},
    "Thompson sampling": {"_THOMPSON_SIGMAS": 0},
    "outlier clipping": {"_OUTLIER_SIGMAS": math.inf},
    "machine speed": {"_SCALE_DRIFT": 3e-5, "_OUTLIER_WEIGHT": 0},
    "calibration": {"Calibration": type("Uncalibrated", (Calibration,), {"observe": lambda *args: None})},
    "throttle": {"_OBSERVATION_INTERVAL": 0},
    "exploration schedule": {"_EXPLORATION_DISCOUNT": 0},
    "pause": {"_MAX_SAVINGS": math.inf},
}


def record_times(args, recording):
    engine = LLM(args.model, drafter="none", quantization=args.quantization)._llm_engine.engine
    pages = [[engine.scheduler.pool.take() for _ in range(1152 // PAGE_SIZE)] for _ in range(16)]
    cells = [(1, rows, c) for rows in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64) for c in (128, 1024)]
    cells += [(4, rows, 256) for rows in (1, 2, 3, 4, 6, 8, 16)] + [(16, rows, 256) for rows in (1, 2, 3, 4, 8)]

    @torch.inference_mode()
    def run(sequences, rows, context):
        tree = Tree(random.choices(range(3, 9000), k=rows), [(node - 1) // 2 for node in range(rows)], [1.0] * rows)
        segments, started = [Segment(tree, context, table) for table in pages[:sequences]], perf_counter()
        engine.model.logits(engine.model.forward(Batch.build(segments), engine.cache))
        return [sequences, sequences * rows, context, round(perf_counter() - started, 5)]

    neighbour = args.busy and subprocess.Popen([sys.executable, "-c", BUSY_LOOP])
    try:
        samples = [run(*cell) for _ in range(1 + args.rounds) for cell in random.sample(cells, len(cells))]
    finally:
        if neighbour:
            neighbour.kill()
    recording.setdefault("step_times", {})[args.name + " busy" * args.busy] = samples[len(cells) :]  # less a warm-up


class Recorder(FixedPlanner):
    """Asks for a whole tree and verifies none of it, so that every position of an answer gets a proposal."""

    def __init__(self):
        super().__init__(())
        self.steps = []

    def budget(self, shape, contexts, free_rows):
        return DraftBudget([0.005] * 63)

    def plan(self, shape, budget, proposals, free_rows):
        return Plan([tree.keep([0]) for tree in proposals], proposals, budget)

    def observe(self, plan, new_tokens, time):
        for tree, tokens in zip(plan.proposals, new_tokens, strict=True):
            self.steps += [[token, tree.tokens, tree.parents, [round(p, 4) for p in tree.probs]] for token in tokens]


def record_drafts(args, recording):
    llm = LLM(args.model, drafter="lookup", quantization=args.quantization)
    engine, answers = llm._llm_engine.engine, []
    engine.drafter.wait_until_ready()
    lines = args.prompts.read_text().splitlines()
    for line in random.Random(0).sample(lines, min(args.num_prompts, len(lines))):
        engine.planner = recorder = Recorder()
        messages = [{"role": "user", "content": json.loads(line)["turns"][0]}]
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=100), use_tqdm=False)
        tokens = [step[0] for step in recorder.steps]
        grams = list(zip(*(tokens[start:] for start in range(6)), strict=False))
        if len(tokens) >= 20 and len(set(grams)) > 0.85 * len(grams):  # An answer that loops is too easy to draft.
            answers.append({"context": len(output.prompt_token_ids), "steps": recorder.steps})
    recording["answers"] = answers


class Machine:
    """A recording's step time for any shape, and its noise: each recorded time against the time of its shape."""

    def __init__(self, samples, quiet=None):
        cells = defaultdict(list)
        for sequences, rows, context, seconds in samples:
            cells[sequences, context, rows].append(seconds)
        self.medians = {cell: np.median(cells[cell]) for cell in sorted(cells)}
        if quiet:  # A busy machine's medians are mostly noise, so its slowdown is fitted as a power of the rows.
            slowdowns = [(rows, seconds / quiet.medians[n, context, rows]) for n, rows, context, seconds in samples]
            power, scale = np.polyfit(*np.log(slowdowns).T, 1)
            self.medians = {cell: time * np.exp(scale) * cell[2] ** power for cell, time in quiet.medians.items()}
        noise = np.array([seconds / self.medians[n, context, rows] for n, rows, context, seconds in samples])
        self.noise, self.mean_noise, self.lines = noise.tolist(), float(noise.mean()), {}
        for line in {cell[:2] for cell in cells}:
            sizes, times = zip(*[(cell[2], t) for cell, t in self.medians.items() if cell[:2] == line], strict=True)
            rows = np.arange(MAX_ROWS + 1)
            self.lines[line] = (np.interp(rows, sizes, np.sort(times)) * np.maximum(rows / sizes[-1], 1)).tolist()

    def seconds(self, shape):
        rows, recorded = shape.num_rows, 128 if shape.num_sequences == 1 else 256
        per_token = max(self.lines[1, 1024][rows] - self.lines[1, 128][rows], 0) / (1024 - 128)
        return self.lines[shape.num_sequences, recorded][rows] + per_token * (shape.row_context / rows - recorded)


class Scenario(NamedTuple):
    phases: list[tuple[Machine, int, int]]  # the machine, the number of requests, and the tokens to generate
    drafter: str = "lookup"
    runs: int = 1  # for each seed
    stretch: int = 1  # multiplies the prompts' lengths


def make_scenarios(step_times):
    machines = {name: Machine(samples) for name, samples in step_times.items() if not name.endswith(" busy")}
    scenarios = {}
    for name, machine in list(machines.items()):
        scenarios[f"{name}, changing load"] = Scenario([(machine, n, 150 * n) for n in (1, 4, 1, 16, 1, 4, 1)])
        for n in (1, 4):
            scenarios[f"{name}, {n} req, long prompts"] = Scenario([(machine, n, TOKENS[n])], stretch=6)
        for drafter in ("useless", "silent", "underconfident", "overconfident"):
            for n in (1, 4):
                scenarios[f"{name}, {n} req, {drafter} drafter"] = Scenario([(machine, n, TOKENS[n] // 2)], drafter)
        if samples := step_times.get(f"{name} busy"):
            busy = machines[f"{name} busy"] = Machine(samples, machine)
            for n, tokens in TOKENS.items():
                phases = [(machine, n, tokens // 4), (busy, n, tokens // 8), (machine, n, tokens)]
                scenarios[f"{name}, {n} req, busy spell"] = Scenario(phases)
                phases = [(busy, n, tokens // 16), (machine, n, tokens // 2)]
                scenarios[f"{name}, {n} req, busy start"] = Scenario(phases, runs=2)
    for name, machine in machines.items():
        for n, tokens in TOKENS.items():
            scenarios[f"{name}, {n} req"] = Scenario([(machine, n, tokens)])
            scenarios[f"{name}, {n} req, cold start"] = Scenario([(machine, n, 100 * n)], runs=4 if n == 1 else 2)
    return scenarios


def make_proposals(answer, drafter):
    """For each position: the tree with its nodes from the likeliest down, and their probabilities of acceptance."""
    proposals = []
    for _, tokens, parents, probs in answer["steps"]:
        if drafter == "useless":
            tokens, parents, probs = [-1] * 17, list(range(-1, 16)), [0.9] * 17
        if drafter == "silent":
            tokens, parents, probs = tokens[:1], [-1], [1.0]
        probs = [{"underconfident": 0.4 * p, "overconfident": p**0.4}.get(drafter, p) for p in probs]
        paths = [1.0]
        for parent, prob in zip(parents[1:], probs[1:], strict=True):
            paths.append(paths[parent] * prob)
        order = sorted(range(len(paths)), key=lambda node: -paths[node])
        proposals.append((Tree(tokens, parents, probs).keep(order), [paths[node] for node in order[1:]]))
    return answer["context"], [step[0] for step in answer["steps"]], proposals


def simulate(planner, scenario, answers, seed):
    """Return the tokens a second. The planner sees noisy times, but the total counts the noise at its mean."""
    rng = random.Random(seed)
    queue, noise_index = cycle(rng.sample(answers, len(answers))), rng.randrange(10**6)
    requests = [[*next(queue), 0] for _ in range(16)]  # the context, the answer, its proposals and the position
    total_tokens, elapsed, sizes_seen = 0, 0.0, set()
    for machine, count, num_tokens in scenario.phases:
        end = total_tokens + num_tokens
        while total_tokens < end:
            batch = requests[:count]
            contexts = [scenario.stretch * request[0] + request[3] for request in batch]
            shape, plan, draft_seconds = BatchShape(count, count, sum(contexts), sum(contexts)), Plan(), 0.0
            if budget := planner.budget(shape, contexts, MAX_ROWS - count):
                proposals = []
                for _, _, trees, position in batch:
                    tree, paths = trees[position]
                    size = 1 + sum(takewhile(bool, map(ge, paths, budget.min_probs)))
                    proposals.append(Tree(tree.tokens[:size], tree.parents[:size], tree.probs[:size]))
                plan = planner.plan(shape, budget, proposals, MAX_ROWS - count)
                slow = scenario.drafter == "useless"
                draft_seconds = 0.2 * machine.seconds(shape) if slow else LOOKUP_SECONDS * count
                sizes = [len(tree) for tree in plan.trees]
                shape = BatchShape(sum(sizes), count, shape.context, sum(map(mul, sizes, contexts)))
            new_tokens = []
            for index, request in enumerate(batch):
                _, answer, _, start = request
                node, position = 0, start
                while node is not None and position < len(answer):
                    node = plan.trees[index].child(node, answer[position]) if budget else None
                    position += 1
                new_tokens.append(answer[start:position])
                total_tokens, request[3] = total_tokens + position - start, position
                if position == len(answer):
                    requests[index] = [*next(queue), 0]
            first_pass = FIRST_PASS_SECONDS * (shape.num_rows not in sizes_seen)
            sizes_seen.add(shape.num_rows)
            seconds, noise_index = machine.seconds(shape), noise_index + 1
            measured = seconds * machine.noise[noise_index % len(machine.noise)] + first_pass
            planner.observe(plan, new_tokens if budget else [], StepTime(shape, measured, draft_seconds, 0.0))
            elapsed += seconds * machine.mean_noise + first_pass + draft_seconds
    return total_tokens / (elapsed + getattr(getattr(planner, "_cost_model", None), "overhead", 0))


class MeteredCostModel(CostModel):
    overhead = 0.0  # the seconds that its updates and predictions are taken to cost

    def observe(self, *args):
        self.overhead += MODEL_SECONDS
        super().observe(*args)

    def seconds(self, *args):
        self.overhead += MODEL_SECONDS
        return super().seconds(*args)


class FixedSize(FixedPlanner):
    """Verifies the likeliest `size` drafts of each request."""

    def __init__(self, size):
        super().__init__(((0,),) * size)

    def budget(self, shape, contexts, free_rows):
        return DraftBudget([0.0] * self.reserved_rows) if self.reserved_rows else None

    def plan(self, shape, budget, proposals, free_rows):
        return Plan(proposals, proposals, budget)


class MovingAverage:
    """A cost model that interpolates between moving averages of the time, one for each doubling of the rows."""

    def __init__(self):
        self.averages = {}

    def observe(self, shape, seconds):
        key = round(math.log2(shape.num_rows))
        rows, mean, count = self.averages.get(key, (shape.num_rows, seconds, 0))
        rate, seconds = max(0.03, 1 / (count + 1)), min(seconds, 1.3 * mean)
        self.averages[key] = rows + rate * (shape.num_rows - rows), mean + rate * (seconds - mean), count + 1

    def seconds(self, shape, max_extra_rows, context_per_row):
        rows = shape.num_rows + np.arange(max_extra_rows + 1)
        sizes, times, _ = np.array(sorted(self.averages.values()) or [(1, 0.02, 0)]).T
        times = np.minimum.accumulate(times[::-1])[::-1]  # Fewer rows never take longer.
        curve = np.interp(rows, sizes, times) * (rows / rows.clip(sizes[0], sizes[-1])) ** 0.6 + 0.002 * times[0] * rows
        if self._rng.random() < 0.02:  # To explore, one step sees rows as much faster or slower.
            return curve[0] + (curve - curve[0]) * self._rng.choice([0.3, 3])
        return curve


def run_variant(variant, scenario, answers, seeds):
    """Return the log throughput for each seed."""
    if variant == "best fixed tree":
        best = None
        for size in (0, 1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32):
            rates = np.log([simulate(FixedSize(size), scenario, answers, seed) for seed in seeds])
            if best is None or rates.mean() > best.mean():
                best = rates
            elif rates.mean() < best.mean() - 0.02 or scenario.drafter == "silent":
                break
        return best
    # The moving average is taken to cost no time, so it sees every step. It explores in its own way.
    changes = WITHOUT["throttle"] | WITHOUT["exploration schedule"] if variant == "moving average" else {}
    model, rates = MovingAverage if variant == "moving average" else MeteredCostModel, []
    with patch.multiple("outrider.engine.planner", CostModel=model, **WITHOUT.get(variant, changes)):
        for seed in seeds:
            planner = AdaptivePlanner()
            planner._cost_model._rng = np.random.default_rng(seed)
            rates.append(simulate(planner, scenario, answers, seed))
    return np.log(rates)


def replay(args, recording):
    answers = cache(lambda drafter: [make_proposals(answer, drafter) for answer in recording["answers"]])
    print("The planner's gain in throughput over each baseline, or over itself without a part: % ± standard error.\n")
    print("| Scenario | Tokens/s | " + " | ".join(args.against) + " |\n" + "|---" * (2 + len(args.against)) + "|")
    for name, scenario in make_scenarios(recording["step_times"]).items():
        if re.search(args.scenarios, name):
            setup = scenario, answers(scenario.drafter), range(args.seeds * scenario.runs)
            ours = run_variant("planner", *setup)
            gains = [ours - run_variant(variant, *setup) for variant in args.against]
            cells = [f"{100 * math.expm1(g.mean()):+.1f} ± {100 * g.std(ddof=1) / len(g) ** 0.5:.1f}" for g in gains]
            print(f"| {name} | {math.exp(ours.mean()):.1f} | " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    times, drafts, table = map(commands.add_parser, ("record-times", "record-drafts", "replay"))
    for command, run in ((times, record_times), (drafts, record_drafts), (table, replay)):
        command.add_argument("recording", type=Path)
        command.set_defaults(run=run)
    for command in (times, drafts):
        command.add_argument("model")
        command.add_argument("--quantization")
    times.add_argument("--name", required=True)
    times.add_argument("--rounds", type=int, default=12, help="timings of each shape")
    times.add_argument("--busy", action="store_true", help="beside a busy process; also record the name without it")
    drafts.add_argument("prompts", type=Path, help="JSON lines in Spec-Bench's format")
    drafts.add_argument("--num-prompts", type=int, default=30)
    variants = ["best fixed tree", "moving average", *WITHOUT]
    table.add_argument("--against", nargs="+", choices=variants, default=variants)
    table.add_argument("--scenarios", default="", help="a regular expression that selects them by name")
    table.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()
    recording = json.loads(args.recording.read_text()) if args.run is replay or args.recording.exists() else {}
    args.run(args, recording)
    if args.run is not replay:
        args.recording.write_text(json.dumps(recording, separators=(",", ":")))


if __name__ == "__main__":
    main()
