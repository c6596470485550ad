"""A request's messages, with each image's URL replaced by its bytes.

The bytes come from a data URL, or from a host that the operator allows. Nothing here opens a file.
"""

import re
import socket
import threading
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from time import monotonic
from urllib.parse import quote, urljoin, urlsplit

from outrider.server.api_errors import ApiError
from outrider.server.costs import MAX_MESSAGES
from outrider.server.protocol import Message, Object
from outrider.text.conversation import TEXT_KEYS, THINKING_TYPES, parse_tool_call
from outrider.text.images import MAX_IMAGES, decode_data_url

FETCH_SECONDS = 10.0
MAX_REDIRECTS = 3

_IMAGE_TYPES = ("image_url", "image", "input_image")
_PORTS = {"http": 80, "https": 443}
_URL_CHARACTERS = "%/:?=&+,;@!$'()*[]~"
# Claude Code starts its system prompt with this line, and changes it in every request. No prefix would ever be cached.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE | re.IGNORECASE)


class SafeMessages:
    """Messages that may go to `InputProcessor.encode_chat`, once `fetch_images` has run.

    That method would open a string in an image part as a local path. So every part is built anew here, and an image
    part holds nothing but bytes. Tool calls must be in OpenAI's form, though Python callers may use others.
    """

    def __init__(self, messages: list[Message]) -> None:
        if len(messages) > MAX_MESSAGES:
            raise ApiError(f"the conversation has more than {MAX_MESSAGES:,} messages; send fewer", "messages")
        self.remote_images: list[tuple[Object, str, str]] = []  # The part to fill, the URL, and the request's field.
        self.num_images = 0
        self.messages = [self._message(message, f"messages[{index}]") for index, message in enumerate(messages)]

    def fetch_images(self, fetcher: "ImageFetcher") -> None:
        for part, url, name in self.remote_images:
            part["image"] = fetcher.fetch(url, name)

    def _message(self, message: Message, name: str) -> Object:
        built = {**(message.model_extra or {}), "role": message.role, "content": message.content}
        for key in ("function_call", "audio"):
            if built.get(key) is not None:
                raise ApiError(f"{name}.{key} is not supported; use text, images and tool_calls", f"{name}.{key}")
        if isinstance(message.content, list):
            built["content"] = [self._part(part, f"{name}.content[{i}]") for i, part in enumerate(message.content)]
        if message.role in ("system", "developer") and message.content:
            built["content"] = _without_billing(built["content"])
        calls = enumerate(message.tool_calls or ())
        return built | {"tool_calls": [parse_tool_call(call, f"{name}.tool_calls[{i}]") for i, call in calls]}

    def _part(self, part: Object | str, name: str) -> Object:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        kind = str(part.get("type") or next((key for key in ("text", *_IMAGE_TYPES) if key in part), None))
        if kind in TEXT_KEYS:
            if not isinstance(text := part.get(TEXT_KEYS[kind]), str):
                raise ApiError(f"{name}.{TEXT_KEYS[kind]} must be a string", name)
            return {"type": "text", "text": text}
        if kind in THINKING_TYPES:
            return {"type": "thinking", "thinking": part.get("thinking") or part.get("reasoning") or part.get("text")}
        if kind not in _IMAGE_TYPES:
            raise ApiError(f"{name} has type {kind[:40]!r}; use 'text' or 'image_url'", name)
        self.num_images += 1
        if self.num_images > MAX_IMAGES:
            raise ApiError(f"messages hold more than {MAX_IMAGES} images; send fewer", "messages")
        source = part.get("image_url") or part.get("image") or part.get("url")
        if not isinstance(url := source.get("url") if isinstance(source, dict) else source, str):
            raise ApiError(f'{name} holds no URL; write it as {{"image_url": {{"url": "data:..."}}}}', name)
        if url[:5].lower() == "data:":
            return {"type": "image", "image": decode_data_url(url, name)}
        image = {"type": "image", "image": b""}
        self.remote_images.append((image, url, name))
        return image


def _without_billing(content: str | list[Object]) -> str | list[Object]:
    if isinstance(content, str):
        return _BILLING_LINE.sub("", content)
    parts = [part | {"text": _BILLING_LINE.sub("", part["text"])} if "text" in part else part for part in content]
    return [new for old, new in zip(content, parts, strict=True) if new == old or new["text"]]


class ImageFetcher:
    """Fetches the images of one request, within one budget of time and bytes."""

    def __init__(self, hosts: tuple[str, ...], max_bytes: int) -> None:
        self._hosts, self._bytes_left = hosts, max_bytes
        self._deadline = monotonic() + FETCH_SECONDS

    def fetch(self, url: str, name: str) -> bytes:
        try:
            for _ in range(MAX_REDIRECTS + 1):
                found = self._get(url, name)
                if isinstance(found, bytes):
                    return found
                url = urljoin(url, found)
            cause = "too many redirects"
        except (OSError, HTTPException, ValueError) as error:
            cause = type(error).__name__ if monotonic() < self._deadline else f"no answer in {FETCH_SECONDS:g} seconds"
        raise _unfetched(name, cause)

    def _get(self, url: str, name: str) -> bytes | str:
        """The content, or where a redirect leads."""
        parts = urlsplit(url)
        host, usual_port = parts.hostname or "", _PORTS.get(parts.scheme)
        port = parts.port or usual_port
        listed = f"{host}:{port}" in self._hosts or (host in self._hosts and port == usual_port)
        if not listed or usual_port is None or parts.username is not None:
            raise ApiError(
                f"{name} must be a data URL, or an HTTP URL that stays on the hosts in --allowed-media-domains; "
                "send the image as data:image/png;base64,...",
                name,
            )
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        connection = kind(host, port, timeout=max(self._deadline - monotonic(), 1e-3))
        connection.connect()
        # A socket's timeout holds for each read, so a host that trickles bytes would never reach it.
        alarm = threading.Timer(self._deadline - monotonic(), _shut_down, [connection.sock])
        alarm.start()
        try:
            target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), _URL_CHARACTERS)
            connection.request("GET", target, headers={"Accept": "image/*", "User-Agent": "outrider"})
            return self._read(connection, name)
        finally:
            alarm.cancel()
            connection.close()

    def _read(self, connection: HTTPConnection, name: str) -> bytes | str:
        with connection.getresponse() as response:
            if response.status in (301, 302, 303, 307, 308) and (location := response.getheader("Location")):
                return location
            if response.status != 200:
                raise _unfetched(name, f"status {response.status}")
            data = response.read(self._bytes_left + 1)
        if monotonic() >= self._deadline:
            raise TimeoutError
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise ApiError(f"{name} takes the images past --max-body-bytes; send smaller ones", name)
        return data


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _unfetched(name: str, cause: str) -> ApiError:
    return ApiError(f"{name} could not be fetched ({cause}); check the URL, or send a data URL", name)
