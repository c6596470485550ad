"""The server's options, and its listening socket. This module imports without the `serve` extra."""

import ipaddress
import os
import socket
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from outrider.config import SamplingParams, checks
from outrider.config.vllm import Extraction
from outrider.errors import InputError

BACKLOG = 2048

_REQUEST_VARIABLES = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "tokenize",
)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Each field is described with its flag in docs/server.md."""

    names: tuple[str, ...]
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    trust_request_chat_template: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_config: str = "auto"
    sampling: dict[str, Any] = field(default_factory=dict)
    allowed_media_domains: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    max_body_bytes: int = 32 << 20
    max_pending: int = 1024
    max_stored_bytes: int = 64 << 20
    send_timeout: float = 30.0
    stall_timeout: float = 120.0
    shutdown_timeout: float = 30.0
    extraction: Extraction | None = None

    def __post_init__(self) -> None:
        SamplingParams(**self.sampling)
        checks.choice("--generation-config", self.generation_config, ("auto", "vllm"))
        checks.integer("--max-body-bytes", self.max_body_bytes, 1)
        checks.integer("--max-pending", self.max_pending, 1)
        checks.number("--shutdown-timeout", self.shutdown_timeout, 0)
        checks.integer("--max-stored-bytes", self.max_stored_bytes, 0)
        checks.number("--send-timeout", self.send_timeout, 0.1)
        checks.number("--stall-timeout", self.stall_timeout, 0.1)
        variables = self.default_chat_template_kwargs
        if not isinstance(variables, dict):
            raise checks.invalid("--default-chat-template-kwargs", 'a JSON object, as in {"a": 1}', variables)
        for name in variables.keys() & _REQUEST_VARIABLES:
            message = f"--default-chat-template-kwargs cannot set {name!r}; give it in each request"
            raise InputError(message, "--default-chat-template-kwargs")
        if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in self.api_keys):
            raise InputError("--api-key is empty or cannot be sent in a header; use printable ASCII", "--api-key")
        if not all(self.names):
            raise InputError("--served-model-name is empty; give a name", "--served-model-name")
        for host in self.allowed_media_domains:
            if not host or "/" in host or "*" in host:
                raise checks.invalid("--allowed-media-domains", "a host, as in example.com or example.com:8443", host)
        for origin in self.allowed_origins:
            if origin != "*" and not (urlsplit(origin).netloc and not urlsplit(origin).path):
                raise checks.invalid("--allowed-origins", "* or an origin, as in https://example.com", origin)


def vllm_key_warning(options: ServerOptions) -> str | None:
    """What to tell an operator who has set vLLM's variable for the key, and may think that it guards this server."""
    if not (key := os.environ.get("VLLM_API_KEY")) or key in options.api_keys:
        return None
    effect = "that key is refused" if options.api_keys else "this server asks for no key"
    return f"VLLM_API_KEY is not read, so {effect}; set OUTRIDER_API_KEY, or pass --api-key"


def listen(host: str, port: int) -> socket.socket:
    checks.integer("--port", port, 0, 65535)
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(BACKLOG)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot listen on {host} port {port} ({cause}); change --port or --host") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
