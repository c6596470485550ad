"""The errors that callers act on by their type. Nothing reads a message to find out what went wrong."""

from typing import Any


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the cause and the remedy.

    Attributes:
        field: The option or request field at fault, such as "top_p" or "messages[2].role". None means the prompt.
    """

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ModelError(ValueError):
    """The model itself failed on valid input, for example by giving no finite logit."""


class CheckpointError(InputError):
    """A checkpoint as a whole cannot be used. `problem` completes a sentence whose subject is the checkpoint."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"model {name!r} {problem}", "model")
        self.name, self.problem = name, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.problem)


class PromptTooLongError(InputError):
    """A prompt leaves no room for an answer. Each HTTP API has its own words for that, which agents react to."""
