"""`loglikelihood`, against NumPy and against `score`."""

import numpy as np
import oracle
import pytest
import tiny

import pdecode
from pdecode import loglikelihood
from pdecode.engine.runner import Runner


def expected(context, continuation):
    logprobs = oracle.logprobs([*context, *continuation])[len(context) - 1 : -1]
    total = logprobs[range(len(continuation)), continuation].sum()
    return pytest.approx(total, abs=1e-3 * len(continuation)), logprobs.argmax(1).tolist() == list(continuation)


def test_a_context_is_computed_once(lm, monkeypatch):
    contexts, read, counts = [tiny.words(seed, size) for seed, size in enumerate((100, 37, 1))], Runner.begin, []

    def counting(runner, plan, *others):
        counts.extend(chunk.size for chunk in plan.prefills)
        return read(runner, plan, *others)

    monkeypatch.setattr(Runner, "begin", counting)
    endings = [lambda context: oracle.greedy(context, 3), lambda _: [9], lambda _: tiny.words(7, 90), lambda _: [9, 9]]
    pairs = [(context, ending(context)) for ending in endings for context in contexts]
    found = loglikelihood(lm, *zip(*pairs))
    assert found == [expected(*pair) for pair in pairs] and [x.is_greedy for x in found[:4]] == [True] * 3 + [False]
    assert sum(counts) == sum(len(context) - 1 for context in contexts) + sum(len(ending) for _, ending in pairs)


def test_texts(lm):
    def ids(text):
        return lm.tokenizer.encode(text, add_special_tokens=False)

    chat = [{"role": "user", "content": "a"}]
    cases = [
        ("so", " the end", [0, *ids("so")], ids(" the end")),
        ("so ", "the end", [0, *ids("so")], ids(" the end")),
        ("xtr", "ue", [0, *ids("x")], ids("true")),  # a token spans the two
        ("", "true", [0], ids("true")),
        (
            chat,
            "true",
            lm.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False),
            ids("true"),
        ),
    ]
    contexts, continuations, *tokens = zip(*cases)
    assert loglikelihood(lm, contexts, continuations) == list(map(expected, *tokens))
    assert loglikelihood(lm, "so", [" the end", ""]) == [expected(*cases[0][2:]), (0.0, True)]
    assert loglikelihood(lm, [], []) == []


def test_the_whole_context_and_one_token_more(lm):
    text = tiny.words(3, 1025)
    assert loglikelihood(lm, [text[:1000]], [text[1000:]]) == [expected(text[:1000], text[1000:])]
    with pytest.raises(pdecode.PromptError, match=r"Pair 1.*1026 tokens"):
        loglikelihood(lm, [[5], text], [[5], [5]])


@pytest.mark.full
@pytest.mark.parametrize(("family", "mesh"), [("gemma3", None), ("qwen3_5", None), ("llama", "data=2,model=2")])
def test_windows_states_and_meshes(family, mesh, tmp_path):
    lm = pdecode.load(tiny.write(tmp_path, family), mesh=mesh)
    pairs = [(tiny.words(seed, 70), tiny.words(ending, 5)) for seed in (0, 1) for ending in (2, 3, 4)]
    whole = pdecode.score(pdecode.load(tmp_path), *pdecode.encode(lm, [a + b for a, b in pairs]))
    found = loglikelihood(lm, *zip(*pairs), batch_size=4)
    np.testing.assert_allclose([x.logprob for x in found], whole[:, 70:].sum(1), atol=5e-3)


def test_mistakes(lm, diffusion_lm):
    for arguments, cause in (
        ((lm, "a", "b"), "must be a list"),
        ((lm, ["a"], ["b", "c"]), "1 contexts for 2"),
        ((lm, ["a"], [[9999]]), "Pair 0.*outside"),
        ((lm, [None], ["a"]), "Pair 0"),
        ((diffusion_lm, "a", ["b"]), "causal"),
    ):
        with pytest.raises(pdecode.PdecodeError, match=cause):
            loglikelihood(*arguments)
