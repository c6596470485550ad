"""The one way from a conversation to token ids, for the server, Python and every job.

`encode_conversation` takes four steps, and the functions below it come in the same order:

1. Choose the chat template.
2. Check the messages, and copy them with OpenAI's many spellings of text and images reduced to one.
3. Adapt them to the template: rename the developer role, and write tools as text, if it does not know them.
4. Give each content the form that the template reads, then render and tokenize.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from outrider.config import checks
from outrider.errors import InputError
from outrider.text.image_processor import ImageInputs, ImageProcessor, ImageSources
from outrider.text.tokenizer import Tokenizer, check_text

_Message = dict[str, Any]
_Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image", "image": its source, "field": its place}

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # By the part's type.
_IMAGE_TYPES = ("image", "image_url", "image_pil", "input_image")
_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_JINJA_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_JINJA_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_TOOLS_PREAMBLE = """\
You can call these functions, each given as JSON:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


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
) -> tuple[list[int], ImageInputs | None]:
    """A conversation's token ids, and its images if it has any. The template's options are Transformers'.

    Args:
        chat_template: Jinja text, or the name of one of the model's templates.
        adapt_to: The template text that step 3 inspects, by default the template's own. The server passes the text
            that its reply parser was detected from, so that the prompt and the parser agree on the form of a call.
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

    copies = _read_messages(messages, template, takes_images=image_processor is not None)
    if adapt_to is None and template:
        pair = (tokenizer.chat_templates.get(name, "") for name in ("default", "tool_use"))
        adapt_to = "\n".join(pair) if chat_template is None else template
    adapted = _adapt(copies, variables, adapt_to)
    _require_contents(copies)  # After adapting, which gives some messages their content.
    images: ImageSources | None = None if image_processor is None else []
    ready = [_for_template(message, template, images) for message in adapted]

    options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
    if image_processor is None and (backend := tokenizer.transformers_tokenizer) is not None:
        variables |= {"chat_template": template} if template else {}
        try:
            return backend.apply_chat_template(ready, return_dict=False, **options, **variables), None
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"the chat template failed on these messages: {error}; change them", "messages") from error
    from outrider.text.chat_template import render_chat

    # The template writes its own BOS, so no special tokens are added.
    text = render_chat(template, ready, tokenizer.special_tokens | variables, **options)
    if image_processor is not None and images:
        return image_processor.encode(text, images, add_special_tokens=False)
    return tokenizer.encode(text, add_special_tokens=False), None


def check_messages(messages: object, *, images: ImageSources | None = None) -> list[_Message]:
    """Check and copy `messages` with no template at hand, as prompt files do. Each content becomes a string.

    If a list is given for `images`, each content becomes a list of parts, and the list receives the images unopened.
    """
    copies = _read_messages(messages, "", takes_images=images is not None)
    _require_contents(copies)
    return [_for_template(message, "", images) for message in copies]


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


def _read_messages(messages: object, template: str, takes_images: bool) -> list[_Message]:
    """Copies without null values. A role outside `ROLES` must be one that the template names."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list of at least one message, such as [{_EXAMPLE}]", "messages")
    copies = []
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise InputError(f"{field} must be an object such as {_EXAMPLE}, not {type(message).__name__}", field)
        copy = {key: value for key, value in message.items() if value is not None}
        role = copy.get("role")
        if role not in ROLES and not (isinstance(role, str) and role and any(q + role + q in template for q in "'\"")):
            found = "missing" if role is None else repr(role)
            raise InputError(f"{field}.role is {found}; use 'system', 'user', 'assistant' or 'tool'", f"{field}.role")
        if isinstance(content := content_of(copy), list | tuple):
            copy["content"] = [
                _read_part(part, f"{field}.content[{i}]", takes_images) for i, part in enumerate(content)
            ]
        elif content is not None:
            copy["content"] = check_text(content, f"{field}.content")
        copies.append(copy)
    return copies


def content_of(message: Mapping[str, Any]) -> Any:
    """A message's content. OpenAI's API gives the text of a refusal in a field of its own."""
    content, refusal = message.get("content"), message.get("refusal")
    return refusal if content is None and isinstance(refusal, str) else content


def text_of(message: Mapping[str, Any]) -> str:
    """The text of a message whose parts have been read. Parts are joined with a newline, as in vLLM."""
    content = content_of(message) or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def _read_part(part: object, field: str, takes_images: bool) -> _Part:
    if not isinstance(part, Mapping):
        return _text_part(check_text(part, field))
    kind = part.get("type", "text" if "text" in part else next(iter(part), None))
    if isinstance(kind, str) and (key := TEXT_KEYS.get(kind)):
        return _text_part(check_text(part.get(key), f"{field}.{key}"))
    if kind not in _IMAGE_TYPES:
        raise InputError(f"{field} has type {kind!r}, but only text and images are supported; remove that part", field)
    if not takes_images:
        remedy = "remove that part, or send it to a vision-language model"
        raise InputError(f"{field} has type {kind!r}, but only text is supported here; {remedy}", field)
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    return {"type": "image", "image": source.get("url") if isinstance(source, Mapping) else source, "field": field}


