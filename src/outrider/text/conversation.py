"""The one way from a conversation to token ids, for the server, Python and every job.

`encode_conversation` takes four steps:

1. Choose the chat template.
2. Check and copy the messages (messages.py), and guard their special tokens if asked to (plain_text.py).
3. Supply what the template would drop or refuse (adaptation.py), which template_probe.py finds out by rendering.
4. Give each content the form that the template reads, then render and tokenize.
"""

from collections.abc import Mapping
from typing import Any

from outrider.config import checks
from outrider.errors import InputError
from outrider.text.adaptation import ConversationAdapter
from outrider.text.image_processor import ImageInputs, ImageProcessor, ImageSources
from outrider.text.messages import (
    ROLES,
    TEXT_KEYS,
    THINKING_TYPES,
    Turn,
    content_of,
    for_template,
    map_texts,
    parse_tool_call,
    read_messages,
    text_of,
    valid_unicode,
)
from outrider.text.plain_text import guard_for
from outrider.text.template_probe import template_reads
from outrider.text.tokenizer import Tokenizer, check_text

__all__ = [
    "ROLES",
    "TEXT_KEYS",
    "THINKING_TYPES",
    "check_messages",
    "content_of",
    "encode_conversation",
    "parse_tool_call",
    "template_reads",
    "text_of",
]

_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")


def encode_conversation(
    tokenizer: Tokenizer,
    messages: object,
    image_processor: ImageProcessor | None = None,
    *,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    chat_template: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    adapt_to: str | None = None,
    split_special_tokens: bool = False,
    limit: int | None = None,
) -> tuple[list[int], ImageInputs | None]:
    """A conversation's token ids, and its images if it has any. The template's options are Transformers'.

    Args:
        chat_template: Jinja text, or the name of one of the model's templates.
        adapt_to: The template text that says how the model writes calls, by default the template's own. The server
            passes the text that its reply parser was detected from, so that the prompt and the parser agree.
        split_special_tokens: Keep special tokens that messages, tools and documents spell as plain text. Without it,
            a text that holds the end of a turn, such as <|im_end|>, ends its turn and can forge others.
        limit: A number of tokens. A prompt that is far longer is refused before all of it is tokenized.
    """
    if not isinstance(chat_template_kwargs, dict | None):
        raise checks.invalid("chat_template_kwargs", "a dict of the template's variables", chat_template_kwargs)
    variables = dict(chat_template_kwargs or {})
    if add_generation_prompt and continue_final_message:
        message = "continue_final_message leaves the last turn open; set add_generation_prompt to false"
        raise InputError(message, "continue_final_message")
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise InputError(f"chat_template_kwargs cannot set {name!r}; remove it", "chat_template_kwargs")
    if chat_template is None and image_processor is not None:
        chat_template = image_processor.chat_template
    template = _choose_template(tokenizer, chat_template, has_tools=variables.get("tools") is not None)

    if adapt_to is None:
        pair = (tokenizer.chat_templates.get(name, "") for name in ("default", "tool_use"))
        adapt_to = "\n".join(pair) if chat_template is None else template

    turns = read_messages(messages, template, takes_images=image_processor is not None)
    in_openai_form = _parse_calls(turns) and _are_function_tools(variables.get("tools") or [])
    # A tokenizer that formats conversations in code knows tools, and never reads a special token from text.
    guard = guard_for(tokenizer, template) if split_special_tokens and template else None
    try:
        turns, variables = map_texts(valid_unicode, [turns, variables])
        if guard:
            turns = [guard.guard_message(turn) for turn in turns]
            variables |= {name: guard.guard(variables[name]) for name in ("tools", "documents") if name in variables}
        adapter = ConversationAdapter(template, adapt_to, variables, takes_images=image_processor is not None)
        if template:
            turns = adapter.adapt(turns, in_openai_form, continue_final_message)
        else:
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
    except RecursionError:
        raise InputError("the messages or tools are nested too deeply; flatten them", "messages") from None
    images: ImageSources | None = None if image_processor is None else []
    ready = [for_template(turn, template, images) for turn in turns]

    options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
    if image_processor is None and (backend := tokenizer.transformers_tokenizer) is not None:
        variables |= {"chat_template": template} if template else {}
        tokenize = not (guard or adapter.needs_completion)
        try:
            text = backend.apply_chat_template(ready, tokenize=tokenize, return_dict=False, **options, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"the chat template failed on these messages: {error}; change them", "messages") from error
        if tokenize:
            return text, None
    else:
        from outrider.text.chat_template import render_chat

        text = render_chat(template, ready, tokenizer.special_tokens | variables, **options)
    text = adapter.complete(text)
    # The template writes its own BOS, so no special tokens are added.
    if image_processor is not None and images:
        return image_processor.encode(guard.separated(text) if guard else text, images, add_special_tokens=False)
    if guard:
        return guard.encode(tokenizer, text, limit), None
    return tokenizer.encode(text, add_special_tokens=False, limit=limit), None


def check_messages(messages: object, *, images: ImageSources | None = None) -> list[Turn]:
    """Check and copy `messages` with no template at hand, as prompt files do. Each content becomes a string.

    If a list is given for `images`, each content becomes a list of parts, and the list receives the images unopened.
    """
    return [for_template(turn, "", images) for turn in read_messages(messages, "", takes_images=images is not None)]


def _choose_template(tokenizer: Tokenizer, chosen: str | None, has_tools: bool) -> str:
    """The template's text. It is empty for a tokenizer that formats conversations in code."""
    templates = tokenizer.chat_templates
    if chosen is not None:
        if chosen not in templates and "{" not in check_text(chosen, "chat_template"):
            message = f"chat_template {chosen!r} is not a Jinja template; pass the template's text"
            raise InputError(message, "chat_template")
        return templates.get(chosen, chosen)
    if not tokenizer.has_chat_template:
        raise InputError(
            "this model has no chat template; use its instruction-tuned version, pass a chat_template, "
            "or send plain text (outrider generate --raw, generate() in Python, or /v1/completions)"
        )
    name = "tool_use" if has_tools and "tool_use" in templates else "default"
    if name not in templates and not tokenizer.formats_chat:
        raise InputError(f"this model has no default chat template; set chat_template to one of {sorted(templates)}")
    return templates.get(name, "")


def _parse_calls(turns: list[Turn]) -> bool:
    """Parse the arguments of each call in place, and say whether all calls are in OpenAI's form."""
    in_openai_form = True
    for turn in turns:
        if not turn.get("tool_calls"):
            turn.pop("tool_calls", None)
            continue
        try:
            turn["tool_calls"] = [parse_tool_call(call, "tool_calls") for call in turn["tool_calls"]]
        except (InputError, TypeError):
            in_openai_form = False
    return in_openai_form


def _are_function_tools(tools: object) -> bool:
    return isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) and "function" in tool for tool in tools)
