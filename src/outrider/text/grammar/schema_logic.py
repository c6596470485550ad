"""Reasons about the schemas of one document: what they refer to, which exclude each other, and their negations."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, combinations
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Schema = dict[str, Any] | bool

NO_LIMIT = 2**28  # No answer has this many characters, so a greater length or count forbids nothing.
TYPES = ("null", "boolean", "number", "string", "array", "object")
# The keywords that can forbid a value, by the type of value that they apply to.
TYPED_KEYWORDS = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
        *("minItems", "maxItems", "uniqueItems", "contains"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
    ),
}
APPLICATORS = ("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if")
TYPE_OF_KEYWORD = {keyword: kind for kind, keywords in TYPED_KEYWORDS.items() for keyword in keywords}

_ASSERTIONS = {"type", "const", "enum", *APPLICATORS, *TYPE_OF_KEYWORD}
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_MOST_DEPTH = 6  # Comparisons give up here, since a schema may be recursive.


def assertions(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema's keywords, without annotations, unknown ones and those that are null."""
    return {key: value for key, value in schema.items() if key in _ASSERTIONS and (value is not None or key == "const")}


def allows_all(schema: Schema) -> bool:
    return schema is True or (isinstance(schema, dict) and not assertions(schema))


def whole_match(names: list[str]) -> str:
    """A pattern that only these strings match."""
    return "^(?:" + "|".join(re.sub(r"[][(){}.*+?^$|\\]", r"\\\g<0>", name) for name in names) + ")$"


def _type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "number")


