"""A call's arguments in each syntax: any order, each once, and the values that the model meant."""

import itertools
import json
import random

import jsonschema
import pytest
import tiny

from pdecode.grammar.calls import formats
from pdecode.grammar.calls.constraint import Calls, Turn
from pdecode.tokenizer import frozen
from pdecode.tools import checked_tools


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _tag(key, value):
    return f"<parameter={key}>\n{json.dumps(value) if isinstance(value, dict | list) else value}\n</parameter>\n"


WRITERS = {  # of a call of f, from pairs of a key and a value, as each family's template prints it
    formats.Hermes: lambda pairs: (
        '<tool_call>\n{"name": "f", "arguments": {'
        + ", ".join(f'"{key}": {json.dumps(value)}' for key, value in pairs)
        + "}}\n</tool_call>"
    ),
    formats.Tagged: lambda pairs: (
        f"<tool_call>\n<function=f>\n{''.join(itertools.starmap(_tag, pairs))}</function>\n</tool_call>"
    ),
    formats.Gemma: lambda pairs: (
        "<|tool_call>call:f{" + ",".join(f"{key}:{_gemma(value)}" for key, value in pairs) + "}<tool_call|>"
    ),
    formats.Lfm: lambda pairs: (
        f"<|tool_call_start|>[f({', '.join(f'{key}={value!r}' for key, value in pairs)})]<|tool_call_end|>"
    ),
    formats.Olmo: lambda pairs: (
        f"<function_calls>f({', '.join(f'{key}={json.dumps(value)}' for key, value in pairs)})</function_calls>"
    ),
}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
RANGE = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "required": ["b"], "additionalProperties": False}
SCHEMA = {
    "properties": {
        "file": STRING | {"maxLength": 30},
        "start": INTEGER | {"minimum": 1, "maximum": 99},
        "ranges": {"anyOf": [{"type": "array", "items": RANGE, "maxItems": 2}, {"type": "null"}]},
        "rate": {"type": "number", "exclusiveMinimum": 0},
        "mode": {"enum": ["r", 2, True, {"a": 1, "b": [2]}]},
    },
    "required": ["file", "start"],
}
VALUES = {  # some of each key's fit the schema, and some do not
    "file": ["a.txt", "12", 'it\'s "é" \\ \n{x}, y=1', "", "a" * 31],
    "start": [1, 90, 0, 100, "one"],
    "ranges": [None, [], [{"b": 1, "a": 2}, {"b": 3}], [{"a": 1}], [{"b": 1}] * 3],
    "rate": [0.5, 1e-06, 30, -1.5],
    "mode": ["r", 2, True, {"b": [2], "a": 1}, "w"],
    "other": [1],
}


def reader(kind, schema):
    """Returns a function from pairs to the call that comes back, or to None if the grammar does not allow them."""
    tools = checked_tools([{"name": "f", "parameters": schema}])
    calls = Calls(frozen(tiny.make_tokenizer()), kind, Turn(tools, True, False, True, None))

    def read(pairs):
        text = WRITERS[kind](pairs)
        return calls.read(text.encode(), whole=True) if calls.accepts(text) else None

    return read


@pytest.mark.parametrize("kind", WRITERS)
def test_the_grammar_allows_just_the_valid_arguments_in_any_order(kind):
    read, rng, valid = reader(kind, SCHEMA), random.Random(0), 0
    oracle = jsonschema.Draft202012Validator(SCHEMA | {"additionalProperties": False})
    for _ in range(600):
        keys = rng.sample(list(VALUES), rng.randrange(6)) + ["file", "start"] * (rng.random() < 0.7)
        keys = rng.sample(keys := list(dict.fromkeys(keys)), len(keys))
        pairs = [(key, rng.choice(VALUES[key])) for key in keys]
        if oracle.is_valid(dict(pairs)):
            valid += 1
            assert read(pairs) == ([("f", dict(pairs))], [])
            assert read([*pairs, rng.choice(pairs)]) is None
        else:
            assert read(pairs) is None, pairs
    assert valid > 40


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "schema, sound, unsound",
    [
        (
            {"anyOf": [RANGE, {"properties": {"c": STRING}, "required": ["c"]}]},
            [{"b": 1}, {"a": "x", "c": "1"}],
            [{"a": 1}],
        ),
        ({"properties": {"a": STRING}, "additionalProperties": INTEGER}, [{"z": 1, "a": "2"}], [{"z": "x"}]),
        ({"patternProperties": {"^x": INTEGER}, "additionalProperties": False}, [{"xb": 1, "xa": 2}], [{"a": 1}]),
        ({"$ref": "#/$defs/a", "$defs": {"a": RANGE}}, [{"b": 1, "a": 2}], [{"a": 2}]),
        ({"properties": {"a": {"$ref": "#"}, "b": INTEGER}}, [{"b": 1, "a": {"b": 2, "a": {}}}], [{"a": {"b": "x"}}]),
        (
            RANGE | {"required": [], "minProperties": 1, "maxProperties": 1},
            [{"a": 1}, {"b": 1}],
            [{}, {"a": 1, "b": 1}],
        ),
        (
            {"properties": {f"k{n}": INTEGER for n in range(70)}, "required": ["k69"]},
            [{"k68": 1, "k69": 2, "k0": 3}],
            [{}],
        ),
    ],
    ids=range(7),
)
def test_schemas_that_do_not_simply_list_their_properties(kind, schema, sound, unsound):
    read = reader(kind, schema)
    assert [read(list(x.items())) for x in sound] == [([("f", x)], []) for x in sound]
    assert [read(list(x.items())) for x in unsound] == [None] * len(unsound)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_free_key_that_comes_twice_spoils_its_call(kind):
    calls, [note] = reader(kind, {"additionalProperties": INTEGER})([("a", 1), ("a", 2)])
    assert calls == [] and "'a' twice" in note
