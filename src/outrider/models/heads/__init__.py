"""Draft heads: small networks that foretell tokens from the target's hidden states."""

from outrider.models.heads.block import BlockHead
from outrider.models.heads.step import StepHead

__all__ = ["BlockHead", "StepHead"]
