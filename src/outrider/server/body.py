"""From bytes on the wire to a checked request body."""

import asyncio
import json
import logging
import re
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from outrider.server.errors import ApiError
from outrider.server.protocol import HARMLESS, UNSUPPORTED, Body

MAX_DEPTH = 64
MAX_VALUES = 2**19  # other than integers. Validation holds the interpreter's lock, and with it the engine
BODY_SECONDS = 60  # a request holds a place in the queue while its body arrives

_log = logging.getLogger("outrider")
_MOST_NAMED, _MOST_LOGGED = 16, 64
_UNION_MEMBER = re.compile(r"^(str|int|float|bool|constrained-\w+|[A-Z]\w*)$|\[")

B = TypeVar("B", bound=Body)


async def read_body(request: Request, limit: int) -> bytearray:
    # Browsers send other types across origins without asking first.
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
    except TimeoutError:
        raise ApiError(f"the body took more than {BODY_SECONDS} seconds to arrive", status=408) from None
    except ClientDisconnect:
        raise ApiError("the body was cut off") from None
    return data


def parse_body(data: bytearray, kind: type[B]) -> B:
    try:
        fields = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep(None) from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object")
    room = MAX_VALUES
    for name, value in fields.items():
        room = _check_value([name, value], name[:64], 0, room)
        if value is not None and name in UNSUPPORTED and value not in UNSUPPORTED[name]:
            remedy = "use tools and tool_choice" if name.startswith("function") else "leave it out"
            raise ApiError(f"{name} is not supported; {remedy}", name)
    try:
        # A null max_tokens asks for no limit, which is not its default.
        return kind.model_validate({k: v for k, v in fields.items() if v is not None or k == "max_tokens"})
    except ValidationError as error:
        raise _invalid(error) from None


class IgnoredFields:
    """Tells the client, and the log once, of fields that had no effect."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def headers(self, body: Body, also: list[str] | None = None) -> dict[str, str]:
        unknown = [name for name in body.model_extra or () if name not in UNSUPPORTED and name not in HARMLESS]
        unknown += also or ()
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


def _check_value(value: Any, name: str, depth: int, room: int) -> int:
    """The number of values that there is room for after this one."""
    if room == 0:
        raise ApiError(f"{name} takes the body past {MAX_VALUES:,} JSON values; send fewer", name)
    room -= 1
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise ApiError(f"{name} holds a lone surrogate, which is not valid Unicode; remove it", name)
    elif isinstance(value, list | dict):
        if depth >= MAX_DEPTH:
            raise _too_deep(name)
        for item in value if isinstance(value, list) else (*value, *value.values()):
            if not isinstance(item, int):
                room = _check_value(item, name, depth + 1, room)
    return room


def _invalid(error: ValidationError) -> ApiError:
    """A union fails once for each member. The deepest failure is that of the member that was meant."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    first = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(first, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    parts = [f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"] if not _UNION_MEMBER.search(str(p))]
    name = "".join(parts).removeprefix(".")[:200]
    return ApiError(f"{name}: {problem['msg']}", name)
