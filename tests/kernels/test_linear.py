"""The products of linear layers and of experts, in every weight format, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import INTERPRETABLE, INTERPRETS_MOSAIC, LOWERABLE, PLATFORMS, blackwell, lowered, memory_checked
from weight_formats import dense, outline

from pallas_kernels import fp8, samples
from pallas_kernels.linear import Gating, megablox, mosaic, reference, tpu, triton
from pallas_kernels.mosaic import IMAGINED
from pallas_kernels.samples import FORMATS

KERNELS = {"tpu": tpu, "triton": triton, "mosaic": mosaic}
GPT_OSS = Gating(1.702, limit=1.5, offset=1.0)


def stack(seed, form, outs, width, experts=1, bias=True):
    matrix = samples.matrix(seed, experts * outs, width, **FORMATS[form], bias=bias)
    return jax.tree.map(lambda x: x.reshape(experts, outs, *x.shape[1:]), matrix)


def expected(x, stack, expert=0):
    """Weights with groups are rounded to the type of the arithmetic, as in every other library."""
    matrix = jax.tree.map(lambda y: y[expert], stack)
    weight = dense(matrix).astype(x.dtype if matrix.grouped and x.dtype != fp8.FP8 else np.float64)
    return np.float64(x) @ np.float64(weight).T + (0 if matrix.bias is None else np.float64(matrix.bias))


def gated(gate, up):
    gate, up = np.minimum(gate, 1.5), np.clip(up, -1.5, 1.5)
    return gate / (1 + np.exp(-1.702 * gate)) * (up + 1)


def run(name, capfd, *operands, **options):
    options = {"chip": IMAGINED, **options} if name == "mosaic" else options
    kernel = functools.partial(KERNELS[name].product, **options)
    results = memory_checked(name, lambda how: jax.jit(functools.partial(kernel, interpret=how))(*operands), capfd)
    return [np.float64(result).sum(0) for result in results]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", INTERPRETABLE)
def test_two_matrices_in_uneven_splits(name, form, capfd, monkeypatch):
    monkeypatch.setattr(tpu, "COLUMNS", 256)
    x, stacks = samples.inputs(3, 384, "bfloat16"), [stack(0, form, 128, 384), stack(1, form, 64, 384, bias=False)]
    for result, own in zip(run(name, capfd, x, stacks, splits=2), stacks, strict=True):
        np.testing.assert_allclose(result, expected(x, own), atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("form, dtype, width", [("MXFP4", "bfloat16", 704), ("int8", "float32", 128)])
@pytest.mark.parametrize("name", INTERPRETABLE)
def test_gated_experts_read_only_what_was_chosen(name, form, dtype, width, capfd):
    stacks = [stack(seed, form, 64, width, experts=3) for seed in (0, 1)]
    stacks = [x._replace(scale=x.scale.at[1].set(np.nan)) for x in stacks]
    x, experts = samples.inputs(64, width, dtype).at[16:32].set(np.nan), [2, -1, 0, 2]
    [result] = run(name, capfd, x, stacks, jnp.array(experts), gating=GPT_OSS)
    for rows, expert in ((slice(16 * tile, 16 * tile + 16), experts[tile]) for tile in (0, 2, 3)):
        truth = gated(*(expected(x[rows], own, expert) for own in stacks))
        np.testing.assert_allclose(result[rows], truth, atol=1e-4, rtol=jnp.finfo(dtype).eps, equal_nan=False)


@pytest.mark.parametrize("name", INTERPRETABLE)
def test_many_rows_take_several_tiles(name, capfd, monkeypatch):
    monkeypatch.setattr(tpu, "MOST_OUTPUTS", 128)  # whose blocks do not divide the matrix
    x, own = samples.inputs(141, 128, "bfloat16"), stack(0, "AWQ", 192, 128)
    np.testing.assert_allclose(run(name, capfd, x, [own])[0], expected(x, own), atol=1e-4, equal_nan=False)


@INTERPRETS_MOSAIC
@pytest.mark.parametrize("form", ["fp8", "block fp8"])
def test_mosaic_multiplies_fp8_activations_as_they_are(form, capfd):
    x, own = samples.inputs(5, 384, fp8.FP8), stack(0, form, 64, 384)
    np.testing.assert_allclose(run("mosaic", capfd, x, [own])[0], expected(x, own), atol=1e-4, equal_nan=False)


@INTERPRETS_MOSAIC
def test_mosaic_on_blackwell(capfd):
    x, own = samples.inputs(16, 320, "bfloat16"), stack(0, "int4", 64, 320)
    with blackwell() as chip:
        [result] = run("mosaic", capfd, x, [own], chip=chip)
    np.testing.assert_allclose(result, expected(x, own), atol=1e-4, equal_nan=False)


def test_the_kernel_that_jax_ships_for_tpus():
    x, stacks = samples.inputs(64, 192, "bfloat16"), [stack(seed, "bfloat16", 64, 192, experts=3) for seed in (0, 1)]
    experts, kernel = jnp.array([0, 2, 2, -1]), functools.partial(megablox.product, gating=GPT_OSS)
    [[result]] = jax.jit(functools.partial(kernel, interpret=True))(x, stacks, experts)
    for rows, expert in ((slice(16), 0), (slice(16, 48), 2)):
        truth = gated(*(expected(x[rows], own, expert) for own in stacks))
        np.testing.assert_allclose(np.float64(result[rows]), truth, atol=1e-4, rtol=2**-7, equal_nan=False)
    assert "tpu_custom_call" in lowered(kernel, "tpu", x, stacks, experts)


def test_every_fp8_code_is_read_from_its_byte():
    codes = np.arange(256, dtype=np.uint8).view(fp8.FP8)
    np.testing.assert_array_equal(jax.jit(lambda x: fp8.widened(fp8.as_bytes(x)))(codes), np.float32(codes))


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("form", ["int8", "AWQ", "MXFP4", "block fp8"])
def test_plain_jax_widens_a_block_at_a_time(form, rows, monkeypatch):
    monkeypatch.setattr(reference, "_SMALL", 0)
    monkeypatch.setattr(reference, "MOST_WIDENED", 2**15)
    x, own = samples.inputs(rows, 256, "float32"), stack(0, form, 100, 256)
    matrix = jax.tree.map(lambda y: y[0], own)
    result, backwards = jax.jit(lambda x: jax.vjp(lambda x: reference.narrow_product(x, matrix), x))(x)
    np.testing.assert_allclose(result, expected(x, own), atol=1e-4)
    np.testing.assert_allclose(backwards(result)[0], np.float64(result) @ dense(matrix), atol=1e-3)
    kept = [y.size for y in jax.tree.leaves(backwards) if y.dtype == jnp.float32]
    assert rows == 2 or max(kept) < 100 * 256


@pytest.mark.parametrize("form", ["bfloat16", "fp8", "MXFP4"])
@pytest.mark.parametrize("name", LOWERABLE)
def test_lowering_at_gpt_osss_shape(name, form):
    shapes = jax.ShapeDtypeStruct((40 * 16, 2880), "bfloat16"), [outline(form, 32, 2880, 2880)] * 2
    kernel = functools.partial(KERNELS[name].product, gating=GPT_OSS)
    assert PLATFORMS[name][1] in lowered(kernel, name, *shapes, jax.ShapeDtypeStruct((40,), "int32"))


@pytest.mark.parametrize("rows, width, gating", [(1, 4096, GPT_OSS), (2048, 4096, GPT_OSS), (32, 12288, None)])
@pytest.mark.parametrize("form", ["int8", "int4", "AWQ", "block fp8"])
def test_the_tpus_blocks_fit_on_the_chip(form, rows, width, gating):
    x, stacks = jax.ShapeDtypeStruct((rows, width), "bfloat16"), [outline(form, 1, 4096, width)] * (1 + bool(gating))
    assert "tpu_custom_call" in lowered(functools.partial(tpu.product, gating=gating), "tpu", x, stacks)
    tile, block = tpu.block_sizes(x, stacks, None)
    weights = sum(
        block * y.size // 4096 * (y.dtype.itemsize if y is stacks[0].values else 4) for y in jax.tree.leaves(stacks)
    )
    # Every block is held twice. Beside them stand four float32 arrays of the size that is widened at a time.
    assert 2 * (weights + 2 * tile * width + 4 * tile * block) + 4 * 4 * block * tpu.COLUMNS <= 16 * 2**20
