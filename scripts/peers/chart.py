"""The headline chart. It has a background of its own, so it reads the same on light and dark pages."""

from pathlib import Path
from typing import Any

from outrider.files import atomic_path
from peers import figures
from peers.results import Record, Results
from peers.settings import OURS
from peers.targets import model_names

_PANELS = {
    "int8": ("8-bit weights", ["lookup + small", "default", "plain", "peer speculative", "peer plain"]),
    "int4": ("4-bit weights", ["ours", "peer"]),
}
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

    heats = {heat: turns for heat in _PANELS if (turns := figures.usable(results.of(heat)))}
    if not heats:
        raise ValueError(f"{results.path} has no timed turn of the int8 or int4 heat to draw; run those first")
    large, _, small = model_names(results)
    sizes = [len(_PANELS[heat][1]) for heat in heats]
    widest = max(figures.speed(turns, name) for heat, turns in heats.items() for name in _PANELS[heat][1])
    with matplotlib.rc_context({"svg.hashsalt": "speed", "font.size": 10, "text.color": _INK}):
        figure = Figure(figsize=(8, 1.2 + 0.42 * sum(sizes)), dpi=150, layout="constrained", facecolor="white")
        figure.get_layout_engine().set(w_pad=0.15, h_pad=0.08)  # type: ignore[union-attr, call-arg]
        panels = figure.subplots(len(heats), squeeze=False, height_ratios=sizes)[:, 0]
        for axes, (heat, turns) in zip(panels, heats.items(), strict=True):
            _draw(axes, *_PANELS[heat], turns, small)
            axes.set_xlim(0, 1.22 * widest)
        figure.suptitle(f"Tokens a second, {large}", fontsize=13, fontweight="bold")
        conditions = results.conditions
        note = f"{conditions['cpu']}, {conditions['threads']} threads, greedy. Peers at the best settings found."
        figure.supxlabel(note, fontsize=8.5, color=_FAINT)
        with atomic_path(path.resolve()) as temporary:
            figure.savefig(temporary, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw(axes: Any, title: str, names: list[str], turns: list[Record], small: str) -> None:
    runs = [turns[0]["sides"][name] for name in names]
    speeds, own = [figures.speed(turns, name) for name in names], [run["engine"] == OURS for run in runs]
    bars = axes.barh(range(len(names)), speeds, 0.68, color=[_OURS if one else _PEERS for one in own])
    ratios = [f"  ({speed / speeds[-1]:.1f}x)" for speed in speeds[:-1]] + [""]
    axes.bar_label(bars, [f"{speed:.1f}{ratio}" for speed, ratio in zip(speeds, ratios, strict=True)], padding=5)
    axes.set_yticks(range(len(names)), [_label(run, small) for run in runs], color=_INK)
    axes.set_title(f"{title}, {len(turns)} prompts", loc="left", fontsize=10, color=_FAINT)
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.tick_params(length=0, pad=8)
    axes.spines[:].set_visible(False)


def _label(run: Record, small: str) -> str:
    setting, size = run["setting"], small.removeprefix("SmolLM2-").removesuffix("-Instruct")
    if "drafter=auto" in setting:
        return f"{run['engine']}, default"
    ways = ["lookup"] * ("ngram" in setting or "lookup" in setting) + [f"{size} draft"] * (small in setting)
    return f"{run['engine']}, {' + '.join(ways) or 'plain'}"
