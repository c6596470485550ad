"""The errors that callers act on by their type. Nothing reads a message to find out what went wrong."""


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
