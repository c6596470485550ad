"""The history of a chat."""

from typing import TYPE_CHECKING

from outrider.config import SamplingParams

if TYPE_CHECKING:
    from outrider.llm.generation import Generation
    from outrider.llm.runner import Runner


class Conversation:
    def __init__(self, runner: "Runner", params: SamplingParams, system: str | None) -> None:
        self.runner = runner
        self._params = params
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self.prepare("Hi")  # a missing template or a bad option fails now, before the weights load

    def prepare(self, message: str) -> "Generation":
        """Check the next message. The history changes only through `remember`."""
        asked = {"role": "user", "content": message}
        messages = [*self._opening, *self._turns, asked]
        alone = self.runner.prepare_chat([*self._opening, asked], self._params)
        if not self._turns:
            return alone
        length, limit = len(self.runner.intake.encode_chat(messages)[0]), self.runner.max_model_len
        if length + max(self._params.min_tokens, 1) > limit:
            raise ValueError(
                f"the context is full: with this message the conversation has {length:,} tokens, and the limit is "
                f"{limit:,}; /clear starts again, and /undo drops the last exchange"
            )
        return self.runner.prepare_chat(messages, self._params)

    def remember(self, message: str, answer: str) -> None:
        self._turns += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]

    def undo(self) -> bool:
        """Forget the last exchange, if there is one."""
        had_turns = bool(self._turns)
        del self._turns[-2:]
        return had_turns

    def clear(self) -> None:
        self._turns.clear()
