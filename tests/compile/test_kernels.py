"""The kernels by themselves, at other shapes than Qwen3-8B's and for other cards. Nothing here is run or timed."""

import functools
import os
from unittest import mock

import jax
import ptxas
import pytest
from h100 import compile_for, mesh_of
from hlo import Program
from jax.experimental.mosaic.gpu import utils
from weight_formats import outline

from pallas_kernels.attention import Inputs, Store, cudnn, mosaic, triton
from pallas_kernels.fp8 import FP8
from pallas_kernels.head import mosaic as mosaic_head
from pallas_kernels.head import triton as triton_head
from pallas_kernels.linear import Gating
from pallas_kernels.linear import mosaic as mosaic_linear
from pallas_kernels.linear import triton as triton_linear
from pallas_kernels.mosaic import H100
from pallas_kernels.norms import mosaic as mosaic_norms
from pallas_kernels.samples import FORMATS
from pdecode.devices import Device
from pdecode.ops import Backend, trial
from pdecode.ops.attention import ATTENTION, Scoring

array = jax.ShapeDtypeStruct
B200 = Backend("mosaic", Device.named("b200")).chip


def compiled(kernel, *shapes, chip=H100, card=None):
    """The program's text, and Mosaic's kernels in it."""
    mesh = mesh_of(1, 1, card or ("h100" if chip is H100 else "b200"))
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


def with_fp8_cache(inputs):
    stored = array(inputs.store.keys.shape, FP8)
    return inputs._replace(store=inputs.store._replace(keys=stored, values=stored))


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


def test_mosaics_attention_over_an_fp8_cache():
    def each(inputs, chip):
        return [mosaic.attend(x, chip=chip) for x in inputs]

    assert_clean(
        each, [with_fp8_cache(attention(*sizes)) for sizes in ((1, 9, 3, 64), (32, 32, 8, 128), (3, 8, 4, 256))]
    )


def test_what_mosaics_attention_is_tried_on():
    """A trial's loop must hold the kernel itself, once for each copy of the operands, and copy none of them."""
    backend, inputs = Backend("mosaic", Device.named("h100")), attention(128, 32, 8, 128)
    tried = ATTENTION.trial(backend, inputs, Scoring())
    first, *rest = jax.eval_shape(tried.sample)
    text, built = compiled(functools.partial(trial.in_turn, functools.partial(tried.run, backend)), first, [rest] * 2)
    program, cut = Program(text), mosaic.tiling(rest[0], None, H100)
    [loop] = [x for x in program.instructions if x.operation == "while"]
    assert (
        sum(
            "block_masked_attention" in x.rest
            for x in program.computations[loop.called("body")[0]]
            if x.operation == "custom-call"
        )
        == 2
    )
    assert not [x for x in program.copies("bf16", rest[0].store.keys.size) if ",64,128]" in x.result]
    assert not any(each.spilled for each in built)
    assert cut.peers == 8 and rest[0].store.capacity // 64 > cut.splits * cut.stages  # so stages are filled again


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


def products(forms, kernel, sizes):
    """A function that runs a linear kernel in each of the formats, and its operands.

    The `sizes` are the rows, the width, and whether it is for gated experts.
    """

    def each(given, **chip):
        return [
            kernel(*x, Gating(1.7, 0, 7, 1) if x[2] is not None else None, 1 if x[2] is not None else 4, **chip)
            for x in given
        ]

    def operands(form, rows, width, gated):
        stacks = [outline(form, 8 if gated else 1, 2880, width)] * (1 + gated)
        return array((rows, width), "bfloat16"), stacks, array((9,), "int32") if gated else None

    return each, [
        operands(form, *size) for form in forms for size in sizes if size[1] % FORMATS[form].get("group", 1) == 0
    ]


@pytest.mark.parametrize("chip", [H100, B200], ids=["H100", "B200"])
def test_mosaics_products_in_every_format(chip):
    """The widest tiles take the most registers. Narrower ones are in the whole decodes."""
    forms = FORMATS if chip is H100 else ["bfloat16", "block fp8", "AWQ", "MXFP4"]
    sizes = (250, 4096, False), (9 * 64, 4096, True), *[(9 * 16, 2880, True)] * (chip is H100)
    assert_clean(*products(forms, mosaic_linear.product, sizes), chip=chip)


def test_mosaics_products_of_fp8_activations():
    def each(x, stacks, chip):
        return [mosaic_linear.product(x, [stack], chip=chip) for stack in stacks]

    assert_clean(each, array((128, 4096), FP8), [outline(form, 1, 4096, 4096) for form in ("fp8", "block fp8")])


@pytest.mark.parametrize(
    "chip, widths, sizes",
    [
        pytest.param(H100, (2880, 12288), ((64, 8), (128, 16)), id="H100"),
        pytest.param(B200, (2880,), ((256, 2),), id="B200"),
    ],
)
def test_mosaics_norms_at_large_sizes(chip, widths, sizes):
    def each(streams, heads, chip):
        numbers = {"query_scale": 0.1, "eps": 1e-6, "offset": 1.0, "dtype": "bfloat16"}
        added = [mosaic_norms.add_and_norm(*x, 1e-6, 1.0, "bfloat16") for x in streams]
        return added, [mosaic_norms.prepare_heads(*x, head_dim=len(x[1][0]), **numbers) for x in heads]

    def floats(*shapes):
        return [array(shape, "float32") for shape in shapes]

    assert all(map(mosaic_norms.supports_width, widths)) and all(mosaic_norms.supports_heads(*x) for x in sizes)
    streams = [floats((3, width), (4, 3, width), (width,)) for width in widths]
    heads = [
        (floats(*[(2, 1, 3, n * d) for n in (g, 1, 1)]), floats((d,), (d,)), floats(*[(1, 3, d // 2)] * 2, (1, 3)))
        for d, g in sizes
    ]
    assert_clean(each, streams, heads, chip=chip)


def test_tritons_products_and_an_fp8_cache_on_an_a100():
    each, given = products(FORMATS, triton_linear.product, [(32, 4096, False), (9 * 16, 2880, True)])
    text, _ = compiled(
        lambda x, y: (each(x), triton.attend(y)), given, with_fp8_cache(attention(1, 8, 2, 128)), card="a100"
    )
    assert text.count('custom_call_target="__gpu$xla.gpu.triton"') == len(given) + 2
