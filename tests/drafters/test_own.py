"""The drafters that come with models, against transformers' modules."""

import jax
import jax.numpy as jnp
import numpy as np
import passes
import pytest
import tiny
from reference_logits import READ

import pdecode
from pdecode.decoding.prefill import Pieces, PrefillBatch
from pdecode.models import ForwardBatch


def load(kind, folder, family="qwen3_5", **how):
    if kind == "assistant":
        draft = tiny.write(folder / "assistant", "gemma4_assistant", tokenizer=False)
        return pdecode.load(tiny.write(folder, "gemma4"), draft=draft, **how)
    return pdecode.load(
        tiny.write(folder, family, tiny.weights(family) | tiny.head_weights(family)), draft="native", **how
    )


@jax.jit
def guesses(model):
    """Along the probe, after two chunks of it."""
    draft, text, cache = model.draft, jnp.array(tiny.PROBE[None]), passes.empty_cache(model)
    pieces = Pieces(*jnp.array([[[0]], [[READ // 2]], [[READ]]]))
    cache = jax.lax.fori_loop(
        0,
        2,
        lambda _, cache: PrefillBatch.of(cache, text, pieces, 12, 12).run(model, cache, draft.target_layers)[0],
        cache,
    )
    own, chain = cache.of_draft(len(draft.pools)), ForwardBatch.chain(text[:, READ : READ + 3], cache.lengths)
    first, context = draft.open(model, own, ForwardBatch.chain(text[:, READ, None], cache.lengths), None)

    def again(_, carry):
        guess = draft.guess(model, own, chain, jnp.roll(carry[1], 1, 1), context)
        return guess.logits, guess.carried

    start = jax.tree.map(lambda x: jnp.repeat(x, 3, 1), (first.logits, first.carried))
    return jax.lax.fori_loop(0, 2, again, start)[0][0]


@pytest.mark.parametrize("kind", ["native head", "assistant"])
def test_transformers_logits_three_guesses_deep(kind, tmp_path):
    expected = np.load(tiny.ROOT / "tests" / "data" / "transformers_logits.npz")[kind]
    found = np.asarray(guesses(load(kind, tmp_path).model))
    np.testing.assert_allclose(np.where(found < -1e3, np.nan, found), expected, atol=1e-3)


@pytest.mark.parametrize(
    "kind, how",
    [
        pytest.param("native head", {"family": "qwen3_5_moe"}, marks=pytest.mark.full),
        pytest.param("assistant", {}, marks=pytest.mark.full),
        pytest.param("native head", {"mesh": "data=2,model=2", "draft_weights": "int8"}, marks=pytest.mark.long),
        pytest.param("assistant", {"mesh": "data=2,model=2", "draft_weights": "int8"}, marks=pytest.mark.long),
    ],
)
def test_they_change_no_token(kind, how, tmp_path):
    lm, options = load(kind, tmp_path, **how), {"max_new_tokens": 30, "stop_tokens": []}
    prompts = [[*tiny.words(0, 40), row] for row in range(5, 9)]
    results = pdecode.generate_batch(lm, prompts, method=pdecode.Speculative(4), batch_size=2, **options)
    texts = np.array([prompt + result.tokens for prompt, result in zip(prompts, results)])
    logits = jax.jit(
        lambda model: model.logits(model.forward(None, ForwardBatch.chain(texts, np.zeros(4, int))).hidden)
    )
    np.testing.assert_array_equal(np.asarray(logits(lm.model)).argmax(-1)[:, 40:-1], texts[:, 41:])
    assert sum(result.stats.cached_tokens for result in results) > 0


def test_a_drafter_that_is_absent_or_for_another_model_is_refused(folder, tmp_path):
    with pytest.raises(pdecode.SettingError, match=r"needs Qwen3\.5"):
        pdecode.load(folder, draft="native")
    with pytest.raises(pdecode.CheckpointError, match="no mtp tensors"):
        pdecode.load(tiny.write(tmp_path / "bare", "qwen3_5", tokenizer=False), draft="native")
    assistant = tiny.write(tmp_path / "assistant", "gemma4_assistant", tokenizer=False)
    with pytest.raises(pdecode.CheckpointError, match="Gemma 4"):
        pdecode.load(folder, draft=assistant)
    with pytest.raises(pdecode.CheckpointError, match="full layers' key heads"):
        pdecode.load(tiny.write(tmp_path / "other", "gemma4_moe", tokenizer=False), draft=assistant)
