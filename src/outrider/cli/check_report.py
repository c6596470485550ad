"""A check's report as text."""

from typing import Any

from outrider.cli.tables import number, sampling_of, table
from outrider.cli.terminal import counted

_KINDS = {
    "eagle": "EAGLE head",
    "eagle3": "EAGLE-3 head",
    "dflash": "DFlash head",
    "draft_model": "draft model",
    "mtp": "MTP layers",
}


def format_report(report: dict[str, Any]) -> str:
    lines = [
        f"{report['model']}, {report['weight_type']} weights",
        f"{counted(report['num_prompts'], 'prompt')}, {sampling_of(report)}",
    ]
    for drafter in report["drafters"]:
        body = [*_fit(drafter, report["target"]), "", *_acceptance(drafter["acceptance"]), *_diagnosis(drafter)]
        lines += ["", f"Drafter {drafter['name']}: {drafter['verdict']}", *(f"  {line}".rstrip() for line in body)]
    if report["speed"]:
        lines += ["", *_speed(report["speed"]), "", f"Recommendation: {report['recommendation']['text']}."]
    return "\n".join(lines)


def _fit(drafter: dict[str, Any], target: dict[str, Any]) -> list[str]:
    fit = drafter["fit"]
    if fit["kind"] not in _KINDS:
        return ["Fits any model: it matches text, and has no weights"]
    lines = [
        f"Fits: {_KINDS[fit['kind']]}, {fit['layout']} layout, {fit['num_parameters'] / 1e6:,.1f}M parameters "
        f"({fit['size_ratio']:.1%} of the target's)",
        f"RoPE base: {_rope_base(fit)} (the target's is {_rope_base(target)})",
        f"Vocabulary: {fit['vocab_size']:,} tokens (the target has {target['vocab_size']:,})",
    ]
    if (coverage := drafter["vocabulary_coverage"]) is not None:
        lines[-1] += f", covering {coverage:.1%} of the answers"
    if fit["taps"]:
        taps = ", ".join(map(str, fit["taps"]))
        lines.append(f"Taps: the stream after {taps} of the target's {target['num_layers']} layers")
    if fit["taps"] and fit["kind"] != "mtp":
        lines.append(f"Made for: {fit['trained_for'] or 'not recorded'}")
    return lines


def _rope_base(model: dict[str, Any]) -> str:
    return "none" if model["rope_base"] is None else f"{model['rope_base']:,.10g}"


def _acceptance(acceptance: dict[str, Any]) -> list[str]:
    rows = [("depth", "conditional", "", "cumulative", "")]
    for one in acceptance["depths"]:
        conditional = number(one["conditional"], "{:.0%}"), f"{one['accepted']}/{one['reached']}"
        cumulative = number(one["cumulative"], "{:.0%}"), f"{one['accepted']}/{one['proposed']}"
        rows.append((str(one["depth"]), *conditional, *cumulative))
    steps = counted(acceptance["num_steps"], "step")
    lines = [*table(rows), f"Tokens a step: {number(acceptance['tokens_per_step'], '{:.2f}')}, over {steps}"]
    if acceptance["num_looping"]:
        lines.append(f"Answers that loop, which flatters these rates: {acceptance['num_looping']}")
    return lines


def _diagnosis(drafter: dict[str, Any]) -> list[str]:
    lines = []
    if drafter["trials"] is not None and drafter["verdict"] != "misconfigured":
        if causes := dict.fromkeys(trial["cause"] for trial in drafter["trials"]):
            lines.append(f"Tried, with no gain beyond noise: {', '.join(causes)}")
        if "template" not in causes:
            lines.append("The template was not judged: that needs answers with it and without, neither empty nor loops")
    if found := drafter["diagnosis"]:
        lines += [f"Cause ({found['cause'].replace('_', ' ')}): {found['finding']}", f"Remedy: {found['remedy']}"]
    return ["", *lines] if lines else []


def _speed(sides: list[dict[str, Any]]) -> list[str]:
    rows = [
        ("with planned trees", "tokens/s", "ratio", "95% interval", "tokens a step", "same tokens"),
        ("plain", number(sides[0]["plain"]["tokens_per_second"], "{:.1f}"), "", "", "", ""),
    ]
    rows += [
        (
            " + ".join(side["drafters"]),
            number(side["speculative"]["tokens_per_second"], "{:.1f}"),
            number(side["speedup"], "{:.2f}x"),
            number(side["speedup_interval"], "{0[0]:.2f}-{0[1]:.2f}"),
            number(side["speculative"]["tokens_per_step"], "{:.2f}"),
            "yes" if side["identical"] else "NO",
        )
        for side in sides
    ]
    lines = [line.rstrip() for line in table(rows)]
    if looping := sides[0]["num_looping"]:
        lines.append(f"Answers that loop: {looping} of {sides[0]['num_prompts']}, left out of the speeds")
    return lines
