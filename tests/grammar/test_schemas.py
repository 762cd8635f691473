"""Schemas as people and Pydantic write them, and their rewriting, judged by jsonschema."""

import datetime
import enum
import ipaddress
import itertools
import json
import random
import sys
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
import tiny

import pdecode
from pdecode import ConstraintError, JsonSchema, Sampling
from pdecode.grammar.automata import Automaton
from pdecode.grammar.schemas.logic import BOUNDS
from pdecode.grammar.schemas.numbers import numbers

DRAFT = "http://json-schema.org/draft-0{}/schema#".format
SCALARS = [None, True, False, 0, 1, 2, -3, 1.5, "", "a", "b", "ab"]


def in_some_order(schema, value):
    orders = map(dict, itertools.permutations(value.items())) if isinstance(value, dict) else [value]
    return any(schema.accepts(json.dumps(order, ensure_ascii=False)) for order in orders)


def random_schema(rng, depth):
    def part():
        return random_schema(rng, depth - 1)

    plain = {
        "type": lambda: rng.sample(["object", "string", "number", "integer", "null", "array"], rng.randint(1, 3)),
        "enum": lambda: rng.sample(SCALARS, 3),
        "const": lambda: rng.choice(SCALARS),
        "required": lambda: rng.sample("abc", rng.randint(1, 2)),
        "additionalProperties": lambda: False,
        "pattern": lambda: rng.choice(["^a", "^b", "b$"]),
        "dependentRequired": lambda: {"a": ["b"]},
        "propertyNames": lambda: rng.choice([{"enum": ["a", "c"]}, {"pattern": "[ab]"}, {"maxLength": 0}]),
        **{keyword: lambda: rng.randint(0, 2) for keyword in (*BOUNDS, "minLength", "maxLength", "minItems")},
    }
    nested = {
        "properties": lambda: {name: part() for name in rng.sample("abc", 2)},
        "dependentSchemas": lambda: {"c": part()},
        "prefixItems": lambda: [part()],
        **dict.fromkeys(("not", "items", "if"), part),
        **{keyword: lambda: [part(), part()] for keyword in ("oneOf", "anyOf", "allOf")},
    }
    makers = rng.sample(list(plain.items()), rng.randint(0, 2)) + rng.sample(list(nested.items()), min(depth, 2))
    schema = {keyword: make() for keyword, make in rng.sample(makers, len(makers))}
    return schema | ({"then": part(), "else": part()} if "if" in schema else {})


@pytest.mark.full
def test_rewriting_keeps_the_meaning():
    rng, compiled = random.Random(0), 0
    for _ in range(400):
        given = random_schema(rng, rng.randint(1, 2))
        objects = [{name: rng.choice(SCALARS) for name in rng.sample("abcd", rng.randint(0, 3))} for _ in range(25)]
        values = [*SCALARS, [], *([x] for x in SCALARS), [1, "a"], *objects]
        valid = list(map(jsonschema.Draft202012Validator(given).is_valid, values))
        for strict in (True, False):
            try:
                schema = JsonSchema(given, strict)
            except ConstraintError as error:
                assert strict or ("Unsatisfiable" in str(error) and not any(valid)), given
                continue
            assert [x for x, ok in zip(values, valid) if in_some_order(schema, x) != ok] == [], given
            compiled += strict
            break
    assert compiled > 200


