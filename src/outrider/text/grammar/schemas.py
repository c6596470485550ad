"""Simplifies a JSON schema to the keywords that llguidance enforces.

Every value that the result allows is valid under the original, given that `unique_items.py` keeps items from repeating.
A keyword that forbids nothing is dropped, and one that cannot be enforced is refused by name.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from outrider.text.grammar.patterns import (
    FORMATS,
    NATIVE_FORMATS,
    format_pattern,
    joint_pattern,
    pattern_schema,
)
from outrider.text.grammar.property_names import restrict_names
from outrider.text.grammar.schema_logic import (
    APPLICATORS,
    NO_LIMIT,
    TYPE_OF_KEYWORD,
    Schema,
    SchemaDocument,
    allows_all,
    assertions,
)

# A probing schema also allows these in place of an array of unique items, and of an object with a least size.
ARRAY_PROBE: list[Any] = [[[]]]
OBJECT_PROBE: dict[str, Any] = {}

_LARGEST_INTEGER = 2**63 - 2**10  # llguidance holds a bound as a float, and then as a 64-bit integer.
_LARGEST_NUMBER = 10**17
_SMALLEST_NUMBER = 1e-30  # llguidance writes out a bound's digits, and nests a group for each.
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ARRAY_KEYWORDS = {"items", "prefixItems", "minItems", "maxItems"}

_Tags = tuple[str, ...]


class KeywordError(ValueError):
    """A keyword that cannot be enforced. The message names it and its place."""


def simplified(schema: dict[str, Any], *, probing: bool = False) -> dict[str, Any]:
    try:
        return _Simplifier(schema, probing).run()
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"a keyword's value has the wrong type: {error}") from None


@contextmanager
def _enforcing(keyword: str, place: str) -> Iterator[None]:
    try:
        yield
    except KeywordError:
        raise
    except (ValueError, TypeError, AttributeError) as error:
        reason = error if isinstance(error, ValueError) else "a value has the wrong type"
        raise KeywordError(f"{keyword} at {place[-120:]} cannot be enforced: {reason}") from None


class _Simplifier:
    def __init__(self, root: dict[str, Any], probing: bool) -> None:
        self._root, self._probing = root, probing
        self._document = SchemaDocument(root)
        # References get new targets, since the places that they point to may move.
        self._names: dict[tuple[int, _Tags], str] = {}
        self._targets: list[tuple[Schema, str, _Tags]] = []
        self._definitions: dict[str, Schema] = {}
        self._intersections: list[tuple[list[Schema], str]] = []

    def run(self) -> dict[str, Any]:
        root = self._simplify(self._root, "#")
        for target, place, tags in self._targets:  # The list grows, so a chain of references needs no recursion.
            self._definitions[self._names[id(target), tags]] = self._simplify(target, place, tags)
        if self._probing:
            self._check_intersections()
        root = root if isinstance(root, dict) else {"allOf": [root]}
        return root | ({"$defs": self._definitions} if self._definitions else {})

    def _simplify(self, schema: Schema, place: str, tags: _Tags = ()) -> Schema:
        """`tags` names properties that an object must have, though the schema leaves them optional."""
        if isinstance(schema, bool):
            return {"required": list(tags)} if schema and tags else schema
        if not isinstance(schema, dict):
            raise KeywordError(f"the schema at {place[-120:]} must be an object or a boolean")
        given = assertions(schema)
        with _enforcing("type", place):
            types = self._document.types({"type": given.get("type")})
        given = {key: value for key, value in given.items() if TYPE_OF_KEYWORD.get(key, "") in ("", *types)}
        if tags and not given.keys() & {"$ref", "oneOf", "anyOf"}:
            given["required"] = list(dict.fromkeys([*given.get("required", ()), *tags]))
        for keyword in given.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
            with _enforcing(keyword, place):
                _replace_unevaluated(given, keyword)
        if isinstance(given.get("items"), list):  # the form of a tuple before the 2020 draft
            given["prefixItems"], given["items"] = given["items"], given.get("additionalItems", True)
        if (names := given.pop("propertyNames", None)) is not None:
            with _enforcing("propertyNames", place):
                restrict_names(given, names, self._document)
        result: dict[str, Any] = {}
        for keyword in given:
            with _enforcing(keyword, place):
                for key, value in self._keyword(schema, given, keyword, f"{place}/{keyword}", tags).items():
                    if key in result:
                        result["allOf"] = [*result.get("allOf", ()), *(value if key == "allOf" else [{key: value}])]
                    else:
                        result[key] = value
        parts: list[Schema] = [{key: value} for key, value in result.items() if key in ("anyOf", "$ref")]
        if parts := parts + result.get("allOf", []):
            own = {key: value for key, value in result.items() if key not in APPLICATORS}
            self._intersections.append(([own, *parts], place))
        return self._with_probe(result, given)

    def _keyword(
        self, schema: dict[str, Any], given: dict[str, Any], key: str, place: str, tags: _Tags
    ) -> dict[str, Any]:
        """The keywords that take the place of one. `given` holds those of `schema` that are still to be enforced."""
        value = given[key]
        match key:
            case "$ref":
                return self._reference(schema, tags)
            case "allOf" | "anyOf" | "prefixItems":
                own_tags = tags if key == "anyOf" else ()
                return {key: [self._simplify(part, f"{place}/{i}", own_tags) for i, part in enumerate(value)]}
            case "oneOf":
                return {"anyOf": list(self._exclusive_branches(value, place, tags))}
            case "items" | "additionalProperties":
                return {key: self._simplify(value, place)}
            case "properties":
                return {key: {name: self._simplify(part, f"{place}/{name}") for name, part in value.items()}}
            case "patternProperties":
                return {key: {joint_pattern([p]): self._simplify(part, f"{place}/{p}") for p, part in value.items()}}
            case "not" | "if" | "dependentRequired" | "dependentSchemas" | "dependencies" | "contains":
                return {"allOf": [self._simplify(part, place) for part in self._conditions(schema, key)]}
            case "pattern":
                return pattern_schema(value)
            case "format":
                if value in NATIVE_FORMATS:
                    return {key: value}
                # zod's pattern for base64url forbids the padding that pydantic needs.
                is_enforced = value in FORMATS and not (value == "base64url" and "pattern" in given)
                return {"pattern": format_pattern(value)} if is_enforced else {}
            case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
                return _bound(given, key)
            case "const" | "enum":
                _check_constants(value)
            case "uniqueItems" | "additionalItems":
                return {}
            case "$dynamicRef" | "$recursiveRef":
                raise ValueError("use $ref")
            case _ if key in _COUNTS:
                is_idle = value >= NO_LIMIT if key.startswith("max") else value == 0
                return {} if is_idle else {key: int(value) if value == int(value) else value}
        return {key: value}

    def _reference(self, schema: dict[str, Any], tags: _Tags) -> dict[str, Any]:
        target = self._document.target(schema)
        if target is False or (isinstance(target, dict) and allows_all(target.get("not", False))):
            return {"allOf": [False]}  # llguidance drops an empty branch only where it is written in place.
        if (key := (id(target), tags)) not in self._names:
            self._names[key] = str(len(self._names))
            self._targets.append((target, schema["$ref"], tags))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _exclusive_branches(self, branches: list[Schema], place: str, tags: _Tags) -> Iterator[Schema]:
        """The branches of a oneOf, each without the values that another allows."""
        document, tag = self._document, self._document.tag_of(branches)
        if tag is not None and tag not in tags:
            # pydantic leaves a tag optional if it has a default, but cannot validate an answer that lacks it.
            tags = (*tags, tag)
        overlaps = {} if tag is not None else document.overlaps(branches)
        for index, branch in enumerate(branches):
            own = self._simplify(branch, f"{place}/{index}", tags)
            try:
                negations = [
                    self._simplify(document.negation(other, branch), place) for other in overlaps.get(index, ())
                ]
            except ValueError as error:
                raise ValueError(f"its branches may overlap, and {error}; use anyOf") from None
            if negations:
                self._intersections.append(([own, *negations], place))
            yield {"allOf": [own, *negations]} if negations else own

    def _conditions(self, schema: dict[str, Any], key: str) -> list[Schema]:
        """Schemas of plainer keywords that together mean what this keyword does."""
        value, negation = schema[key], self._document.negation
        if key == "not":
            return [negation(value)]
        if key == "if":
            then, otherwise = schema.get("then", True), schema.get("else", True)
            if allows_all(then) and allows_all(otherwise):
                return []
            return [{"anyOf": [{"allOf": [value, then]}, {"allOf": [negation(value), otherwise]}]}]
        if key == "contains":
            if schema.get("minContains") == 0 and "maxContains" not in schema:
                return []
            if not allows_all(value):
                raise ValueError("describe the items with prefixItems")
            return [{"minItems": schema.get("minContains", 1), "maxItems": schema.get("maxContains")}]
        needs = {name: {"required": part} if isinstance(part, list) else part for name, part in value.items() if part}
        needs |= {name: part for name, part in value.items() if part is False}
        return [
            {"anyOf": [{"properties": {name: False}}, {"required": [name], "allOf": [part]}]}
            for name, part in needs.items()
        ]

    def _with_probe(self, result: dict[str, Any], given: dict[str, Any]) -> Schema:
        """The schema, with its probes allowed if it is a probing one, and otherwise certainly forbidden."""
        first_item = [*given.get("prefixItems", ()), given.get("items", True)][0]
        if _needs_unique_items(given) and "array" in self._document.types(first_item):
            result = {"allOf": [result, {"prefixItems": [{"prefixItems": [{"minItems": 1}]}]}]}
        if not self._probing:
            return result
        probes: list[Any] = [ARRAY_PROBE] if _needs_unique_items(given) else []
        probes += [OBJECT_PROBE] if given.get("minProperties", 0) > 1 else []  # A repeated name would count twice.
        return {"anyOf": [result, {"enum": probes}]} if probes else result

    def _check_intersections(self) -> None:
        """Refuse unique items whose probe another schema of the same value might forbid."""
        for parts, place in self._intersections:
            if len(parts := [part for part in parts if isinstance(part, dict) and part.keys() - {"type"}]) > 1:
                found = [list(self._keywords_within(part)) for part in parts]
                has_arrays = [any(key in _ARRAY_KEYWORDS or value is ARRAY_PROBE for key, value in f) for f in found]
                if sum(has_arrays) > 1 and any(value is ARRAY_PROBE for each in found for _, value in each):
                    raise KeywordError(
                        f"uniqueItems cannot be enforced where the schemas at {place[-120:]} are combined; "
                        "describe each array in one place"
                    )

    def _keywords_within(self, schema: Schema) -> Iterator[tuple[object, object]]:
        unvisited: list[Any] = [schema]
        followed = set()
        while unvisited:
            node = unvisited.pop()
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                yield key, value
                if key == "$ref" and isinstance(value, str) and value not in followed:
                    followed.add(value)
                    value = self._definitions.get(value.rpartition("/")[2])
                unvisited += [value] if isinstance(value, dict | list) else []


def _needs_unique_items(given: dict[str, Any]) -> bool:
    return bool(given.get("uniqueItems")) and given.get("maxItems", 2) > 1


def _replace_unevaluated(given: dict[str, Any], key: str) -> None:
    """Replace unevaluatedProperties or unevaluatedItems with the plain keyword, where they mean the same."""
    value, plain = given.pop(key, True), "items" if key == "unevaluatedItems" else "additionalProperties"
    if allows_all(value) or (plain in given and not isinstance(given[plain], list)):
        return
    if beside := given.keys() & {*APPLICATORS, "dependentSchemas", "contains"}:
        raise ValueError(f"it is beside {min(beside)}; use {plain} in one schema")
    given.setdefault("additionalItems" if plain in given else plain, value)


def _bound(given: dict[str, Any], key: str) -> dict[str, Any]:
    """A bound that llguidance can hold. One that is too wide, such as the largest float, is moved inwards."""
    value, sign = given[key], 1 if key.endswith("aximum") else -1
    if isinstance(value, bool):  # Draft 4 marks a bound as exclusive in this way.
        return {key: value}
    is_integer = given.get("type") in ("integer", ["integer", "null"], ["null", "integer"])
    largest = _LARGEST_INTEGER if is_integer else _LARGEST_NUMBER
    if sign * value < -largest:
        raise ValueError(f"it leaves no number within {largest:.1e} of zero")
    if 0 < abs(value) < _SMALLEST_NUMBER:
        value = 0 if sign * value > 0 else -sign * _SMALLEST_NUMBER
    if abs(value) >= 2**53:  # Floats are sparse here, so rounding must not widen the bound.
        inner = min(sign * value, largest)
        value = sign * int(float(inner) if float(inner) < sign * value else math.nextafter(inner, -math.inf))
    return {key: value}


def _check_constants(value: Any) -> None:
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            _check_constants(part)
    elif isinstance(value, int) and float(value) != value:
        raise ValueError(f"{value} would be rounded to a float; give it as a string")
