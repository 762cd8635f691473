"""One suite for every implementation, with odd sizes, and NaN wherever nothing may look."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import LOWERABLE, PLATFORMS, lowered, memory_checked

from pallas_kernels.attention import Inputs, Store, gpu, reference, tiles, tpu
from pdecode import native

KERNELS = {"tpu": tpu, "gpu": gpu}
CASES = {  # tokens, layout, cache lengths, prefix lengths, window
    "one token": (1, "chain", [0, 131, 256], None, None),
    "tree on a prefix": (13, "tree", [5, 0, 140], [130, 7, 0], None),
    "window over all three": (9, "tree", [3, 200, 0], [150, 20, 4], 11),
    "two tokens": (2, "chain", [0, 131, 256], [1, 64, 0], None),
    "block": (6, "block", [128, 1, 77], None, 40),
    "long chain, no cache": (150, "chain", None, None, 70),
}


def make(tokens, layout, lengths, prefix_lengths, window, dtype=np.float32):
    rng, batch = np.random.default_rng(tokens), 3 if lengths else 1
    queries, keys, values = (rng.normal(size=(batch, tokens, heads, 16)).astype(dtype) for heads in (6, 2, 2))
    mask = np.tile(np.tri(tokens, dtype=bool) | (layout == "block"), (batch, 1, 1))
    for row, node in np.ndindex(batch, tokens) if layout == "tree" else ():
        mask[row, node] = (mask[row, rng.integers(node)] if node else False) | (np.arange(tokens) == node)
    depths = np.tile(np.arange(tokens), (batch, 1)) if layout == "block" else mask.sum(-1) - 1
    if tokens > 1:  # the last token is padding
        mask[:, -1], mask[:, :, -1], keys[:, -1], values[:, -1] = False, False, np.nan, np.nan

    def store(lengths, rows):
        arrays = rng.normal(size=(2, 2, 3, 2, 256, 16)).astype(dtype)
        arrays[:, 0] = np.nan  # the other layer
        for stored in range(3):
            arrays[:, :, stored, :, max([0, *(n for n, r in zip(lengths, rows or range(3)) if r == stored)]) :] = np.nan
        return Store(*arrays, np.int32(lengths), rows and np.int32(rows))

    stores = [store(n, rows) for n, rows in ((prefix_lengths, [1, 0, 1]), (lengths, None)) if n]
    positions = np.int32(depths + sum(s.lengths[:, None] for s in stores))
    return jax.tree.map(jnp.asarray, Inputs(queries, keys, values, mask, positions, np.int32(1), tuple(stores))), window


def expected(inputs, window):
    x = jax.tree.map(lambda a: np.asarray(a, np.float64 if jnp.issubdtype(a.dtype, jnp.floating) else None), inputs)
    result = np.zeros(x.queries.shape)
    for row, token, head in np.ndindex(result.shape[:3]):
        old = [
            np.stack([a[1, row if s.rows is None else s.rows[row], head // 3, : s.lengths[row]] for a in s[:2]])
            for s in x.stores
        ]
        seen = x.mask[row, token]
        keys, values = np.concatenate([*old, np.stack([a[row, seen, head // 3] for a in (x.keys, x.values)])], 1)
        positions = np.concatenate([np.arange(len(keys) - seen.sum()), x.positions[row, seen]])
        near = x.positions[row, token] - positions < (window or np.inf)
        weights = np.exp(keys[near] @ x.queries[row, token, head])
        result[row, token, head] = weights @ values[near] / (weights.sum() or 1)
    return result


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["reference", "native", "tpu", "gpu"])
def test_values(name, case):
    if name == "native" and not native.available():
        pytest.skip(native.status().detail)
    attend = {"reference": reference.attend, "native": native.attention}.get(name)
    attend = attend or functools.partial(KERNELS[name].attend, interpret=jax.default_backend() != name)
    inputs, window = make(*CASES[case])
    np.testing.assert_allclose(jax.jit(lambda x: attend(x, window))(inputs), expected(inputs, window), atol=2e-5)


@pytest.mark.parametrize("name", KERNELS)
def test_bfloat16(name):
    inputs, window = make(*CASES["tree on a prefix"], dtype=jnp.bfloat16)
    result = jax.jit(lambda x: KERNELS[name].attend(x, window, interpret=jax.default_backend() != name))(inputs)
    np.testing.assert_allclose(np.float32(result), expected(inputs, window), atol=0.03)


def test_reference_takes_any_capacity_and_many_new_tokens():
    inputs, _ = make(2, "chain", [0, 131, 200], None, None)
    cut = inputs._replace(stores=(Store(*(x[:, :, :, :200] for x in inputs.stores[0][:2]), inputs.stores[0].lengths),))
    for case in (cut, make(530, "chain", None, None, None)[0]):
        np.testing.assert_allclose(jax.jit(reference.attend)(case), expected(case, None), atol=2e-5)


@pytest.mark.parametrize("name", KERNELS)
def test_memory(name, capfd):
    inputs, window = make(*CASES["window over all three"])
    result = memory_checked(lambda interpret: KERNELS[name].attend(inputs, window, interpret), capfd)
    np.testing.assert_allclose(result, expected(inputs, window), atol=2e-5)


def shapes(tokens, heads, key_heads, dim, dtype, batch=2):
    array = jax.ShapeDtypeStruct
    stored, rows = array((4, batch, key_heads, 4096, dim), dtype), array((batch,), jnp.int32)
    new = [array((batch, tokens, count, dim), dtype) for count in (heads, key_heads, key_heads)]
    layout = array((batch, tokens, tokens), bool), array((batch, tokens), jnp.int32), array((), jnp.int32)
    return Inputs(*new, *layout, (Store(stored, stored, rows, rows), Store(stored, stored, rows)))


@pytest.mark.parametrize("tokens", [1, 30, 512])
@pytest.mark.parametrize("model", [(32, 8, 128, jnp.bfloat16), (9, 3, 64, jnp.float32)], ids=["llama-8b", "smollm2"])
@pytest.mark.parametrize("name", LOWERABLE)
def test_lowers_and_fits_on_chip(name, model, tokens):
    inputs = shapes(tokens, *model)
    assert PLATFORMS[name][1] in lowered(lambda x: KERNELS[name].attend(x, 1024), name, inputs)
    sizes, (*_, dim, dtype) = KERNELS[name].block_sizes(inputs), model
    height, item = max(sizes.group * sizes.tokens, 16), jnp.dtype(dtype).itemsize
    if name == "gpu":  # shared memory: the queries, two stages of keys and values, and the weights
        assert item * (height * dim + 4 * sizes.stored * dim + height * sizes.stored) <= 99 * 1024
    else:  # vector memory, in lanes of 128: double-buffered blocks, scratch, and four score-sized temporaries
        blocks = 2 * 128 * (item * (2 * height + 2 * sizes.new + 4 * sizes.stored) + 4 * (height + sizes.tokens))
        assert blocks + 4 * height * (3 * 128 + 4 * sizes.stored) <= 16 * 2**20


def test_gpu_splits_keys_only_at_decode_widths():
    assert gpu.key_splits(shapes(1, 32, 8, 128, jnp.bfloat16, batch=1)) == 16
    assert gpu.key_splits(shapes(1, 32, 8, 128, jnp.bfloat16, batch=3)) == 8
    assert gpu.key_splits(shapes(512, 32, 8, 128, jnp.bfloat16, batch=1)) == 1


def test_blocks_that_nothing_sees_are_skipped():
    cut = tiles.cut(*make(*CASES["window over all three"]), tiles.Sizes(3, 16, 16, 64))
    assert cut.spans[1, 0, :, tiles.FIRST :].tolist() == [[1, 1], [2, 4]]  # none of the prefix; slots 190 to 199
    cut = tiles.cut(*make(*CASES["long chain, no cache"]), tiles.Sizes(3, 32, 32, 64))
    assert cut.seen[0].tolist() == [[int(0 <= tile - block <= 3) for block in range(5)] for tile in range(5)]
