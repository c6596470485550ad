"""Rewrites a regex that has look-arounds as one that has none, by way of a deterministic automaton."""

import re
from collections.abc import Callable
from functools import reduce

from outrider.text.grammar.regex_syntax import (
    ANY,
    Alternation,
    CharacterSet,
    Concatenation,
    LookAround,
    RegexNode,
    Repetition,
    escaped,
)

_MOST_STATES = 2000
_MOST_CHARACTERS = 2**16
_TOO_COMPLEX = "it is too complex to rewrite without look-around"

# A condition on the rest of a text, as an OR of ANDs. A term is a nondeterministic state, by its index, which must
# match from the next character on, or else a condition that must not hold.
_Condition = frozenset[frozenset["int | _Condition"]]
_TRUE: _Condition = frozenset([frozenset()])
_FALSE: _Condition = frozenset()
# The condition at a place in the regex, given the character before it. That is "" at the start of the text.
_Place = Callable[[str], _Condition]


def _either(first: _Condition, second: _Condition) -> _Condition:
    return _TRUE if _TRUE in (first, second) else first | second


def _both(first: _Condition, second: _Condition) -> _Condition:
    return frozenset(one | other for one in first for other in second)


def _negation(condition: _Condition) -> _Condition:
    return _FALSE if condition == _TRUE else frozenset([frozenset([condition])]) if condition else _TRUE


def _holds_at_end(condition: _Condition) -> bool:
    return any(all(not isinstance(term, int) and not _holds_at_end(term) for term in terms) for terms in condition)


class Automaton:
    """Accepts the texts in which a regex finds a match."""

    def __init__(self, tree: RegexNode) -> None:
        self._classes: dict[str, re.Pattern[str]] = {}
        self._states: list[tuple[re.Pattern[str], _Place]] = []
        self._start = self._place(Concatenation((Repetition(ANY, 0, None), tree)), lambda before: _TRUE)("")

    def accepts(self, text: str) -> bool:
        return _holds_at_end(reduce(self._after, text, self._start))

    def regex(self) -> str:
        """A regex in Rust's syntax whose whole matches are the accepted texts."""
        alphabet = self._alphabet()
        conditions, numbers, moves = [self._start], {self._start: 0}, []
        for condition in conditions:
            targets = [self._after(condition, letter) for letter in alphabet]
            for reached in targets:
                if numbers.setdefault(reached, len(numbers)) == len(conditions):
                    conditions.append(reached)
            if len(conditions) > _MOST_STATES:
                raise ValueError(_TOO_COMPLEX)
            moves.append([numbers[target] for target in targets])
        accepting = [_holds_at_end(condition) for condition in conditions]
        groups = _equivalent_states(moves, accepting)
        edges: dict[int, dict[int, str]] = {-1: {groups[0]: ""}}
        for group, state in {group: state for state, group in enumerate(groups)}.items():
            ranges: dict[int, list[range]] = {}
            for target, codes in zip(moves[state], alphabet.values(), strict=True):
                ranges.setdefault(groups[target], []).extend(codes)
            edges[group] = {target: _class_of(codes) for target, codes in ranges.items()}
            edges[group] |= {-2: ""} if accepting[state] else {}
        return _without_states(edges)

    def _place(self, node: RegexNode, then: _Place) -> _Place:
        match node:
            case CharacterSet():
                state: _Condition = frozenset([frozenset([len(self._states)])])
                self._states.append((self._class(node), then))
                if len(self._states) > _MOST_STATES:
                    raise ValueError(_TOO_COMPLEX)
                return lambda before: state
            case Concatenation(parts):
                return reduce(lambda place, part: self._place(part, place), reversed(parts), then)
            case Alternation(parts):
                places = [self._place(part, then) for part in parts]
                return lambda before: reduce(_either, (place(before) for place in places))
            case Repetition():
                return self._repeated(node, then)
            case LookAround(part, True, is_positive):
                ahead = self._place(part, lambda before: _TRUE)
                return lambda before: _both(ahead(before) if is_positive else _negation(ahead(before)), then(before))
        part = node.part
        while isinstance(part, Alternation | Concatenation) and len(part.parts) == 1:
            [part] = part.parts
        if not isinstance(part, CharacterSet):
            raise ValueError("it looks behind at more than one character")
        behind, is_positive = self._class(part), node.is_positive
        return lambda before: then(before) if bool(behind.match(before)) == is_positive else _FALSE

    def _repeated(self, node: Repetition, then: _Place) -> _Place:
        place = self._optional(node.part, None, then) if node.most is None else then
        for _ in range(node.least, node.most or 0):
            place = self._optional(node.part, place, then)
        for _ in range(node.least):
            place = self._place(node.part, place)
        return place

    def _optional(self, part: RegexNode, after_part: _Place | None, then: _Place) -> _Place:
        """`then`, or the part and then `after_part`. If that is None, the part loops."""
        known: dict[str, _Condition] = {}

        def place(before: str) -> _Condition:
            if before not in known:
                known[before] = _FALSE  # A loop that comes back here without reading a character adds nothing.
                known[before] = _either(inside(before), then(before))
            return known[before]

        inside = self._place(part, after_part or place)
        return place

    def _class(self, node: CharacterSet) -> re.Pattern[str]:
        try:
            return self._classes.setdefault(node.text, re.compile(node.text, re.ASCII))
        except re.error:
            raise ValueError("a class in it is malformed, or is a Unicode property within a look-around") from None

    def _after(self, condition: _Condition, letter: str) -> _Condition:
        result = _FALSE
        for terms in condition:
            result = _either(result, reduce(_both, (self._term_after(term, letter) for term in terms), _TRUE))
        return result

    def _term_after(self, term: "int | _Condition", letter: str) -> _Condition:
        if not isinstance(term, int):
            return _negation(self._after(term, letter))
        letters, then = self._states[term]
        return then(letter) if letters.match(letter) else _FALSE

    def _alphabet(self) -> dict[str, list[range]]:
        """Each set of characters that no class tells apart, by one of its members."""
        named = (int(code, 16) for code in re.findall(r"(?<=\\u)\w{4}|(?<=\\U)\w{8}", " ".join(self._classes)))
        cuts = sorted({*range(129), 0xD800, 0xE000, 0x110000, *(code + step for code in named for step in (0, 1))})
        sets: dict[tuple[bool, ...], list[range]] = {}
        for codes in map(range, cuts, cuts[1:]):
            if not 0xD800 <= codes[0] < 0xE000:
                memberships = tuple(bool(letters.match(chr(codes[0]))) for letters in self._classes.values())
                sets.setdefault(memberships, []).append(codes)
        return {chr(ranges[0][0]): ranges for ranges in sets.values()}