@pytest.mark.parametrize(
    "given, good, bad",
    [
        ({"id": "a", "self": {}, "readonly": 1, "javaType": "A", "type": "integer"}, [1], ["a"]),
        ({"$schema": DRAFT(4), "minimum": 1, "exclusiveMinimum": True}, [2, 1.5], [1]),
        ({"items": [{"type": "null"}], "additionalItems": {"const": 1}}, [[None, 1]], [[1], [None, 2]]),
        ({"$schema": DRAFT(3), "properties": {"a": {"required": True, "divisibleBy": 2}}}, [{"a": 2}], [{}, {"a": 1}]),
        (
            {"$schema": DRAFT(3), "extends": {"type": ["null", {"minimum": 1}]}, "disallow": "string"},
            [None, 1],
            [0, ""],
        ),
        (
            {"$schema": DRAFT(7), "dependencies": {"a": ["b"], "c": {"required": ["a"]}}},
            [{"b": 1}],
            [{"a": 1}, {"c": 1}],
        ),
        ({"$schema": DRAFT(7), "$ref": "#/x", "x": {"type": "string"}, "maxLength": 1}, ["abc"], [1]),
        ({"$defs": {"a": {"$anchor": "n", "type": "null"}}, "items": {"$ref": "#n"}}, [[None]], [[1]]),
        ({"oneOf": [{"type": "integer"}, {"$ref": "#/$defs/a"}], "$defs": {"a": {"type": "array"}}}, [1, []], [""]),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}, {}, 1]),
        ({"type": "string", "not": {"enum": ["no", "none"]}}, ["", "n", "non", "nones"], ["no", "none"]),
        ({"type": "string", "pattern": r"^(?<first>\p{Lu})\P{Lu}[\w-.\p{Nd}]$"}, ["Éa-", "Aé٣"], ["éa-", "AB.", "Aa+"]),
        ({"type": "string", "pattern": r"^[^]\u{1F600}\cJ\/$"}, ["\n😀\n/"], ["a"]),
        ({"format": "date"}, ["2024-02-29", "2000-02-29", 1], ["2023-02-29", "1900-02-29", "0000-01-01", "2024-04-31"]),
        ({"format": "uri-reference"}, ["a/b?c#d", "", "//[::1]:80", "urn:a:b"], ["a b", "1:a", "%zz"]),
        ({"format": "regex"}, ["a+"], ["(a"]),
    ],
)
def test_drafts_and_rewriting(given, good, bad):
    schema = JsonSchema(given)
    assert [value for value in good + bad if in_some_order(schema, value)] == good


def test_notes_on_what_has_no_effect(lm):
    schema = JsonSchema({"type": "string", "minlength": 9, "format": "colour", "javaType": "A", "readonly": True})
    assert len(schema.notes) == 2 and "'minLength'" in schema.notes[0] and "'colour'" in schema.notes[1]
    options = {"method": pdecode.Autoregressive(), "max_new_tokens": 4}
    assert pdecode.generate(lm, "a", constraint=schema, **options).notes[:2] == list(schema.notes)


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    id: pydantic.UUID4
    born: datetime.date


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    at: pydantic.IPvAnyAddress


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    counts: dict[Colour, int]
    path: Path
    data: bytes
    word: pydantic.SecretStr


def test_what_pydantic_writes_is_read_back_by_it(lm):
    options = {"method": pdecode.Autoregressive(), "sampling": Sampling(4.0), "seed": 0, "max_new_tokens": 120}
    results = pdecode.generate_batch(
        lm, ["a"], n=8, constraint=JsonSchema(Home), batch_size=8, close_in_time=True, **options
    )
    assert {Home.model_validate_json(result.text).pet.kind for result in results} == {"cat", "dog"}
    text = (
        '{"pet": {"kind": "cat", "id": "%s", "born": "2020-01-01"}, "counts": {%s}, "path": "", "data": "", "word": ""}'
    )
    cases = (
        (uuid.UUID(int=5, version=4), '"blue": 1, "red": 2'),
        (uuid.UUID(int=5), ""),
        (uuid.UUID(int=5, version=4), '"a": 1'),
    )
    assert [JsonSchema(Home).accepts(text % case) for case in cases] == [True, False, False]


def test_addresses_against_pythons_own():
    rng, schema = random.Random(0), JsonSchema({"format": "ipvanyaddress"})
    for _ in range(1500):
        text = ":".join(
            rng.choices(["", "0", "fe80", "12345", "1.2.3.4", "1.2.3.256"], [4, 9, 9, 1, 1, 1], k=rng.randint(1, 9))
        )
        try:
            valid = bool(ipaddress.ip_address(text)) or True
        except ValueError:
            valid = False
        assert schema.accepts(json.dumps(text)) == valid, text


