"""The drafters. Nothing outside this package knows how any of them works."""

from outrider.drafters.plan import DrafterPlan

__all__ = ["DrafterPlan"]