class SchemaDocument:
    def __init__(self, root: dict[str, Any]) -> None:
        self._resources: dict[str, Any] = {}  # by URI, with an anchor if there is one
        self._uris: dict[int, str] = {}  # the URI of each reference, by the id of the dict that holds it
        unvisited: list[tuple[Any, str]] = [(root, "https://schema.invalid/")]
        while unvisited:
            node, base = unvisited.pop()
            if isinstance(node, list):
                unvisited += [(part, base) for part in node]
            elif isinstance(node, dict):
                base = self._index(node, base)
                for key, value in node.items():
                    if key not in _DATA:
                        unvisited.append(([*value.values()] if key in _MAPS and type(value) is dict else value, base))

    def _index(self, node: dict[str, Any], base: str) -> str:
        """Record a schema's names and its reference, and return its base URI."""
        if isinstance(name := node.get("$id", node.get("id")), str):
            self._resources.setdefault(uri := _joined(base, name).rstrip("#"), node)
            base = urldefrag(uri).url
        self._resources.setdefault(base, node)
        if "$anchor" in node:
            self._resources[f"{base}#{node['$anchor']}"] = node
        if isinstance(node.get("$ref"), str):
            self._uris[id(node)] = _joined(base, node["$ref"])
        return base

    def target(self, schema: dict[str, Any]) -> Schema:
        """What the schema's $ref points to."""
        try:
            base, fragment = urldefrag(uri := self._uris[id(schema)])
            if fragment[:1] not in ("", "/"):
                return self._resources[uri]
            node = self._resources[base]
            for step in unquote(fragment).split("/")[1:]:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"$ref {schema['$ref']!r} points to nothing in the schema") from None
        return node

    def conjuncts(self, schema: Schema) -> Iterator[dict[str, Any]]:
        """The schema, and all that it includes through $ref and allOf."""
        unvisited, seen = [schema], set()
        while unvisited:
            if (part := unvisited.pop()) is False:
                yield {"enum": []}
            elif isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                unvisited += [*(part.get("allOf") or ()), self.target(part) if part.get("$ref") else True]

    def types(self, schema: Schema, depth: int = 0) -> set[str]:
        """The types that a valid value may have, with "number" for an integer."""
        types = set(TYPES)
        for part in self.conjuncts(schema):
            if named := part.get("type"):
                types &= {"number" if n == "integer" else n for n in ([named] if isinstance(named, str) else named)}
            if (values := _listed(part)) is not None:
                types &= set(map(_type_of, values))
            if (branches := _branches(part)) and depth < _MOST_DEPTH:
                types &= set().union(*(self.types(branch, depth + 1) for branch in branches))
        return types

    def values(self, schema: Schema) -> list[Any] | None:
        """A list that holds every valid value, if the schema has a const or an enum."""
        return next((values for values in map(_listed, self.conjuncts(schema)) if values is not None), None)

    def property_schema(self, schema: Schema, name: str) -> Schema:
        """A schema that this property's value is valid under, in any valid object."""
        parts = [
            (part.get("properties") or {}).get(name, part.get("additionalProperties"))
            for part in self.conjuncts(schema)
            if name in (part.get("properties") or ()) or not part.get("patternProperties")
        ]
        return {"allOf": [part for part in parts if part is not None]}

    def required(self, schema: Schema) -> set[str]:
        return {name for part in self.conjuncts(schema) for name in part.get("required") or ()}

    def tag_of(self, branches: list[Schema]) -> str | None:
        """A property whose constants tell these objects apart, if there is one."""
        if len(branches) < 2 or any(self.types(branch) != {"object"} for branch in branches):
            return None
        leaves = list(map(self._leaves, branches))
        names = (name for part in self.conjuncts(leaves[0][0]) for name in part.get("properties") or ())
        for name in names:
            if self._differ_in_constants([map(partial(self.property_schema, name=name), own) for own in leaves]):
                return name
        return None

    def overlaps(self, branches: list[Schema]) -> dict[int, list[Schema]]:
        """For the index of each branch, the other branches that may allow one of its values."""
        found: dict[int, list[Schema]] = {}
        if not self._differ_in_constants([[branch] for branch in branches]):
            for (i, first), (j, second) in combinations(enumerate(branches), 2):
                if not self.are_disjoint(first, second):
                    found.setdefault(i, []).append(second)
                    found.setdefault(j, []).append(first)
        return found

    def _leaves(self, schema: Schema) -> list[Schema]:
        """The branches of a union that is nested in another, or else the schema itself."""
        parts = list(self.conjuncts(schema))
        branches = next(filter(None, map(_branches, parts)), None)
        if not branches or any(part.get("properties") for part in parts):
            return [schema]
        return [leaf for branch in branches for leaf in self._leaves(branch)]

    def _differ_in_constants(self, groups: Iterable[Iterable[Schema]]) -> bool:
        """Whether each schema lists its values, and no two groups share one."""
        owners: dict[object, int] = {}
        return all(
            (values := self.values(schema)) is not None
            and all(not isinstance(v, list | dict) and owners.setdefault(v, index) == index for v in values)
            for index, group in enumerate(groups)
            for schema in group
        )

    def are_disjoint(self, first: Schema, second: Schema, depth: int = 0) -> bool:
        """True only if no value is valid under both."""
        if not (types := self.types(first) & self.types(second)):
            return True
        ours, theirs = self.values(first), self.values(second)
        if ours is not None and theirs is not None and not any(value in theirs for value in ours):
            return True
        if depth >= _MOST_DEPTH:
            return False
        if types == {"object"} and any(
            self.are_disjoint(self.property_schema(first, name), self.property_schema(second, name), depth + 2)
            for name in sorted(self.required(first) | self.required(second))
        ):
            return True
        return any(
            all(self.are_disjoint(branch, other, depth + 1) for branch in branches)
            for one, other in ((first, second), (second, first))
            for branches in filter(None, map(_branches, self.conjuncts(one)))
        )

    def negation(self, schema: Schema, beside: Schema = True, depth: int = 0) -> Schema:
        """A schema for values that this one forbids. A ValueError names a keyword that has no negation.

        It leaves out those that fail only by a later item, or by a property that the schema `beside` does not list.
        """
        if isinstance(schema, bool):
            return not schema
        if depth > 4 * _MOST_DEPTH:
            raise ValueError("a recursive $ref cannot be negated")
        ways = (self._ways_to_fail(schema, key, beside, depth + 1) for key in assertions(schema))
        return {"anyOf": list(chain.from_iterable(ways))}

    def _ways_to_fail(self, schema: dict[str, Any], key: str, beside: Schema, depth: int) -> list[Schema]:
        negation = partial(self.negation, beside=beside, depth=depth)
        value, typed = schema[key], {"type": TYPE_OF_KEYWORD.get(key)}
        match key:
            case "$ref":
                return [negation(self.target(schema))]
            case "not":
                return [value]
            case "allOf":
                return list(map(negation, value))
            case "anyOf":
                return [{"allOf": list(map(negation, value))}]
            case "type":
                # The numbers that are not integers cannot be described, so they are left out with the integers.
                return [{"type": kind} for kind in TYPES if kind not in self.types({"type": value})]
            case "const" | "enum":
                return _other_values([value] if key == "const" else value)
            case "required":
                return [typed | {"properties": {name: False}} for name in value]
            case "properties":
                return [_having(name, negation(part)) for name, part in value.items()]
            case "pattern":
                return [typed | {"pattern": f"^(?![^]*(?:{value}))"}]
            case "minLength" | "minItems" | "minProperties":
                return [typed | {"max" + key[3:]: value - 1}] if value else []
            case "maxLength" | "maxItems" | "maxProperties":
                return [typed | {"min" + key[3:]: value + 1}]
            case _ if key in _OPPOSITE_BOUNDS and not isinstance(value, bool):
                return [typed | {_OPPOSITE_BOUNDS[key]: value}]
            case "items" | "additionalProperties" if allows_all(value):
                return []
            case "items" if not isinstance(value, list) and "prefixItems" not in schema:
                return [typed | {"prefixItems": [negation(value)], "minItems": 1}]
            case "additionalProperties" if "patternProperties" not in schema:
                listed = (name for part in self.conjuncts(beside) for name in part.get("properties") or ())
                if names := [name for name in listed if name not in (schema.get("properties") or ())]:
                    return [_having(name, negation(value)) for name in names]
        raise ValueError(f"{key} cannot be negated")


def _having(name: str, schema: Schema) -> Schema:
    return {"type": "object", "properties": {name: schema}, "required": [name]}


def _joined(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)  # urljoin knows no urn:


def _listed(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _branches(schema: dict[str, Any]) -> list[Schema]:
    return schema.get("anyOf") or schema.get("oneOf") or []


def _other_values(values: list[Any]) -> list[Schema]:
    by_type = {kind: [value for value in values if _type_of(value) == kind] for kind in TYPES}
    if composite := by_type["array"] + by_type["object"]:
        raise ValueError(f"the constant {json.dumps(composite[0])} cannot be negated")
    others: list[Schema] = [{"type": kind} for kind in TYPES if not by_type[kind]]
    if strings := by_type["string"]:
        others.append({"type": "string", "pattern": f"^(?!{whole_match(strings)})"})
    if len(set(by_type["boolean"])) == 1:
        others.append({"const": not by_type["boolean"][0]})
    if numbers := sorted(by_type["number"]):
        gaps = zip([None, *numbers], [*numbers, None], strict=True)
        others += [{"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in gaps]
    return others
