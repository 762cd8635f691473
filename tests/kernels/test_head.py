import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import (
    INTERPRETABLE,
    INTERPRETS_MOSAIC,
    LOWERABLE,
    PLATFORMS,
    blackwell,
    interpreted,
    lowered,
    memory_checked,
)

from pallas_kernels import samples
from pallas_kernels.head import mosaic, reference, tpu, triton

KERNELS = {"tpu": tpu, "triton": triton, "mosaic": mosaic}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 192)).astype(np.float32)


def sketch(bits):
    values = RNG.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (301, 192))
    scales = RNG.random(301).astype(np.float32)
    codes = np.int8(values) if bits == 8 else np.uint8(values[:, 0::2] % 16 + values[:, 1::2] % 16 * 16)
    return (X, codes, scales), np.float64(X) @ values.T * scales


def rows(dtype):
    ids, counts = np.int32([[300, 0, 17, 5, 5], [8, 299, 1, 1, 1], [2, 2, 2, 2, 2]]), np.int32([5, 2, 0])
    weight = np.full((301, 192), np.nan, dtype)  # only the chosen rows may be used
    weight[[300, 0, 17, 5, 8, 299]] = RNG.normal(size=(6, 192))
    products = np.einsum("be,bre->br", np.float64(X), np.float64(weight)[ids])
    return (X, weight, ids, counts), np.where(np.arange(5) < counts[:, None], products, 0)


CASES = {
    "int8": ("sketch_product", *sketch(8)),
    "int4": ("sketch_product", *sketch(4)),
    "float32 rows": ("chosen_rows", *rows(np.float32)),
    "bfloat16 rows": ("chosen_rows", *rows(jnp.bfloat16)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["reference", *INTERPRETABLE])
def test_values(name, case, capfd):
    operation, operands, expected = CASES[case]
    function = getattr(KERNELS.get(name, reference), operation)
    result = interpreted(name, function, capfd, *operands) if name in KERNELS else jax.jit(function)(*operands)
    np.testing.assert_allclose(result, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["reference", *INTERPRETABLE[2:]])
def test_bounds(name, capfd):
    """With more rows than a program takes, and more steps than it has stages."""
    x, codes, scales, factors, radii, slack = operands = (
        *samples.sketch(70, 136, 768, 8, "bfloat16"),
        *samples.margins(70, 136),
    )
    offset, first, second, least = np.float64(factors).T[:, :, None]
    centres, errors = np.float64(x) @ np.float64(codes).T * scales + offset, first * radii + second * slack + least
    ours = (
        reference.sketch_bounds(*operands)
        if name == "reference"
        else interpreted(name, mosaic.sketch_bounds, capfd, *operands)
    )
    np.testing.assert_allclose(ours, [centres - errors, centres + errors], atol=1e-4)


@INTERPRETS_MOSAIC
def test_mosaic_on_cards_after_hopper(capfd):
    _, operands, expected = CASES["int4"]
    with blackwell() as chip:
        np.testing.assert_allclose(
            interpreted("mosaic", mosaic.sketch_product, capfd, *operands, chip=chip), expected, atol=1e-3
        )


@pytest.mark.parametrize("case", ["int4", "bfloat16 rows"])
@pytest.mark.parametrize("name", ["tpu", "triton"])
def test_memory(name, case, capfd):
    operation, operands, expected = CASES[case]
    run = functools.partial(getattr(KERNELS[name], operation), *map(jnp.asarray, operands))
    np.testing.assert_allclose(memory_checked(name, run, capfd), expected, atol=1e-3)


def test_the_tpu_takes_more_ids_than_its_scalar_memory_holds(monkeypatch):
    monkeypatch.setattr(tpu, "_SCALAR_IDS", 10)
    _, operands, expected = CASES["float32 rows"]
    np.testing.assert_allclose(tpu.chosen_rows(*map(jnp.asarray, operands), interpret=True), expected, atol=1e-3)


@pytest.mark.parametrize(
    "vocab, width, dtype", [(128_256, 4096, "bfloat16"), (49_152, 576, "float32"), (50_257, 768, "float32")]
)
@pytest.mark.parametrize("name", LOWERABLE)
def test_lowers(name, vocab, width, dtype):
    array, kernels, dtype = jax.ShapeDtypeStruct, KERNELS[name], "bfloat16" if name == "mosaic" else dtype
    x, scales = array((2, width), dtype), array((vocab,), "float32")
    for codes in (array((vocab, width), "int8"), array((vocab, width // 2), "uint8")):
        assert PLATFORMS[name][1] in lowered(kernels.sketch_product, name, x, codes, scales)
    chosen = array((vocab, width), dtype), array((2, 768), "int32"), array((2,), "int32")
    assert PLATFORMS[name][1] in lowered(kernels.chosen_rows, name, x, *chosen)
