"""Constrained decoding under every method, judged by jsonschema, lark and re. Random weights make a hostile model."""

import json
import re

import jsonschema
import lark
import numpy as np
import pytest
import tiny
from marks import long, slow

import pdecode
from pdecode import Grammar, JsonSchema, Regex, Sampling, generate, generate_batch

RECORD = {
    "type": "object",
    "properties": {
        "né": {"enum": ["😀", "naïve"]},
        "n": {"type": "integer", "minimum": 117, "maximum": 950},
        "id": {"type": "string", "pattern": "^[a-c]{2}-\\d+$", "minLength": 6},
        "x": {"type": "number", "exclusiveMinimum": 0.5, "maximum": 0.75},
    },
    "required": ["né", "n", "id"],
    "additionalProperties": False,
}
TREE = {
    "$defs": {"t": {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/t"}, "minItems": 2}]}},
    "type": "array",
    "prefixItems": [{"$ref": "#/$defs/t"}, {"type": "string", "minLength": 2, "maxLength": 5}],
    "items": {"type": "string", "format": "date"},
    "minItems": 3,
    "maxItems": 4,
}
OPEN = {
    "type": "object",
    "properties": {"a": {"type": "integer", "multipleOf": 7, "minimum": 1}},
    "required": ["a", "b"],
}


def by_schema(schema, shortest):
    return JsonSchema(schema), shortest, lambda text: jsonschema.validate(json.loads(text), schema) is None


def by_lark(name, shortest):
    path = tiny.ROOT / "examples" / "grammars" / f"{name}.lark"
    return Grammar(path), shortest, lark.Lark(path.read_text(), lexer="dynamic_complete").parse


def by_re(pattern, shortest):
    return Regex(pattern), shortest, re.compile(pattern).fullmatch


CASES = [  # a constraint, a shortest valid text, and an independent judge
    by_schema(RECORD, '{"né":"😀","n":117,"id":"aa-100"}'),
    by_schema(TREE, '[null,"aa","1010-10-10"]'),
    by_schema(OPEN, '{"a":7,"b":0}'),
    by_lark("json", "[[10]]"),
    by_lark("smiles", "CC(C)C"),
    by_lark("cpp", "int a(){}"),
    by_re(r"(?i)\w{2,4}@[^\s@]+\.(é|😀){2}", "aa@a.éé"),
    by_re(r"\d{3}(-\W{2})+", "100-  "),
]
METHODS = {
    "autoregressive": pdecode.Autoregressive(),
    "jacobi": pdecode.Jacobi(3),
    "lookahead": pdecode.Lookahead(3, 3, 2),
    "recycling": pdecode.Recycling(6),
    "verified blocks": pdecode.SetBlock(),
    "verified branches": pdecode.SetBlock(branches=2),
    "blocks": pdecode.SetBlock(6, gamma=30.0, verify=False),
    "diffusion": pdecode.MaskedDiffusion(8, steps=2),
}
MARKS = dict.fromkeys(("verified blocks", "blocks", "diffusion"), pytest.mark.full)
MARKS |= dict.fromkeys(("jacobi", "lookahead", "verified branches"), pytest.mark.long)


def decode_all(lm, method, count, **options):
    cases = [CASES[row % len(CASES)] for row in range(count)]
    limits = [2 * len(lm.tokenizer.encode(shortest, add_special_tokens=False)) for _, shortest, _ in cases]
    options = {"sampling": Sampling(4.0), "seed": 0, "batch_size": 8, "close_in_time": True, **options}
    results = generate_batch(
        lm, ["a"] * count, method=method, constraint=[c[0] for c in cases], max_new_tokens=limits, **options
    )
    for result, (_, _, judge), limit in zip(results, cases, limits):
        assert result.valid and judge(result.text), result.text
        assert len(result.tokens) <= limit and (result.finish_reason == "stop") == (result.tokens[-1] == tiny.END)
        assert all(token >= len(tiny.SPECIAL) and token < len(lm.tokenizer) for token in result.tokens[:-1])
    return results


@pytest.mark.parametrize(
    "name, count",
    [
        *(pytest.param(name, 32, marks=MARKS.get(name, ())) for name in METHODS),
        *(pytest.param(name, 1000, marks=pytest.mark.long) for name in METHODS),
    ],
)
def test_always_valid_within_twice_the_shortest_output(block_lm, diffusion_lm, name, count):
    results = decode_all(diffusion_lm if name == "diffusion" else block_lm, METHODS[name], count)
    assert {result.finish_reason for result in results} == {"stop", "length"}
    if name not in ("blocks", "diffusion"):
        assert [r.tokens for r in results[:32]] == [
            r.tokens for r in decode_all(block_lm, METHODS["autoregressive"], 32)
        ]


@pytest.mark.parametrize(
    "method",
    [*slow(pdecode.SetBlock()), *long(pdecode.Recycling(4), pdecode.SetBlock(verify=False))],
    ids=repr,
)
def test_always_valid_with_a_real_model(method):
    lm = pdecode.load(tiny.SMOL, adapter=tiny.ROOT / "checkpoints" / "demo-adapter")
    decode_all(lm, method, 16, sampling=Sampling(1.0))


def test_greedy_is_the_best_allowed_token(lm):
    import oracle

    allowed, text = lm.tokenizer.convert_tokens_to_ids(list("xyz")), [5, 6]
    for _ in range(6):
        text.append(allowed[oracle.logits(text)[-1, allowed].argmax()])
    for head in (None, pdecode.certified_head(lm, measure=False)):
        result = generate(
            lm, [5, 6], method=METHODS["recycling"], constraint=Regex("[xyz]{6}"), head=head, max_new_tokens=9
        )
        assert (result.tokens, result.finish_reason) == ([*text[2:], tiny.END], "stop")


def test_forced_text_is_drafted_for_free(lm):
    result = generate(
        lm, "a", method=METHODS["recycling"], constraint=Regex("Quick brown fox, [12] JUMPS OVER"), max_new_tokens=40
    )
    assert len(result.tokens) == 30 and result.stats.forward_passes <= 7


@pytest.mark.full
def test_a_constraint_that_the_model_keeps_anyway_costs_no_pass(block_lm):
    for method in (METHODS["verified blocks"], pdecode.SetBlock(gamma=0.5, verify=False)):
        free, held = (
            generate(block_lm, "go C", method=method, constraint=c, max_new_tokens=20) for c in (None, Regex("[A-Z]+"))
        )
        assert (held.tokens, held.stats.forward_passes, held.valid) == (free.tokens, free.stats.forward_passes, True)


@pytest.mark.full
def test_rows_with_and_without_a_constraint(lm):
    options = {"method": METHODS["recycling"], "max_new_tokens": 12}
    free, held = generate_batch(lm, ["a", "a"], constraint=[None, Regex(r"\d+")], **options)
    assert (free.tokens, free.valid, held.text.isdecimal()) == (generate(lm, "a", **options).tokens, None, True)


def test_closing_in_time(lm):
    options = {
        "method": METHODS["recycling"],
        "constraint": JsonSchema({"type": "array", "minItems": 3, "items": {"type": "string"}}),
    }
    options |= {"sampling": Sampling(1.0), "seed": 1, "max_new_tokens": 16}
    cut = generate(lm, "a", **options)
    options["close_in_time"] = True
    closed = generate(lm, "a", logprobs=True, **options)
    assert (cut.finish_reason, cut.valid, closed.finish_reason, closed.valid) == ("length", False, "length", True)
    assert len(json.loads(closed.text)) == 3 and closed.tokens[:4] == cut.tokens[:4] and "grammar" in closed.notes[0]
    own = [token for token, commit in zip(closed.tokens, closed.commits) if commit]
    assert own == cut.tokens[: len(own)] and closed.closing_text == lm.tokenizer.decode(closed.tokens[len(own) :]) != ""
    assert cut.closing_text is None and "closing_text" not in cut.to_dict()
    text = np.array([pdecode.text.prompts.encode_prompt(lm, "a", pdecode.Options()) + closed.tokens])
    np.testing.assert_allclose(
        closed.logprobs, pdecode.score(lm.model, text, [text.size])[0, -len(closed.tokens) :], atol=1e-4
    )
    assert "".join(piece.text for piece in pdecode.stream(lm, "a", **options)) == closed.text
    with pytest.raises(pdecode.ConstraintError, match="shortest valid output takes 8 tokens"):
        pdecode.stream(lm, "a", **options | {"max_new_tokens": 7})


@pytest.mark.parametrize(
    "constraint, valid",
    [
        (JsonSchema({"type": "integer"}), False),
        (Regex("7+"), False),
        (pdecode.Choice(["777", "7777"]), False),
        (Regex("7{3}"), True),
        (JsonSchema({"type": "string", "const": "7"}), True),
    ],
    ids=repr,
)
def test_a_text_that_the_limit_may_have_cut_is_not_valid(lm, constraint, valid):
    options = {"method": METHODS["recycling"], "sampling": Sampling(logit_bias={lm.tokenizer.vocab["7"]: 99.0})}
    result = generate(lm, "a", constraint=constraint, max_new_tokens=3, **options)
    assert constraint.accepts(result.text) and (result.finish_reason, result.valid) == ("length", valid)


def test_a_model_without_an_end_token(lm):
    result = generate(
        lm, "a", method=METHODS["recycling"], constraint=Regex("[ab]{3}"), stop_tokens=[], max_new_tokens=9
    )
    assert (len(result.text), result.finish_reason, result.valid) == (3, "stop", True)


def test_a_dead_end_is_an_error_and_not_a_finish(lm):
    only_end = lm.tokenizer.convert_tokens_to_ids("q")
    with pytest.raises(pdecode.ConstraintError, match="allows no token"):
        generate(lm, "a", method=METHODS["recycling"], constraint=Regex("xq"), stop_tokens=[only_end], max_new_tokens=9)
