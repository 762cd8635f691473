"""Whole decodes at Qwen3-8B's shape, compiled for H100s and held to budgets. Nothing here is run or timed.

Tests that share programs share a group, so that each is compiled by one worker.
"""

import dataclasses
import math
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from h100 import CONFIG, Job, compile_for, compiled, mesh_of
from jax import lax

from pallas_kernels.attention import Inputs, Store, gpu
from pallas_kernels.head import gpu as head_kernels
from pdecode import Lookahead, Recycling, SetBlock, Speculative
from pdecode.models import matrix, pool
from pdecode.sampling import ranking

PER_LAYER, GATHERED = 19, 150_000
WHOLE = {"layers": CONFIG.layers}
PLAIN, FOUR = Job(), Job(cards=4)
# The launches that a job may add to a plain greedy pass on as many cards: when greedy, and at the most.
BUDGETS = {
    "plain": (PLAIN, 0, 120),
    "recycling": (Job(Recycling(32)), 180, 300),
    "lookahead": (Job(Lookahead()), 70, 180),
    "verified blocks": (Job(SetBlock()), 60, 170),
    "certified": (Job(certified=True), 40, 320),
    "recycling, certified": (Job(Recycling(32), certified=True), 210, 480),
    "adaptive recycling, 32 rows": (Job(Recycling(8, adaptive=True), batch=32), 180, 300),
    "int4": (Job(weights="int4"), 10, 130),
    "int8": (Job(weights="int8"), 10, 130),
    "recycling, int8, 8 rows": (Job(Recycling(8), weights="int8", batch=8), 180, 300),
    # For a draft, the first figure is with no round after its first pass, and the second with all.
    "draft model": (Job(Speculative(8), draft="model"), 200, 1400),
    "PARD": (Job(Speculative(16), draft="PARD"), 200, 630),
    "DFlash": (Job(Speculative(32), draft="DFlash"), 270, 970),
    "four cards, plain": (FOUR, 0, 160),
    "four cards, recycling": (Job(Recycling(32), cards=4), 200, 370),
    "four cards, recycling, certified": (Job(Recycling(32), cards=4, certified=True), 230, 580),
    "four cards, lookahead, int8": (Job(Lookahead(), cards=4, weights="int8"), 80, 250),
    "four cards, verified blocks": (Job(SetBlock(), cards=4), 70, 240),
    "four cards, 8 rows over two": (Job(Recycling(8), cards=2, data=2, batch=8), 210, 380),
    "four cards, EAGLE-3": (Job(Speculative(32), cards=4, draft="EAGLE-3"), 250, 1750),
    "four cards, DSpark": (Job(Speculative(16), cards=4, draft="DSpark"), 260, 1450),
}
ONE_CARD, FOUR_CARDS = pytest.mark.xdist_group("one card"), pytest.mark.xdist_group("four cards")
EACH = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=FOUR_CARDS if "four" in name else ONE_CARD) for name in BUDGETS]
)


def within_memory(result):
    return result.temporaries <= result.foreseen["cache"] + result.foreseen["scratch"]


def largest_gather(result):
    return result.program.largest_exchange(("all-gather", "all-to-all", "collective-permute"))


@EACH
def test_launches(name):
    job, greedy, most = BUDGETS[name]
    plain = compiled(FOUR if job.cards > 1 else PLAIN).launches(min)
    assert compiled(job).launches(min) <= plain + greedy and compiled(job).launches(max) <= plain + most


@EACH
def test_temporaries_are_within_what_info_foresees(name):
    assert within_memory(compiled(BUDGETS[name][0]))


@EACH
def test_the_cache_is_not_copied(name):
    assert not compiled(BUDGETS[name][0]).cache_copies()


