"""Draft heads: small networks that predict tokens from the target's hidden states."""

from outrider.models.heads.modules import BlockHead, StepHead

__all__ = ["BlockHead", "StepHead"]
