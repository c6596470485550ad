"""Finding the target's embedding and LM head among its tensors, whatever its family calls them."""

from torch import Tensor

from outrider.models.checkpoint import Checkpoint
from outrider.models.spec import ModelSpec

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"

_OUTPUT_MODULES = ("lm_head", "embed_out", "output", "head")


def target_table(checkpoint: Checkpoint, spec: ModelSpec, which: str) -> Tensor:
    """[vocabulary, hidden], for `EMBEDDING` or `LM_HEAD`. A tied model has one table for both."""
    if not checkpoint.tensors:
        checkpoint.fetch_weights()
    names = [name for name, info in checkpoint.tensors.items() if info.shape == (spec.vocab_size, spec.hidden_size)]
    if not names:
        raise ValueError(
            f"model {checkpoint.name!r} has no embedding of its own width for a head to share; use the lookup drafter"
        )

    def misfit(name: str) -> tuple[bool, int]:
        is_output = name.removesuffix(".weight").rpartition(".")[2] in _OUTPUT_MODULES
        return is_output != (which == LM_HEAD), len(name)  # MTP layers keep copies under longer names

    return checkpoint.load(min(names, key=misfit))
