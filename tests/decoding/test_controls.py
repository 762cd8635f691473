"""Biases, penalties, bans, a least length and log-probabilities, against NumPy."""

import json
import math

import numpy as np
import oracle
import pytest
import tiny
from compiles import lowered

import pdecode
from pdecode import Sampling, SettingError, generate, generate_batch

PROMPT = tiny.words(0, 9)
PLAIN = {"method": pdecode.Autoregressive(), "max_new_tokens": 40, "stop_tokens": []}


@pytest.fixture(scope="module", params=["plain", "wide", "certified"])
def run(request, lm):
    model = tiny.on_device(lm, wide=True) if request.param == "wide" else lm
    head = pdecode.certified_head(lm, measure=False) if request.param == "certified" else None
    method = pdecode.Autoregressive() if request.param == "plain" else pdecode.Jacobi(3)
    return lambda **options: generate(model, PROMPT, **PLAIN | {"method": method, "head": head} | options)


@pytest.mark.parametrize("frequency", [0.8, -1.5])
def test_bias_and_penalties(run, frequency):
    first = oracle.greedy(PROMPT, 1)[0]
    bias = {first: -math.inf, 17: 4.0, PROMPT[0]: 2.5}
    sampling = Sampling(repetition_penalty=1.2, presence_penalty=0.3, frequency_penalty=frequency, logit_bias=bias)
    expected = oracle.greedy(PROMPT, 40, 1.2, 0.3, frequency, bias)
    assert run(sampling=sampling).tokens == expected != oracle.greedy(PROMPT, 40, 1.2, 0.3, 0, bias)
    assert run(banned=[first]).tokens == oracle.greedy(PROMPT, 40, bias={first: -math.inf})


def test_a_least_length(run):
    free = oracle.greedy(PROMPT, 40)
    stops = [free[0], free[3]]
    held = oracle.greedy(PROMPT, 40, allows=lambda output: len(output) > 6 or output[-1] not in stops)
    end = next((at + 1 for at, token in enumerate(held) if token in stops), 40)
    assert run(stop_tokens=stops, min_new_tokens=6).tokens == held[:end] and end > 6
    at_once = {"sampling": Sampling(logit_bias={tiny.END: 100}), "stop_tokens": None}
    assert [len(run(min_new_tokens=least, **at_once).tokens) for least in (0, 1, 7, 40)] == [1, 2, 8, 40]


def test_top_logprobs(run):
    result = run(top_logprobs=5, sampling=Sampling(1.5, frequency_penalty=1.0), seed=3)
    expected = oracle.logprobs(PROMPT + result.tokens)[len(PROMPT) - 1 : -1]
    assert [[token for token, _ in top] for top in result.top_logprobs] == np.argsort(-expected)[:, :5].tolist()
    np.testing.assert_allclose(np.array(result.top_logprobs)[..., 1], -np.sort(-expected)[:, :5], atol=1e-3)
    np.testing.assert_allclose(result.logprobs, expected[range(40), result.tokens], atol=1e-3)
    assert result.tokens == run(sampling=Sampling(1.5, frequency_penalty=1.0), seed=3).tokens

    warped = run(top_logprobs=20, logprobs="warped", sampling=Sampling(0.7, top_k=3), seed=3)
    for top, logits in zip(warped.top_logprobs, oracle.logits(PROMPT + warped.tokens)[len(PROMPT) - 1 :]):
        assert len(top) == 3
        np.testing.assert_allclose(
            [math.exp(x) for _, x in top], oracle.warped(logits, 0.7, 3)[[*dict(top)]], atol=1e-3
        )
    greedy = run(top_logprobs=2, logprobs="warped")
    assert greedy.top_logprobs == [[(token, 0.0)] for token in greedy.tokens]


def test_banned_strings_are_never_spelled(lm):
    """The bias makes the model say little but "true the", by several sequences of tokens."""
    pieces = ["t", "r", "u", "e", "h", "tr", "tru", "true", "he", "Ġ", "Ġt", "Ġthe", "Ã", "©", "Ã©", "<|im_start|>"]
    bias = dict.fromkeys(lm.tokenizer.convert_tokens_to_ids(pieces), 30.0)
    options = PLAIN | {"sampling": Sampling(frequency_penalty=2.0, logit_bias=bias)}
    free = generate(lm, PROMPT, **options).text
    for banned in (["ru"], ["é", "e t"], ["hetrue"], ["het", "rue", "the", "eh"]):

        def allows(output, banned=banned):
            return not any(word in lm.tokenizer.decode(output, skip_special_tokens=True) for word in banned)

        expected = oracle.greedy(PROMPT, 40, frequency=2.0, bias=bias, allows=allows)
        assert any(word in free for word in banned)
        assert generate(lm, PROMPT, banned=banned, **options).tokens == expected
    assert 1 in generate(lm, PROMPT, **options).tokens
    assert 1 not in generate(lm, PROMPT, banned="<|im_start|>", **options).tokens


