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
PAGE, COLUMNS = 32, 9
CASES = {  # tokens, layout, each run's length, the pages that all texts begin with, window
    "one token": (1, "chain", [[0], [131], [288]], 0, None),
    "one token on shared pages, in a window": (1, "chain", [[128], [131], [288], [100], [40]], 4, 90),
    "tree on shared pages": (13, "tree", [[135], [7], [270]], 4, None),
    "window over shared pages": (9, "tree", [[153], [200], [4]], 4, 11),
    "rows that share all but a little": (2, "chain", [[128], [131], [256], [100], [129]], 4, None),
    "block": (6, "block", [[128], [1], [77]], 0, 40),
    "packed prompts": (32, "chain", [[70, 70, 0, 200], [5, 96, 97, 97]], 2, 80),
    "long chain, no cache": (150, "chain", None, 0, 70),
}


def make_store(rng, lengths, shared, dtype, dim):
    """Pages lie in any order. Runs of one row with the same length are one text."""
    arrays = np.full((2, 2, 64, 2, PAGE, dim), np.nan, dtype)
    table, free = np.full((*lengths.shape, COLUMNS), -1, np.int32), iter(rng.permutation(64))
    pages = {}
    for (row, run), length in np.ndenumerate(lengths):
        for column, start in enumerate(range(0, length, PAGE)):
            key = column if column < shared and start + PAGE <= length else (row, length, column)
            table[row, run, column] = page = pages[key] = pages[key] if key in pages else next(free)
            filled = arrays[:, 1, page, :, : length - start]
            filled[:] = rng.normal(size=filled.shape)
    return Store(*arrays, table, lengths)


