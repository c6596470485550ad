"""Reads a request's body within the limits, and validates it as one of the models in server/protocol.py."""

import asyncio
import json
import logging
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from outrider.server.api_errors import ApiError
from outrider.server.protocol import Body, Object

MAX_DEPTH = 64
MAX_VALUES = 2**19  # JSON values other than integers. Validating them holds the GIL, which stalls the engine.
MAX_SEPARATORS = 2**21  # Parsing holds the GIL too, and a value takes 30 times the memory of its text.
BODY_SECONDS = 60  # A request counts against --max-pending while its body arrives, so that time is limited.

_log = logging.getLogger("outrider")
_MOST_NAMED, _MOST_LOGGED = 16, 64
_UNION_MEMBER = re.compile(r"^(str|int|float|bool|constrained-\w+|[A-Z]\w*)$|\[")
# With the starts of their escapes, since a string may be JSON that is parsed later, as a call's arguments are.
_SEPARATORS = (b",", b":", b"[", b"{", rb"\u002", rb"\u005", rb"\u007")
_SURROGATE = re.compile("[\ud800-\udfff]")
# The fields that hold integers below their top level. Elsewhere, as in a tool's schema, 1.0 must stay as it is written.
_NESTED_INTEGERS = ("prompt", "tokens", "stop_token_ids", "allowed_token_ids", "thinking")

B = TypeVar("B", bound=Body)


async def read_body(request: Request, limit: int, hold: Callable[[int], None] = lambda size: None) -> bytearray:
    """`hold` is told the size of each chunk, and may refuse it."""
    # Requiring JSON makes browsers send a CORS preflight, which they skip for forms and plain text.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the body must be JSON; send the header Content-Type: application/json", status=415)
    too_large = f"the body is larger than {limit:,} bytes; send less, or raise --max-body-bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(too_large, status=413)
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise ApiError(too_large, status=413)
                hold(len(chunk))
    except TimeoutError:
        raise ApiError(f"the body took more than {BODY_SECONDS} seconds to arrive", status=408) from None
    except ClientDisconnect:
        raise ApiError("the body was cut off") from None
    return data


def parse_body(data: bytearray, kind: type[B]) -> B:
    given = load_json(data)
    if not isinstance(given, dict):
        raise ApiError("the body must be a JSON object")
    fields, cleaner = {}, _Cleaner()
    for key, raw in given.items():
        name, value = cleaner.field(key, raw)
        if value is not None and name in kind.unsupported and value not in kind.unsupported[name]:
            remedy = "use tools and tool_choice" if name.startswith("function") else "leave it out"
            raise ApiError(f"{name} is not supported; {remedy}", name)
        if value is not None or name == "max_tokens":  # A null max_tokens asks for no limit, which is not its default.
            fields[name] = value
    return validated(kind, fields)


def load_json(data: bytes | bytearray) -> Any:
    if sum(map(data.count, _SEPARATORS)) > MAX_SEPARATORS:
        raise ApiError(f"the request holds more than {MAX_SEPARATORS:,} commas, colons and opening brackets; split it")
    try:
        return json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep(None) from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None


def validated(kind: type[B], fields: Object) -> B:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _invalid(error) from None


class _Cleaner:
    """Checks the depth and the number of one body's values, and mends two things that clients' languages do.

    JavaScript cuts a string between the halves of a surrogate pair, and many libraries write 4096 as 4096.0.
    """

    def __init__(self) -> None:
        self._room, self._name = MAX_VALUES, ""

    def field(self, key: str, value: Any) -> tuple[str, Any]:
        self._name = key[:64]
        return self._clean(key, 1), self._clean(value, 1)

    def _clean(self, value: Any, depth: int) -> Any:
        if isinstance(value, int):
            return value
        if self._room == 0:
            raise ApiError(f"{self._name} takes the body past {MAX_VALUES:,} JSON values; send fewer", self._name)
        self._room -= 1
        if isinstance(value, str):
            return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
        if isinstance(value, float):
            if math.isinf(value):  # It could not be written back as JSON.
                raise ApiError(f"{self._name} holds a number that is too large; use a smaller one", self._name)
            is_whole = value.is_integer() and abs(value) <= 2**53
            return int(value) if is_whole and (depth == 1 or self._name in _NESTED_INTEGERS) else value
        if value is None:
            return None
        if depth >= MAX_DEPTH:
            raise _too_deep(self._name)
        if isinstance(value, dict):
            return {self._clean(key, depth + 1): self._clean(item, depth + 1) for key, item in value.items()}
        return value if set(map(type, value)) <= {int} else [self._clean(item, depth + 1) for item in value]


class IgnoredFields:
    """Names a request's fields that had no effect in a response header, and warns of each name once in the log."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def headers(self, body: Body, also: Iterable[str] = ()) -> dict[str, str]:
        extra = [name for name in body.model_extra or () if name not in body.unsupported and name not in body.harmless]
        unknown = list(dict.fromkeys([*also, *extra]))
        names = [re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII) or "?" for name in unknown[:_MOST_NAMED]]
        for name in names:
            if name not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(name)
                _log.warning("a request's field %r was ignored", name)
        return {"X-Outrider-Ignored-Fields": ", ".join(names)} if names else {}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _too_deep(name: str | None) -> ApiError:
    return ApiError(f"{name or 'the body'} is nested more than {MAX_DEPTH} levels deep; flatten it", name)


def _invalid(error: ValidationError) -> ApiError:
    """Pydantic's first error, for the API. A union fails once for each member, and the deepest is the one meant."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    first = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(first, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    parts = [f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"] if not _UNION_MEMBER.search(str(p))]
    name = "".join(parts).removeprefix(".")[:200]
    return ApiError(f"{name}: {problem['msg']}", name)
