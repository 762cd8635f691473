import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import pdecode
from pdecode import native
from pdecode.devices import Device
from pdecode.models import ForwardBatch
from pdecode.models.adapter import Adaptation
from pdecode.models.cache.pool import PagePool
from pdecode.native import calls
from pdecode.ops import Backend, Weights, sparse_head
from pdecode.ops.lora import LoraBank, banked_additions
from pdecode.ops.matmul import matmul
from pdecode.ops.scatter import set_rows
from pdecode.sampling import noise

pytestmark = pytest.mark.skipif(not native.available(), reason=native.status().detail)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("rows, width", [(1, 2), (2, 34), (3, 70), (6, 128), (9, 66), (67, 202), (5, 2002)])
def test_products(rows, width, dtype):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, width)).astype(np.float32)
    x = np.round(4 * x) if width > 1000 else x  # Whole numbers keep so long a sum exact on any processor.
    x[1:-1:3], x[:-1:2, 0] = 0, 0  # rows of zeros are left out; these others are not
    values = [rng.integers(-8, 8, (outs, width)) for outs in (1, 37, 130)]
    weights = [jnp.asarray(value, dtype) for value in values]
    products = calls.matmul(x, [*map(Weights, weights)])
    for product, value in zip(products, values):
        np.testing.assert_allclose(product, np.float64(x) @ value.T, atol=2e-4)
    # Bit for bit: a row does not depend on its company, and a chosen row is the dense one.
    np.testing.assert_array_equal(calls.matmul(x[-1:], [Weights(weights[2])])[0], products[2][-1:])
    ids = np.int32(rng.integers(0, 130, (rows, 7)))
    chosen = calls.chosen_rows(x, weights[2], ids, np.full(rows, 5, np.int32))
    np.testing.assert_array_equal(chosen, np.take_along_axis(np.array(products[2]), ids, 1) * (np.arange(7) < 5))


