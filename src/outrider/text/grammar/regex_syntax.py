"""Parses a regex in JavaScript's syntax, which JSON Schema uses, and writes it in that of Rust's regex crate."""

import re
from dataclasses import dataclass

# JavaScript's \s, as the inside of a class.
_SPACES = r"\t-\r \u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_ESCAPE = r"\\(?:[pPu]\{[^}]*\}|U[0-9a-fA-F]{8}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN = re.compile(rf"\((?:\?(?:<?[=!]|P?<\w+>|.))?|\[(?:\\.|[^\]\\])*\]|{_ESCAPE}|.", re.DOTALL)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d+)(,?)(\d*)\})\??")


@dataclass(frozen=True)
class CharacterSet:
    text: str  # a class that both Rust and Python read, unless it names a Unicode property


@dataclass(frozen=True)
class Concatenation:
    parts: tuple["RegexNode", ...]


@dataclass(frozen=True)
class Alternation:
    parts: tuple["RegexNode", ...]


@dataclass(frozen=True)
class Repetition:
    part: "RegexNode"
    least: int
    most: int | None


@dataclass(frozen=True)
class LookAround:
    part: "RegexNode"
    is_ahead: bool
    is_positive: bool


RegexNode = CharacterSet | Concatenation | Alternation | Repetition | LookAround

ANY = CharacterSet(r"[\s\S]")
START, END = LookAround(ANY, False, False), LookAround(ANY, True, False)
_WORD = CharacterSet(r"[\w]")


def _word_edge(is_edge: bool) -> RegexNode:
    sides = ((LookAround(_WORD, False, word), LookAround(_WORD, True, word != is_edge)) for word in (True, False))
    return Alternation(tuple(map(Concatenation, sides)))


_NAMED = {
    ".": CharacterSet(r"[^\n\r\u2028\u2029]"),
    r"\S": CharacterSet(f"[^{_SPACES}]"),
    "[^]": ANY,
    **dict.fromkeys(("^", r"\A"), START),
    **dict.fromkeys(("$", r"\z", r"\Z"), END),
    r"\b": _word_edge(True),
    r"\B": _word_edge(False),
}


def parse(pattern: str) -> Alternation:
    """The pattern's tree: an alternation of concatenations. A ValueError says what is wrong with it."""
    tree, end = _parse_from(pattern, 0)
    if end < len(pattern):
        raise ValueError("a ) has no (")
    return tree


def _parse_from(pattern: str, place: int) -> tuple[Alternation, int]:
    branches: list[list[RegexNode]] = [[]]
    while (found := _TOKEN.match(pattern, place)) and (token := found[0]) != ")":
        place = found.end()
        if token == "|":
            branches.append([])
            continue
        if token[0] == "(":
            inner, place = _parse_from(pattern, place)
            if place == len(pattern):
                raise ValueError("a ( has no )")
            node, place = _group(token, inner), place + 1
        elif token in ("*", "+", "?", "[", "\\"):
            raise ValueError(f"a {token} is misplaced")
        else:
            node = _NAMED.get(token) or _character_set(token)
        if quantifier := _QUANTIFIER.match(pattern, place):
            node, place = Repetition(node, *_counts(*quantifier.groups())), quantifier.end()
        branches[-1].append(node)
    return Alternation(tuple(Concatenation(tuple(branch)) for branch in branches)), place


def _group(opening: str, inner: RegexNode) -> RegexNode:
    if opening[-1] in "=!":
        return LookAround(inner, "<" not in opening, opening[-1] == "=")
    if opening[-1] not in "(:>" or opening == "(?>":
        raise ValueError(f"{opening} is not JavaScript's syntax")
    return inner


def _counts(sign: str | None, least: str, comma: str, most: str) -> tuple[int, int | None]:
    if sign:
        return int(sign == "+"), 1 if sign == "?" else None
    if most and int(most) < int(least):
        raise ValueError(f"{{{least},{most}}} is out of order")
    return int(least), int(most) if most else None if comma else int(least)


def _character_set(token: str) -> CharacterSet:
    if token[0] != "[":
        return CharacterSet(f"[{_member(token)}]")
    sign = "^" if token[1] == "^" else ""
    members = []
    for first, last in _MEMBER.findall(token[1 + len(sign) : -1]):
        is_range = not any(re.match(r"\\[dDwWsSpP]", end) for end in (first, last))  # as in [\w-.]
        members.append(_member(first) + (("-" if is_range else r"\-") + _member(last) if last else ""))
    return CharacterSet(f"[{sign}{''.join(members)}]" if members else r"[^\s\S]")


def _member(token: str) -> str:
    if len(token) == 1 or not (token[1].isascii() and token[1].isalnum()):
        return escaped(ord(token[-1]))
    if token[1] in "dDwWsSpP":
        return _SPACES if token[1] == "s" else token
    if token[1] in "Uux" and token[2:]:
        return escaped(int(token[2:].strip("{}"), 16))
    if token[1] not in _CONTROLS:
        raise ValueError(f"it has {'a back-reference' if token[1] in '123456789k' else f'the unknown escape {token}'}")
    return escaped(ord(_CONTROLS[token[1]]))


def escaped(code: int) -> str:
    if code < 128 and chr(code).isalnum():
        return chr(code)
    return rf"\u{code:04x}" if code < 0x10000 else rf"\U{code:08x}"


def written(node: RegexNode) -> str | None:
    """The node in Rust's syntax. None if it has an anchor or a look-around."""
    if isinstance(node, CharacterSet):
        return node.text
    if isinstance(node, LookAround):
        return None
    if isinstance(node, Repetition):
        part = written(node.part)
        return None if part is None else f"{part}{{{node.least},{'' if node.most is None else node.most}}}"
    parts = [text for text in map(written, node.parts) if text is not None]
    if len(parts) < len(node.parts):
        return None
    return "".join(parts) if isinstance(node, Concatenation) else f"(?:{'|'.join(parts)})"
