"""`outrider chat`: a conversation in the terminal."""

import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from outrider.cli import terminal
from outrider.cli.answers import AnswerPrinter, cut_off_note, default_limit_note, fills_context, with_room_for_reasoning
from outrider.cli.flags import ChatTemplateKwargs, Flags, Model, NoThink, System, with_shared_flags
from outrider.cli.startup import load_weights, open_llm_engine
from outrider.cli.terminal import DEFAULT_MAX_TOKENS, speed_line
from outrider.config import SamplingParams
from outrider.interrupts import deferred_interrupt
from outrider.jobs.prompts import ANY_LENGTH, Template
from outrider.jobs.reasoning import ReasoningReader

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation

_HELP = """\
/clear  forget the conversation
/undo   forget the last exchange
/exit   leave, as Ctrl-D does
End a line with \\ to continue it. Ctrl-C stops an answer."""


class ChatHistory:
    def __init__(self, llm: "LLMEngine", params: SamplingParams, template: Template) -> None:
        self.llm = llm
        self._params, self._template = params, template
        self._turns: list[dict[str, str]] = []
        self.prepare("Hi")  # a missing template or a bad option fails now, before the weights load

    def prepare(self, message: str) -> "Generation":
        """Check the next message. The history changes only through `remember`."""
        asked = {"role": "user", "content": message}
        messages, template = [*self._turns, asked], self._template
        alone = template.prepare(self.llm, [asked], self._params)
        if not self._turns:
            return alone
        encode = self.llm.input_processor.encode_chat
        tokens, _ = encode(template.conversation(messages), limit=ANY_LENGTH, chat_template_kwargs=template.variables)
        length, limit = len(tokens), self.llm.max_model_len
        if length + max(self._params.min_tokens, 1) > limit:
            raise ValueError(
                f"the context is full: with this message the conversation has {length:,} tokens, and the limit is "
                f"{limit:,}; /clear starts again, and /undo drops the last exchange"
            )
        return template.prepare(self.llm, messages, self._params)

    def remember(self, message: str, answer: str) -> None:
        self._turns += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]

    def undo(self) -> bool:
        """Forget the last exchange, if there is one."""
        had_turns = bool(self._turns)
        del self._turns[-2:]
        return had_turns

    def clear(self) -> None:
        self._turns.clear()


@with_shared_flags(without=("n", "logprobs", "prompt_logprobs", "trace"))
def chat(
    model: Model,
    *,
    system: System = None,
    no_think: NoThink = False,
    chat_template_kwargs: ChatTemplateKwargs = None,
    flags: Flags,
) -> None:
    """Hold a conversation, with accepted drafts in colour.

    Decoding is greedy unless --temperature is given, and an answer stops at 1,024 tokens unless --max-tokens is.
    A model that reasons first gets 16,384.
    """
    options, params = flags.engine_options(model), flags.sampling_params(default_max_tokens=DEFAULT_MAX_TOKENS)
    template = Template.from_flags(False, system, no_think, chat_template_kwargs)
    llm, limit_is_default = open_llm_engine(options), "max_tokens" not in flags.given
    template.check(llm)
    reader = template.reader(llm)
    params = with_room_for_reasoning(llm, template, reader, params) if limit_is_default else params
    printer = AnswerPrinter(reader, params, terminal.GREEN)
    conversation = ChatHistory(llm, printer.params, template)
    llm.grow_cache_on_demand()
    load_weights(llm, reader.format)
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and history)
        legend = "Green text was drafted. " if terminal.has_colour(sys.stdout) else ""
        terminal.note(f"{legend}/help lists the commands.", terminal.DIM)
    while (message := _read_message()) not in (None, "/exit", "/quit"):
        if message == "/clear":
            conversation.clear()
            terminal.note("The conversation is cleared.", terminal.DIM)
        elif message == "/undo":
            undone = conversation.undo()
            terminal.note("The last exchange is forgotten." if undone else "There is nothing to undo.", terminal.DIM)
        elif message and re.fullmatch(r"/[a-z?]+", message):
            terminal.note(_HELP if message in ("/help", "/?") else f"{message} is not a command. These are:\n{_HELP}")
        elif message:
            _answer(conversation, message, reader, printer, limit_is_default=limit_is_default)


def _read_message() -> str | None:
    """The next message, or None at the end of the input."""
    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        prompt = ("... " if lines else ">>> ") if sys.stdin.isatty() else ""
        try:
            if not sys.stdout.isatty():  # `input` would put the prompt among the answers
                print(prompt, end="", file=sys.stderr, flush=True)
            lines.append(input(prompt if sys.stdout.isatty() else "").removeprefix("\ufeff").removesuffix("\r"))
        except EOFError:
            if prompt:
                terminal.note("")
            break
        except UnicodeDecodeError as error:
            raise ValueError(f"standard input is not valid {error.encoding.upper()}; convert it") from None
    return "\n".join(line.removesuffix("\\") for line in lines).strip() if lines else None


def _answer(
    conversation: ChatHistory, message: str, reader: ReasoningReader, printer: AnswerPrinter, *, limit_is_default: bool
) -> None:
    llm = conversation.llm
    try:
        generation = conversation.prepare(message)
    except ValueError as error:
        terminal.note(f"outrider: {error}")
        return
    with suppress(KeyboardInterrupt), deferred_interrupt() as interrupted:
        printer.stream(llm, generation, interrupted.is_set)
    outputs = generation.result().outputs if generation.finished else []
    if not outputs or not outputs[0].token_ids:
        terminal.note("\nStopped before the answer began; the message is forgotten.", terminal.DIM)
        return
    [output] = outputs
    # A template removes earlier reasoning by its markers, and the text lacks those that are special tokens.
    is_unmarked = reader.format.needs_special_tokens and generation.params.structured_outputs is None
    conversation.remember(
        message, reader.split(generation.prompt_token_ids, vars(output))[1] if is_unmarked else output.text
    )
    if output.finish_reason == "abort":
        terminal.note("Stopped.", terminal.DIM)
    elif note := cut_off_note(llm, reader, generation):
        terminal.note(note)
    elif fills_context(llm, generation, output):
        terminal.note(f"The context of {llm.max_model_len:,} tokens is full; /clear starts again.")
    elif limit_is_default and output.finish_reason == "length":
        terminal.note(default_limit_note(generation.params))
    line = f"{speed_line(outputs)}, {output.metrics.num_accepted_tokens:,} drafted"
    terminal.note(line + ("\n" if sys.stdin.isatty() else ""), terminal.DIM)
