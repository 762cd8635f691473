"""Whole decodes at Qwen3-8B's shape, compiled for H100s and held to budgets. Nothing here is run or timed."""

import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from h100 import CONFIG, CONTEXT, FOUR_CARDS, ONE_CARD, PER_LAYER, Job, compiled, mixed_step, within_memory
from hlo import COLLECTIVES
from jax import lax

from pallas_kernels.attention import mosaic
from pallas_kernels.mosaic import H100
from pdecode import Jacobi, Lookahead, Recycling, SetBlock, Speculative
from pdecode.models.bank import BankSize
from pdecode.models.cache import kv
from pdecode.ops import matmul
from pdecode.sampling import ranking

GATHERED = 150_000
WHOLE = {"layers": CONFIG.num_layers}
PLAIN, FOUR = Job(), Job(cards=4)
# The launches that a job may add to a plain greedy pass on as many cards: when greedy, and at the most.
BUDGETS = {
    "plain": (PLAIN, 0, 120),
    "recycling": (Job(Recycling(32)), 180, 300),
    "lookahead": (Job(Lookahead(5, 4, 5)), 70, 180),
    "verified blocks": (Job(SetBlock()), 180, 300),
    "certified": (Job(certified=True), 40, 320),
    "recycling, certified": (Job(Recycling(32), certified=True), 210, 480),
    "adaptive recycling, 32 rows": (Job(Recycling(8, adaptive=True), batch=32), 180, 300),
    "recycling, Triton": (Job(Recycling(32), kernels="triton"), 180, 300),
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
    "four cards, lookahead, int8": (Job(Lookahead(5, 4, 5), cards=4, weights="int8"), 80, 250),
    "four cards, verified blocks": (Job(SetBlock(), cards=4), 200, 370),
    "four cards, 8 rows over two": (Job(Recycling(8), cards=2, data=2, batch=8), 210, 380),
    "four cards, EAGLE-3": (Job(Speculative(32), cards=4, draft="EAGLE-3"), 250, 1750),
    "four cards, DSpark": (Job(Speculative(16), cards=4, draft="DSpark"), 260, 1450),
}
# Each of these has a near relative among the others, and is left to `make test-long`.
LONG = {
    "lookahead",
    "int8",
    "draft model",
    "four cards, recycling",
    "four cards, 8 rows over two",
    "recycling, certified",
    "adaptive recycling, 32 rows",
    "PARD",
    "four cards, verified blocks",
    "four cards, DSpark",
    "four cards, EAGLE-3",
    "recycling, int8, 8 rows",
}
NAMES = [
    pytest.param(name, marks=[FOUR_CARDS if "four" in name else ONE_CARD, *[pytest.mark.long] * (name in LONG)])
    for name in BUDGETS
]
EACH = pytest.mark.parametrize("name", NAMES)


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


@ONE_CARD
def test_the_logits_of_a_wide_pass_are_foreseen():
    result = compiled(Job(Jacobi(63), batch=16, layers=1))
    assert within_memory(result) and result.foreseen["scratch"] < 1.25 * result.temporaries


@EACH
def test_the_cache_is_not_copied(name):
    assert not compiled(BUDGETS[name][0]).cache_copies()