def _require_contents(messages: list[_Message]) -> None:
    """Only an assistant's turn that calls a tool or holds reasoning may have no content."""
    for index, message in enumerate(messages):
        has_substitute = message.get("tool_calls") or message.get("function_call") or _reasoning_of(message)
        if "content" not in message and not (message["role"] == "assistant" and has_substitute):
            field = f"messages[{index}].content"
            raise InputError(f"{field} is missing or null; give the message's text", field)


def _adapt(messages: list[_Message], variables: dict[str, Any], template: str | None) -> list[_Message]:
    """Rewrite what the template would not understand, changing `messages` and `variables` in place.

    `template` is None for a tokenizer that formats conversations in code, and knows tools. Calls and tools in another
    form than OpenAI's were written for this very template, so a conversation that has any keeps its tools as they are.
    """
    tools = variables.get("tools") or []
    in_openai_form = isinstance(tools, list | tuple) and all(isinstance(t, Mapping) and "function" in t for t in tools)
    for message in messages:
        if message["role"] == "developer" and "developer" not in (template or ""):
            message["role"] = "system"
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
            continue
        try:
            message["tool_calls"] = [parse_tool_call(call, "tool_calls") for call in message["tool_calls"]]
        except (InputError, TypeError):
            in_openai_form = False
    if template is None or template_reads(template, "tools") or not in_openai_form:
        return messages
    variables.pop("tools", None)
    return _spell_out_tools(messages, tools)


@lru_cache(maxsize=32)
def template_reads(template: str, variable: str) -> bool:
    """Whether a template's Jinja code uses a variable. A mention in its text or in a string does not count."""
    name = re.compile(rf"(?<![\w.]){variable}\b")
    return any(name.search(_JINJA_STRING.sub("", code)) for code in _JINJA_CODE.findall(template))


def parse_tool_call(call: Any, field: str) -> dict[str, Any]:
    """A call in OpenAI's form, with its arguments as the dict that templates expect in place of JSON text."""
    field += ".function"
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"{field} must be an object with a name and arguments", field)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f"{field}.arguments must be the JSON text of an object", f"{field}.arguments")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _spell_out_tools(messages: list[_Message], tools: Sequence[object]) -> list[_Message]:
    """Write tools, calls and results as text in the Hermes style. Results in a row share one user's turn."""
    spelled: list[_Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            parts = [_text_part(f"<tool_response>\n{text_of(message)}\n</tool_response>")]
            parts += [part for part in _parts_of(message) if "image" in part]
            earlier = _parts_of(spelled.pop()) if before.get("role") == "tool" else []
            message = {"role": "user", "content": earlier + parts}
        elif calls := message.pop("tool_calls", None):
            parts = [_text_part(f"<tool_call>\n{_json(call['function'], 'messages')}\n</tool_call>") for call in calls]
            message["content"] = _parts_of(message) + parts
        spelled.append(message)
    if tools:
        if spelled[0]["role"] != "system":
            spelled.insert(0, {"role": "system"})
        listing = "\n".join(_json(tool, "chat_template_kwargs") for tool in tools)
        spelled[0]["content"] = [*_parts_of(spelled[0]), _text_part(_TOOLS_PREAMBLE.format(tools=listing))]
    return spelled


def _for_template(message: _Message, template: str, images: ImageSources | None) -> _Message:
    """A text model's template reads a content as one string, and a vision-language model's as a list of parts."""
    content = message.get("content", "")
    parts = [_text_part(content)] if isinstance(content, str) else content
    # Many vision templates read a system message or a tool's result as a string, though a user's turn has parts.
    is_plain = message["role"] != "user" and "is string" in template and all("text" in part for part in parts)
    if images is None or is_plain:
        message["content"] = "\n".join(part["text"] for part in parts)
    else:
        images += [(part["field"], part["image"]) for part in parts if "image" in part]
        message["content"] = [{"type": "image"} if "image" in part else part for part in parts]
    if (reasoning := _reasoning_of(message)) is not None:
        # Templates disagree on this field's name, so Transformers offers it to them under both.
        message.setdefault("thinking", reasoning)
        message["reasoning_content"] = reasoning
    return message


def _reasoning_of(message: _Message) -> object:
    return next((message[key] for key in _REASONING_KEYS if key in message), None)


def _parts_of(message: _Message) -> list[_Part]:
    content = message.get("content") or []
    return [_text_part(content)] if isinstance(content, str) else content


def _text_part(text: str) -> _Part:
    return {"type": "text", "text": text}


def _json(value: object, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise InputError(f"{field} is not JSON ({error}); use only strings, numbers, lists and dicts", field) from None
