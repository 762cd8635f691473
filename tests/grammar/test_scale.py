"""Large constraints are right, and their cost is linear. Work is counted, since no test is timed."""

import functools
import json
import random
import sys
import tracemalloc

import jsonschema
import pytest

from pdecode import JsonSchema
from pdecode.grammar.bans import Bans
from pdecode.tokenizer import frozen


def costs(work):
    """The function calls that it makes, and the peak of its memory."""
    calls = []
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    sys.setprofile(lambda *_: calls.append(None))
    work()
    sys.setprofile(None)
    return len(calls), peak


def is_linear(make, size):
    make(size)()
    return all(large <= 12 * small for small, large in zip(costs(make(size)), costs(make(10 * size))))


def tagged(n, **more):
    return {"properties": {"kind": {"const": f"k{n}"}, f"f{n}": {"type": "integer"}}, **more}


BRANCHES = {  # each with a value of its own
    "objects": lambda n: (tagged(n, type="object", required=["kind"]), {"kind": f"k{n}", f"f{n}": 1}),
    "optional tags": lambda n: (tagged(n), {"kind": f"k{n}"}),
    "titles": lambda n: ({"const": f"c{n}", "title": f"Number {n}"}, f"c{n}"),
    "keys": lambda n: (
        {"type": "object", "properties": {f"f{n}": {}}, "required": [f"f{n}"], "additionalProperties": False},
        {f"f{n}": 1},
    ),
}


@pytest.mark.parametrize("kind", BRANCHES)
def test_a_one_of_with_many_branches(kind):
    def schema(size):
        return {"oneOf": [BRANCHES[kind](n)[0] for n in [*range(size), 3]]}  # a value of the twins fits both

    constraint, judge = JsonSchema(schema(150)), jsonschema.Draft202012Validator(schema(150))
    values = [*(BRANCHES[kind](n)[1] for n in (0, 3, 77, 149, 150)), {}, None, {"kind": "k1", "f1": "a"}]
    verdicts = [constraint.accepts(json.dumps(value)) for value in values]
    assert verdicts == list(map(judge.is_valid, values)) and verdicts[:4] == [True, False, True, True]
    assert is_linear(lambda size: functools.partial(JsonSchema, schema(size)), 20)


def test_branches_that_overlap_in_part_are_still_told_apart():
    rng = random.Random(0)

    def branch(closed):
        named = {
            name: {"enum": rng.sample(range(4), rng.randint(1, 2))} for name in rng.sample("ab", rng.randint(1, 2))
        }
        own = {"type": "object", "properties": named, "required": list(named)[: rng.randint(0, 2)]}
        return own | {"additionalProperties": not closed}

    values = [{name: x for name, x in zip("ab", (a, b)) if x < 4} for a in range(5) for b in range(5)]
    for schema in ({"oneOf": [branch(n % 2) for _ in range(3)] + [{"const": None}]} for n in range(25)):
        constraint, judge = JsonSchema(schema), jsonschema.Draft202012Validator(schema)
        for value in values:
            orders = (json.dumps(dict(pairs)) for pairs in (value.items(), reversed(value.items())))
            assert any(map(constraint.accepts, orders)) == judge.is_valid(value), (schema, value)


@pytest.mark.parametrize("shape", [lambda size: (256, size), lambda size: (4 * size, 25)], ids=["longer", "more"])
def test_many_long_banned_strings(lm, shape):
    rng, tokenizer = random.Random(0), frozen(lm.tokenizer)

    def make(size):
        count, length = shape(size)
        strings = tuple("".join(chr(rng.randrange(0x4E00, 0x9000)) for _ in range(length)) for _ in range(count))
        tokens, bans = tokenizer.encode(strings[0]), Bans(tokenizer, 320, strings)
        assert bans.allows(tokens[:-1]) and not bans.allows(tokens)
        return lambda: Bans(tokenizer, 320, strings).allows(tokens[:9])

    assert is_linear(make, 25)
