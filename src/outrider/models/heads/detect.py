"""Telling from a checkpoint's contents what kind of drafter it is."""

from outrider.models.checkpoint import Checkpoint
from outrider.models.heads import settings
from outrider.models.heads.settings import Config
from outrider.models.spec import FAMILIES

_REMEDY = "use an EAGLE, EAGLE-3 or DFlash head, or a smaller model with the same tokenizer"
# Each with a piece of its class or type name, and the config keys that only it has.
_UNSUPPORTED = (
    ("DSpine", "dspine", ("transfer_dim",)),
    ("DFlash2", "dflash2", ("conv_group_size",)),
    ("DSpark", "dspark", ("markov_rank", "dspark_target_layer_ids")),
    ("LiLiCorr", "lilicorr", ()),
    ("XPress", "xpress", ("xpress_topc",)),
    ("DFly", "dfly", ()),
    ("Domino", "domino", ()),
    ("P-EAGLE", "peagle", ()),
    ("Medusa", "medusa", ("medusa_num_heads",)),
    ("MLP speculator", "mlp_speculator", ()),
    ("MLA (DeepSeek attention)", "eagle3deepseek", ("kv_lora_rank",)),
)


def refuse_unsupported(config: Config) -> None:
    """Refuse what config.json alone gives away, so that no weights are downloaded for nothing."""
    config = settings.flatten(config)
    nested = settings.section(config, "dflash_config")
    algorithm, family = config.get("speculators_model_type"), config.get("model_type")
    projector = nested.get("projector_type")
    labels = f"{settings.architectures(config)} {algorithm} {family} {projector}".lower()
    for name, label, _ in _UNSUPPORTED:
        if label in labels:
            raise _unsupported(f"{name} drafters")
    if family not in (None, *FAMILIES) and not any(word in labels for word in ("eagle", "dflash")) and not algorithm:
        return  # a whole model, unless its tensors say otherwise
    for name, _, keys in _UNSUPPORTED:
        if any(config.get(key) or nested.get(key) for key in keys):
            raise _unsupported(f"{name} drafters")
    if algorithm not in (None, "eagle3", "dflash"):
        raise _unsupported(f"speculators checkpoints of type {algorithm!r}")
    if projector is not None:
        raise _unsupported(f"DFlash heads with projector_type {projector!r}")
    refuse_family(config)


def refuse_family(config: Config) -> None:
    """A head's layers are those of the native decoder."""
    if (family := settings.flatten(config).get("model_type")) not in (None, *FAMILIES):
        raise ValueError(f"a head of model_type {family!r} is not supported; use one of type {', '.join(FAMILIES)}")


def detect_kind(checkpoint: Checkpoint) -> str:
    """One of "dflash", "eagle3", "eagle" and "draft_model". Needs the tensors: EAGLE's config looks like a model's."""
    config, tensors = checkpoint.config, checkpoint.tensors
    if "mask_hidden" in tensors:
        raise _unsupported("P-EAGLE drafters")
    labels = f"{settings.architectures(config)} {config.get('speculators_model_type')}".lower()
    if "dflash" in labels or "dflash_config" in config or "hidden_norm.weight" in tensors:
        return "dflash"
    if "eagle3" in labels or any(name.endswith(".hidden_norm.weight") for name in tensors):
        return "eagle3"
    if any(name.startswith("model.") for name in tensors):
        return "draft_model"
    if any(name.startswith("midlayer.") for name in tensors) or {"d2t", "norm.weight"} <= tensors.keys():
        return "eagle3"
    # A model saved without its "model." prefix has a final norm, which EAGLE lacks.
    is_eagle = "fc.weight" in tensors or ("norm.weight" not in tensors and "layers.0.mlp.up_proj.weight" in tensors)
    return "eagle" if is_eagle else "draft_model"


def _unsupported(what: str) -> ValueError:
    return ValueError(f"{what} are not supported; {_REMEDY}")
