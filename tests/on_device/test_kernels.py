"""This device's kernels against their references, at a large model's sizes. A CPU takes small ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import samples
from pallas_kernels.attention import mosaic, reference
from pallas_kernels.fp8 import FP8
from pallas_kernels.head import reference as head_reference
from pallas_kernels.linear import Gating
from pallas_kernels.samples import FORMATS
from pdecode.devices import Device
from pdecode.ops import Backend, ForwardContext, Linear, Norm, Stream, Weights, attention, moe, sparse_head
from pdecode.ops.attention import Scoring
from pdecode.ops.heads import HEADS, HeadSettings, Rotation
from pdecode.ops.matmul import MATMUL, matmul
from pdecode.ops.residual import ADD_AND_NORM

DEVICE = Device.default()
SMALL = DEVICE.platform == "cpu"
VOCAB, WIDTH, CONTEXT = (301, 96, 256) if SMALL else (50_257, 4096, 2048)
DTYPES = ["float32"] if SMALL else ["float32", "bfloat16"]
TOLERANCES = {"float32": 5e-4, "bfloat16": 3e-2}
RNG = np.random.default_rng(0)


@pytest.fixture(params=[*Backend("auto", DEVICE).candidates, "xla", *["tpu-interpret", "gpu-interpret"] * SMALL])
def backend(request):
    """Named, so that a kernel runs or fails."""
    return Backend(request.param, DEVICE)


def skip_if_lacking(backend, dtype, head_size=128, **scoring):
    if need := attention.needs(head_size, dtype, backend, Scoring(**scoring)).get(backend.asked):
        pytest.skip(f"{backend.asked} needs {need}")


def attend(backend, inputs, scoring, sinks=None):
    context = ForwardContext(inputs.queries.dtype.name, backend, None)
    return attention.attend(context, inputs, sinks, attention.plan(context, inputs, scoring), scoring)


def normal(dtype, *shape, scale=1.0):
    return jnp.asarray(scale * RNG.standard_normal(shape, np.float32), dtype)


def assert_close(ours, theirs, dtype):
    np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=TOLERANCES[dtype], equal_nan=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "tokens, heads, key_heads, size, window, runs",
    [(1, 32, 8, 128, None, 1), (3, 9, 3, 64, None, 1), (32, 32, 8, 128, 100, 1), (200, 14, 2, 64, None, 1)]
    + [(128, 32, 8, 128, None, 1), (512, 32, 8, 128, None, 16), (16, 8, 4, 256, 1024, 1)] * (not SMALL),
)
def test_attention(backend, tokens, heads, key_heads, size, window, runs, dtype):
    skip_if_lacking(backend, dtype, size)
    lengths = np.array([[CONTEXT - 5], [CONTEXT // 2 + 1]]) - 63 * np.arange(runs)
    inputs = samples.attention(tokens, lengths, heads, key_heads, size, DEVICE.page_size, dtype)
    inputs = samples.held_as(inputs, dtype, DEVICE.lanes)

    @jax.jit
    def both(inputs):
        return attend(backend, inputs, Scoring(window)), reference.attend(inputs, window)

    assert_close(*(np.float32(x)[np.any(inputs.mask, 2)] for x in both(inputs)), dtype)


@pytest.mark.skipif(bool(DEVICE.lacks("mosaic")), reason="Mosaic does not run here")
def test_soft_caps_the_log_sum_exp_and_the_sketchs_bounds():
    inputs, options = samples.attention(1, [[4000]], 32, 8, 128, 64, "bfloat16"), {"cap": 3.0, "with_log_totals": True}
    ours = jax.jit(functools.partial(mosaic.attend, chip=Backend("mosaic", DEVICE).chip, **options))(inputs)
    for pair in zip(ours, jax.jit(functools.partial(reference.attend, **options))(inputs)):
        assert_close(*pair, "bfloat16")
    sketch, margins = samples.sketch(3, VOCAB, WIDTH, 8, "bfloat16"), samples.margins(3, VOCAB)
    ours = sparse_head.sketch_bounds(*sketch, margins, Backend("mosaic", DEVICE))
    assert_close(ours, head_reference.sketch_bounds(*sketch, *margins), "float32")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind, columns", [(np.int8, WIDTH), (np.uint8, WIDTH // 2)])
def test_the_sketch_product(backend, kind, columns, dtype):
    skip_if_lacking(backend, dtype)
    codes = jnp.asarray(RNG.integers(0, 256, (VOCAB, columns), np.uint8).view(kind))
    operands = normal(dtype, 3, WIDTH, scale=WIDTH**-0.5), codes, normal("float32", VOCAB, scale=0.01)
    ours = jax.jit(functools.partial(sparse_head.sketch_product, backend=backend))(*operands)
    assert_close(ours, jax.jit(head_reference.sketch_product)(*operands), "float32")


def test_a_soft_cap(backend):
    skip_if_lacking(backend, DTYPES[-1], 64, cap=0.5)
    inputs = samples.attention(3, [[CONTEXT - 5]], 16, 2, 128, DEVICE.page_size, DTYPES[-1])
    ours = jax.jit(lambda inputs: attend(backend, inputs, Scoring(cap=0.5)))(inputs)
    assert_close(ours[:, :2], jax.jit(functools.partial(reference.attend, cap=0.5))(inputs)[:, :2], DTYPES[-1])


def test_sinks(backend):
    skip_if_lacking(backend, DTYPES[-1], 64, sinks=True)
    inputs, sinks = samples.attention(3, [[CONTEXT - 5]], 16, 2, 128, DEVICE.page_size, DTYPES[-1]), np.arange(16.0)
    ours = jax.jit(lambda inputs: attend(backend, inputs, Scoring(sinks=True), sinks))(inputs)
    plain, log_totals = jax.jit(functools.partial(reference.attend, with_log_totals=True))(inputs)
    assert_close(ours[:, :2], (plain / (1 + np.exp(sinks - log_totals))[..., None])[:, :2], DTYPES[-1])


def assert_passes(operation, backend, *operands, **settings):
    """The trial by which the automatic choice is made compares the kernel with plain JAX."""
    if not operation.choose(backend, None, *operands, **settings):
        pytest.skip("it has no kernel for this")
    trial = operation.trial(backend, *operands, **settings)
    sample, ways = trial.sample(), (backend, Backend("xla", DEVICE))
    results = (jax.tree.leaves(jax.jit(functools.partial(trial.run, way))(*sample)) for way in ways)
    assert trial.fault(*([np.float32(x) for x in own] for own in results)) is None


@pytest.mark.parametrize("rows, gating", [(1, None), (32, Gating())] + [(128, None)] * (not SMALL))
@pytest.mark.parametrize("form", ["AWQ"] if SMALL else FORMATS)
def test_products(backend, form, rows, gating):
    matrices = [samples.matrix(0, 64 if SMALL else 4608, 128 if SMALL else WIDTH, **FORMATS[form], bias=True)] * 2
    assert_passes(MATMUL, backend, samples.inputs(rows, matrices[0].width, DTYPES[-1]), matrices, gating=gating)


@pytest.mark.parametrize("choices", [2, 512][: 2 - SMALL])
@pytest.mark.parametrize("form", ["MXFP4"] if SMALL else ["bfloat16", "int8", "MXFP4"])
def test_experts(backend, form, choices):
    width = 64 if SMALL else 2880
    matrices = [samples.matrix(0, 4 * width, width, **FORMATS[form], bias=True)] * 3
    assert_passes(moe.MOE, backend, DTYPES[-1], choices, matrices, count=4)


@pytest.mark.parametrize("tokens", [1, 128])
def test_norms_and_rotations(backend, tokens):
    def floats(*shape):
        return jax.ShapeDtypeStruct(shape, "float32")

    stream, norm = Stream(floats(1, tokens, 4096), floats(4, 1, tokens, 4096)), Norm(jnp.ones(4096), None, 1e-6)
    assert_passes(ADD_AND_NORM, backend, stream, norm, dtype="bfloat16")
    parts, turn = [floats(2, 1, tokens, n) for n in (4096, 1024, 1024)], [floats(1, tokens, 1, n) for n in (64, 64, 1)]
    norms, settings = [norm.replace(weight=jnp.ones(128))] * 2, HeadSettings(128, 0.1, "bfloat16")
    assert_passes(HEADS, backend, parts, norms, Rotation(*turn), settings=settings)


@pytest.mark.parametrize("tokens", [1, 128][: 2 - SMALL])
def test_an_fp8_cache(backend, tokens):
    skip_if_lacking(backend, DTYPES[-1])
    inputs = samples.attention(tokens, [[300]], 8, 2, 128, DEVICE.page_size, DTYPES[-1])
    inputs = samples.held_as(inputs, FP8)
    assert_passes(attention.ATTENTION, backend, inputs, scoring=Scoring())


@pytest.mark.parametrize("dtype", DTYPES)
def test_chosen_rows(backend, dtype):
    x, weight = normal(dtype, 3, WIDTH, scale=WIDTH**-0.5), normal(dtype, VOCAB, WIDTH)
    ids, counts = jnp.asarray(RNG.integers(0, VOCAB, (3, 128))).at[0, 0].set(VOCAB - 1), jnp.array([128, 5, 0])
    matrix = Linear(weight, ("vocab", "width"))
    ours = jax.jit(functools.partial(sparse_head.exact_logits, backend=backend))(x, matrix, ids, counts)
    assert_close(ours, jax.jit(head_reference.chosen_rows)(x, weight, ids, counts), "float32")


@pytest.mark.parametrize("weights", ["int8", "bfloat16"])
def test_rows_and_products_of_narrow_weights(backend, weights):
    values, ids = RNG.integers(-127, 128, (VOCAB, WIDTH), np.int8), np.array([[VOCAB - 1, 0, 33]])
    matrix, x = Linear(jnp.asarray(values, weights), ("vocab", "width")), normal("float32", 2, WIDTH, scale=1e-4)
    np.testing.assert_array_equal(jax.jit(lambda matrix: matrix.rows(jnp.asarray(ids), backend))(matrix), values[ids])
    [product] = jax.jit(lambda x, weight: matmul(x, [Weights(weight)], None, backend))(x, matrix.weight)
    assert_close(product[:, :300], np.float64(x) @ values[:300].T, "float32")
