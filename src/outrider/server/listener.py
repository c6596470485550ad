"""The listening socket. It is opened first, so that a port in use is reported before the weights load."""

import ipaddress
import socket

from outrider.config import checks

BACKLOG = 2048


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