@EACH
def test_mosaics_kernels_spill_nothing_and_fit_two_to_a_multiprocessor(name):
    job, expected = BUDGETS[name][0], {"block_masked_attention"}
    expected |= {"average_splits"} if job.batch == 1 else set()
    expected |= {"sketch_product", "chosen_rows"} if job.certified else set()
    built = compiled(job).built
    assert job.kernels == "triton" or {each.name for each in built} >= expected
    assert not [
        each for each in built if each.spilled or each.serialised or each.shared > H100.shared_memory / 2 - 1024
    ]


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(Job(kernels="xla"), marks=ONE_CARD),
        pytest.param(Job(Jacobi(15), 4, kernels="xla"), marks=FOUR_CARDS),
    ],
    ids=["plain", "four cards, 16 tokens"],
)
def test_plain_jax(job):
    """What a T4 runs, and an A100 without Triton, with the context full."""
    result = compiled(job)
    in_a_pass = [x for x in result.program.instructions if re.search(r"jit\(_finish\).*/attention/", x.rest)]
    largest = max(n for x in in_a_pass if x.operation == "fusion" for kind, n in x.arrays if kind == "bf16")
    block = largest * job.cards // (CONFIG.attention.num_kv_heads * CONFIG.attention.head_dim)
    assert block == (2048 if job.cards == 1 else CONTEXT)  # tokens of one layer, each key once and not for each head
    program = result.program.assuming(CONTEXT // block)
    launches = program.trip(program.loop("jit(_finish)"), min)
    print(f"{launches} launches")
    assert launches <= 50 + 45 * job.layers and within_memory(result) and not result.cache_copies()


@pytest.mark.parametrize(
    "cards, weights", [pytest.param(1, "int4", marks=ONE_CARD), pytest.param(4, "bfloat16", marks=FOUR_CARDS)]
)
def test_a_token_goes_through_its_own_experts_only(cards, weights):
    """At Qwen3-30B-A3B's shape, where it chooses 8 of 128."""
    result = compiled(Job(cards=cards, weights=weights, shape="qwen3-30b-a3b"))
    largest = 8 * 2048 * (16 if weights == "int4" else 1)  # the chosen ones' results, in a kernel's tiles or not
    in_a_pass = [x for x in result.program.instructions if re.search(r"jit\(_finish\).*/mlp/", x.rest)]
    assert max(n for x in in_a_pass if x.operation in ("fusion", "custom-call") for _, n in x.arrays) == largest
    assert result.launches(min) <= compiled(FOUR if cards > 1 else PLAIN).launches(min) + 8 * 3
    assert within_memory(result) and not result.cache_copies() and result.program.largest_exchange() <= 512 * 2048


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(Job(Jacobi(15), shape="qwen3-30b-a3b"), marks=ONE_CARD),
        pytest.param(Job(cards=4, shape="qwen3-30b-a3b"), marks=FOUR_CARDS),
    ],
    ids=["a tree", "four cards, prefill"],
)
def test_many_tokens_take_ragged_products_and_nothing_computes_every_expert(job):
    result, stack = compiled(job), 128 // job.cards * 768 * 2048
    ragged = [each for each in result.built if each.name == "expert_linear"]
    assert ragged and not [each for each in ragged if each.spilled or each.serialised] and within_memory(result)
    products = [x for x in result.program.instructions if "/mlp/" in x.rest and "dot_general" in x.rest]
    assert products and max(n for x in products for _, n in x.arrays) <= 512 * 2048  # the router's
    assert not result.program.copies("bf16", stack)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(Job(Jacobi(15), batch=4, layers=4, shape="qwen3.5-9b"), marks=ONE_CARD),
        pytest.param(Job(Jacobi(15), cards=4, layers=4, shape="qwen3.5-9b"), marks=[FOUR_CARDS, pytest.mark.long]),
    ],
    ids=["one card", "four cards"],
)
def test_a_tree_goes_through_recurrent_layers_at_once_and_their_states_stay_in_place(job):
    """At Qwen3.5-9B's shape: three Gated DeltaNets and one layer of attention."""
    result, states = compiled(job), 3 * job.batch * 32 * 128 * 128 // job.cards
    assert result.launches(min) <= 280 and within_memory(result) and largest_gather(result) <= GATHERED
    # Some activations are as large, and are told from these by their last axes.
    assert not [x for x in result.program.copies("f32", states) if re.search(r",128,(128|256)\]", x.result)]
    assert not [x for x in result.cache_copies() if ",256]" in x.result]


