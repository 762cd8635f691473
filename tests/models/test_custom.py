"""A user's own Flax model, against the same module run on whole texts with JAX's own attention."""

import re
import runpy
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx

import pdecode
from pdecode import CacheSpec, SettingError

EXAMPLE = runpy.run_path(str(tiny.ROOT / "examples" / "own_model.py"))
METHOD, LIMIT = pdecode.Recycling(4), 12
PROMPTS = [tiny.words(0, 70), tiny.words(0, 70)[:40] + tiny.words(1, 5), [7]]  # The first is longer than the window.


def own_model(seed=0):
    return EXAMPLE["Decoder"](tiny.VOCAB, nnx.Rngs(seed))


def plain_attention(queries, keys, values, spec):
    window = spec.window and (spec.window - 1, 0)
    return jax.nn.dot_product_attention(queries, keys, values, is_causal=True, local_window_size=window), spec


@jax.jit
def whole_logits(model, tokens):
    with mock.patch.object(pdecode, "paged_attention", plain_attention):
        return model.logits(model(tokens[None], jnp.arange(len(tokens))[None], model.cache_specs)[0][0])


def assert_greedy(model, prompt, tokens):
    text = np.pad([*prompt, *tokens], (0, 96 - len(prompt) - len(tokens)))
    best = np.asarray(whole_logits(model, text)).argmax(-1)[len(prompt) - 1 :][: len(tokens)]
    assert len(tokens) == LIMIT and list(tokens) == best.tolist()


def buffers(tree):
    return {shard.data.unsafe_buffer_pointer() for x in jax.tree.leaves(tree) for shard in x.addressable_shards}


@pytest.mark.parametrize("mesh", [None, pytest.param((2, 2), marks=pytest.mark.full)], ids=str)
def test_it_runs_under_the_engine_on_its_own_arrays(mesh):
    model = own = own_model()
    if mesh:
        own = EXAMPLE["sharded"](model, jax.make_mesh(mesh, ("data", "model")))
    lm = pdecode.LanguageModel(own, tiny.make_tokenizer())
    assert isinstance(own, pdecode.Model) and buffers(lm.pinned) == buffers(own)
    with pdecode.Engine(lm, batch_size=2, method=METHOD) as engine:
        results = [engine.submit(prompt, max_new_tokens=LIMIT, stop_tokens=[]).result() for prompt in PROMPTS]
        for prompt, result in zip(PROMPTS, results):
            assert_greedy(model, prompt, result.tokens)
        assert results[1].stats.cached_tokens >= 32
        dated = engine.submit("When?", constraint=pdecode.Regex("[0-9]{2}-[a-c]{3}")).result()
        assert dated.valid and re.fullmatch("[0-9]{2}-[a-c]{3}", dated.text)
        engine.update_weights(trained := own_model(1))
        assert_greedy(trained, [7], engine.submit([7], max_new_tokens=LIMIT, stop_tokens=[]).result().tokens)


@pytest.mark.full
def test_decode_and_score_take_the_module_itself():
    model, tokens, lengths = own_model(), np.array([PROMPTS[0]]), np.array([70])
    decoded = jax.jit(lambda model: pdecode.decode(model, tokens, lengths, method=METHOD, max_new_tokens=LIMIT))(model)
    assert_greedy(model, PROMPTS[0], decoded.tokens[0].tolist())

    def expected(model):
        return jnp.take_along_axis(jax.nn.log_softmax(whole_logits(model, tokens[0]))[:-1], tokens.T[1:], 1).sum()

    ours, theirs = (jax.jit(jax.grad(f))(model) for f in (lambda x: pdecode.score(x, tokens, lengths).sum(), expected))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-3), ours, theirs)


@pytest.mark.full
def test_the_example_and_a_batch_job(capsys, tmp_path):
    EXAMPLE["main"](tiny.make_tokenizer())
    assert re.search(r"\n\d{4}-\d\d\n(yes|no)\n", capsys.readouterr().out)
    lm, options = pdecode.LanguageModel(own_model()), {"method": METHOD, "max_new_tokens": LIMIT, "stop_tokens": []}
    pdecode.run_batch(lm, [{"prompt": [7]}] * 2, tmp_path / "out.jsonl", limit=1, **options)
    [record] = pdecode.read_records(tmp_path / "out.jsonl")
    assert_greedy(own_model(), [7], record["tokens"])
    with pytest.raises(pdecode.DataError, match="another model"):
        pdecode.run_batch(lm.with_weights(own_model(1)), [{"prompt": [7]}] * 2, tmp_path / "out.jsonl", **options)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"cache_specs": (CacheSpec(4, 16), CacheSpec(2, 16))}, "do not fit CacheSpec"),
        ({"cache_specs": (CacheSpec(2, 16),) * 3}, "must return every cache"),
        ({"cache_specs": ((2, 16),) * 2}, "Each of cache_specs"),
        ({"vocab_size": 100}, "do not fit its vocab_size"),
        ({"hidden_size": 32}, "do not fit its hidden_size"),
        ({"max_model_len": 0}, "max_model_len"),
    ],
)
def test_a_model_that_breaks_the_protocol_is_told_how(changes, message):
    model = own_model()
    for name, value in changes.items():
        setattr(model, name, value)
    with pytest.raises(SettingError, match=message):
        jax.eval_shape(lambda model: pdecode.score(model, [[5, 6]], [2]), model)


def test_what_needs_a_models_layers_is_refused(tmp_path):
    lm = pdecode.LanguageModel(own_model(), tiny.make_tokenizer())
    for work in (
        lambda: pdecode.save(lm, tmp_path / "a"),
        lambda: pdecode.add_lora(lm),
        lambda: pdecode.certified_head(lm),
        lambda: pdecode.train(lm, [{"text": "a b"}], tmp_path / "b"),
    ):
        with pytest.raises(SettingError, match=r"pdecode\.load return"):
            work()
    with pytest.raises(SettingError, match="cache_specs"):
        pdecode.LanguageModel(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(SettingError, match="same structure"):
        lm.with_weights(EXAMPLE["Decoder"](tiny.VOCAB, nnx.Rngs(0), window=8))
