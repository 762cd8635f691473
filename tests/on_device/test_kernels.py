"""This device's kernels against their references, at a large model's sizes. A CPU takes small ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import Inputs, Store, reference
from pallas_kernels.head import reference as head_reference
from pdecode.devices import Device
from pdecode.head import products
from pdecode.models import Matrix, attention_kernels
from pdecode.models.backends import Backend
from pdecode.models.matrix import multiply
from pdecode.native import Weights

DEVICE = Device.default()
SMALL = DEVICE.platform == "cpu"
VOCAB, WIDTH, CONTEXT = (301, 96, 256) if SMALL else (50_257, 4096, 2048)
DTYPES = ["float32"] if SMALL else ["float32", "bfloat16"]
TOLERANCES = {"float32": 5e-4, "bfloat16": 3e-2}
RNG = np.random.default_rng(0)


@pytest.fixture(params=[*Backend("auto", DEVICE).candidates, *["tpu-interpret", "gpu-interpret"] * SMALL] or [None])
def backend(request):
    """Named, so that a kernel runs or fails."""
    if request.param is None:
        pytest.skip(f"{DEVICE.name} has no kernels, which need {DEVICE.lacks(DEVICE.platform)}")
    return Backend(request.param, DEVICE)


def normal(dtype, *shape, scale=1.0):
    return jnp.asarray(scale * RNG.standard_normal(shape, np.float32), dtype)


def assert_close(ours, theirs, dtype):
    np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=TOLERANCES[dtype], equal_nan=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "tokens, heads, key_heads, size, window",
    [(1, 32, 8, 128, None), (3, 9, 3, 64, None), (32, 32, 8, 128, 100), (200, 14, 2, 64, None)],
)
def test_attention(backend, tokens, heads, key_heads, size, window, dtype):
    columns = CONTEXT // DEVICE.page_size
    table, lengths = RNG.permutation(2 * columns).reshape(2, columns), np.array([CONTEXT - 5, CONTEXT // 2 + 1])
    table[1, : columns // 2] = table[0, : columns // 2]
    used = np.zeros((2 * columns, DEVICE.page_size), bool)
    for pages, length in zip(table, lengths):
        used[pages] = np.arange(CONTEXT).reshape(columns, -1) < length
    shape = (2, 2 * columns, key_heads, DEVICE.page_size, size)
    arrays = (jnp.where(used[:, None, :, None], normal(dtype, *shape), jnp.nan) for _ in "kv")
    store = Store(*arrays, jnp.asarray(table)[:, None], jnp.asarray(lengths)[:, None])
    mask = np.tri(tokens, dtype=bool) & (RNG.random((2, tokens, tokens)) < 0.5) | np.eye(tokens, dtype=bool)
    positions = store.lengths + jnp.arange(tokens)
    new = [normal(dtype, 2, tokens, key_heads, size) for _ in "kv"]
    queries = normal(dtype, 2, tokens, heads, size, scale=2 / size**0.5)
    inputs = Inputs(queries, *new, jnp.asarray(mask), positions, jnp.int32(1), store)

    @jax.jit
    def both(inputs):
        plans = attention_kernels.plan(inputs, window, backend, None, None)
        return attention_kernels.attend(inputs, plans, window, backend, None, None), reference.attend(inputs, window)

    assert_close(*both(inputs), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind, columns", [(np.int8, WIDTH), (np.uint8, WIDTH // 2)])
def test_the_sketch_product(backend, kind, columns, dtype):
    codes = jnp.asarray(RNG.integers(0, 256, (VOCAB, columns), np.uint8).view(kind))
    operands = normal(dtype, 3, WIDTH, scale=WIDTH**-0.5), codes, normal("float32", VOCAB, scale=0.01)
    ours = jax.jit(functools.partial(products.sketch_product, backend=backend))(*operands)
    assert_close(ours, jax.jit(head_reference.sketch_product)(*operands), "float32")


@pytest.mark.parametrize("dtype", DTYPES)
def test_chosen_rows(backend, dtype):
    x, weight = normal(dtype, 3, WIDTH, scale=WIDTH**-0.5), normal(dtype, VOCAB, WIDTH)
    ids, counts = jnp.asarray(RNG.integers(0, VOCAB, (3, 128))).at[0, 0].set(VOCAB - 1), jnp.array([128, 5, 0])
    matrix = Matrix(weight, ("vocab", "width"))
    ours = jax.jit(functools.partial(products.exact_logits, backend=backend))(x, matrix, ids, counts)
    assert_close(ours, jax.jit(head_reference.chosen_rows)(x, weight, ids, counts), "float32")


@pytest.mark.parametrize("weights", ["int8", "bfloat16"])
def test_rows_and_products_of_narrow_weights(backend, weights):
    values, ids = RNG.integers(-127, 128, (VOCAB, WIDTH), np.int8), np.array([[VOCAB - 1, 0, 33]])
    matrix, x = Matrix(jnp.asarray(values, weights), ("vocab", "width")), normal("float32", 2, WIDTH, scale=1e-4)
    np.testing.assert_array_equal(jax.jit(lambda matrix: matrix.rows(jnp.asarray(ids), backend))(matrix), values[ids])
    [product] = jax.jit(lambda x, weight: multiply(x, [Weights(weight)], None, backend))(x, matrix.weight)
    assert_close(product[:, :300], np.float64(x) @ values[:300].T, "float32")