@pytest.mark.parametrize("name", [each for each, name in zip(NAMES, BUDGETS) if "four" in name])
def test_nothing_the_size_of_the_vocabulary_crosses(name):
    result = compiled(BUDGETS[name][0])
    assert 0 < largest_gather(result) <= GATHERED
    assert result.program.largest_exchange() <= 512 * CONFIG.hidden_size  # the hidden states of a chunk of prefill
    assert not result.program.exchanges_with_axis(CONFIG.vocab_size, CONFIG.vocab_size // BUDGETS[name][0].cards)


@FOUR_CARDS
def test_a_constraint_stays_on_the_cards():
    result = compiled(Job(Recycling(8), cards=4, pattern="[0-9]+ or so"))
    assert within_memory(result) and not result.cache_copies() and largest_gather(result) <= GATHERED
    assert not result.program.exchanges_with_axis(CONFIG.vocab_size, CONFIG.vocab_size // 4)


@FOUR_CARDS
def test_a_tree_over_four_cards_exchanges_tokens_and_the_accepted_path():
    result = compiled(Job(Lookahead(15, 5, 15), tree=4))
    sizes = [n for x in result.program.instructions if x.operation.startswith(COLLECTIVES) for _, n in x.arrays]
    state = 3 * CONFIG.attention.num_kv_heads * CONFIG.attention.head_dim  # one token's keys, or its values
    assert sum(size for size in sizes if size > 120) == 2 * state and sum(sizes) <= 2 * state + 10 * 120
    assert within_memory(result) and not result.cache_copies()


@ONE_CARD
def test_an_adapter_for_each_row_gathers_no_weights():
    """A copy of one layer's LoRAs for each token would take 2.6 GB."""
    plain, adapted = (mixed_step(Job(batch=64, layers=2), 1024, size) for size in (None, BankSize(8, 16)))
    assert adapted.temporaries < plain.temporaries + 0.4e9


@ONE_CARD
def test_an_engines_rows_and_a_chunk_go_through_each_matrix_together():
    result = mixed_step(Job(batch=64, layers=2), 2048)
    in_the_mlp = [
        x for x in result.program.instructions if "/mlp/" in x.rest and x.operation in ("fusion", "custom-call")
    ]
    rows = {
        n // CONFIG.mlp.intermediate_size
        for x in in_the_mlp
        for _, n in x.arrays
        if n % CONFIG.mlp.intermediate_size == 0
    }
    assert 64 + 2048 in rows and not rows & {64, 2048}
    assert result.temporaries <= result.foreseen["scratch"] and not result.cache_copies()
    assert result.built and not [each for each in result.built if each.spilled or each.serialised]


@ONE_CARD
def test_the_whole_model():
    plain, recycling = compiled(Job(**WHOLE)), compiled(Job(Recycling(32), **WHOLE))
    print(f"plain: {plain.launches(min)}; recycling: {recycling.launches(min)}, at most {recycling.launches(max)}")
    assert plain.launches(min) <= PER_LAYER * CONFIG.num_layers
    assert recycling.launches(min) <= plain.launches(min) + 250 and recycling.launches(max) <= plain.launches(min) + 400
    assert within_memory(plain) and within_memory(recycling)


def faulty(job, *patch):
    jax.clear_caches()
    try:
        with mock.patch.object(*patch):
            return compiled.__wrapped__(job)
    finally:
        jax.clear_caches()


@pytest.mark.long
@FOUR_CARDS
def test_the_serial_forms_would_fail():
    program = compiled(Job(Recycling(32), wide=False))
    short_text = program.program.assuming(1)  # which is searched in one block
    growth = max(short_text.launches(loop, min) for loop in short_text.loops("propose/vmap()"))
    assert program.launches(min) == math.inf and growth > 400


@pytest.mark.long
@ONE_CARD
def test_a_merge_by_xla_would_fail():
    def by_reductions(results, log_totals, like, _):
        shares = jax.nn.softmax(log_totals[..., : results.shape[4], None], 0)
        return (shares * results).sum(0).astype(like.dtype).reshape(-1)[: like.size].reshape(like.shape)

    assert faulty(Job(**WHOLE), mosaic, "_average", by_reductions).launches(min) > PER_LAYER * CONFIG.num_layers


@pytest.mark.long
@FOUR_CARDS
def test_a_search_of_the_whole_vocabulary_would_fail():
    result = faulty(Job(Recycling(32), cards=4), ranking, "shards_of", lambda _: 1)
    assert largest_gather(result) > GATHERED
    assert result.program.exchanges_with_axis(CONFIG.vocab_size)


@pytest.mark.long
@ONE_CARD
def test_a_write_that_is_not_in_place_would_fail():
    write = kv._write

    def with_the_old_cache_read_afterwards(stored, new, *places):
        written, stored = lax.optimization_barrier((write(stored, new, *places), stored))
        return write(written, new + stored[:, :1, :, :1].swapaxes(2, 3), *places)

    assert faulty(PLAIN, kv, "_write", with_the_old_cache_read_afterwards).cache_copies()


@pytest.mark.long
@FOUR_CARDS
def test_widened_weights_would_fail():
    def widening(x, weight):
        return x.astype(jnp.float32) @ lax.optimization_barrier(weight.astype(jnp.float32)).T

    assert not within_memory(faulty(Job(weights="int8", kernels="xla"), matmul, "dot_transposed", widening))
