"""Recurrent layers: the rule against its definition, and the snapshots by which texts share a state."""

import jax
import numpy as np
import pytest
import tiny
from marks import long, slow

import pdecode
from pdecode.models import ForwardBatch
from pdecode.ops import delta_rule

SYSTEM = tiny.words(0, 150)
PLAIN = {"method": pdecode.Recycling(4), "max_new_tokens": 10, "stop_tokens": []}


@pytest.mark.parametrize("kind", ["forest", "chain of equal keys"])
def test_all_tokens_at_once_equal_one_after_another(kind):
    rng, count = np.random.default_rng(0), 48
    parents = [rng.integers(-1, node) for node in range(count)] if kind == "forest" else range(-1, count - 1)
    queries, keys, values = rng.normal(size=(3, count, 8))
    keys = keys if kind == "forest" else keys[0] + keys / 100
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    strengths, decays = rng.uniform(0.8, 1, (count, 1)), -rng.exponential(40 if kind == "forest" else 0.01, (count, 1))
    decays *= rng.random((count, 1)) < 0.5
    states, lineage, expected = {-1: rng.normal(size=(8, 8))}, np.eye(count + 1, count, dtype=bool), []
    for node, parent in enumerate(parents):
        state = states[parent] * np.exp(decays[node])
        states[node] = state + np.outer(keys[node], strengths[node] * (values[node] - keys[node] @ state))
        lineage[node] |= lineage[parent]
        expected.append(queries[node] @ states[node])
    order = rng.permutation(count)
    tokens = delta_rule.Tokens(
        *(np.float32(x)[None, None, None, None, order] for x in (queries, keys, values, strengths, decays))
    )
    run = jax.jit(lambda *given: delta_rule.run(*given, lambda *_: np.float32(states[-1])[None, None, None])[0])
    np.testing.assert_allclose(
        run(tokens, lineage[order][None, None, :, order]).squeeze(), np.array(expected)[order], atol=1e-4
    )


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return pdecode.load(tiny.write(tmp_path_factory.mktemp("hybrid"), "qwen3_5"))


def assert_greedy(lm, prompts, results):
    """By one pass over each whole text, with no cache."""
    texts = np.zeros((len(prompts), 256), np.int32)
    for text, prompt, result in zip(texts, prompts, results):
        text[: len(prompt) + 10] = prompt + result.tokens
    for text, prompt, result in zip(texts, prompts, results):
        assert result.tokens == best_after_each(lm.model, text)[len(prompt) - 1 : len(prompt) + 9].tolist()


@jax.jit
def best_after_each(model, text):
    batch = ForwardBatch.chain(text[None], np.zeros(1, np.int32))
    return model.logits(model.forward(None, batch).hidden)[0].argmax(-1)


@pytest.mark.parametrize("kernels", [*slow("auto"), *long("xla")])
def test_packed_prompts_share_a_snapshot_where_they_part(hybrid, kernels):
    prompts = [SYSTEM + tiny.words(row, 3 + 5 * row) for row in range(1, 5)] + [[9], tiny.words(8, 21)]
    results = pdecode.generate_batch(pdecode.load(hybrid.name, kernels=kernels), prompts, batch_size=3, **PLAIN)
    assert_greedy(hybrid, prompts, results)
    assert sorted(result.stats.cached_tokens for result in results) == [0, 0, 0, 150, 150, 150]


@pytest.mark.full
def test_a_later_call_goes_on_from_the_last_snapshot_that_fits(hybrid):
    cache, prompts = pdecode.PromptCache(), [SYSTEM]
    results = [pdecode.generate(hybrid, SYSTEM, cache=cache, **PLAIN)]
    prompts += [SYSTEM + results[0].tokens + [7, 8], [*SYSTEM, 7, 8], [*SYSTEM[:140], 9]]
    for prompt in prompts[1:]:
        cache = pdecode.PromptCache()
        pdecode.generate(hybrid, SYSTEM, cache=cache, **PLAIN)
        results.append(pdecode.generate(hybrid, prompt, cache=cache, **PLAIN))
    assert_greedy(hybrid, prompts, results)
    assert [result.stats.cached_tokens for result in results] == [0, 159, 150, 128]


@pytest.mark.full
def test_samples_fork_a_state_and_gradients_pass_through(tmp_path):
    lm = pdecode.load(tiny.write(tmp_path, "qwen3_5", tokenizer=False), mesh="data=2")
    prompts, lengths = np.array([SYSTEM[:40], SYSTEM[50:90]]), np.array([40, 9])
    out = pdecode.decode(lm, prompts, lengths, n=3, sampling=pdecode.Sampling(1.0), **PLAIN)
    texts = np.pad(prompts.repeat(3, 0), [(0, 0), (0, 10)])
    places = lengths.repeat(3)[:, None] + np.arange(10)
    np.put_along_axis(texts, places, np.asarray(out.tokens), 1)
    scored, back = jax.vjp(lambda model: pdecode.score(model, texts, places[:, -1] + 1), lm.model)
    np.testing.assert_allclose(out.logprobs, np.take_along_axis(np.asarray(scored), places, 1), atol=1e-3)
    assert all(np.isfinite(x).all() and np.abs(x).max() > 0 for x in jax.tree.leaves(back(scored)))


def test_two_way_blocks_are_refused(hybrid, tmp_path):
    with pytest.raises(pdecode.SettingError, match="both ways"):
        pdecode.generate(hybrid, "a", method=pdecode.SetBlock())
    with pytest.raises(pdecode.SettingError, match="both ways"):
        pdecode.train(hybrid, tiny.alphabet_rows(), tmp_path / "adapter")
