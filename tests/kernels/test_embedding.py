import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import PLATFORMS, lowered, memory_checked

import pdecode
from pallas_kernels.embedding import tpu

WEIGHT = np.random.default_rng(0).integers(-127, 128, (301, 96), np.int8)
IDS = np.int32([[300, 0, 31, 32], [-1, 301, 17, -40]])
EXPECTED = np.where(((IDS >= 0) & (IDS < 301))[..., None], WEIGHT[IDS % 301], 0)


def test_values():
    np.testing.assert_array_equal(jax.jit(functools.partial(tpu.take_rows, interpret=True))(WEIGHT, IDS), EXPECTED)


def test_memory(capfd):
    run = functools.partial(tpu.take_rows, jnp.asarray(WEIGHT), jnp.asarray(IDS))
    np.testing.assert_array_equal(memory_checked("tpu", run, capfd), EXPECTED)


def test_lowers():
    shapes = jax.ShapeDtypeStruct((151_936, 4096), "int8"), jax.ShapeDtypeStruct((1, 1), "int32")
    assert PLATFORMS["tpu"][1] in lowered(tpu.take_rows, "tpu", *shapes)


@pytest.mark.full
def test_an_int8_model_gives_the_same_tokens_through_it(folder):
    ours, plain = (
        pdecode.generate(
            pdecode.load(folder, weights="int8", **how), [5, 200], method=pdecode.Jacobi(1), max_new_tokens=8
        )
        for how in ({"kernels": "tpu-interpret", "mesh": "model=2"}, {"kernels": "xla"})
    )
    assert ours.tokens == plain.tokens
