"""The kernels by themselves, at other shapes than Qwen3-8B's and for other cards. Nothing here is run or timed."""

import functools
import os
from unittest import mock

import jax
import ptxas
import pytest
from h100 import compile_for, mesh_of
from jax.experimental.mosaic.gpu import utils

from pallas_kernels import samples
from pallas_kernels.attention import Inputs, Store, cudnn, mosaic, triton
from pallas_kernels.head import mosaic as mosaic_head
from pallas_kernels.head import triton as triton_head
from pallas_kernels.mosaic import H100
from pallas_kernels.ragged import mosaic as mosaic_ragged
from pallas_kernels.ragged import triton as triton_ragged
from pdecode.devices import Device
from pdecode.ops import Backend
from pdecode.ops.attention import SELF_TEST_CASES

array = jax.ShapeDtypeStruct
B200 = Backend("mosaic", Device.named("b200")).chip


def compiled(kernel, *shapes, chip=H100):
    """The program's text, and Mosaic's kernels in it."""
    mesh = mesh_of(1, 1, int(chip.capability))
    on_card = jax.tree.map(lambda x: array(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())), shapes)
    # Mosaic takes every card that is absent for a Hopper.
    with ptxas.watching() as built, mock.patch.object(utils, "_infer_arch", lambda: (int(chip.capability), 0)):
        text = compile_for(mesh, kernel, *on_card).as_text()
    return text, built


def assert_clean(kernel, *shapes, chip=H100, shared=None):
    _, built = compiled(functools.partial(kernel, chip=chip), *shapes, chip=chip)
    assert any(each.target == f"sm_{int(chip.capability)}0a" for each in built)
    for each in built:
        assert not each.spilled and not each.serialised and each.shared <= chip.shared_memory
    assert shared is None or shared - 4096 <= max(each.shared for each in built) <= shared - 2048


def attention(tokens, heads, key_heads, size, dtype="bfloat16", runs=1):
    stored = array((2, 32, key_heads, 64, size), dtype)
    new = [array((2, tokens, count, size), dtype) for count in (heads, key_heads, key_heads)]
    layout = array((2, tokens, tokens), bool), array((2, tokens), "int32"), array((), "int32")
    return Inputs(*new, *layout, Store(stored, stored, array((2, runs, 16), "int32"), array((2, runs), "int32")))


@pytest.mark.parametrize(
    "chip, inputs",
    [
        (H100, attention(3, 9, 3, 64)),
        (H100, attention(100, 28, 4, 128)),
        (H100, attention(512, 8, 4, 256, runs=16)),
        (H100, attention(5, 16, 1, 256)._replace(store=None)),
        (B200, attention(32, 32, 8, 128)),
    ],
    ids=["heads of 64", "groups of 7", "heads of 256, packed", "no cache", "B200"],
)
def test_mosaics_attention(chip, inputs):
    """With a window, a cap and the log-sum-exp. The shared memory is what the choice of splits counts on."""
    kernel = functools.partial(mosaic.attend, window=700, cap=30.0, with_log_totals=True)
    assert_clean(kernel, inputs, chip=chip, shared=mosaic.shared_memory(inputs.keys.shape[3], chip))


def test_what_mosaics_attention_is_first_tried_on():
    def each(inputs, chip):
        return [mosaic.attend(x, window, chip=chip) for x, (_, window) in zip(inputs, SELF_TEST_CASES)]

    inputs = [
        samples.attention(tokens, lengths, 8, 2, 128, 64, "bfloat16")
        for (tokens, _), lengths in SELF_TEST_CASES.items()
    ]
    assert_clean(each, inputs)
    cuts = [mosaic.tiling(x, window, H100) for x, (_, window) in zip(inputs, SELF_TEST_CASES)]
    refills = [x.store.lengths.max() // 64 > cut.splits * cut.stages for x, cut in zip(inputs, cuts)]
    assert {cut.peers for cut, refilled in zip(cuts, refills) if refilled} >= {1, 8}


@pytest.mark.parametrize("chip", [H100, B200], ids=["H100", "B200"])
def test_mosaics_head_at_an_odd_vocabulary(chip):
    def each(x, narrow, packed, weight, scales, factors, ids, counts, chip):
        bounds = mosaic_head.sketch_bounds(x, packed, scales, factors, scales, scales, chip=chip)
        rows = [mosaic_head.chosen_rows(x, matrix, ids, counts, chip=chip) for matrix in (narrow, weight)]
        return mosaic_head.sketch_product(x, narrow, scales, chip=chip), bounds, rows

    matrices = array((50_257, 576), "int8"), array((50_257, 288), "uint8"), array((50_257, 576), "bfloat16")
    others = array((50_257,), "float32"), array((70, 4), "float32"), array((70, 896), "int32"), array((70,), "int32")
    assert_clean(each, array((70, 576), "bfloat16"), *matrices, *others, chip=chip)


@pytest.mark.skipif(
    "MOSAIC_GPU_DUMP_TO" in os.environ, reason="a planted fault does not belong among the caller's dumps"
)
def test_a_spill_would_be_seen():
    with mock.patch.object(mosaic_head, "_TOKENS", 512), pytest.raises(AssertionError, match=r"spilled=[1-9]"):
        shapes = array((64, 64), "bfloat16"), array((1024, 64), "int8"), array((1024,), "float32")
        assert_clean(mosaic_head.sketch_product, *shapes)


def test_cudnn():
    text, _ = compiled(lambda inputs: cudnn.attend(inputs, 100), attention(100, 9, 3, 64))
    assert "__cudnn$fmha" in text


@pytest.mark.parametrize("tokens", [1, 3, 512])
@pytest.mark.parametrize(
    "heads, key_heads, size, dtype", [(9, 3, 64, "float32"), (12, 12, 64, "bfloat16"), (4, 1, 256, "bfloat16")]
)
def test_tritons_attention(tokens, heads, key_heads, size, dtype):
    inputs = attention(tokens, heads, key_heads, size, dtype, max(tokens // 32, 1))
    assert "triton" in compiled(lambda inputs: triton.attend(inputs, 100), inputs)[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tritons_head_at_an_odd_vocabulary(dtype):
    x, ids = array((2, 768), dtype), (array((2, 896), "int32"), array((2,), "int32"))
    for codes in (array((50_257, 768), "int8"), array((50_257, 384), "uint8")):
        assert "triton" in compiled(triton_head.sketch_product, x, codes, array((50_257,), "float32"))[0]
    for weights in (dtype, "int8"):
        assert "triton" in compiled(triton_head.chosen_rows, x, array((50_257, 768), weights), *ids)[0]


@pytest.mark.parametrize("chip", [H100, B200], ids=["H100", "B200"])
def test_ragged_products(chip):
    def each(given, chip):
        kernels = [functools.partial(mosaic_ragged.product, chip=chip), triton_ragged.product]
        return [kernel(*operands) for operands in given for kernel in kernels]

    cases = (16, 2880, "bfloat16"), (64, 768, "bfloat16"), (64, 768, "int8")
    given = [
        (array((9 * tile, 2880), "bfloat16"), array((8, outs, 2880), kind), array((9,), "int32"))
        for tile, outs, kind in cases
    ]
    assert_clean(each, given, chip=chip)
