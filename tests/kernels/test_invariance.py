"""The accelerators' kernels give a token the same bits in every pass, as far as their interpreters can show it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import INTERPRETS_MOSAIC

from pallas_kernels import mosaic, samples
from pallas_kernels.attention import Inputs, Store, softmax
from pallas_kernels.attention import tpu as tpu_attention
from pallas_kernels.linear import mosaic as mosaic_linear
from pallas_kernels.linear import tpu as tpu_linear
from pdecode.devices import Device
from pdecode.ops import Backend, ForwardContext, attention, totals
from pdecode.ops.attention import Scoring

NAMES = pytest.mark.parametrize("name", ["tpu", pytest.param("mosaic", marks=INTERPRETS_MOSAIC)])
PAGE, LENGTH, LAST = 32, 131, 6  # The last tokens of the text cross the edge of a block.


def sixteen_at_a_time(total, left, right):
    """Stands in for a matrix unit, whose order of summing depends only on the column. bfloat16 products are exact."""
    for start in range(0, left.shape[1], 16):
        terms = left[:, None, start : start + 16].astype("float32") * right[None, :, start : start + 16]
        while (half := terms.shape[2] // 2) > 0:
            terms = terms[..., :half] + terms[..., half:]
        total += terms[..., 0]
    return total


@pytest.fixture
def matrix_unit(monkeypatch):
    """The interpreters take the host's products, whose order may depend on the shape and on the row."""

    def multiply_add(total, left, right, chip, transposed=False):
        return sixteen_at_a_time(total, left[...], right[...] if transposed else right[...].T)

    monkeypatch.setattr(mosaic, "multiply_add", multiply_add)
    monkeypatch.setattr(jnp, "dot", lambda left, right, **_: sixteen_at_a_time(0, left, right.T))
    for module in (tpu_linear, softmax):
        monkeypatch.setattr(module, "dot_transposed", functools.partial(sixteen_at_a_time, 0))


def attended(name, inputs, scoring):
    context = ForwardContext(inputs.queries.dtype.name, Backend(f"{name}-interpret", Device.default()), None)
    return jax.jit(lambda x: attention.attend(context, x, None, attention.plan(context, x, scoring), scoring))(inputs)


def text_after(cached, tokens, mask):
    """The inputs of a pass over some tokens of one text, of which so many are cached. Token -1 is a wrong one."""
    rng = np.random.default_rng(0)
    queries, keys, values = (rng.standard_normal((160, heads, 128), np.float32) for heads in (2, 1, 1))
    stored = [x.reshape(1, -1, PAGE, 1, 128).swapaxes(2, 3) for x in (keys, values)]
    store = Store(*stored, np.int32([[range(5)]]), np.int32([[cached]])) if cached else None
    new = [x[None, tokens] for x in (queries / 8, keys, values)]
    return jax.tree.map(jnp.asarray, Inputs(*new, mask[None], np.int32([cached + mask.sum(1) - 1]), np.int32(0), store))


@NAMES
def test_a_query_gets_the_same_bits_alone_in_a_tree_in_a_chunk_and_without_a_cache(name, matrix_unit, monkeypatch):
    monkeypatch.setattr(tpu_attention, "_TILE_QUERIES", 16)  # The host's sums have an order for each shape.

    def chain(first, end, aligned):
        inputs = text_after(first, np.arange(first, end), np.tri(end - first, dtype=bool))
        return attended(name, inputs, Scoring(100, aligned=aligned))[0, -LAST:]

    def tree(aligned):
        """Each token has a wrong sibling, and children stand before their parents."""
        true = np.arange(2 * LAST) % 2 == 1
        mask = (np.tri(2 * LAST, dtype=bool) & true | np.eye(2 * LAST, dtype=bool))[::-1, ::-1]
        tokens = np.where(true, LENGTH - LAST + np.arange(2 * LAST) // 2, -1)[::-1]
        return attended(name, text_after(LENGTH - LAST, tokens, mask), Scoring(100, aligned=aligned))[0, ::-1][true]

    alone = np.concatenate([chain(at, at + 1, "trees") for at in range(LENGTH - LAST, LENGTH)])
    for other in (tree("trees"), chain(77, LENGTH, "chains"), chain(0, LENGTH, "chains")):
        np.testing.assert_array_equal(other, alone)
    assert (tree(None) != alone).any()


@NAMES
def test_a_row_of_a_product_gets_the_same_bits_among_any_others(name, matrix_unit):
    kernel = {"tpu": tpu_linear.product, "mosaic": functools.partial(mosaic_linear.product, chip=mosaic.IMAGINED)}[name]
    run = jax.jit(lambda x, stack: kernel(x, [stack], splits=2, interpret=True)[0])
    x = samples.inputs(141, 384, "bfloat16")
    stack = jax.tree.map(lambda y: y[None], samples.matrix(0, 64, 384, **samples.FORMATS["AWQ"]))
    np.testing.assert_array_equal(run(x[-1:], stack), run(x, stack)[:, -1:])


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_totals_are_right_and_do_not_depend_on_the_other_rows(kernels):
    backend, rng = Backend(kernels, Device.default(), invariant=True), np.random.default_rng(0)
    x = np.float32(rng.normal(size=(6, 5003)) * [[1], [30], [1e-12], [0], [1], [1]])
    x[4, 7], x[5, 9], wide = np.nan, -np.inf, np.float64(x[:4])
    for total, expected in (
        (totals.row_sum, wide.sum(1)),
        (totals.sum_of_squares, np.square(wide).sum(1)),
        (totals.log_total, np.log(np.exp(wide).sum(1))),
    ):
        run = jax.jit(lambda x, total=total: total(x, backend)[:, 0])
        np.testing.assert_allclose(run(x)[:4], expected, rtol=3e-5)
        np.testing.assert_array_equal(np.concatenate([run(row[None]) for row in x]), run(x))
        assert np.isnan(run(x)[4]) and np.isfinite(run(x)[5]) == (total is totals.log_total)
    gradient = jax.grad(lambda x: totals.log_total(x, backend).sum())(x[:1])
    np.testing.assert_allclose(gradient, np.exp(wide[:1]) / np.exp(wide[:1]).sum(), rtol=1e-4)


def test_integer_sums_do_not_depend_on_the_order():
    backend, rng = Backend("xla", Device.default(), invariant=True), np.random.default_rng(0)
    x = np.float32(rng.normal(size=9001) * 10.0 ** rng.integers(-6, 3, 9001))
    shuffled = np.stack([rng.permutation(x) for _ in range(20)])
    assert len(set(totals.row_sum(shuffled, backend).ravel().tolist())) == 1 < len(set(shuffled.sum(1).tolist()))
