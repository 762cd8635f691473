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
from pallas_kernels.ragged import mosaic, reference, tpu, triton

KERNELS = {"tpu": tpu, "triton": triton, "mosaic": mosaic}


def assert_right(result, x, weight, groups):
    tiles = np.float64(x).reshape(len(groups), -1, x.shape[1])[:-1]
    expected = np.concatenate([tile @ np.float64(weight[group]).T for tile, group in zip(tiles, groups)])
    np.testing.assert_allclose(result[: len(expected)], expected, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("tile, outs, weights", [(16, 192, jnp.float32), (32, 128, jnp.int8)])
@pytest.mark.parametrize("name", ["reference", *INTERPRETABLE])
def test_values(name, tile, outs, weights, capfd):
    given = samples.ragged(tile, outs, 320, weights, jnp.float32)
    result = interpreted(name, KERNELS[name].product, capfd, *given) if name in KERNELS else reference.product(*given)
    assert_right(result, *given)


@INTERPRETS_MOSAIC
def test_mosaic_on_blackwell(capfd):
    given = samples.ragged(16, 64, 320, jnp.bfloat16, jnp.bfloat16)
    with blackwell() as chip:
        assert_right(interpreted("mosaic", mosaic.product, capfd, *given, chip=chip), *given)


def test_the_tpus_stays_in_its_arrays_where_blocks_do_not_divide_them(capfd, monkeypatch):
    monkeypatch.setattr(tpu, "_BLOCK_BYTES", 1)
    given = samples.ragged(16, 160, 64, jnp.float32, jnp.float32)
    assert_right(memory_checked("tpu", lambda how: tpu.product(*given, interpret=how), capfd), *given)


@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", LOWERABLE)
def test_lowering_at_gpt_osss_shape(name, weights):
    shapes = ((40 * 16, 2880), "bfloat16"), ((32, 2880, 2880), weights), ((40,), "int32")
    text = lowered(KERNELS[name].product, name, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert PLATFORMS[name][1] in text
