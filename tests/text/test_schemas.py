"""Schemas as pydantic and zod write them: random walks through the mask are valid, and usual values are allowed."""

import datetime
import enum
import ipaddress
import json
import random
import re
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter
from support.tiny import make_model

from outrider import InputError, StructuredOutputsParams
from outrider.text.grammar.automata import Automaton
from outrider.text.grammar.compiler import GrammarCompiler
from outrider.text.grammar.regex_syntax import parse
from outrider.text.grammar.sources import grammar_source
from outrider.text.replies.tools import call_rules, json_rule
from outrider.text.tokenizer import Tokenizer

END = 2
NUM_WALKS = 4


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(make_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def compiler(tokenizer):
    compiler = GrammarCompiler(tokenizer, tokenizer.vocab_size)
    compiler._trials = SimpleNamespace(source_of=lambda params: grammar_source(params, {}))
    return compiler


def walk(compiler, form, seed):
    """A random answer. It favours a few characters, so that items would often repeat, and ends strings soon."""
    grammar, rng = compiler.compile(StructuredOutputsParams(**form)), random.Random(seed)
    matcher, spell, tokens = grammar.matcher({END}), grammar.start.vocabulary.decode_bytes, []
    favoured = {grammar.start.vocabulary.greedy_tokenize(letter)[0] for letter in 'a1",]}@.'} | {END}
    while not matcher.finished:
        allowed = matcher.mask().nonzero()[:, 0].tolist()
        token = None
        while token is None or matcher.repeats(token):
            few = sorted(favoured.intersection(allowed))
            allowed.remove(token := rng.choice(few if few and rng.random() < 0.6 else allowed))
        if token == END:
            break
        matcher.advance(token)
        tokens.append(token)
    assert matcher.error is None
    return spell(tokens).decode()


def takes(compiler, form, text):
    grammar = compiler.compile(StructuredOutputsParams(**form))
    matcher = grammar.matcher({END})
    for token in grammar.start.vocabulary.greedy_tokenize(text):
        if not matcher.fits(token):
            return False
        matcher.advance(token)
    return matcher.fits(END)


def check(compiler, schema, *examples):
    """Each example is allowed exactly if it is valid, and each random answer is valid. Returns those answers."""
    validator = jsonschema.validators.validator_for(schema)(schema)
    for example in examples:
        text = json.dumps(example, ensure_ascii=False)
        assert takes(compiler, {"json": schema}, text) == validator.is_valid(example), text
    answers = [walk(compiler, {"json": schema}, seed) for seed in range(NUM_WALKS)]
    for text in answers:
        validator.validate(json.loads(text))
    return answers


class Colour(enum.StrEnum):
    RED, REDDISH, BLUE = "red", "reddish", "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    tricks: set[Colour] = set()


class Pack(BaseModel):
    kind: Literal["pack"] = "pack"
    leader: Annotated["Cat | Dog | Pack", Field(discriminator="kind", description="It may be a pack.")]


class Black(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"


class White(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["white"] = "white"


class Point(BaseModel, frozen=True, extra="forbid"):
    x: bool
    y: Literal[1, 2]


class Tagged(BaseModel):
    tags: set[str] | None
    scores: list[int]


AnyCat = Annotated[Black | White, Field(discriminator="coat")]
ID = "123e4567-e89b-42d3-a456-426614174000"
PYDANTIC_TYPES = [
    (Path, "/tmp/a"),
    (bytes, "abc"),
    (pydantic.SecretStr, "a b"),
    (UUID, ID),
    (pydantic.UUID4, ID),
    (pydantic.UUID7, ID.replace("42d3", "72d3")),
    (pydantic.Base64Bytes, "YQ=="),
    (pydantic.Base64UrlBytes, "-_8="),
    (datetime.date, "2024-02-29", "2000-02-29", "1999-12-31"),
    (datetime.datetime, "2024-02-29T23:59:59.5+01:00"),
    (datetime.time, "12:00:00Z"),
    (Fraction, "-1/3"),
    (ipaddress.IPv4Network, "10.128.0.0/9", "0.0.0.0/0"),
    (ipaddress.IPv4Interface, "10.1.2.3/8"),
    (ipaddress.IPv6Network, "2001:db8::/32", "::/0"),
    (ipaddress.IPv6Interface, "::1/64"),
    (pydantic.IPvAnyAddress, "fe80::1:2", "1.2.3.4"),
    (pydantic.IPvAnyNetwork, "192.168.1.0/24"),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 1_700_000_000_000_000_000, -5, 2**63),
    (Annotated[int, Field(ge=0, lt=2**64)], 0, 2**64, -1),
    (Annotated[int, Field(le=2**53 + 3)], 2**53 + 4, 2**53),
    (Annotated[float, Field(gt=-1.7976931348623157e308, le=1.7976931348623157e308)], -1.5, 12345),
    (Annotated[str, Field(max_length=2**63)], "any"),
    (Annotated[str, Field(pattern=r"^(?i)[[:alpha:]]{2}$")],),
    (tuple[int, str], [1, "a"], [1]),
    (set[str], ["a", "ab", ""], ["a", "b", "a"], ['"', "\\", '"'], ["a,b", "a", "]", "[", "["]),
    (set[int], [1, 12, 2], [12, 1, 12]),
    (set[float], [1, 1.5], [1, 1.0], [0.0, -0.0]),
    (set[bool], [True, False], [True, True]),
    (set[datetime.date], ["2020-01-01", "2020-01-02"], ["2020-01-01", "2020-01-01"]),
    (Annotated[set[Colour], Field(min_length=3)], ["reddish", "blue", "red"], ["red", "blue", "red"]),
    (Annotated[set[Annotated[int, Field(ge=1, le=3)]], Field(min_length=3)], [3, 1, 2]),
    (Annotated[set[Point], Field(min_length=4)], [{"x": x, "y": y} for x in (True, False) for y in (2, 1)]),
    (set[frozenset[Literal["a", "b"]]], [["a"], ["a", "b"]], [["a"], ["a"]], [["b", "b"]]),
    (Tagged, {"tags": ["a"], "scores": [1, 1]}, {"tags": ["a", "a"], "scores": []}, {"tags": None, "scores": []}),
    (dict[str, set[int]], {"a": [1], "b": [1]}, {"a": [1, 1]}),
    (dict[Literal["a", "b"], int], {"a": 1, "b": 2}, {"b": 2}, {"c": 1}),
    (dict[Colour, bool], {"blue": True}, {"green": True}),
    (dict[UUID, bool], {ID: True}),
    (dict[datetime.date, bool], {"2020-01-01": True}),
    (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], {"ab": True}, {"a": True}, {"abcd": True}),
    (Annotated[dict[str, bool], Field(min_length=3)], dict.fromkeys("abc", True), {"a": True}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "puppy", "tricks": ["red"]}, {"kind": "cow"}),
    (Annotated[AnyCat | Dog, Field(discriminator="kind")], {"kind": "cat", "coat": "white"}, {"kind": "dog"}),
    (Pack, {"leader": {"kind": "pack", "leader": {"kind": "cat", "lives": 3}}}),
]


