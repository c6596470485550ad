"""Keeps recent responses in memory, for `previous_response_id`, item references and GET /v1/responses/ID."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from outrider.server.api_errors import ApiError

_OVERHEAD_BYTES = 256  # For each Python object around the text.


class StoredResponse(NamedTuple):
    """Each part is JSON text, so that its size is known and no request can change it."""

    response: bytes
    conversation: bytes  # A list of every item so far, this response's output included.
    output: dict[str, bytes]  # The output's items, by their ids.

    @property
    def num_bytes(self) -> int:
        return sum(len(text) + _OVERHEAD_BYTES for text in (self.response, self.conversation, *self.output.values()))


class ResponseStore:
    """A response is found only under the `cache_salt` that made it. Any thread may call the methods.

    When they pass the limit, those that were used longest ago are dropped.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.num_bytes = max_bytes, 0
        self._entries = OrderedDict[tuple[str | None, str], StoredResponse]()
        self._lock = threading.RLock()

    def put(self, salt: str | None, response_id: str, entry: StoredResponse) -> bool:
        """Whether it was small enough to keep."""
        if entry.num_bytes > self.max_bytes:
            return False
        with self._lock:
            self._entries[salt, response_id] = entry
            self.num_bytes += entry.num_bytes
            while self.num_bytes > self.max_bytes:
                self.num_bytes -= self._entries.popitem(last=False)[1].num_bytes
        return True

    def find(self, salt: str | None, response_id: str) -> StoredResponse | None:
        with self._lock:
            if (entry := self._entries.get((salt, response_id))) is not None:
                self._entries.move_to_end((salt, response_id))
            return entry

    def get(self, salt: str | None, response_id: str) -> StoredResponse:
        if (entry := self.find(salt, response_id)) is None:
            raise not_stored(response_id, "response_id")
        return entry

    def delete(self, salt: str | None, response_id: str) -> None:
        with self._lock:
            self.num_bytes -= self.get(salt, response_id).num_bytes
            del self._entries[salt, response_id]


def not_stored(name: str, field: str, code: str | None = None) -> ApiError:
    return ApiError(
        f"{name[:100]!r} was not found: it had store false or another cache_salt, or was dropped by a restart or "
        "--max-stored-bytes; send the whole conversation as input",
        field,
        404,
        code,
    )
