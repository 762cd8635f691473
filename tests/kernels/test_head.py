import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import LOWERABLE, PLATFORMS, lowered, memory_checked

from pallas_kernels.head import gpu, reference, tpu

KERNELS = {"tpu": tpu, "gpu": gpu}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 96)).astype(np.float32)


def sketch(bits):
    values = RNG.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (301, 96))
    scales = RNG.random(301).astype(np.float32)
    codes = np.int8(values) if bits == 8 else np.uint8(values[:, 0::2] % 16 + values[:, 1::2] % 16 * 16)
    return (X, codes, scales), np.float64(X) @ values.T * scales


def rows(dtype):
    ids, counts = np.int32([[300, 0, 17, 5, 5], [8, 299, 1, 1, 1], [2, 2, 2, 2, 2]]), np.int32([5, 2, 0])
    weight = np.full((301, 96), np.nan, dtype)  # only the chosen rows may be used
    weight[[300, 0, 17, 5, 8, 299]] = RNG.normal(size=(6, 96))
    products = np.einsum("be,bre->br", np.float64(X), np.float64(weight)[ids])
    return (X, weight, ids, counts), np.where(np.arange(5) < counts[:, None], products, 0)


CASES = {
    "int8": ("sketch_product", *sketch(8)),
    "int4": ("sketch_product", *sketch(4)),
    "float32 rows": ("chosen_rows", *rows(np.float32)),
    "bfloat16 rows": ("chosen_rows", *rows(jnp.bfloat16)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["reference", *KERNELS])
def test_values(name, case):
    operation, operands, expected = CASES[case]
    function = getattr(KERNELS.get(name, reference), operation)
    function = functools.partial(function, interpret=jax.default_backend() != name) if name in KERNELS else function
    np.testing.assert_allclose(jax.jit(function)(*operands), expected, atol=1e-3)


@pytest.mark.parametrize("case", ["int4", "bfloat16 rows"])
@pytest.mark.parametrize("name", KERNELS)
def test_memory(name, case, capfd):
    operation, operands, expected = CASES[case]
    run = functools.partial(getattr(KERNELS[name], operation), *map(jnp.asarray, operands))
    np.testing.assert_allclose(memory_checked(run, capfd), expected, atol=1e-3)


def test_the_tpu_takes_more_ids_than_its_scalar_memory_holds(monkeypatch):
    monkeypatch.setattr(tpu, "_SCALAR_IDS", 10)
    _, operands, expected = CASES["float32 rows"]
    np.testing.assert_allclose(tpu.chosen_rows(*map(jnp.asarray, operands), interpret=True), expected, atol=1e-3)


@pytest.mark.parametrize(
    "vocab, width, dtype", [(128_256, 4096, "bfloat16"), (49_152, 576, "float32"), (50_257, 768, "float32")]
)
@pytest.mark.parametrize("name", LOWERABLE)
def test_lowers(name, vocab, width, dtype):
    array, kernels = jax.ShapeDtypeStruct, KERNELS[name]
    x, scales = array((2, width), dtype), array((vocab,), "float32")
    for codes in (array((vocab, width), "int8"), array((vocab, width // 2), "uint8")):
        assert PLATFORMS[name][1] in lowered(kernels.sketch_product, name, x, codes, scales)
    chosen = array((vocab, width), dtype), array((2, 768), "int32"), array((2,), "int32")
    assert PLATFORMS[name][1] in lowered(kernels.chosen_rows, name, x, *chosen)
