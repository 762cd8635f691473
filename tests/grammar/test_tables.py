"""Constraints on the device. Their oracle is llguidance on the host, which a stream uses."""

import dataclasses
import json
import random
import re

import jax
import jsonschema
import numpy as np
import pytest
import tiny
from compiles import lowered
from marks import long, slow

import pdecode
from pdecode import Choice, JsonSchema, Regex, Sampling, generate, generate_batch, native
from pdecode.engine.masks.host import HostMasks
from pdecode.grammar.cursor import tokens_in
from pdecode.grammar.tables import MASK, Wanted
from pdecode.grammar.thought import Phase, Thought, mark_at

CLOSED = {"type": "object", "additionalProperties": False}
PERSON = CLOSED | {
    "properties": {
        "né": {"enum": ["😀", "naïve", 10]},
        "age_in_the_years": {"type": "integer", "minimum": 17, "maximum": 950},
        "true": {"type": "boolean"},
    },
    "required": ["né", "age_in_the_years"],
}
SCHEMAS = [
    PERSON,
    {"type": "array", "items": {"type": "string", "minLength": 1, "maxLength": 3}, "maxItems": 2},
    {"type": "array", "prefixItems": [{"type": "number", "exclusiveMinimum": -0.5, "maximum": 0.75}], "items": False},
    {"anyOf": [{"type": "number", "multipleOf": 0.5}, {"type": "string", "pattern": "^[a\n]+b?$", "maxLength": 3}]},
    {"type": "string", "format": "date"},
    {"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": {"type": "null"}},
    CLOSED | {"patternProperties": {"^x": {"const": 1}, "^y$": {"const": [2]}}, "maxProperties": 2},
    {
        "oneOf": [
            CLOSED | {"properties": {"a": {"type": "integer", k: 5}, k: {"const": 0}}, "required": ["a"]}
            for k in ("minimum", "exclusiveMaximum")
        ]
    },
]
CONSTRAINTS = [*map(JsonSchema, SCHEMAS), Regex(r"(?i)\w{1,2} the (é|true)+"), Choice(["the", "then", "in the", ""])]
FIRST, SECOND = mark_at(0), mark_at(1)
THOUGHTS = [
    None,
    Thought(FIRST, SECOND, (300, 301)),
    Thought(FIRST, f"{FIRST}in{SECOND}", (300, 301), opened=True, pause=FIRST),
    Thought('{"n', "t", ()),  # marks in plain text, which an answer may begin with and a token may reach past
    Thought("t", 'r"', (), opened=True),
]
METHOD = pdecode.Recycling(6)


def check_against_the_host(constraint, tokenizer, width, end, thought, walks, rng):
    tables = constraint.tables(Wanted(constraint.vocabulary(tokenizer, width), (end,), thought, whole=True))
    for _ in range(walks):
        cursor, state = constraint.guide(tokenizer, width, [end], thought).cursor, tables.start
        while cursor.phase is not Phase.ENDED and len(cursor.tokens) < 40:
            mask = cursor.mask()
            assert tables.words[tables.words[state + MASK] :][: len(mask)].tobytes() == mask.tobytes(), cursor.text()
            allowed = list(tokens_in(mask))
            marks = thought.opening + thought.closing if thought else ""
            telling = [x for x in allowed if marks and thought.spelling(x, cursor.vocabulary)[0] in marks]
            telling += [
                x
                for x in rng.sample(allowed, min(len(allowed), 60))
                if re.search(rb'["\\\d\]}]', cursor.vocabulary.texts.get(x, b""))
            ]
            cursor.push(token := rng.choice(telling if telling and rng.random() < 0.6 else allowed))
            state = tables.after(state, [token])


@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=range(len(CONSTRAINTS)))
def test_tables_give_llguidances_masks(lm, constraint):
    for thought in THOUGHTS:
        check_against_the_host(constraint, lm.tokenizer, tiny.VOCAB, tiny.END, thought, 25, random.Random(0))


@pytest.mark.full
def test_tables_of_a_real_vocabulary(smol):
    for constraint in CONSTRAINTS:
        check_against_the_host(constraint, smol.tokenizer, smol.model.config.vocab_size, 2, None, 4, random.Random(0))


def streamed(lm, prompt, **options):
    return list(pdecode.stream(lm, prompt, **options))[-1].result


