"""`outrider serve`"""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from outrider.cli import terminal
from outrider.cli.flags import SAMPLING_FLAGS, Flags, Model, with_shared_flags
from outrider.cli.startup import Ray, RayCpus, load_weights, open_llm_engine, ray_request, serve_on_ray
from outrider.config.generation_config import DEFAULTED_FIELDS
from outrider.config.vllm import from_configs
from outrider.server.options import ServerOptions, address_of, is_loopback, listen, vllm_key_warning

_PACKAGES = ("fastapi", "prometheus_client", "uvicorn")
_HELPS = {
    "max_tokens": "Longest answer, unless the request sets its own.",
    "temperature": "Sample at this temperature; 0 is greedy. The default is the model's, or else 1.",
    "seed": "Makes the requests that give no seed repeatable, as a sequence.",
}


def _flag(metavar: str | None, text: str, *spellings: str, **settings: Any) -> Any:
    return typer.Option(*spellings, metavar=metavar, help=text, rich_help_panel="Server", **settings)


@with_shared_flags(without=SAMPLING_FLAGS.keys() - {*DEFAULTED_FIELDS, "seed"}, helps=_HELPS)
def serve(
    model: Model,
    *,
    host: Annotated[str, _flag("ADDRESS", "Listen here.", "--host")] = "127.0.0.1",
    port: Annotated[int, _flag("N", "0 takes any free port.")] = 8000,
    api_key: Annotated[list[str] | None, _flag("KEY", "Require a key. May repeat.", envvar="OUTRIDER_API_KEY")] = None,
    served_model_name: Annotated[list[str] | None, _flag("NAME", "The model's name in the API. May repeat.")] = None,
    chat_template: Annotated[str | None, _flag("FILE", "A Jinja file, or its text, to replace the model's.")] = None,
    default_chat_template_kwargs: Annotated[
        str | None, _flag("JSON", "Variables for the chat template, unless a request sets them.")
    ] = None,
    no_think: Annotated[
        bool, _flag(None, "Answer without reasoning, unless a request asks for it.", "--no-think")
    ] = False,
    trust_request_chat_template: Annotated[
        bool, _flag(None, "Let a request bring its own template.", "--trust-request-chat-template")
    ] = False,
    tool_call_parser: Annotated[str | None, _flag("NAME", "The format of tool calls, if not the detected one.")] = None,
    reasoning_parser: Annotated[str | None, _flag("NAME", "The format of reasoning, likewise.")] = None,
    enable_auto_tool_choice: Annotated[bool, _flag(None, "Always on.", "--enable-auto-tool-choice")] = False,
    generation_config: Annotated[str, _flag("auto|vllm", "auto takes sampling defaults from the model.")] = "auto",
    allowed_media_domains: Annotated[list[str] | None, _flag("HOST", "Fetch images from it. May repeat.")] = None,
    allowed_origins: Annotated[list[str] | None, _flag("ORIGIN", "Let its web pages call. May repeat.")] = None,
    allowed_hosts: Annotated[list[str] | None, _flag("HOST", "Accept this Host header. May repeat.")] = None,
    max_body_bytes: Annotated[int, _flag("N", "Largest request body.")] = ServerOptions.max_body_bytes,
    max_pending: Annotated[int, _flag("N", "Most answers running or queued.")] = ServerOptions.max_pending,
    max_stored_bytes: Annotated[
        int, _flag("N", "Memory for previous_response_id; 0 stores nothing.")
    ] = ServerOptions.max_stored_bytes,
    send_timeout: Annotated[
        float, _flag("SECONDS", "End a request whose client reads nothing for this long.")
    ] = ServerOptions.send_timeout,
    stall_timeout: Annotated[
        float, _flag("SECONDS", "/health fails while one step has taken longer.")
    ] = ServerOptions.stall_timeout,
    shutdown_timeout: Annotated[float, _flag("SECONDS", "Longest drain.")] = ServerOptions.shutdown_timeout,
    kv_transfer_config: Annotated[
        str | None,
        _flag("JSON", "Where method extract_hidden_states saves.", "--kv-transfer-config", "--kv_transfer_config"),
    ] = None,
    ray: Ray = None,
    ray_cpus: RayCpus = None,
    flags: Flags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, with /health, /metrics and a web page.

    Sampling flags set the defaults for requests that leave those fields out. Without them, the model's
    generation_config.json decides, and failing that the temperature is 1, as in the OpenAI API.
    """
    extraction = from_configs(flags.given.get("speculative_config"), kv_transfer_config)
    if extraction is not None:  # That method only saves hidden states, so the engine runs with no drafter.
        flags = Flags({"drafter": "none", **flags.given, "speculative_config": None})
    engine_options = flags.engine_options(model, seed=flags.given.get("seed"))
    options = ServerOptions(
        names=tuple(served_model_name or [model]),
        api_keys=tuple(api_key or ()),
        chat_template=_read_template(chat_template),
        default_chat_template_kwargs=_template_defaults(default_chat_template_kwargs, no_think),
        trust_request_chat_template=trust_request_chat_template,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        generation_config=generation_config,
        sampling={name: flags.given[name] for name in DEFAULTED_FIELDS if name in flags.given},
        allowed_media_domains=_listed("--allowed-media-domains", allowed_media_domains),
        allowed_origins=_listed("--allowed-origins", allowed_origins),
        allowed_hosts=_listed("--allowed-hosts", allowed_hosts),
        max_body_bytes=max_body_bytes,
        max_pending=max_pending,
        max_stored_bytes=max_stored_bytes,
        send_timeout=send_timeout,
        stall_timeout=stall_timeout,
        shutdown_timeout=shutdown_timeout,
        extraction=extraction,
    )
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ValueError(f"the server needs {', '.join(missing)}; install the extra: pip install 'outrider[serve]'")
    if warning := vllm_key_warning(options):
        terminal.note(f"outrider: warning: {warning}")
    if request := ray_request(ray, ray_cpus, flags):
        serve_on_ray(request, engine_options, options, host, port)
        return
    with listen(host, port) as listener:
        llm = open_llm_engine(engine_options)
        from outrider.server.http_server import Server
        from outrider.text.replies import ReplyFormat

        server = Server(llm, options, listener)
        parsers = {"tool_call_parser": tool_call_parser, "reasoning_parser": reasoning_parser}
        load_weights(
            llm, ReplyFormat.detect(llm.checkpoint.tokenizer_folder, chat_template=options.chat_template, **parsers)
        )
        if not options.api_keys and not is_loopback(listener):
            terminal.note("outrider: warning: anyone who can reach this address can use the model; set --api-key")
        server.run(lambda: terminal.note(f"Serving {options.names[0]} at {address_of(listener)}"))
    if server.failed:
        raise typer.Exit(1)


def _listed(flag: str, values: list[str] | None) -> tuple[str, ...]:
    """The values of a repeated flag. Each may be a list, with commas or, as vLLM takes it, in JSON."""
    try:
        lists = [json.loads(value) if value.startswith('["') else value.split(",") for value in values or ()]
    except ValueError:
        raise ValueError(f"{flag} is not a valid JSON list; give one value for each {flag}") from None
    return tuple(str(item).strip().lower() for items in lists for item in items)


def _template_defaults(text: str | None, no_think: bool) -> dict[str, Any]:
    try:
        variables = {} if text is None else json.loads(text)
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        example = '{"reasoning_effort": "low"}'
        raise ValueError(f"--default-chat-template-kwargs takes a JSON object, as in '{example}', not {text!r:.200}")
    if no_think and variables.get("enable_thinking"):
        raise ValueError("--no-think contradicts enable_thinking in --default-chat-template-kwargs; leave one out")
    return variables | ({"enable_thinking": False} if no_think else {})


def _read_template(value: str | None) -> str | None:
    if value is None or "{" in value:
        return value
    try:
        return Path(value).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--chat-template {value!r} cannot be read ({error}); give a Jinja file in UTF-8") from None