def _equivalent_states(moves: list[list[int]], accepting: list[bool]) -> list[int]:
    """A number for each state, shared by the states that accept the same texts. This is Moore's algorithm."""
    groups = list(map(int, accepting))
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        keys = ((group, *(groups[target] for target in row)) for group, row in zip(groups, moves, strict=True))
        refined = [numbers.setdefault(key, len(numbers)) for key in keys]
        if len(numbers) == len(set(groups)):
            return refined
        groups = refined


def _class_of(ranges: list[range]) -> str:
    starts, stops = {codes.start for codes in ranges}, {codes.stop for codes in ranges}
    joined = zip(sorted(starts - stops), sorted(stops - starts), strict=True)
    return f"[{''.join(escaped(a) + (f'-{escaped(b - 1)}' if b > a + 1 else '') for a, b in joined)}]"


def _one_of(first: str, second: str) -> str:
    """Either regex. A run of one class becomes a count, since Rust limits how deep groups may nest."""
    if not first and (run := re.fullmatch(r"(\[[^]]*\])(?:\1\{0,(\d+)\})?", second)):
        return f"{run[1]}{{0,{int(run[2] or 0) + 1}}}"
    return f"(?:{first}|{second})"


def _without_states(edges: dict[int, dict[int, str]]) -> str:
    """The regex of the paths from state -1 to state -2. Each other state is replaced by edges that pass around it."""
    sources: dict[int, set[int]] = {state: set() for state in (*edges, -2)}
    for source, targets in edges.items():
        for target in targets.keys() - {source}:
            sources[target].add(source)

    def growth(state: int) -> int:
        inward, outward = [edges[source][state] for source in sources[state]], edges[state].values()
        return sum(map(len, inward)) * (len(outward) - 1) + sum(map(len, outward)) * (len(inward) - 1)

    while len(edges) > 1:
        state = min(edges.keys() - {-1}, key=growth)
        outward = edges.pop(state)
        loop = f"(?:{outward.pop(state)})*" if state in outward else ""
        for target in outward:
            sources[target].remove(state)
        for source in sources.pop(state):
            inward = edges[source].pop(state)
            for target, text in outward.items():
                path, direct = inward + loop + text, edges[source].get(target)
                edges[source][target] = path if direct is None else _one_of(direct, path)
                sources[target] |= {source} - {target}
                if len(edges[source][target]) > _MOST_CHARACTERS:
                    raise ValueError(_TOO_COMPLEX)
    return edges[-1].get(-2, r"[^\s\S]")
