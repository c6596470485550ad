"""Compare the engine with Transformers on a tiny random model of every causal-LM architecture that it lists.

    python scripts/sweep_architectures.py > docs/architectures.md

Name some model types to try only those. The exit status is 1 if any gave wrong output or crashed.
"""

import logging
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import comparison
from support.architecture_settings import STAND_INS
from support.architectures import MODEL_TYPES, is_decoder_only, make_architecture

WAYS = {
    "trees": "Work, with trees on paged attention",
    "chains": "Work, with chains: recurrent or convolution layers",
    "own cache": "Work, with chains on the model's own attention and cache",
    "refused": "Refused at load",
    "unbuilt": "Could not be built, and count as failed",
    "wrong": "Wrong",
}


def examine(model_type: str, root: Path) -> tuple[str, str]:
    """One of WAYS, and why."""
    try:
        if model_type in STAND_INS:
            raise ImportError(f"needs a package that is not installed; its text model is {STAND_INS[model_type]}")
        folder = make_architecture(root / "wide", model_type)
        narrow = make_architecture(root / "narrow", model_type, dtype=torch.bfloat16)
    except Exception as error:
        return "unbuilt", str(error)
    try:
        llm = comparison.open_llm(folder)
    except ValueError as error:
        reason = str(error).rpartition(";")[0]
        return "refused", reason.partition(": it ")[2] or reason[reason.find("is not") :]
    try:
        gap = comparison.errors(folder, comparison.speculate(llm, comparison.some_prompts())).max()
        comparison.answer(comparison.open_llm(narrow, dtype="auto", quantization="int8"), comparison.some_prompts())
    except Exception as error:
        return "wrong", repr(error)
    if not gap < comparison.TOLERANCE:
        return "wrong", f"a log-probability is off by {gap:.1g}"
    return comparison.way_of(llm), llm._llm_engine.loader.why_not_paged or ""


def report(found: dict[str, tuple[str, str]]) -> str:
    working = {name for name, (way, _) in found.items() if way in ("trees", "chains", "own cache")}
    decoders = {name for name in found if is_decoder_only(name)}
    opening = (
        f"Of the {len(decoders)} decoder-only causal-LM architectures in Transformers {transformers.__version__}, "
        f"**{len(working & decoders)} work ({len(working & decoders) / max(len(decoders), 1):.0%})**. With the "
        f"encoders, decoder halves and assistants that it lists, marked †, {len(working)} of {len(found)} do.",
        "`scripts/sweep_architectures.py` wrote this page. It builds a tiny random model of each type, with windows "
        "of 8, and runs three prompts in mixed batches and chunks, with drafts that are partly right. A type works if "
        f"every log-probability is within {comparison.TOLERANCE} of Transformers' in float32, and it runs in int8. "
        "[Models](models.md) explains the ways of running.",
    )
    lines = ["# Architectures", *(f"\n{textwrap.fill(paragraph, 120)}" for paragraph in opening)]
    for way, heading in WAYS.items():
        groups = defaultdict(list)
        for name, (own, reason) in found.items():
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
    return any(way == "wrong" for way, _ in found.values())


if __name__ == "__main__":
    sys.exit(main())
