"""Writes a schema's `pattern` and `format` as patterns that llguidance can enforce."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from outrider.text.grammar.automata import Automaton
from outrider.text.grammar.regex_syntax import (
    END,
    START,
    Alternation,
    Concatenation,
    LookAround,
    RegexNode,
    parse,
    written,
)

_HEX = "[0-9a-fA-F]"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_EMAIL = rf"[\w+-]+(?:\.[\w+-]+)*@(?:{_LABEL}\.)+[a-zA-Z]{{2,}}"
_URI_PART = rf"(?:[\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_URI = rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PART}(?:#{_URI_PART})?"


def _any_of(*patterns: object) -> str:
    return f"(?:{'|'.join(map(str, patterns))})"


def _ipv4_network(num_bits: int) -> str:
    """An address whose bits after the first `num_bits` are zero, with that length."""
    widths = (min(8, max(0, num_bits - start)) for start in range(0, 32, 8))
    return r"\.".join(_OCTET if w == 8 else _any_of(*range(0, 256, 2 ** (8 - w))) for w in widths) + f"/{num_bits}"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = _any_of(f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_groups(count)}::{_groups(7 - count)}" for count in range(8)))
_IPV4_INTERFACE = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"
_IPV6_INTERFACE = rf"{_IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"
_IPV4_NETWORK = _any_of(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _any_of(f"{_IPV6}/128", *(f"{_groups(n)}::/{_any_of(*range(16 * n, 16 * n + 16))}" for n in range(8)))
_BASE64 = "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"

# llguidance enforces these itself. The patterns are for the names of properties, where it takes no format.
NATIVE_FORMATS = {
    "duration": r"P(?:\d+[YMWD]|T\d+[HMS])",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _URI,
}
# Any other format is only an annotation.
FORMATS = NATIVE_FORMATS | {
    # llguidance's own versions of these three allow 29 February in any year, the year 0 and a 61st second.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "ipvanyaddress": _any_of(_IPV4, _IPV6),
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": _any_of(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _any_of(_IPV4_NETWORK, _IPV6_NETWORK),
    "base64": _BASE64,
    "byte": _BASE64,
    "base64url": "(?:[A-Za-z0-9_-]{4})*(?:[A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?",
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
    "name-email": rf"[\w ]*\w <{_EMAIL}>|{_EMAIL}",
    "idn-email": _EMAIL,
    "multi-host-uri": _URI,
    "iri": _URI,
    "uri-reference": rf"{_URI_PART}(?:#{_URI_PART})?",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
}


def format_pattern(name: str) -> str:
    return f"^(?:{FORMATS[name]})$"


def pattern_schema(pattern: str) -> dict[str, Any]:
    """A schema for llguidance with the meaning of this `pattern`."""
    if _is_native(pattern):
        return {"pattern": pattern}
    branches = [[{"pattern": _rewritten(part)} for part in _conjuncts(branch)] for branch in parse(pattern).parts]
    return {"anyOf": [{"allOf": parts} for parts in branches]}


def joint_pattern(wanted: Sequence[str], unwanted: Sequence[str] = ()) -> str:
    """One pattern for llguidance that matches the texts which match all of `wanted` and none of `unwanted`."""
    if len(wanted) == 1 and not unwanted and _is_native(wanted[0]):
        return wanted[0]
    signed = [*(("=", pattern) for pattern in wanted), *(("!", pattern) for pattern in unwanted)]
    return _rewritten(parse("^" + "".join(rf"(?{sign}[^]*(?:{pattern}))" for sign, pattern in signed)))


def matches(pattern: str, text: str) -> bool:
    return _automaton(pattern).accepts(text)


@lru_cache(16)
def _automaton(pattern: str) -> Automaton:
    return Automaton(parse(pattern))


@lru_cache(256)
def _is_native(pattern: str) -> bool:
    """Whether llguidance reads this pattern. pydantic's are in Rust's syntax already, and must not be translated."""
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps({"pattern": pattern})))


def _conjuncts(branch: RegexNode) -> list[RegexNode]:
    """Split off the look-aheads that follow a ^. llguidance intersects patterns, so each may then stay small."""
    assert isinstance(branch, Concatenation)
    if branch.parts[:1] != (START,):
        return [branch]
    conjuncts: list[RegexNode] = []
    rest = branch.parts[1:]
    while rest and isinstance(look := rest[0], LookAround) and look.is_ahead:
        match look:
            case LookAround(Alternation((Concatenation(parts),)), is_positive=True):
                conjuncts.append(Concatenation((START, *parts)))
            case _:
                conjuncts.append(Concatenation((START, look)))
        rest = rest[1:]
    return [Concatenation((START, *rest)), *conjuncts]


@lru_cache(64)
def _rewritten(tree: RegexNode) -> str:
    if isinstance(tree, Concatenation):
        start, end = tree.parts[:1] == (START,), tree.parts[-1:] == (END,)
        if (text := written(Concatenation(tree.parts[start : len(tree.parts) - end]))) is not None:
            return "^" * start + text + "$" * end
    if not _is_native(pattern := f"^{Automaton(tree).regex()}$"):
        raise ValueError("it is too complex once rewritten without look-around")
    return pattern
