"""The headline chart. It has a background of its own, so it reads the same on light and dark pages."""

from pathlib import Path
from typing import Any

from outrider.files import atomic_path
from peers import figures
from peers.results import Record, Results
from peers.settings import OURS
from peers.targets import model_names

_PANELS = {"int8": "8-bit weights", "int4": "4-bit weights"}
_OURS, _PEERS, _INK, _FAINT = "#1a7f5a", "#9aa0a6", "#1f2328", "#59636e"


def check_chart(path: Path) -> None:
    if path.suffix not in (".svg", ".png") or not path.parent.is_dir():
        raise ValueError(f"--chart needs a name that ends in .svg or .png, in a folder that exists; got {path}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ValueError("--chart needs Matplotlib; install it with: pip install matplotlib") from None


def write_chart(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    scenarios = {scenario: runs for scenario in _PANELS if (runs := figures.usable(results.of(scenario)))}
    if not scenarios:
        raise ValueError(f"{results.path} has no timed run of the int8 or int4 scenario to draw; run those first")
    large, _, small = model_names(results)
    sizes = [len(figures.ranking(runs)) for runs in scenarios.values()]
    widest = max(figures.speed(runs, figures.ranking(runs)[0]) for runs in scenarios.values())
    with matplotlib.rc_context({"svg.hashsalt": "speed", "font.size": 10, "text.color": _INK}):
        figure = Figure(figsize=(8, 1.2 + 0.42 * sum(sizes)), dpi=150, layout="constrained", facecolor="white")
        figure.get_layout_engine().set(w_pad=0.15, h_pad=0.08)  # type: ignore[union-attr, call-arg]
        panels = figure.subplots(len(scenarios), squeeze=False, height_ratios=sizes)[:, 0]
        for axes, (scenario, runs) in zip(panels, scenarios.items(), strict=True):
            _draw(axes, _PANELS[scenario], runs, small)
            axes.set_xlim(0, 1.22 * widest)
        figure.suptitle(f"Tokens a second, {large}", fontsize=13, fontweight="bold")
        conditions = results.conditions
        note = f"{conditions['cpu']}, {conditions['threads']} threads, greedy. Peers at the best settings found."
        figure.supxlabel(note, fontsize=8.5, color=_FAINT)
        with atomic_path(path.resolve()) as temporary:
            figure.savefig(temporary, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw(axes: Any, title: str, runs: list[Record], small: str) -> None:
    names, strongest = figures.ranking(runs), figures.fastest_peer(runs)
    replies = [runs[0]["engines"][name] for name in names]
    speeds, own = [figures.speed(runs, name) for name in names], [reply["engine"] == OURS for reply in replies]
    bars = axes.barh(range(len(names)), speeds, 0.68, color=[_OURS if one else _PEERS for one in own])
    against = figures.speed(runs, strongest)
    ratios = [f"  ({speed / against:.1f}x)" if one else "" for speed, one in zip(speeds, own, strict=True)]
    axes.bar_label(bars, [f"{speed:.1f}{ratio}" for speed, ratio in zip(speeds, ratios, strict=True)], padding=5)
    axes.set_yticks(range(len(names)), [_label(reply, small) for reply in replies], color=_INK)
    peer = runs[0]["engines"][strongest]["engine"]
    axes.set_title(
        f"{title}, {len(runs)} prompts; ratios are to {peer} at its best", loc="left", fontsize=10, color=_FAINT
    )
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.tick_params(length=0, pad=8)
    axes.spines[:].set_visible(False)


def _label(reply: Record, small: str) -> str:
    setting, size = reply["setting"], small.removeprefix("SmolLM2-").removesuffix("-Instruct")
    if reply["engine"] == OURS and ("drafter=auto" in setting or "drafter" not in setting):
        return f"{reply['engine']}, default"
    ways = ["lookup"] * any(word in setting for word in ("ngram", "lookup", "suffix"))
    ways += [f"{size} draft"] * (small in setting)
    return f"{reply['engine']}, {' + '.join(ways) or 'plain'}"