def test_with_a_constraint(lm):
    options = {"method": PLAIN["method"], "max_new_tokens": 40}
    result = generate(lm, PROMPT, constraint=pdecode.Regex("[ab]{20}"), banned=["aa", "bb"], **options)
    assert result.text in ("ab" * 10, "ba" * 10)
    result = generate(lm, PROMPT, constraint=pdecode.Regex("a{1,4}"), min_new_tokens=9, **options)
    assert (result.text, result.finish_reason) == ("aaaa", "stop") and "min_new_tokens" in result.notes[0]
    with pytest.raises(pdecode.DecodingError, match="leave no token that may come at new token 1"):
        generate(lm, PROMPT, constraint=pdecode.Regex("ab"), banned=["ab"], **options)
    long = {"constraint": pdecode.Regex("a{1,99}zz"), "sampling": Sampling(logit_bias={lm.tokenizer.vocab["a"]: 99})}
    options["close_in_time"] = True
    assert generate(lm, PROMPT, **long, **options).text == "a" * 38 + "zz"
    result = generate(lm, PROMPT, banned=["az"], **long, **options)
    assert (result.text, result.valid) == ("a" * 40, False)


def test_a_stop_string_waits_for_the_least_length(lm):
    a, b = (lm.tokenizer.vocab[letter] for letter in "ab")
    options = PLAIN | {"sampling": Sampling(frequency_penalty=50.0, logit_bias={a: 5000, b: 4975}), "stop": "ab"}
    texts = [generate(lm, PROMPT, min_new_tokens=least, **options).text for least in (0, 1, 2, 5)]
    assert texts == ["", "", "ab", "abab"]


@pytest.mark.parametrize("device", [{}, pytest.param({"platform": "gpu", "wide": True}, marks=pytest.mark.full)])
def test_prompt_logprobs_of_prompts_that_share_a_beginning(folder, device):
    lm = tiny.on_device(pdecode.load(folder, kernels="xla"), **device) if device else pdecode.load(folder)
    prompts = [tiny.words(1, 150), [*tiny.words(1, 150)[:90], 7, 8], [5], tiny.words(2, 3)]
    options = {"prompt_logprobs": True, "top_logprobs": 2, "max_new_tokens": 2, "method": PLAIN["method"]}
    for prompt, result in zip(prompts, generate_batch(lm, prompts, **options)):
        expected = oracle.logprobs(prompt)[:-1]
        np.testing.assert_allclose(result.prompt_logprobs, [0, *expected[range(len(expected)), prompt[1:]]], atol=1e-3)
        assert [[*dict(top)] for top in result.prompt_top_logprobs] == [[], *np.argsort(-expected)[:, :2].tolist()]
        assert result.tokens == oracle.greedy(prompt, 2)


@pytest.mark.full
def test_each_request_has_its_own_and_none_compiles(lm):
    requests = [
        {},
        {"top_logprobs": 20, "prompt_logprobs": True},
        {"min_new_tokens": 9, "sampling": Sampling(0.9, frequency_penalty=1.0, logit_bias={tiny.END: 50})},
        {"banned": ["e", *range(100, 300)], "top_logprobs": 1},
    ]
    with pdecode.Engine(lm, 4, method=PLAIN["method"]) as engine:
        engine.warm_up(128)
        with lowered() as programs:
            submitted = [engine.submit(PROMPT, max_new_tokens=40, seed=1, **own) for own in requests]
            results = [request.result() for request in submitted]
    assert programs == []
    for own, result in zip(requests, results):
        alone = generate(lm, PROMPT, method=PLAIN["method"], max_new_tokens=40, seed=1, **own)
        assert result.tokens == alone.tokens and result.to_dict().keys() == alone.to_dict().keys()
    assert [len(result.top_logprobs[0]) for result in results[1::2]] == [20, 1]
    assert "top_logprobs" not in results[0].to_dict() and len(json.dumps(results[1].to_dict())) > 1000


def test_under_decode(lm):
    sampling = Sampling(frequency_penalty=0.8, logit_bias={17: 4.0, tiny.END: 100.0})
    tokens, lengths = pdecode.encode(lm, [PROMPT] * 2)
    options = {"sampling": sampling, "min_new_tokens": np.array([3, 12]), "method": PLAIN["method"]}
    out = pdecode.decode(lm.model, tokens, lengths, max_new_tokens=16, **options)
    expected = oracle.greedy(PROMPT, 12, frequency=0.8, bias={17: 4.0, tiny.END: -math.inf})
    assert out.lengths.tolist() == [4, 13] and out.tokens[1, :13].tolist() == [*expected, tiny.END]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_logprobs": 21}, "from 0 to 20"),
        ({"min_new_tokens": 41}, "from 0 to 40"),
        ({"banned": [""]}, "1 to 256"),
        ({"banned": ["\ud800"]}, "Unicode"),
        ({"banned": [[1, 2]]}, "no string"),
        ({"banned": [tiny.VOCAB]}, "outside the vocabulary"),
        ({"banned": map(str, range(5000))}, "At most 4096"),
        ({"sampling": Sampling(logit_bias={"999": 1})}, "outside the vocabulary"),
        ({"logit_bias": {1: 1}}, "sampling=pdecode.Sampling"),
        ({"skeleton": pdecode.Skeleton(), "min_new_tokens": 1}, "min_new_tokens"),
    ],
)
def test_mistakes(lm, options, cause):
    with pytest.raises(SettingError, match=cause):
        generate(lm, "a", **PLAIN | options)


@pytest.mark.parametrize("bias", [[1], {"a": 1}, {-1: 1}, {1: math.nan}, {1: math.inf}, {1: [1]}, {1: "2"}])
def test_a_bad_bias(bias):
    with pytest.raises(SettingError, match="logit_bias"):
        Sampling(logit_bias=bias)


def test_what_diffusion_cannot_do(diffusion_lm):
    for options in ({"banned": ["ab"]}, {"prompt_logprobs": True}):
        with pytest.raises(SettingError, match="diffusion"):
            generate(diffusion_lm, "a", **options)
