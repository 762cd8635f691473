"""Mosaic's kernels for the steps between a layer's products, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import INTERPRETS_MOSAIC, memory_checked

from pallas_kernels.norms import mosaic

pytestmark = INTERPRETS_MOSAIC
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def normed(x, weight):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 0.01) * (np.float64(weight) + 1)


def assert_rounded(result, expected, dtype):
    assert result.dtype == dtype
    np.testing.assert_allclose(np.float64(result), expected, rtol=jnp.finfo(dtype).eps, atol=1e-5, equal_nan=False)


@DTYPES
@pytest.mark.parametrize("width, count", [(256, 3), (192, 0)])
def test_an_addition_and_a_norm(width, count, dtype, capfd):
    x, parts, weight = normal(2, width), normal(count, 2, width), normal(width)

    def run(how):
        return jax.jit(lambda: mosaic.add_and_norm(x, parts if count else None, weight, 0.01, 1.0, dtype, how))()

    (total, result), expected = memory_checked("mosaic", run, capfd), np.float64(x) + parts.sum(0)
    assert_rounded(total, expected, "float32")
    assert_rounded(result, normed(expected, weight), dtype)


@DTYPES
@pytest.mark.parametrize("size, has_norms, turns", [(64, True, True), (128, False, True), (256, True, False)])
def test_queries_keys_and_values(size, has_norms, turns, dtype, capfd):
    parts = [normal(2, 2, 2, 6 * size), *normal(2, 2, 2, 2, 2 * size)]
    weights, angles, growth = list(normal(2, size)), normal(2, 2, size // 2), normal(2, 2)
    operands = parts, weights if has_norms else None, [np.cos(angles), np.sin(angles), growth] if turns else None
    numbers = {"head_dim": size, "query_scale": 0.3, "eps": 0.01, "offset": 1.0, "dtype": dtype}

    def run(how):
        return jax.jit(lambda *given: mosaic.prepare_heads(*given, **numbers, interpret=how))(*operands)

    def prepared(x, weight):
        x = normed(x, weight) if has_norms else x
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles[:, :, None] * turns)
        return np.concatenate([pairs.real, pairs.imag], -1)

    query, key, value = (np.float64(x).sum(0).reshape(2, 2, -1, size) for x in parts)
    scale = 0.3 * (growth[:, :, None, None] if turns else 1)
    expected = prepared(query, weights[0]) * scale, prepared(key, weights[1]), value
    for pair in zip(memory_checked("mosaic", run, capfd), expected, strict=True):
        assert_rounded(*pair, dtype)
