"""Reading DFlash checkpoints."""

from pathlib import Path

import torch
from torch import Tensor

from outrider.config import checks
from outrider.models.checkpoint import Checkpoint
from outrider.models.heads import settings
from outrider.models.heads.design import DFlashDesign
from outrider.models.heads.settings import Config, first, switch
from outrider.models.heads.taps import dflash_default_taps, eagle3_default_taps, recorded_taps
from outrider.models.spec import DecoderSpec, ModelSpec

_MAX_BLOCK_SIZE = 256


def read_dflash(checkpoint: Checkpoint, target: ModelSpec) -> DFlashDesign:
    config = settings.flatten(checkpoint.config)
    nested, speculators = settings.section(config, "dflash_config"), settings.is_speculators(config)
    decoder = settings.read_decoder(config, target)
    sliding = settings.sliding_layers(config, decoder.num_layers)
    windowed = (True,) * decoder.num_layers if switch("use_swa", nested) else sliding
    decoder = settings.with_windows(decoder, windowed, nested.get("swa_window_size") or config.get("sliding_window"))
    taps = recorded = recorded_taps(config, target.num_layers)
    if taps is None:
        depth = target.num_layers
        taps = eagle3_default_taps(depth) if speculators else dflash_default_taps(depth, decoder.num_layers)
    from_anchor = switch("sample_from_anchor", nested, config)
    if from_anchor != switch("sample_from_anchor", config, nested):
        raise ValueError("sample_from_anchor differs between dflash_config and the top level; keep the right one")
    block_size = first(config.get("block_size"), nested.get("block_size"), 8 if speculators else None)
    mask = first(nested.get("mask_token_id"), config.get("mask_token_id"))
    mask_token, mask_embedding = _read_mask(checkpoint.folder / "mask_embedding.pt", mask, decoder)

    width, prefixes = decoder.hidden_size, tuple(f"layers.{index}" for index in range(decoder.num_layers))
    shapes = settings.layer_shapes(decoder, prefixes)
    shapes |= {"fc.weight": (width, len(taps) * target.hidden_size)}
    shapes |= {"hidden_norm.weight": (width,), "norm.weight": (width,)}
    return DFlashDesign(
        layout="speculators" if speculators else "native",
        decoder=decoder,
        taps=taps,
        guessed_taps=recorded is None,
        prefixes=prefixes,
        shapes=shapes,
        logit_scale=settings.logit_scale(config),
        block_size=checks.integer("block_size", block_size, 1 if from_anchor else 2, _MAX_BLOCK_SIZE),
        mask_token=mask_token,
        mask_embedding=mask_embedding,
        sample_from_anchor=from_anchor,
        both_ways=_both_ways(config, nested, sliding),
    )


def _both_ways(config: Config, nested: Config, sliding: tuple[bool, ...]) -> tuple[bool, ...]:
    causal = first(config.get("is_causal"), nested.get("causal"))
    if causal is not None:
        return (not checks.flag("is_causal or dflash_config.causal", causal),) * len(sliding)
    return tuple(not slides or switch("sliding_window_non_causal", config) for slides in sliding)


def _read_mask(path: Path, token: object, decoder: DecoderSpec) -> tuple[int, Tensor | None]:
    """The mask token, and the embedding that replaces its own, if there is one."""
    embedding = None
    if path.exists():
        try:
            embedding = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise ValueError(f"{path} is damaged or holds more than tensors; download it again") from error
        if isinstance(embedding, dict):
            saved = embedding.get("mask_token_id")
            if saved is not None and token is not None and saved != token:
                raise ValueError(f"{path} is for mask token {saved}, but config.json says {token}; correct config.json")
            token, embedding = first(token, saved), embedding.get("embedding")
        if not isinstance(embedding, Tensor) or embedding.numel() != decoder.hidden_size:
            raise ValueError(f"{path} does not hold an embedding of width {decoder.hidden_size}; download it again")
        embedding = embedding.detach().float().flatten()
    return checks.integer("mask_token_id", token, 0, decoder.vocab_size - 1), embedding
