"""One suite for every implementation, with odd sizes, and NaN wherever nothing may look."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from kernel_checks import (
    CLUSTERED,
    INTERPRETABLE,
    INTERPRETS_MOSAIC,
    LOWERABLE,
    PLATFORMS,
    absent,
    blackwell,
    interpreted,
    lowered,
    memory_checked,
)

from pallas_kernels import fp8, samples
from pallas_kernels.attention import Inputs, Store, aligned, cudnn, mosaic, ragged_paged, reference, tiles, tpu, triton
from pallas_kernels.mosaic import H100
from pdecode import native
from pdecode.native import calls

KERNELS = {"tpu": tpu, "triton": triton, "mosaic": mosaic}
PLAIN = {
    "reference": reference.attend,
    "wide": lambda *operands, **options: reference.attend(*operands, **options, wide=True),
    "native": calls.attention,
    "cudnn": lambda *operands: cudnn.attend(*operands, "xla"),  # all but cuDNN itself, which needs a card
}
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
    queries = (queries * 4 / dim**0.5).astype(dtype)
    store = lengths and make_store(rng, np.int32(lengths), shared, dtype, dim)
    starts = np.repeat(lengths, tokens // len(lengths[0]), 1) if lengths else np.zeros((1, tokens), int)
    mask = (np.tri(tokens, dtype=bool) | (layout == "block")) & (starts[:, :, None] == starts[:, None])
    for row, node in np.ndindex(batch, tokens) if layout == "tree" else ():
        mask[row, node] = (mask[row, rng.integers(node)] if node else False) | (np.arange(tokens) == node)
    positions = np.int32(starts + (np.arange(tokens) if layout == "block" else mask.sum(-1) - 1))
    if tokens > 1:  # the last token is padding
        mask[:, -1], mask[:, :, -1], keys[:, -1], values[:, -1] = False, False, np.nan, np.nan
    return jax.tree.map(jnp.asarray, Inputs(queries, keys, values, mask, positions, np.int32(1), store)), window


def assert_right(result, inputs, window, tolerance=2e-5, cap=None, log_totals=None):
    x = jax.tree.map(lambda a: np.asarray(a, np.float64 if jnp.issubdtype(a.dtype, jnp.floating) else None), inputs)
    real, expected = x.mask.any(2), np.zeros(x.queries.shape)
    group, log_totals = x.queries.shape[2] // x.keys.shape[2], jax.device_get(log_totals)
    for row, token, head in np.ndindex(expected.shape[:3]):
        seen, run = x.mask[row, token], (row, token * x.runs // real.shape[1])
        pairs = [np.stack([a[row, seen, head // group] for a in (x.keys, x.values)])]
        if x.store:
            text = np.stack([np.concatenate(a[1, x.store.table[run], head // group]) for a in x.store[:2]])
            pairs.insert(0, text[:, : x.store.lengths[run]])
        keys, values = np.concatenate(pairs, 1)
        positions = np.concatenate([np.arange(len(keys) - seen.sum()), x.positions[row, seen]])
        near = x.positions[row, token] - positions < (window or np.inf)
        scores = keys[near] @ x.queries[row, token, head]
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        if log_totals is not None and real[row, token]:
            assert abs(log_totals[row, token, head] - np.log(weights.sum())) < tolerance
        expected[row, token, head] = weights @ values[near] / (weights.sum() or 1)
    result = np.float32(result)
    assert np.isfinite(result).all() and np.isfinite(expected).all()
    np.testing.assert_allclose(result[real], expected[real], atol=tolerance)


def attended(name, inputs, window, capfd, **options):
    if name == "native" and not native.available():
        pytest.skip(native.status().detail)
    if name in PLAIN:
        return jax.jit(lambda x: PLAIN[name](x, window, **options))(inputs)
    return interpreted(name, KERNELS[name].attend, capfd, inputs, window=window, **options)


def smallest_head(name):
    return 64 if name == "mosaic" else 16


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", [*PLAIN, *INTERPRETABLE])
def test_values(name, case, capfd):
    inputs, window = make(*CASES[case], dim=smallest_head(name))
    assert_right(attended(name, inputs, window, capfd), inputs, window)


@pytest.mark.parametrize("name", ["reference", *INTERPRETABLE])
def test_soft_caps_and_the_log_sum_exp(name, capfd):
    inputs, window = make(*CASES["window over shared pages"], dim=smallest_head(name))
    options = {"chip": CLUSTERED._replace(cores=6)} if name == "mosaic" else {}  # so that there are two splits
    result, log_totals = attended(name, inputs, window, capfd, cap=3.0, with_log_totals=True, **options)
    assert_right(result, inputs, window, cap=3.0, log_totals=log_totals)


@INTERPRETS_MOSAIC
@pytest.mark.parametrize(
    "tokens, lengths, heads, size, page, cores, tiling",
    [
        (1, [[900]], 4, 128, 64, 2, (1, 1, 4)),
        (37, [[450]], 7, 128, 64, 16, (4, 2, 2)),
        (128, [[200]], 5, 64, 128, 1, (4, 3, 1)),
        (64, [[300, 64]], 4, 256, 64, 1, (2, 1, 1)),
    ],
)
def test_mosaics_clusters_splits_and_head_sizes(tokens, lengths, heads, size, page, cores, tiling, capfd):
    inputs, chip = samples.attention(tokens, lengths, heads, 1, size, page, np.float32), CLUSTERED._replace(cores=cores)
    assert mosaic.tiling(inputs, None, chip)[1:4] == tiling  # peers, tiles and splits
    assert_right(attended("mosaic", inputs, None, capfd, chip=chip), inputs, None)


@INTERPRETS_MOSAIC
def test_mosaic_on_cards_after_hopper(capfd):
    inputs = samples.attention(20, [[330]], 4, 1, 128, 64, np.float32)
    with blackwell() as chip:
        assert_right(attended("mosaic", inputs, 290, capfd, chip=chip._replace(cores=1)), inputs, 290)


@pytest.mark.skipif(not native.available(), reason="no CPU kernels")
@pytest.mark.parametrize("dim", [24, 64, 128])
def test_the_cpu_kernels_forms_for_each_head_size(dim):
    for case in CASES.values():
        inputs, window = make(*case, dim=dim)
        assert_right(calls.attention(inputs, window), inputs, window)


@pytest.mark.parametrize("name", ["native", "cudnn", *INTERPRETABLE])
def test_bfloat16(name, capfd):
    inputs, window = make(*CASES["tree on shared pages"], dtype=jnp.bfloat16, dim=smallest_head(name))
    assert_right(attended(name, inputs, window, capfd), inputs, window, 0.03)


@pytest.mark.parametrize("name", ["reference", "native", "cudnn", *INTERPRETABLE])
def test_a_cache_in_fp8(name, capfd):
    inputs, window = make(*CASES["window over shared pages"], dim=smallest_head(name))
    narrow = samples.held_as(inputs, fp8.FP8)
    assert narrow.store.keys.dtype == fp8.FP8
    assert_right(attended(name, narrow, window, capfd), narrow, window)


@pytest.mark.parametrize("name", ["reference", "tpu"])
def test_a_cache_whose_heads_are_padded(name, capfd):
    inputs, window = make(*CASES["tree on shared pages"])
    padded = samples.held_as(inputs, np.float32, 128)
    assert_right(attended(name, padded, window, capfd), inputs, window)


@pytest.mark.parametrize("case", ["one token on shared pages, in a window", "long chain, no cache", "block"])
def test_the_kernel_that_jax_ships_for_tpus(case, monkeypatch):
    """The interpreter cannot run it, so the plain version that comes with it stands in. It is lowered below."""
    from jax.experimental.pallas.ops.tpu import ragged_paged_attention as shipped

    calls = []

    def plain(queries, *operands, num_kv_pages_per_block, num_queries_per_block, **options):
        calls.append(operands)
        return shipped.ref_ragged_paged_attention(queries, *operands, **options)

    monkeypatch.setattr(shipped, "ragged_paged_attention", plain)
    inputs, window = make(*CASES[case])
    with jax.disable_jit():
        assert_right(ragged_paged.attend(inputs, window, cap=3.0), inputs, window, cap=3.0)
    assert len(calls) == (case != "block")


def test_the_tpus_steps_follow_the_tokens_in_use(monkeypatch):
    """The cache could hold 32,768 tokens for each text."""
    added, add = [], tpu.Partial.add
    monkeypatch.setattr(
        tpu.Partial, "add", lambda *x, **y: (jax.debug.callback(lambda: added.append(1)), add(*x, **y))[1]
    )
    inputs = samples.attention(1, [[5], [700], [128]], 2, 1, 128, 128, np.float32)
    table = jnp.pad(inputs.store.table, [(0, 0), (0, 0), (0, 256 - inputs.store.table.shape[2])], constant_values=-1)
    inputs = inputs._replace(store=inputs.store._replace(table=table))
    for window, pages in ((None, 1 + 6 + 1), (100, 1 + 2 + 1)):
        added.clear()
        assert_right(tpu.attend(inputs, window, pltpu.InterpretParams()), inputs, window)
        jax.effects_barrier()
        assert len(added) == pages + 3  # and each row's new token
    assert "grid=(3, 1, 1)" in str(jax.make_jaxpr(tpu.attend)(inputs))


@pytest.mark.parametrize("case", ["window over shared pages", "block", "packed prompts"])
@pytest.mark.parametrize("name", ["tpu", pytest.param("mosaic", marks=INTERPRETS_MOSAIC)])
def test_keys_that_are_aligned_to_their_positions(name, case, capfd):
    (inputs, window), block = make(*CASES[case], dim=smallest_head(name)), 64 if name == "mosaic" else PAGE
    moved = jax.jit(lambda x: aligned.aligned(x, aligned.alignment(x, block, case == "packed prompts"), block))(inputs)
    assert_right(attended(name, moved, window, capfd, block=block), inputs, window)


def test_reference_takes_many_new_tokens():
    inputs, _ = make(530, "chain", None, 0, None)
    assert_right(jax.jit(reference.attend)(inputs), inputs, None)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-5), (jnp.bfloat16, 0.03)])
@pytest.mark.parametrize("name, case", [("tpu", "tree on shared pages"), ("triton", "window over shared pages")])
def test_memory(name, case, dtype, tolerance, capfd):
    inputs, window = make(*CASES[case], dtype=dtype)
    result = memory_checked(name, lambda interpret: KERNELS[name].attend(inputs, window, interpret), capfd)
    assert_right(result, inputs, window, tolerance)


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
    model = (*model[:3], jnp.bfloat16) if name == "mosaic" else model
    model = (*model[:2], 128, model[3]) if name == "tpu" else model  # as its cache is padded
    inputs = shapes(tokens, *model, page=128 if name == "tpu" else 64, runs=runs)
    assert PLATFORMS[name][1] in lowered(lambda x: KERNELS[name].attend(x, 1024), name, inputs)
    if name == "mosaic":
        return  # its compiler counts; see tests/compile
    sizes, (*_, dim, dtype) = KERNELS[name].block_sizes(inputs), model
    height, item = max(sizes.group * sizes.tokens, 16), jnp.dtype(dtype).itemsize
    if name == "triton":  # shared memory: the queries, two stages of keys and values, and the weights
        assert item * (height * dim + 4 * sizes.stored * dim + height * sizes.stored) <= 99 * 1024
    else:  # vector memory, in lanes of 128: the rings, tiles held twice, the running sums, and four arrays of scores
        heads = tpu.heads_in_a_step(inputs)
        rings = tpu.STAGES * 128 * (2 * item * heads * (sizes.new + sizes.stored) + 4 * sizes.tokens)
        assert rings + 128 * height * (heads * (4 * item + 4 * 3 + 4 * 4) + 2 * 4) <= 16 * 2**20


def test_the_kernel_that_jax_ships_is_lowered():
    inputs = shapes(512, 32, 8, 64, jnp.bfloat16, page=128)
    text = lowered(lambda x: ragged_paged.attend(x, 1024), "tpu", inputs, mesh=absent("tpu", "TPU v5 lite"))
    assert "ragged_paged_attention_kernel" in text


def test_triton_splits_keys_only_at_decode_widths():
    assert triton.key_splits(shapes(1, 32, 8, 128, jnp.bfloat16, batch=1)) == 16
    assert triton.key_splits(shapes(1, 32, 8, 128, jnp.bfloat16, batch=3)) == 8
    assert triton.key_splits(shapes(512, 32, 8, 128, jnp.bfloat16, batch=1)) == 1


def test_blocks_that_nothing_sees_are_skipped():
    cut = tiles.cut(*make(*CASES["window over shared pages"]), tiles.Sizes(3, 16, 16, 32))
    assert cut.spans[1, 0, tiles.FIRST :].tolist() == [5, 7]  # slots 190 to 199
    cut = tiles.cut(*make(*CASES["long chain, no cache"]), tiles.Sizes(3, 32, 32, 64))
    assert cut.seen[0].tolist() == [[int(0 <= tile - block <= 3) for block in range(5)] for tile in range(5)]


def visits(inputs, window):
    """For each tile and split of Mosaic's grid, the stored and the new blocks that it fetches."""
    cut, spans = mosaic.tiling(inputs, window, H100), np.array(mosaic.plan(inputs, window, H100).spans)
    for first, stored, first_new, blocks in spans.reshape(-1, spans.shape[-1])[:, mosaic.FIRST :]:
        for mine in (np.arange(split, blocks, cut.splits) for split in range(cut.splits)):
            yield list(first + mine[mine < stored]), list(first_new + mine[mine >= stored] - stored)