@FOUR_CARDS
@pytest.mark.parametrize("name", [name for name in BUDGETS if "four" in name])
def test_nothing_the_size_of_the_vocabulary_crosses(name):
    result = compiled(BUDGETS[name][0])
    assert 0 < largest_gather(result) <= GATHERED
    assert result.program.largest_exchange() <= 512 * CONFIG.width  # the hidden states of a chunk of prefill
    assert not result.program.exchanges_with_axis(CONFIG.vocab, CONFIG.vocab // BUDGETS[name][0].cards)


@ONE_CARD
def test_the_whole_model():
    plain, recycling = compiled(Job(**WHOLE)), compiled(Job(Recycling(32), **WHOLE))
    print(f"plain: {plain.launches(min)}; recycling: {recycling.launches(min)}, at most {recycling.launches(max)}")
    assert plain.launches(min) <= PER_LAYER * CONFIG.layers
    assert recycling.launches(min) <= plain.launches(min) + 250 and recycling.launches(max) <= plain.launches(min) + 400
    assert within_memory(plain) and within_memory(recycling)


def faulty(job, *patch):
    jax.clear_caches()
    try:
        with mock.patch.object(*patch):
            return compiled.__wrapped__(job)
    finally:
        jax.clear_caches()


@FOUR_CARDS
def test_the_serial_forms_would_fail():
    program = compiled(Job(Recycling(32), wide=False))
    growth = program.program.loop("propose/vmap()")
    assert program.launches(min) == math.inf and program.program.launches(growth, min) > 400


@ONE_CARD
def test_a_merge_by_xla_would_fail():
    def by_reductions(results, log_totals, dtype, _):
        return (jax.nn.softmax(log_totals, 0) * results).sum(0).astype(dtype)

    assert faulty(Job(**WHOLE), gpu, "_average", by_reductions).launches(min) > PER_LAYER * CONFIG.layers


@FOUR_CARDS
def test_a_search_of_the_whole_vocabulary_would_fail():
    result = faulty(Job(Recycling(32), cards=4), ranking, "shards_of", lambda _: 1)
    assert largest_gather(result) > GATHERED
    assert result.program.exchanges_with_axis(CONFIG.vocab)


@ONE_CARD
def test_a_write_that_is_not_in_place_would_fail():
    write = pool._write

    def with_the_old_cache_read_afterwards(stored, new, *places):
        written, stored = lax.optimization_barrier((write(stored, new, *places), stored))
        return write(written, new + stored[:, :1, :, :1].swapaxes(2, 3), *places)

    assert faulty(PLAIN, pool, "_write", with_the_old_cache_read_afterwards).cache_copies()


@FOUR_CARDS
def test_widened_weights_would_fail():
    def widening(x, weight):
        return x.astype(jnp.float32) @ lax.optimization_barrier(weight.astype(jnp.float32)).T

    assert not within_memory(faulty(dataclasses.replace(PLAIN, weights="int8"), matrix, "dot_transposed", widening))


def compiles(kernel, *shapes):
    mesh = mesh_of(1, 1)
    on_card = jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P())), shapes)
    return "triton" in compile_for(mesh, kernel, *on_card).as_text()


@FOUR_CARDS
@pytest.mark.parametrize("tokens", [1, 3, 512])
@pytest.mark.parametrize(
    "heads, key_heads, size, dtype", [(9, 3, 64, "float32"), (12, 12, 64, "bfloat16"), (4, 1, 256, "bfloat16")]
)
def test_attention_compiles_at_other_models_shapes(tokens, heads, key_heads, size, dtype):
    array = jax.ShapeDtypeStruct
    stored, runs = array((2, 32, key_heads, 64, size), dtype), max(tokens // 32, 1)
    new = [array((2, tokens, count, size), dtype) for count in (heads, key_heads, key_heads)]
    layout = array((2, tokens, tokens), bool), array((2, tokens), "int32"), array((), "int32")
    inputs = Inputs(*new, *layout, Store(stored, stored, array((2, runs, 16), "int32"), array((2, runs), "int32")))
    assert compiles(lambda inputs: gpu.attend(inputs, 100), inputs)


@FOUR_CARDS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_head_compiles_at_an_odd_vocabulary(dtype):
    array = jax.ShapeDtypeStruct
    x, ids = array((2, 768), dtype), (array((2, 896), "int32"), array((2,), "int32"))
    for codes in (array((50_257, 768), "int8"), array((50_257, 384), "uint8")):
        assert compiles(head_kernels.sketch_product, x, codes, array((50_257,), "float32"))
    for weights in (dtype, "int8"):
        assert compiles(head_kernels.chosen_rows, x, array((50_257, 768), weights), *ids)