@pytest.mark.parametrize("wide", [*slow(True), *long(False)])
def test_decode_inside_jit_gives_the_hosts_tokens(lm, wide):
    constraints, prompts = [CONSTRAINTS[0], None, CONSTRAINTS[-2]], ["a", "b", "the c"]
    options = {"sampling": Sampling(3.0), "max_new_tokens": 100, "method": METHOD}
    run = jax.jit(lambda model, *given: pdecode.decode(model, *given, 7, n=2, constraint=constraints, **options))
    arguments = tiny.on_device(lm, wide=wide).model, *pdecode.encode(lm, prompts)
    out = run(*arguments)
    assert "callback" not in run.lower(*arguments).as_text()
    seeds = [result.seed for result in generate_batch(lm, prompts, n=2, seed=7, **options | {"max_new_tokens": 1})]
    for row, seed in enumerate(seeds):
        host = streamed(lm, prompts[row // 2], constraint=constraints[row // 2], seed=seed, **options)
        assert out.tokens[row, : out.lengths[row]].tolist() == host.tokens
    jsonschema.validate(json.loads(lm.tokenizer.decode(out.tokens[0, : out.lengths[0] - 1])), PERSON)


@pytest.mark.full
def test_free_values_are_flat_under_decode(lm):
    schema = {"type": "object", "properties": {"a": {}}, "required": ["a"]}
    options = {
        "sampling": Sampling(3.0, logit_bias=dict.fromkeys(lm.tokenizer.convert_tokens_to_ids(list('"[]}')), 12.0))
    }
    out = pdecode.decode(
        lm.model, [[5]], [1], n=8, constraint=JsonSchema(schema), method=pdecode.Autoregressive(), **options
    )
    whole = [
        row[: n - 1] for row, n, status in zip(out.tokens, out.lengths, out.status) if status == pdecode.Status.STOP
    ]
    assert whole and all("a" in json.loads(lm.tokenizer.decode(tokens)) for tokens in whole)


@pytest.mark.parametrize(
    "constraint, cause",
    [
        (JsonSchema({"type": "array", "items": {"$ref": "#"}}), "JsonSchema. It is recursive"),
        (JsonSchema({"type": "array", "items": {"type": "null"}, "uniqueItems": True}, False), "on the host"),
        (Regex("[ab]*a[ab]{14}"), "more than 8,192 states"),
        (pdecode.Grammar('start: "a"'), "Grammar. Only a pattern"),
        ("a+", "constraint must be"),
        ([None, None], "each of the 1 prompts"),
    ],
    ids=range(6),
)
def test_what_decode_refuses(lm, constraint, cause):
    with pytest.raises(pdecode.PdecodeError, match=cause):
        pdecode.decode(lm.model, [[5]], [1], constraint=constraint)


@pytest.mark.full
def test_the_engine_follows_small_tables_with_no_host_and_no_new_program(lm, monkeypatch):
    options = {"sampling": Sampling(3.0), "max_new_tokens": 60, "method": METHOD, "seed": 1}
    constraints = [*CONSTRAINTS[:2], None, CONSTRAINTS[-1]]
    for constraint in (None, Regex("[ab]{3}")):
        generate_batch(lm, ["a"] * 4, constraint=constraint, **options)
    with monkeypatch.context() as patch, lowered() as programs:
        patch.setattr(HostMasks, "_going_on", None)
        results = generate_batch(lm, ["a"] * 4, constraint=constraints, **options)
    assert programs == []
    for result, constraint in zip(results, constraints):
        assert result.tokens == streamed(lm, "a", constraint=constraint, **options | {"seed": result.seed}).tokens


FORCING = {
    "autoregressive": pdecode.Autoregressive(),
    "jacobi": pytest.param(pdecode.Jacobi(3), marks=pytest.mark.full),
    "lookahead": pytest.param(pdecode.Lookahead(3, 3, 2), marks=pytest.mark.full),
    "recycling": METHOD,
    "verified blocks": pdecode.SetBlock(),
}


@pytest.mark.parametrize("method", FORCING.values(), ids=FORCING)
def test_forced_text_takes_no_pass(block_lm, method):
    options = {"constraint": Regex("[12]Quick brown[34]JUMPS OVER[56]"), "method": method, "max_new_tokens": 40}
    device, host = generate(block_lm, "a", **options), streamed(block_lm, "a", **options)
    assert device.tokens == host.tokens and len(host.tokens) == 25 and device.finish_reason == "stop"
    assert max(device.stats.forward_passes, host.stats.forward_passes) <= 3
    scored = generate(block_lm, "a", logprobs=True, **options)
    text = np.array([[*pdecode.encode(block_lm, ["a"])[0][0], *scored.tokens]])
    np.testing.assert_allclose(scored.logprobs, pdecode.score(block_lm.model, text, [text.size])[0, -25:], atol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("kind, window", [("eagle3", 0), ("dflash", 2)])
def test_forced_text_is_free_under_a_learned_draft(trained_drafter, kind, window):
    lm, method = pdecode.load(trained_drafter(kind)), pdecode.Speculative(4, window=window)
    options = {"constraint": Regex("[12]Quick brown fox[A-Z]{12}"), "max_new_tokens": 40}
    plain = generate(lm, "go C", method=pdecode.Autoregressive(), **options)
    for result in (run(lm, "go C", method=method, **options) for run in (generate, streamed)):
        assert result.tokens == plain.tokens and result.commits[:17] == [1] + [2] * 16


@pytest.mark.skipif(not native.available(), reason=native.status().detail)
@pytest.mark.parametrize("logprobs, computed", [(False, 1), (True, 7)])
def test_forced_text_has_no_logits_unless_it_is_scored(lm, logprobs, computed):
    @dataclasses.dataclass(frozen=True)
    class Counter(pdecode.Drafter):
        sees_forced = True

        def new_memory(self, model):
            return jax.numpy.int32(0)

        def observe(self, state, verdict):
            has_logits = (verdict.estimates != 0).any(-1) & (verdict.tree.tokens >= 0)
            return state.replace(memory=state.memory + has_logits.sum())

    options = {"constraint": Regex("[12]Quick,[34]"), "method": Counter(), "max_new_tokens": 8, "logprobs": logprobs}
    out = pdecode.decode(lm.model, [[5]], [1], **options)
    assert out.memory == computed and lm.tokenizer.decode(out.tokens[0, 1:7]) == "Quick,"


def test_forced_text_fills_a_block_in_one_pass(block_lm):
    method = pdecode.SetBlock(6, gamma=0.0, verify=False)
    result = generate(block_lm, "a", constraint=Regex("QUICK BROWN FOX JUMPS OVER"), method=method, max_new_tokens=40)
    assert result.text == "QUICK BROWN FOX JUMPS OVER" and result.stats.forward_passes <= 1 + 5


@pytest.mark.full
@pytest.mark.parametrize("gamma", [0.5, 30.0])
def test_blocks_go_to_the_host_only_for_what_tables_cannot_tell(block_lm, monkeypatch, gamma):
    options = {
        "method": pdecode.SetBlock(6, gamma=gamma, verify=False),
        "max_new_tokens": 45,
        "sampling": Sampling(0.7),
    }
    constraints = [Regex("[A-Z]+"), None, Regex("[A-M]{3} the [A-Z]+"), CONSTRAINTS[0]]
    for result, constraint in zip(
        generate_batch(block_lm, ["go C"] * 4, constraint=constraints, seed=0, **options), constraints
    ):
        host = streamed(block_lm, "go C", constraint=constraint, seed=result.seed, **options)
        assert (result.tokens, result.commits) == (host.tokens, host.commits)
    monkeypatch.setattr(HostMasks, "_going_on", None)
    options |= {"sampling": None, "max_new_tokens": 9, "close_in_time": True}
    assert generate(block_lm, "go C", constraint=constraints[0], **options).valid


def test_a_drafter_of_ones_own_never_sees_the_wider_tree(lm):
    @dataclasses.dataclass(frozen=True)
    class Echo(pdecode.Drafter):
        def new_scratch(self, model, rows):
            return rows.newest(3)

        def propose(self, state):
            return pdecode.Tree.chain(state.scratch)

        def observe(self, state, verdict):
            return state.replace(scratch=verdict.estimates.argmax(-1).astype("int32") + 0 * verdict.last[:, None])

    result = generate(lm, "a", constraint=Regex("[12]Quick brown[34]"), method=Echo(), max_new_tokens=40)
    assert result.stats.forward_passes == 2 and result.finish_reason == "stop"


@pytest.mark.full
def test_a_literal_that_is_an_added_token(lm):
    thinker = lm.replace(tokenizer=tiny.make_tokenizer(thinking=True))
    for run in (generate, streamed):
        result = run(
            thinker, "a", constraint=pdecode.Grammar('start: "x" "<think>" /[ab]/'), method=METHOD, thinking=False
        )
        assert re.fullmatch("x<think>[ab]", result.text) and result.finish_reason == "stop"
