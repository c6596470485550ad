"""The export job, which writes an EAGLE-3 head in another engine's layout."""

import logging
import os
from pathlib import Path

from outrider.config import Speculation, checks
from outrider.files import make_folder, naming_failure, unfinished_files
from outrider.models.checkpoint import Checkpoint
from outrider.models.heads import head_config
from outrider.models.heads.head_config import Eagle3Config
from outrider.models.heads.head_source import EMBEDDING, LM_HEAD, target_table
from outrider.models.heads.head_writer import HeadFiles
from outrider.models.loader import ModelLoader
from outrider.models.sources import HeadSource, ModelSource, open_drafter, open_model
from outrider.ops.stored import dense

LAYOUTS = ("speculators", "sglang", "eagle")

_log = logging.getLogger("outrider")


def export_head(
    drafter: str, layout: str, output: Path, model: str | None = None, *, trust_remote_code: bool = False
) -> None:
    checks.choice("--format", layout, LAYOUTS)
    if os.path.lexists(output) and (not output.is_dir() or set(output.iterdir()) - set(unfinished_files(output))):
        raise ValueError(f"--output {output} exists and is not an empty folder; remove it, or choose another name")
    target = _open_target(drafter, model, trust_remote_code)
    source, design = open_eagle3(drafter, target)
    _check_fit(design, layout, target.spec.num_layers)
    stored = source.checkpoint
    tensors = {
        name: dense(stored.load(name)) for name in (*design.shapes, EMBEDDING, LM_HEAD) if name in stored.tensors
    }
    # SGLang and the original code take the embedding from the target, but speculators may leave it uninitialised.
    for name in (LM_HEAD, EMBEDDING) if layout == "speculators" else (LM_HEAD,):
        if name not in tensors:
            tensors[name] = target_table(target.checkpoint, target.spec, name).clone()
    make_folder(output)
    for path in unfinished_files(output):
        path.unlink()
    try:
        with naming_failure(output / "config.json"):
            HeadFiles(design, tensors, source.token_ids, *describe_target(target)).write(output, layout)
    except BaseException:
        (output / "model.safetensors").unlink(missing_ok=True)  # so that the same command can be run again
        raise


def open_eagle3(drafter: str, target: ModelLoader) -> tuple[HeadSource, Eagle3Config]:
    source = open_drafter(drafter, target, Speculation())
    if not isinstance(source, HeadSource) or not isinstance(source.config, Eagle3Config):
        kind = (
            source.kind
            if isinstance(source, HeadSource)
            else "draft_model"
            if isinstance(source, ModelSource)
            else "mtp"
        )
        raise ValueError(f"drafter {drafter!r} is of kind {kind!r}; give an EAGLE-3 head")
    source.config.decoder.require_plain()
    return source, source.config


def describe_target(target: ModelLoader) -> tuple[str, list[str], int]:
    """The target's name, architectures and hidden size, which a head's config records."""
    return target.checkpoint.name, head_config.architectures(target.checkpoint.config), target.spec.hidden_size


def _open_target(drafter: str, model: str | None, trusted: bool) -> ModelLoader:
    if model is not None:
        return open_model(Checkpoint.open(model), trust_remote_code=trusted)
    try:
        recorded = head_config.trained_for(Checkpoint.open(drafter, needs_tokenizer=False).config)
    except ValueError as error:
        raise ValueError(f"drafter {drafter!r} cannot be opened: {error}") from None
    if recorded is None:
        raise ValueError(f"drafter {drafter!r} does not record its target; name that with --model")
    try:
        return open_model(Checkpoint.open(recorded), trust_remote_code=trusted)
    except ValueError as error:
        raise ValueError(f"the drafter's recorded target cannot be opened; name it with --model ({error})") from None


def _check_fit(design: Eagle3Config, layout: str, num_layers: int) -> None:
    """Refuse a head that the layout cannot describe, and warn of settings that its engine may ignore."""
    if not design.norm_before_head and layout != "sglang":
        raise ValueError(f"the {layout} layout has no head without a final norm; use --format sglang")
    if layout == "sglang" and design.taps[0] == 0:
        raise ValueError("the head reads the embedding, which has no id in SGLang's numbering; use another --format")
    decoder, original, fixed = design.decoder, layout == "eagle", (2, num_layers // 2, num_layers - 3)
    unusual = {
        "eagle_config.use_aux_hidden_state": not design.fuses_taps and layout != "sglang",
        "bias": "fc.bias" in design.shapes and layout == "speculators",
        "norm_before_residual": design.norm_before_residual and layout != "speculators",
        "norm_before_fc": design.norm_before_fc and layout != "speculators",
        "sliding_window": any(decoder.windows) and layout != "speculators",
        "fc_norm": bool(design.tap_norms) and original,
        "norm_output": design.norm_feedback and original,
        "num_hidden_layers": decoder.num_layers > 1 and layout != "speculators",
        "head_dim": decoder.head_dim * decoder.num_heads != decoder.hidden_size and original,
    }
    if keys := [key for key, matters in unusual.items() if matters]:
        _log.warning(
            "this head depends on %s in config.json, which a loader of the %s layout may ignore; check its acceptance",
            ", ".join(keys),
            layout,
        )
    if layout == "sglang" and design.fuses_taps and design.taps[-1] == num_layers:
        _log.warning(
            "this head reads the last layer's output, which SGLang's Llama does not capture; "
            "for SGLang, train with taps below %d in --recipe",
            num_layers,
        )
    if original and design.fuses_taps and design.taps != fixed:
        _log.warning(
            "the original EAGLE code always reads layers %s; change it to read this head's %s", fixed, design.taps
        )