def make(tokens, layout, lengths, shared, window, dtype=np.float32, dim=16):
    rng, batch = np.random.default_rng(tokens), len(lengths or [0])
    queries, keys, values = (rng.normal(size=(batch, tokens, heads, dim)).astype(dtype) for heads in (6, 2, 2))
    store = lengths and make_store(rng, np.int32(lengths), shared, dtype, dim)
    starts = np.repeat(lengths, tokens // len(lengths[0]), 1) if lengths else np.zeros((1, tokens), int)
    mask = (np.tri(tokens, dtype=bool) | (layout == "block")) & (starts[:, :, None] == starts[:, None])
    for row, node in np.ndindex(batch, tokens) if layout == "tree" else ():
        mask[row, node] = (mask[row, rng.integers(node)] if node else False) | (np.arange(tokens) == node)
    positions = np.int32(starts + (np.arange(tokens) if layout == "block" else mask.sum(-1) - 1))
    if tokens > 1:  # the last token is padding
        mask[:, -1], mask[:, :, -1], keys[:, -1], values[:, -1] = False, False, np.nan, np.nan
    return jax.tree.map(jnp.asarray, Inputs(queries, keys, values, mask, positions, np.int32(1), store)), window


def assert_right(result, inputs, window, tolerance=2e-5):
    x = jax.tree.map(lambda a: np.asarray(a, np.float64 if jnp.issubdtype(a.dtype, jnp.floating) else None), inputs)
    real, expected = x.mask.any(2), np.zeros(x.queries.shape)
    for row, token, head in np.ndindex(expected.shape[:3]):
        seen, run = x.mask[row, token], (row, token * x.runs // real.shape[1])
        pairs = [np.stack([a[row, seen, head // 3] for a in (x.keys, x.values)])]
        if x.store:
            text = np.stack([np.concatenate(a[1, x.store.table[run], head // 3]) for a in x.store[:2]])
            pairs.insert(0, text[:, : x.store.lengths[run]])
        keys, values = np.concatenate(pairs, 1)
        positions = np.concatenate([np.arange(len(keys) - seen.sum()), x.positions[row, seen]])
        near = x.positions[row, token] - positions < (window or np.inf)
        weights = np.exp(keys[near] @ x.queries[row, token, head])
        expected[row, token, head] = weights @ values[near] / (weights.sum() or 1)
    result = np.float32(result)
    assert np.isfinite(result).all() and np.isfinite(expected).all()
    np.testing.assert_allclose(result[real], expected[real], atol=tolerance)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["reference", "native", "tpu", "gpu"])
def test_values(name, case):
    if name == "native" and not native.available():
        pytest.skip(native.status().detail)
    attend = {"reference": reference.attend, "native": native.attention}.get(name)
    attend = attend or functools.partial(KERNELS[name].attend, interpret=jax.default_backend() != name)
    inputs, window = make(*CASES[case])
    assert_right(jax.jit(lambda x: attend(x, window))(inputs), inputs, window)


@pytest.mark.skipif(not native.available(), reason="no CPU kernels")
@pytest.mark.parametrize("dim", [24, 64, 128])
def test_the_cpu_kernels_forms_for_each_head_size(dim):
    for case in CASES.values():
        inputs, window = make(*case, dim=dim)
        inputs = inputs._replace(queries=inputs.queries * 4 / dim**0.5)
        assert_right(native.attention(inputs, window), inputs, window)


@pytest.mark.parametrize("name", KERNELS)
def test_bfloat16(name):
    inputs, window = make(*CASES["tree on shared pages"], dtype=jnp.bfloat16)
    result = jax.jit(lambda x: KERNELS[name].attend(x, window, interpret=jax.default_backend() != name))(inputs)
    assert_right(result, inputs, window, 0.03)


def test_reference_takes_many_new_tokens():
    inputs, _ = make(530, "chain", None, 0, None)
    assert_right(jax.jit(reference.attend)(inputs), inputs, None)


@pytest.mark.parametrize("name", KERNELS)
def test_memory(name, capfd):
    inputs, window = make(*CASES["window over shared pages"])
    result = memory_checked(lambda interpret: KERNELS[name].attend(inputs, window, interpret), capfd)
    assert_right(result, inputs, window)


def shapes(tokens, heads, key_heads, dim, dtype, batch=2, page=64, runs=1):
    array = jax.ShapeDtypeStruct
    stored, pages = array((4, 100, key_heads, page, dim), dtype), array((batch, runs, 4096 // page), jnp.int32)
    new = [array((batch, tokens, count, dim), dtype) for count in (heads, key_heads, key_heads)]
    layout = array((batch, tokens, tokens), bool), array((batch, tokens), jnp.int32), array((), jnp.int32)
    return Inputs(*new, *layout, Store(stored, stored, pages, array((batch, runs), jnp.int32)))


@pytest.mark.parametrize("tokens, runs", [(1, 1), (30, 1), (512, 1), (512, 8)])
@pytest.mark.parametrize("model", [(32, 8, 128, jnp.bfloat16), (9, 3, 64, jnp.float32)], ids=["llama-8b", "smollm2"])
@pytest.mark.parametrize("name", LOWERABLE)
def test_lowers_and_fits_on_chip(name, model, tokens, runs):
    inputs = shapes(tokens, *model, page={"gpu": 64, "tpu": 128}[name], runs=runs)
    assert PLATFORMS[name][1] in lowered(lambda x: KERNELS[name].attend(x, 1024), name, inputs)
    sizes, (*_, dim, dtype) = KERNELS[name].block_sizes(inputs), model
    height, item = max(sizes.group * sizes.tokens, 16), jnp.dtype(dtype).itemsize
    if name == "gpu":  # shared memory: the queries, two stages of keys and values, and the weights
        assert item * (height * dim + 4 * sizes.stored * dim + height * sizes.stored) <= 99 * 1024
    else:  # vector memory, in lanes of 128: double-buffered blocks, scratch, and four score-sized temporaries
        stored = 2 * tpu.PAGES_PER_STEP * sizes.stored
        blocks = 2 * 128 * (item * (2 * height + 2 * sizes.new + stored) + 4 * (height + sizes.tokens))
        assert blocks + 4 * height * (3 * 128 + 4 * sizes.stored) <= 16 * 2**20


def test_gpu_splits_keys_only_at_decode_widths():
    assert gpu.key_splits(shapes(1, 32, 8, 128, jnp.bfloat16, batch=1)) == 16
    assert gpu.key_splits(shapes(1, 32, 8, 128, jnp.bfloat16, batch=3)) == 8
    assert gpu.key_splits(shapes(512, 32, 8, 128, jnp.bfloat16, batch=1)) == 1


def test_blocks_that_nothing_sees_are_skipped():
    cut = tiles.cut(*make(*CASES["window over shared pages"]), tiles.Sizes(3, 16, 16, 32))
    assert cut.spans[1, 0, tiles.FIRST :].tolist() == [5, 7]  # slots 190 to 199
    cut = tiles.cut(*make(*CASES["long chain, no cache"]), tiles.Sizes(3, 32, 32, 64))
    assert cut.seen[0].tolist() == [[int(0 <= tile - block <= 3) for block in range(5)] for tile in range(5)]
