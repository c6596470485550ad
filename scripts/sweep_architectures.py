"""Compare the engine with Transformers on a tiny random model of every causal-LM architecture that it lists.

    python scripts/sweep_architectures.py > docs/architectures.md

Name some model types to try only those. The exit status is 1 if any gave wrong output or crashed.
"""

import logging
import sys
import tempfile
import textwrap
import traceback
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import comparison
from support.architecture_settings import STAND_INS
from support.architectures import MODEL_TYPES, is_decoder_only, make_architecture
from support.internals import loader_of

WAYS = {
    "exact": "Bit-identical, with trees on paged attention",
    "trees": "Equal up to rounding, with trees on paged attention",
    "chains": "Equal up to rounding, with chains on paged attention",
    "own cache": "Equal up to rounding, with chains on the model's own attention and cache",
    "refused": "Refused at load",
    "unbuilt": "Could not be built, and count as failed",
    "wrong": "Wrong",
}


class Finding(NamedTuple):
    way: str  # one of WAYS
    reason: str = ""
    odd: bool = False  # whether it was built with odd widths


def examine(model_type: str, root: Path) -> Finding:
    try:
        if model_type in STAND_INS:
            raise ImportError(f"needs a package that is not installed; its text model is {STAND_INS[model_type]}")
        try:
            folder, odd = make_architecture(root / "odd", model_type, odd=True), True
        except Exception:  # its config or its code asks for other sizes
            folder, odd = make_architecture(root / "wide", model_type), False
        narrow = make_architecture(root / "narrow", model_type, dtype=torch.bfloat16, odd=odd)
    except Exception as error:
        return Finding("unbuilt", str(error))
    try:
        llm = comparison.open_llm(folder)
    except ValueError as error:
        reason = str(error).rpartition(";")[0]
        return Finding("refused", reason.partition(": it ")[2] or reason[reason.find("is not") :])
    prompts, verdict = comparison.some_prompts(), loader_of(llm).verdict
    try:
        for own in (llm, comparison.open_llm(narrow, dtype="auto", quantization="int8")):
            results = comparison.speculate(own, prompts)
            if own is llm and not (gap := comparison.errors(folder, results).max()) < comparison.TOLERANCE:
                return Finding("wrong", f"a log-probability is off by {gap:.1g}")
            if own.info["exact"] and not comparison.same_bits(own, prompts, results):
                return Finding("wrong", f"is said to be bit-identical, but is not in {own.info['weights']}")
    except Exception as error:
        traceback.print_exc()
        return Finding("wrong", repr(error))
    return Finding("exact" if llm.info["exact"] else comparison.way_of(llm), verdict.why_inexact or "", odd)


def report(found: dict[str, Finding]) -> str:
    def among(*ways: str) -> set[str]:
        return {name for name, finding in found.items() if finding.way in ways}

    exact, paged = among("exact"), among("exact", "trees", "chains")
    working, decoders = paged | among("own cache"), {name for name in found if is_decoder_only(name)}
    opening = (
        f"Of the {len(decoders)} decoder-only causal-LM architectures in Transformers {transformers.__version__}, "
        f"**{len(working & decoders)} work ({len(working & decoders) / max(len(decoders), 1):.0%})**. With the "
        f"encoders, decoder halves and assistants that it lists, marked †, {len(working)} of {len(found)} do. "
        f"Of the {len(paged)} on paged attention, **{len(exact)} are bit-identical "
        f"({len(exact) / max(len(paged), 1):.0%})** on the CPU.",
        "`scripts/sweep_architectures.py` wrote this page. It builds a tiny random model of each type, with windows "
        "of 8, and runs three prompts in mixed batches and chunks, with drafts that are partly right. A type works if "
        f"every log-probability is within {comparison.TOLERANCE} of Transformers' in float32, and it runs in int8. "
        "It is bit-identical if, in both types, those log-probabilities equal plain decoding's of each prompt alone, "
        "and those after a prefix hit. Heads are 18 wide, MLPs 90 and the vocabulary 317, so that no vector fits them "
        f"evenly; {sum(not found[name].odd for name in exact)} of the bit-identical types refuse such sizes, and have "
        "rounder ones. [Models](models.md) explains the ways of running.",
    )
    lines = ["# Architectures", *(f"\n{textwrap.fill(paragraph, 120)}" for paragraph in opening)]
    for way, heading in WAYS.items():
        groups = defaultdict(list)
        for name, (own, reason, _) in found.items():
            if own == way:
                groups[reason].append(f"`{name}`" + "†" * (name not in decoders))
        if groups:
            lines += ["", f"## {heading} ({sum(map(len, groups.values()))})", ""]
        if list(groups) == [""]:
            lines.append(textwrap.fill(", ".join(groups[""]), 120, break_on_hyphens=False))
        elif groups:
            lines += ["| Types | Because it |", "|---|---|"]
            lines += [f"| {', '.join(names)} | {reason} |" for reason, names in sorted(groups.items())]
    return "\n".join(lines)


def main() -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("outrider").setLevel(logging.ERROR)
    found = {}
    for model_type in sys.argv[1:] or MODEL_TYPES:
        with tempfile.TemporaryDirectory() as root:
            found[model_type] = examine(model_type, Path(root))
        print(model_type, *found[model_type], file=sys.stderr)
    print(report(found))
    return any(finding.way == "wrong" for finding in found.values())


if __name__ == "__main__":
    sys.exit(main())
