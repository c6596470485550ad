"""Rewrites `propertyNames`, which llguidance lacks, as `properties` and `patternProperties`."""

from typing import Any, NamedTuple

from outrider.text.grammar.patterns import FORMATS, format_pattern, joint_pattern, matches
from outrider.text.grammar.schema_logic import APPLICATORS, NO_LIMIT, Schema, SchemaDocument, assertions, whole_match


class _NameRules(NamedTuple):
    listed: dict[str, None] | None  # the strings that a name must be among, in order; None if any will do
    patterns: list[str]  # A name must match them all.

    def allow(self, name: str) -> bool:
        return (self.listed is None or name in self.listed) and all(matches(p, name) for p in self.patterns)

    def as_pattern(self) -> str:
        listed = [] if self.listed is None else [whole_match(list(self.listed)) if self.listed else "[]"]
        return "^" + "".join(f"(?=[^]*(?:{pattern}))" for pattern in listed + self.patterns)


def restrict_names(keywords: dict[str, Any], names: Schema, document: SchemaDocument) -> None:
    """Change an object's keywords, so that it can have only the properties whose names are valid under `names`."""
    if (rules := _rules_of(names, document)) == (None, []):
        return
    properties, by_pattern = keywords.get("properties", {}), keywords.pop("patternProperties", {})
    others = keywords.get("additionalProperties", True)
    kept = {name: schema if rules.allow(name) else False for name, schema in properties.items()}
    if rules.listed is not None:
        for name in filter(rules.allow, rules.listed):
            parts = [schema for pattern, schema in by_pattern.items() if matches(pattern, name)]
            parts = [properties[name], *parts] if name in properties else parts or [others]
            kept[name] = parts[0] if len(parts) == 1 else {"allOf": parts}
    else:
        narrowed = {joint_pattern([pattern, *rules.patterns]): schema for pattern, schema in by_pattern.items()}
        if others is not False:
            taken = [*by_pattern, *([whole_match(list(properties))] if properties else [])]
            narrowed[joint_pattern(rules.patterns, taken)] = others
        keywords["patternProperties"] = narrowed
    keywords |= {"properties": kept, "additionalProperties": False}


def _rules_of(names: Schema, document: SchemaDocument) -> _NameRules:
    if "string" not in document.types(names):
        return _NameRules({}, [])
    listed: dict[str, None] | None = None
    patterns = []
    for part in map(assertions, document.conjuncts(names)):
        if unknown := part.keys() & {*APPLICATORS} - {"$ref", "allOf", "anyOf", "not"}:
            raise ValueError(f"it holds {min(unknown)}")
        lists = [document.values({key: part[key]}) or [] for key in ("const", "enum") if key in part]
        if "anyOf" in part:
            branches = [_rules_of(branch, document) for branch in part["anyOf"]]
            if all(branch.listed is not None for branch in branches):
                lists.append([name for branch in branches for name in filter(branch.allow, branch.listed or ())])
            elif _NameRules(None, []) not in branches:
                patterns.append("|".join(branch.as_pattern() for branch in branches))
        if "not" in part:
            patterns.append(f"^(?!{_rules_of(part['not'], document).as_pattern()})")
        for values in lists:
            listed = {v: None for v in values if isinstance(v, str) and (listed is None or v in listed)}
        if "pattern" in part:
            patterns.append(part["pattern"])
        elif part.get("format") in FORMATS:  # A pattern beside a format is how zod says what the format means.
            patterns.append(format_pattern(part["format"]))
        if part.get("minLength") or part.get("maxLength", NO_LIMIT) < NO_LIMIT:
            patterns.append(rf"^[\s\S]{{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$")
    return _NameRules(listed, patterns)