def test_numbers_against_decimals():
    rng = random.Random(0)
    texts = [
        sign + a + b
        for sign in ("", "-")
        for a in ("0", "1", "7", "10", "117", "1170")
        for b in ("", ".0", ".07", ".7", ".75", ".750", ".8")
    ]
    for _ in range(40):
        bounds = tuple(
            (keyword, rng.choice([0, 1, -1, 0.75, -0.7, 10, 117])) for keyword in rng.sample(list(BOUNDS), 2)
        )
        steps, integer = rng.choice([(), (7,), (0.25,)]), rng.random() < 0.3
        automaton = Automaton(numbers(integer, bounds, steps))
        for text in texts:
            state = automaton.start
            for byte in text.encode():
                state = automaton.step(state, byte)
            within = all(BOUNDS[keyword](Decimal(text), Decimal(str(bound))) for keyword, bound in bounds)
            fits = not any(Decimal(text) % Decimal(str(step)) for step in steps) and not (integer and "." in text)
            assert automaton.accepting[state] == (within and fits), (text, bounds, steps)


def test_a_wider_schema_is_checked_at_the_end(lm):
    given = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 3, "uniqueItems": True}
    options = {"method": pdecode.Autoregressive(), "sampling": Sampling(4.0), "seed": 0, "max_new_tokens": 120}
    results = pdecode.generate_batch(
        lm, ["a"], n=16, constraint=JsonSchema(given, strict=False), batch_size=8, **options
    )
    assert {(result.finish_reason, result.valid) for result in results} >= {("stop", True), ("invalid", False)}
    for result in results:
        assert result.valid == jsonschema.Draft202012Validator(given).is_valid(json.loads(result.text))
        assert "'uniqueItems' at #" in result.notes[0] and ("non-unique" in result.notes[-1]) != result.valid


@pytest.mark.full
def test_the_hole_checker_is_built_only_for_holes(block_lm):
    schema = JsonSchema({"type": "array", "items": {"type": "null"}, "minItems": 3})
    pdecode.generate(block_lm, "a", method=pdecode.Autoregressive(), constraint=schema, max_new_tokens=30)
    assert "checker" not in vars(schema)
    blocks = pdecode.SetBlock(6, gamma=30.0, verify=False)
    pdecode.generate(block_lm, "a", method=blocks, constraint=schema, max_new_tokens=30)
    assert "checker" in vars(schema)


def test_what_a_stream_holds_back_takes_work_in_proportion():
    """Work is counted as calls, in Python and of llguidance."""

    def calls(fields):
        names = [f"field_{number}" for number in range(fields)]
        schema = JsonSchema(
            {"properties": {key: {"type": "integer"} for key in names}, "required": names, "type": "object"}
        )
        guide, count = schema.guide(tokenizer, tiny.VOCAB, [tiny.END]), itertools.count()
        tokens = tokenizer.encode(json.dumps(dict.fromkeys(names, 7)), add_special_tokens=False)
        sys.setprofile(lambda *_: next(count))
        try:
            for length in range(len(tokens)):
                guide.follow(tokens[:length])
                assert guide.safe_length(2 * len(tokens)) == length
        finally:
            sys.setprofile(None)
        return next(count)

    tokenizer = tiny.make_tokenizer()
    calls(1)
    assert calls(100) < 15 * calls(10)


def test_openais_wrappings_are_taken_off():
    schema = {"type": "object", "properties": {"schema": {"type": "integer"}}, "required": ["schema"]}
    named = {"name": "answer", "strict": True, "schema": schema}
    for given in (schema, named, {"type": "json_schema", "json_schema": named}, {"type": "json_schema", **named}):
        assert [JsonSchema(given).accepts(text) for text in ('{"schema": 1}', '{"schema": "a"}', "1")] == [1, 0, 0]


@pytest.mark.parametrize(
    "sketch",
    [
        {"name": "string", "age": "integer"},
        {"name": {"type": "string"}},
        {"title": "string", "description": "string"},
        {"type": "object", "age": "int"},
        {"name": "weather", "parameters": {"type": "object"}},
        {"name": "answer", "schema": {"name": "Ada"}},
    ],
    ids=str,
)
def test_a_sketch_of_the_fields_is_refused(sketch):
    for strict in (True, False):
        with pytest.raises(pdecode.ConstraintError, match="not a JSON Schema"):
            JsonSchema(sketch, strict)
