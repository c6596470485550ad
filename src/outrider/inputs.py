"""The forms of a prompt, under vLLM's names. They are plain dicts."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    """Text to continue. `multi_modal_data` is {"image": an image or a list of them}."""

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any] | None]


class TokensPrompt(TypedDict):
    """Token ids to continue, to which nothing is added."""

    prompt_token_ids: list[int]


PromptType = str | TextPrompt | TokensPrompt
