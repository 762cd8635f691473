"""A KV cache and activations in fp8, against the oracle with the same roundings."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny
import tiny_quantised
from safetensors.numpy import load_file

import pdecode
from pallas_kernels import fp8
from pdecode.devices import Device
from pdecode.ops import Backend, Linear
from pdecode.ops.linear import project

pytestmark = pytest.mark.filterwarnings("ignore:Only the weights")
PROMPT, TEXT = list(range(10, 50)), tiny.PROBE[:12]


def rounded(x):
    return np.float64(np.float32(x).astype(jnp.float8_e4m3fn))


def by_token(x):
    scale = np.abs(x).max(-1, keepdims=True) / 448
    return rounded(x / scale) * scale


class NarrowCache(oracle.Weights):
    cached = staticmethod(rounded)


class NarrowInputs(oracle.Weights):
    def linear(self, x, name):
        return super().linear(x if name == "lm_head" else by_token(x), name)


def assert_nearer(lm, narrow, exact):
    """A sum that differs in its last bit may round the other way, so the typical error is what counts."""
    ours = np.asarray(pdecode.score(lm.model, TEXT[None], [len(TEXT)]))[0, 1:]
    near, far = (np.log(oracle.softmax(x.logits(TEXT)))[range(len(ours)), TEXT[1:]] for x in (narrow, exact))
    assert np.median(np.abs(ours - near)) < np.median(np.abs(ours - far)) / 5


@pytest.fixture(scope="module")
def narrow(folder):
    return pdecode.load(folder, cache_dtype="fp8")


def test_the_cache_takes_a_byte_for_each_number_and_scores_see_it_so(lm, narrow):
    assert 4 * narrow.model.cache_layout.size([1]) == lm.model.cache_layout.size([1])
    assert_nearer(narrow, NarrowCache(tiny.weights("llama")), oracle.Weights(tiny.weights("llama")))
    gradient = jax.grad(lambda x: pdecode.score(narrow.model.with_arrays(x), TEXT[None], [12]).sum())
    assert all(np.abs(x).max() > 0 for x in jax.jit(gradient)(narrow.model.arrays("key")).values())


def test_drafts_and_batches_change_no_token_under_an_fp8_cache(narrow):
    options = {"max_new_tokens": 12, "stop_tokens": [], "logprobs": True}
    plain = pdecode.generate(narrow, PROMPT, method=pdecode.Autoregressive(), **options)
    drafted = pdecode.generate_batch(narrow, [PROMPT, [5]], method=pdecode.Jacobi(3), **options)[0]
    scores = pdecode.score(narrow.model, [PROMPT + plain.tokens], [52])[0, 40:]
    assert drafted.tokens == plain.tokens
    assert np.median(np.abs(np.array([plain.logprobs, drafted.logprobs]) - scores), 1).max() < 1e-3


@pytest.mark.full
def test_a_draft_and_a_recurrent_state_keep_their_precision(tmp_path, folder):
    hybrid = pdecode.load(tiny.write(tmp_path, "qwen3_5"), cache_dtype="fp8", draft=folder)
    pools = jax.eval_shape(lambda: hybrid.model.empty_cache([2] * 3, 1)).pools
    assert sorted(pool.arrays[0].dtype.name for pool in pools) == ["float32", "float32", "float8_e4m3fn"]
    plain, drafted = (
        pdecode.generate(hybrid, PROMPT, method=x, max_new_tokens=8).tokens
        for x in (pdecode.Autoregressive(), pdecode.Speculative(4))
    )
    assert plain == drafted


def test_large_numbers_saturate_and_broken_ones_stay_broken():
    np.testing.assert_array_equal(fp8.rounded(np.float32([500, -1e9, np.inf, np.nan])), [448, -448, np.nan, np.nan])


def test_every_bfloat16_in_range_is_rounded_as_numpy_does():
    numbers = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    numbers = numbers[(numbers.view(np.uint16) & 0x7FFF) <= 0x43E0]  # which is 448
    np.testing.assert_array_equal(np.float64(jax.jit(fp8.rounded)(numbers)), rounded(numbers))


@pytest.mark.parametrize("kind", ["float8 rows", "fp8 blocks"])
def test_activations_are_rounded_token_by_token(kind, tmp_path):
    quantised, plain = tiny_quantised.write(tmp_path, "llama", kind)
    lm, tensors = pdecode.load(quantised, activations="fp8"), load_file(plain / "model.safetensors")
    assert not lm.notes
    assert_nearer(lm, NarrowInputs(tensors), oracle.Weights(tensors))
    pdecode.save(lm, tmp_path / "stored")
    assert_nearer(pdecode.load(tmp_path / "stored", activations="fp8"), NarrowInputs(tensors), oracle.Weights(tensors))


@pytest.mark.parametrize("card", ["a100", "h100"])
@pytest.mark.parametrize("groups", [(), (2,)])
def test_fp8_products_round_alike_at_every_batch_size_and_pass_gradients(card, groups):
    rng, backend = np.random.default_rng(0), Backend("xla", Device.named(card))
    codes, scale = jnp.asarray(rng.normal(size=(8, 64)), fp8.FP8), np.float32(2.0 ** rng.integers(3, size=(8, *groups)))
    linear = Linear(codes, ("mlp", "width"), scale, np.float32(range(8)), fp8_inputs=True)
    x, dense = jnp.asarray(rng.normal(size=(9, 64)), "bfloat16"), np.float64(linear.dense())
    run = jax.jit(lambda x: project(x, [linear], backend)[0][0])
    for rows in (1, 9):
        np.testing.assert_allclose(run(x[:rows]), by_token(np.float64(x[:rows])) @ dense.T + np.arange(8), atol=1e-3)
    np.testing.assert_allclose(np.float64(jax.grad(lambda x: run(x).sum())(x)[0]), dense.sum(0), rtol=0.01)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"activations": "fp8"}, "needs a checkpoint whose attention or dense MLPs have fp8 weights"),
        ({"activations": "int8"}, "activations"),
        ({"cache_dtype": "int4"}, "cache_dtype"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folder, settings, message):
    with pytest.raises(pdecode.SettingError, match=message):
        pdecode.load(folder, **settings)


def test_a_batch_job_does_not_go_on_with_another_cache(lm, narrow, tmp_path):
    options = {"method": pdecode.Jacobi(2), "max_new_tokens": 8, "batch_size": 2, "seed": 1}
    pdecode.run_batch(lm, [{"prompt": "a"}], tmp_path / "out.jsonl", **options)
    with pytest.raises(pdecode.DataError, match="fp8 cache"):
        pdecode.run_batch(narrow, [{"prompt": "a"}], tmp_path / "out.jsonl", **options)
