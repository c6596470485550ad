"""Who may call: the Host header and the API key."""

import hmac
import ipaddress
import re

from starlette.types import ASGIApp, Receive, Scope, Send

from outrider.server.errors import ApiError

_HOST = re.compile(r"(?:\[(.+)\]|([^:]+))(?::\d*)?")


class HostCheck:
    """Stops a web page that has pointed its own domain name at this machine."""

    def __init__(self, app: ASGIApp, allowed: tuple[str, ...]) -> None:
        self._app, self._allowed = app, {"localhost", *allowed}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._accepts(_header(scope, b"host").decode("latin-1").lower()):
            return await self._app(scope, receive, send)
        error = ApiError("the Host header does not name this server; add that name to --allowed-hosts", status=403)
        return await error.response()(scope, receive, send)

    def _accepts(self, host: str) -> bool:
        match = _HOST.fullmatch(host)
        name = (match[1] or match[2]) if match else ""
        if self._allowed & {"*", host, name}:
            return True
        try:
            ipaddress.ip_address(name)  # an address cannot be pointed elsewhere
        except ValueError:
            return False
        return True


class KeyCheck:
    def __init__(self, app: ASGIApp, keys: tuple[str, ...]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = _header(scope, b"authorization").partition(b" ")
        is_public = scope["path"] in ("/", "/health") or scope["path"].startswith("/static/")
        if is_public or (scheme.lower() == b"bearer" and any(hmac.compare_digest(given, key) for key in self._keys)):
            return await self._app(scope, receive, send)
        error = ApiError("the API key is missing or wrong; send the header Authorization: Bearer KEY", status=401)
        return await error.response()(scope, receive, send)


def _header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key == name), b"")
