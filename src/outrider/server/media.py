"""An image's bytes, from a data URL or a host that the operator lists. Nothing here opens a file."""

import socket
import threading
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from time import monotonic
from urllib.parse import quote, urljoin, urlsplit

from outrider.server.api_errors import ApiError
from outrider.text import images

FETCH_SECONDS = 10.0
MAX_REDIRECTS = 3

_PORTS = {"http": 80, "https": 443}
_URL_CHARACTERS = "%/:?=&+,;@!$'()*[]~"


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def decode_data_url(url: str, name: str) -> bytes:
    try:
        return images.decode_data_url(url, name)
    except ValueError as error:
        raise ApiError(str(error), name) from None


class Fetcher:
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
        alarm = threading.Timer(self._deadline - monotonic(), _cut, [connection.sock])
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


def _cut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _unfetched(name: str, cause: str) -> ApiError:
    return ApiError(f"{name} could not be fetched ({cause}); check the URL, or send a data URL", name)