def causal(tokens, length, key_heads=8):
    inputs = shapes(tokens, 4 * key_heads, key_heads, 128, jnp.bfloat16, batch=1)
    store = inputs.store._replace(table=np.arange(128)[None, None], lengths=np.array([[length]]))
    return inputs._replace(
        mask=np.tri(tokens, dtype=bool)[None], positions=length + np.arange(tokens)[None], store=store
    )


@pytest.mark.parametrize("key_heads", [8, 2], ids=["one card", "a quarter"])
@pytest.mark.parametrize("tokens", [1, 5, 16, 32, 64, 100, 128])
def test_mosaic_reads_each_page_once_and_fills_an_h100(tokens, key_heads):
    inputs = causal(tokens, 4096, key_heads)
    stored, new = zip(*visits(inputs, None))  # of one key head; a cluster's peers share each read
    assert sorted(page for pages in stored for page in pages) == list(range(64))
    working = key_heads * mosaic.tiling(inputs, None, H100).peers * sum(bool(a + b) for a, b in zip(stored, new))
    assert 0.98 * H100.cores <= working <= 2 * H100.cores  # and all are on the card at once


def test_mosaic_skips_blocks_that_nothing_sees():
    stored, new = zip(*visits(causal(512, 4000), 200))
    assert stored[0] == [59, 60, 61, 62] and stored[1] == [61, 62] and not stored[2] + stored[3]
    assert new == ([0, 1], [0, 1, 2, 3], [0, 1, 2, 3, 4, 5], [2, 3, 4, 5, 6, 7])


def test_plain_jax_names_only_pages_in_use():
    store = Store(*np.zeros((2, 1, 99, 1, 4, 1)), np.arange(10, 28).reshape(3, 1, 6), np.array([[9], [8], [0]]))
    assert store.pages_at(np.arange(5))[:, 0].tolist() == [[10, 11, 12, 12, 12], [16, 17, 17, 17, 17], [22] * 5]