@pytest.mark.parametrize("rows, width, inner", [(1, 8, 40), (6, 64, 96), (29, 70, 34)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_half_a_layer_with_bfloat16_weights(rows, width, inner, dtype):
    """Signs and whole numbers, with gates that are wide open or shut, so that only the last input is rounded."""
    rng = np.random.default_rng(rows)
    x, norm = np.float32(rng.choice([-1, 1], (1, rows, width))), np.float32(rng.integers(1, 4, width))
    gate, up, down = (rng.integers(-3, 4, shape) for shape in [(inner, width)] * 2 + [(width, inner)])
    stream = calls.Stream(x, np.ones((1, rows), bool), norm, 0.0, 0.0, 1.0, dtype, None, ())
    ours = calls.feed_forward(stream, [Weights(jnp.asarray(w, jnp.bfloat16)) for w in (128 * gate, up, down)])
    gated = np.maximum(128 * (x * norm) @ gate.T, 0) * ((x * norm) @ up.T)
    np.testing.assert_allclose(ours, x + np.float64(np.float32(gated).astype(dtype)) @ down.T, atol=8, rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_a_narrow_cache_is_written_where_it_lies(dtype):
    stored, new = np.zeros((2, 300, 5), dtype), np.arange(20.0).reshape(2, 2, 5).astype(dtype)
    at, backend = np.int32([[599, 600], [0, 2**31 - 1]]), Backend("auto", Device.default())
    write = jax.jit(lambda stored, at, new: set_rows(stored, at, new, backend, None), donate_argnums=0)
    assert write.lower(stored, at, new).compile().memory_analysis().temp_size_in_bytes < stored.nbytes
    expected = stored.copy()
    expected[1, 299], expected[0, 0] = new[0, 0], new[1, 0]
    np.testing.assert_array_equal(np.float32(write(stored, at, new)), np.float32(expected))


def test_calls_from_many_threads():
    weight = jnp.asarray(np.random.default_rng(0).integers(-8, 8, (512, 256)), jnp.bfloat16)
    product = jax.jit(lambda scale: calls.matmul(jnp.full((2, 256), scale), [Weights(weight)])[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: np.asarray(product(np.float32(n)))[1], range(400)))
    np.testing.assert_array_equal(results, np.outer(range(400), np.float32(weight).sum(1)))


def test_gradients_and_vmap_work_through_it():
    x, weight = jnp.arange(12.0).reshape(2, 6), jnp.arange(18.0).reshape(3, 6)

    def total(x, weight):
        return matmul(x, [Weights(weight)], None, Backend("native", Device.default()))[0].sum()

    dx, dw = jax.grad(total, (0, 1))(x, weight)
    np.testing.assert_array_equal(dx, np.tile(weight.sum(0), (2, 1)))
    np.testing.assert_array_equal(dw, np.tile(x.sum(0), (3, 1)))
    np.testing.assert_array_equal(jax.vmap(total, (0, None))(x[:, None], weight), (x @ weight.T).sum(1))


@pytest.mark.full
@pytest.mark.parametrize(
    "environment, matmul", [({"CXX": "no-such-compiler"}, "xla"), ({"PDECODE_CPU_KERNEL": "avx2"}, "native")]
)
def test_same_tokens_without_a_compiler_and_with_avx2(environment, matmul, tmp_path):
    tensors = {name: array.astype(jnp.bfloat16) for name, array in tiny.weights("llama").items()}
    folder = tiny.write(tmp_path / "model", "llama", tensors, tokenizer=False)
    script = (
        "import json, sys, pdecode; lm = pdecode.load(sys.argv[1]); "
        "out = pdecode.generate(lm, list(range(4, 50)), method=pdecode.Jacobi(), max_new_tokens=24); "
        "print(json.dumps([pdecode.kernels()['matmul'], out.tokens]))"
    )
    environment = os.environ | environment | ({"PDECODE_CACHE": str(tmp_path)} if matmul == "xla" else {})
    output = subprocess.run([sys.executable, "-c", script, folder], env=environment, capture_output=True, check=True)
    lm = pdecode.load(folder)
    assert lm.model.embedding.weight.dtype == jnp.bfloat16
    assert json.loads(output.stdout) == [matmul, pdecode.generate(lm, list(range(4, 50)), max_new_tokens=24).tokens]


@pytest.mark.parametrize("size, k", [(5, 5), (37, 8), (1000, 40)])
def test_top_k(size, k):
    values = np.float32(np.random.default_rng(size).integers(-20, 20, (2, 3, size)))  # with many ties
    values[0, 0, 1], values[0, 1, :-2], values[1, 0, -1] = np.nan, -np.inf, np.inf
    clean = np.where(np.isnan(values), -np.inf, values)
    ids = np.argsort(-clean, kind="stable")[..., :k]
    np.testing.assert_equal(jax.device_get(calls.top_k(values, k)), (np.take_along_axis(clean, ids, -1), ids))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows, width", [(1, 2), (2, 34), (3, 70), (7, 576), (5, 8190)])
def test_a_sketchs_product_moves_no_input_by_more_than_half_a_step(rows, width, bits):
    rng, top = np.random.default_rng(rows), 2 ** (bits - 1)
    x, codes = np.float32(rng.normal(size=(rows, width))), rng.integers(-top, top, (70, width))
    x[-1], codes[0] = 3.0, -top  # Their products add up to the most that they can.
    stored = np.int8(codes) if bits == 8 else np.uint8(codes[:, 0::2] % 16 + codes[:, 1::2] % 16 * 16)
    scales, step = np.float32(rng.random(70)), np.float32(sparse_head.rounding_step(x))
    ours = sparse_head.sketch_product(x, stored, scales, Backend("native", Device.default()))
    allowed = (0.51 * step + 1e-6) * np.abs(codes).sum(1) * scales
    assert (np.abs(ours - np.float64(x) @ codes.T * scales) <= allowed).all() and step.max() < 2e-3


@pytest.mark.parametrize("size", [3, 16, 333, 5000])
def test_contenders(size):
    """Whole numbers, so that nothing is rounded and bounds meet exactly."""
    rng, rows = np.random.default_rng(size), 40
    x, weight = np.float32(rng.integers(-2, 3, (rows, 6))), np.float32(rng.integers(-3, 4, (size, 6)))
    (radii, slack), factors = np.float32(rng.integers(0, 3, (2, size))), np.float32(rng.integers(0, 3, (rows, 4)))
    errors = radii * factors[:, 1:2] + slack * factors[:, 2:3] + factors[:, 3:]
    centres = np.float32(x @ weight.T - factors[:, :1] + rng.integers(-1, 2, errors.shape) * errors)
    centres[-2, -1], centres[-1, 0] = np.nan, np.inf
    temperatures, ranks = np.float32(rng.choice([0, 0.7, 9], rows)), rng.integers(1, 4, rows)
    keys, positions = rng.integers(0, 2**32, (rows, 2), np.uint32), np.arange(rows)
    drawn = temperatures, 1e-3 * temperatures, *noise.salts(keys, positions)
    ids, counts, computed = jax.device_get(
        calls.contenders(x, weight, (centres, factors, radii, slack), drawn, ranks, 6)
    )
    scores = x @ weight.T + temperatures[:, None] * np.float32(noise.gumbel(keys, positions, np.arange(size)))
    for row in range(rows - 2):
        expected = np.flatnonzero(scores[row] >= np.sort(scores[row])[-ranks[row]] - 1e-3 * temperatures[row])
        assert counts[row] == len(expected) and ids[row, : len(expected)].tolist() == expected[:6].tolist()
    assert not counts[-2:].any() and (size < 100 or computed.mean() < size / 4)


@pytest.mark.parametrize("gated, dtype", [(True, "bfloat16"), (False, "float32")])
def test_loras_inside_the_halves_of_a_layer(lm, gated, dtype):
    rng = np.random.default_rng(0)

    def filled(x):
        return jnp.asarray(rng.normal(0, 0.1, x.shape), x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x

    model = jax.tree.map(filled, Adaptation(4, rank=3, gated=gated, dtype=dtype).attach(lm.model))
    batch = ForwardBatch.chain(jnp.arange(10, 32).reshape(2, 11), jnp.zeros(2, jnp.int32))
    batch = batch._replace(slots=jnp.arange(11) >= jnp.array([[7], [9]]), mask=batch.mask.at[0, -1].set(False))
    states = jax.jit(lambda model: model.forward(None, batch)[0][:, :10])
    assert "pdecode_mix" in (text := states.lower(model).as_text()) and "pdecode_feed_forward" in text
    ours, base = states(model), states(lm.model)
    np.testing.assert_allclose(ours, states(model.replace(kernels="xla")), atol=1e-4)
    np.testing.assert_array_equal((ours != base).any(-1), batch.slots[:, :10] | (not gated))


@pytest.mark.parametrize("rows, width, outs", [(1, 64, 96), (70, 37, 21)])
def test_banks(rows, width, outs):
    rng, ranks = np.random.default_rng(0), np.array([8, 0, 3, 5], np.int32)
    used = (np.arange(8) < ranks[:, None])[..., None]
    x, down, up = (np.float32(rng.normal(size=shape)) for shape in ((rows, width), (4, 8, width), (4, 8, outs)))
    slots = np.maximum(np.arange(rows) % 9 - 4, 1) * (np.arange(rows) % 9 != 1)
    expected = np.einsum("ni,nri,nro->no", np.float64(x), (down * used)[slots - 1], up[slots - 1])
    expected[slots == 0] = 0
    bank = LoraBank(*(jnp.reshape(own * used, (32, -1)) for own in (down, up)), ranks)
    for kernels in ("auto", "xla"):
        found = banked_additions(x, [bank, bank.replace(up=2 * bank.up)], slots, Backend(kernels, Device.default()))
        np.testing.assert_allclose(found, [expected, 2 * expected], atol=1e-3)


def test_a_narrow_caches_pages_are_copied_where_they_lie():
    stored = np.random.default_rng(0).normal(size=(2, 200, 3, 4, 8)).astype(jnp.bfloat16)
    pool = PagePool((stored,), np.zeros((1, 1), np.int32), 1, Backend("auto", Device.default()))
    copy = jax.jit(
        lambda pool: pool.copied(jnp.array([[3, 199, -1]]), jnp.array([[199, 0, 7]]), None), donate_argnums=0
    )
    assert copy.lower(pool).compile().memory_analysis().temp_size_in_bytes < stored.nbytes / 4
    expected = np.float32(stored)
    expected[:, [199, 0]] = expected[:, [3, 3]]
    np.testing.assert_array_equal(np.float32(copy(pool).arrays[0]), expected)


@pytest.mark.parametrize("weights", ["auto", "int4"])
def test_a_score_is_the_same_bits_under_its_gradient(folder, weights):
    lm = pdecode.load(folder, weights=weights)
    model, (tokens, lengths) = pdecode.add_lora(lm.model, 2), pdecode.encode(lm, [tiny.words(0, 20)])
    scored, _ = jax.vjp(lambda lora: pdecode.score(model.with_arrays(lora), tokens, lengths), model.arrays("lora"))
    np.testing.assert_array_equal(scored, pdecode.score(model, tokens, lengths))