@pytest.mark.parametrize("case", PYDANTIC_TYPES)
def test_pydantic_types(compiler, case):
    adapter = TypeAdapter(case[0])
    schema = adapter.json_schema()
    if "[:alpha:]" in schema.get("pattern", ""):  # Only Rust reads this pattern, so jsonschema cannot.
        answers = [walk(compiler, {"json": schema}, 0)]
    else:
        answers = check(compiler, schema, *case[1:])
    for text in answers:
        adapter.validate_json(text)


def string(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SAFE_INTEGER = {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1}
RECORD = {"type": "object", "additionalProperties": {"type": "boolean"}}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
HOST = r"^(?=.{1,253}\.?$)[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?:\.[a-z0-9](?:[-0-9a-z]{0,61}[0-9a-z])?)*\.?$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,8}|(?=[\d.]{1,11}0*$)\d{0,8}\.\d{0,2}0*$)"
PASSWORD = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?!.*\s).{8,12}$"
A_OR_B = {"type": "object", "properties": {"a": {"type": "null"}, "b": {"type": "null"}}, "additionalProperties": False}
SUBSETS = {}, {"a": None}, {"b": None}, {"a": None, "b": None}
SCHEMAS = [
    (string(EMAIL, format="email"), "a.b@c.de", ".a@c.de", "a..b@c.de"),
    (string(DURATION, format="duration"), "P2W", "P1DT2H", "PT", "P"),
    (string(HOST, format="hostname"), "a.example", "-a"),
    (string(DECIMAL), "-12.50", ".", "+"),
    (string(PASSWORD), "aB3aaaaa", "aaaaaaaa", "aB3 aaaa"),
    (string(r"^((?!ab).){1,9}(?<!\.)$"), "ba", "cab", "a."),
    (string(r"^[\w[\]-]\<\ \é$"), "[< é", "a<é"),
    (string("^[a-z]{4}$", format="nanoid"), "abcd", "abc"),
    ({"type": "string", "format": "starts_with", "allOf": [{"pattern": r"^a\..*"}, {"pattern": "1$"}]}, "a.1", "a1"),
    (SAFE_INTEGER, 2**53 - 1, 2**53, -7),
    ({"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38}, 0.25),
    ({"type": "integer", "format": "int64", "uniqueItems": True, "contains": False}, 3),
    (RECORD | {"propertyNames": {"type": "string"}}, {"any": True}),
    (RECORD | {"propertyNames": {"enum": ["a", "b"]}, "required": ["a", "b"]}, {"a": True, "b": False}, {"a": True}),
    (RECORD | {"propertyNames": {"anyOf": [{"const": "a"}, string("^1+$")]}}, {"a": True, "11": True}, {"b": True}),
    (RECORD | {"propertyNames": {"not": {"enum": ["a"]}}}, {"aa": True}, {"a": True}),
    (RECORD | {"propertyNames": string("^[a-z]+$", maxLength=255)}, {"a" * 255: True}, {"a" * 256: True}, {"1": True}),
    (RECORD | {"properties": {"a": {"const": 1}}, "propertyNames": {"maxLength": 255}}, {"a": 1, "😀": True}),
    ({"type": "number", "minimum": 5e-324, "maximum": 1}, 0, 0.001),
    ({"oneOf": [A_OR_B | {"properties": {name: {"type": "null"}}} for name in "ab"]}, *SUBSETS),
    ({"oneOf": [{"type": "array", "items": {"const": item}} for item in (1, 2)]}, [], [1, 1], [2], [1, 2]),
    (RECORD | {"propertyNames": False}, {}, {"a": True}),
    (
        RECORD
        | {"properties": {"a": {"const": 1}, "bad": {}}, "patternProperties": {"^1": {"const": 2}}}
        | {"propertyNames": {"maxLength": 2}},
        *({"a": 1, "1a": 2, "b": True}, {"bad": 1}, {"111": 2}, {"1": True}, {"a": True}),
    ),
    (closed(a={"anyOf": [{"not": {}}, {"type": "null"}]}), {"a": None}, {"a": 1}),
    (A_OR_B | {"properties": {"a": {"$ref": "#/$defs/no"}}, "$defs": {"no": {"not": {}}}}, *SUBSETS),
    ({"oneOf": [closed(k={"const": "a"}), closed(k={"const": "b"}), {"type": "null"}]}, {"k": "b"}, None, {}),
    ({"oneOf": [closed(a=SAFE_INTEGER), closed(b=SAFE_INTEGER)]}, {"b": 1}, {"a": 1, "b": 1}),
    ({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}, 2, 4, 6),
    (A_OR_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, *SUBSETS),
    (A_OR_B | {"dependentRequired": {"a": ["b"], "b": []}}, *SUBSETS),
    (A_OR_B | DRAFT_7 | {"dependencies": {"b": {"required": ["a"]}}}, *SUBSETS),
    (A_OR_B | {"if": {"required": ["a"]}, "then": {"not": {"required": ["b"]}}, "else": {"required": ["b"]}}, *SUBSETS),
    ({"type": ["string", "integer", "null"], "not": {"enum": ["", "a.", 1, None]}}, "a", "a.", "", 1, 2, None),
    ({"type": "object", "properties": {"a": {"type": "null"}}, "unevaluatedProperties": False}, *SUBSETS),
    (DRAFT_7 | {"type": "array", "items": [{"const": 1}], "additionalItems": {"const": 2}}, [1, 2], [1, 1]),
    ({"type": "array", "uniqueItems": True}, [1, "1", [1], {"a": 1}], [[], []], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]),
    ({"type": "array", "items": {"const": 1}, "uniqueItems": False, "contains": {}}, [1, 1], []),
    (closed(a={"oneOf": [{"const": 1}, {"const": "b"}]}, b={"$ref": "#/properties/a/oneOf/1"}), {"a": 1, "b": "b"}),
    ({"$id": "urn:a", "$ref": "#n", "$defs": {"a": {"$anchor": "n", "const": 1}}}, 1, 2),
    ({"$ref": "b", "$defs": {"b": {"$id": "b", "$ref": "#/$defs/c", "$defs": {"c": {"const": 1}}}}}, 1, 2),
    (closed(pattern={"const": {"format": "x"}}, default={"$ref": "#/properties/pattern"}),),
]


@pytest.mark.parametrize("case", SCHEMAS)
def test_zod_and_other_schemas(compiler, case):
    check(compiler, *case)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (datetime.date, '"2023-02-29"'),
        (datetime.time, '"23:59:60Z"'),
        (pydantic.UUID1, f'"{ID}"'),
        (ipaddress.IPv4Network, '"10.0.0.1/8"'),
        (Annotated[Cat | Dog, Field(discriminator="kind")], "{}"),
        (Annotated[dict[str, Any], Field(min_length=2)], '{"a": 1, "a": 2}'),
    ],
)
def test_what_pydantic_refuses_is_not_allowed(compiler, kind, text):
    with pytest.raises(pydantic.ValidationError):
        TypeAdapter(kind).validate_json(text)
    assert not takes(compiler, {"json": TypeAdapter(kind).json_schema()}, text)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (closed(a=string(r"(.)\1")), "pattern at #/properties/a .*back-reference"),
        (string("(?<=ab)c"), "pattern at # .*looks behind"),
        (string("(?=a"), r"pattern at # .*a \( has no \)"),
        ({"contains": {"const": 1}}, "contains at #"),
        ({"not": {"multipleOf": 2}}, "not at # .*multipleOf cannot be negated"),
        ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, "oneOf at # .*may overlap"),
        ({"allOf": [{}], "unevaluatedProperties": False}, "unevaluatedProperties at # .*beside allOf"),
        ({"allOf": [{"uniqueItems": True}, {"items": {"type": "string"}}]}, "uniqueItems cannot be enforced"),
        ({"const": 2**53 + 1}, "const at # .*rounded"),
        ({"minimum": 1e30}, "minimum at #"),
        ({"properties": []}, "properties at # .*wrong type"),
        ({"items": 3}, "schema at #/items must be"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(compiler, schema, message):
    with pytest.raises(InputError, match=message):
        compiler.compile(StructuredOutputsParams(json=schema))


def test_a_lenient_schema_is_left_to_llguidance(compiler):
    assert takes(compiler, {"json": {"contains": {"const": 1}, "x-guidance": {"lenient": True}}}, "[]")


def test_schemas_in_grammars_and_tags(compiler):
    tags = TypeAdapter(dict[Literal["tags"], set[Path]]).json_schema()
    numbers = TypeAdapter(dict[Literal["tags"], list[str]]).json_schema()
    rules = ['start: "%json {" a | /\\/%json [{]/ b  // %json {', json_rule("a", tags), json_rule("b", numbers)]
    lark = {"grammar": "\n".join(rules)}
    tag = {"structural_tag": {"structures": [{"begin": "@", "schema": tags, "end": ";"}], "triggers": ["@"]}}
    for items, are_unique in (('"a", "b"', True), ('"a","a"', False)):
        text = f'{{"tags": [{items}]}}'
        assert takes(compiler, lark, "%json {" + text) == are_unique and takes(compiler, lark, "/%json {" + text)
        assert takes(compiler, tag, f'[1, 1] " @{text}; [[[]]]') == are_unique


def test_200_tools_stay_within_the_limits(compiler):
    def arguments(index):
        limit = SAFE_INTEGER | {"minimum": index}
        return closed(query={"type": "string", "maxLength": 50 + index}, limit=limit, to=string(EMAIL, format="email"))

    rules = call_rules({f"tool_{index}": arguments(index) for index in range(200)}, "arguments", several=False)
    call = json.loads(walk(compiler, {"grammar": "\n".join(["start: answer", *rules])}, 0))
    jsonschema.validate(call["arguments"], arguments(int(call["name"].removeprefix("tool_"))))


def random_regex(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", ".", "[^a]", " ", "^", "$", r"\b", "(?<!a)", "(?<=[b ])"])
    form = rng.choice(["{}{}", "{}{}", "({}|{})", "(?={}){}", "(?!{}){}", "({})*{}", "({}){{1,2}}{}", "({})?{}"])
    return form.format(random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth)))


def test_a_rewritten_regex_matches_the_same_texts():
    rng = random.Random(0)
    for _ in range(80):
        pattern = random_regex(rng, 3)
        automaton = Automaton(parse(pattern))
        rewritten = re.compile(automaton.regex())
        for text in ("".join(rng.choices("ab ", k=rng.randrange(6))) for _ in range(20)):
            expected = bool(re.search(pattern, text))
            assert bool(rewritten.fullmatch(text)) == automaton.accepts(text) == expected, (pattern, text)
