"""The launches of a layer and the bytes that a pass moves, in every weight format. Nothing here is run or timed."""

import dataclasses
import re

import pytest
from h100 import CONFIG, CONTEXT, FOUR_CARDS, ONE_CARD, PER_LAYER, Job, compiled, one_pass, within_memory

from pallas_kernels.samples import FORMATS
from pdecode import Jacobi, Recycling

MORE_FORMATS = pytest.mark.xdist_group("more formats")


@pytest.mark.parametrize(
    "weights, tokens",
    [
        pytest.param(name, tokens, marks=[group, *[pytest.mark.long] * (name == "8-bit GPTQ")])
        for name, group in zip(FORMATS, [ONE_CARD, *[MORE_FORMATS] * 3, ONE_CARD, *[MORE_FORMATS] * 3])
        for tokens in (1, 32)
    ],
)
def test_launches_in_a_layer(weights, tokens):
    """Recycling's programs are compiled for bfloat16 and int4 anyway. The other formats take a cheaper pass."""
    if weights in ("bfloat16", "int4"):
        result = compiled(Job(weights=weights) if tokens == 1 else Job(Recycling(32), weights=weights))
    else:
        result = one_pass(Job(weights=weights), tokens)
    assert result.launches_in_a_layer() <= PER_LAYER and not any(each.spilled for each in result.built)


@ONE_CARD
@pytest.mark.parametrize(
    "job, megabytes",
    [(Job(Recycling(32)), 70), (Job(Recycling(32), weights="int4"), 70), (Job(batch=128), 200)],
    ids=["recycling", "recycling, int4", "128 rows"],
)
def test_bytes_written(job, megabytes):
    written, logits = compiled(job).written(), 4 * job.batch * job.method.pass_width * CONFIG.vocab_size
    print(f"{written / 1e6:.1f} MB")
    assert logits < written <= megabytes * 1e6 and within_memory(compiled(job))


@ONE_CARD
@pytest.mark.parametrize("job", [Job(Recycling(32)), Job(batch=128)], ids=["recycling", "128 rows"])
def test_a_greedy_pass_reads_its_logits_once_and_nothing_sorts_them(job):
    """That serves the best tokens, the check for NaN and the drafts. Picking a few of them out does not count."""
    result, rows = compiled(job), job.batch * job.method.pass_width
    logits, program = ("f32", rows * CONFIG.vocab_size), result.program
    bodies = [program.computations[x.called("calls")[0]] for x in program.readers(result.greedy_pass, logits)]
    uses = [{x.operation for x in program.readers(body, logits)} - {"bitcast"} for body in bodies]
    assert [own for own in uses if not own <= {"gather", "dynamic-slice"}] == [{"reduce"}]
    assert all(n <= 8192 * rows for x in result.program.instructions if x.operation == "sort" for _, n in x.arrays)


@ONE_CARD
@pytest.mark.parametrize("job", [Job(), Job(Recycling(32), weights="int4")], ids=["plain", "recycling, int4"])
def test_invariance_takes_at_most_one_more_launch_in_a_layer_and_no_product_of_xlas(job):
    free, fixed = compiled(job), compiled(dataclasses.replace(job, invariant=True))
    print(f"{fixed.launches_in_a_layer()} launches in a layer; {fixed.written() / 1e6:.1f} MB")
    assert fixed.launches_in_a_layer() <= min(free.launches_in_a_layer() + 1, PER_LAYER)
    assert within_memory(fixed) and not fixed.cache_copies() and not any(each.spilled for each in fixed.built)
    assert "average_splits" not in {each.name for each in fixed.built}
    in_a_layer = 'op_name="[^"]*run_layer[^"]*dot_general'
    products = [[x for x in own.program.instructions if re.search(in_a_layer, x.rest)] for own in (free, fixed)]
    assert products[0] and not products[1]  # The free one leaves its prefill to XLA.


@MORE_FORMATS
def test_an_fp8_cache_and_fp8_activations():
    result = compiled(Job(Jacobi(15), weights="block fp8", fp8_cache=True, fp8_inputs=True))
    assert result.foreseen["cache"] == 3 * 2 * CONTEXT * CONFIG.attention.num_kv_heads * CONFIG.attention.head_dim
    assert within_memory(result) and not result.cache_copies() and not any(each.spilled for each in result.built)
    products = [x for x in result.greedy_pass if "/linear/" in x.rest and "run_layer" in x.rest]
    assert len(products) == 3 * 4 and all("operand_layout_constraints={f8e4m3fn[16," in x.rest for x in products)


@FOUR_CARDS
@pytest.mark.parametrize(
    "card, weights, shape",
    [
        ("t4", "int4", "qwen3-8b"),
        ("a100", "AWQ", "qwen3-8b"),
        pytest.param("t4", "int8", "qwen3-8b", marks=pytest.mark.long),
        pytest.param("t4", "MXFP4", "gpt-oss-20b", marks=pytest.mark.long),
        pytest.param("a100", "bfloat16", "qwen3-8b", marks=pytest.mark.long),
    ],
)
def test_whole_decodes_for_older_cards_never_hold_a_widened_matrix(card, weights, shape):
    result = compiled(Job(Jacobi(15), weights=weights, card=card, shape=shape, layers=2))
    program, cache = result.program, result.pools[0][0]
    fused = {name for x in program.instructions for name in x.called("calls")}
    launches = [x for name, body in program.computations.items() if name not in fused for x in body]
    shapes = {
        y
        for x in launches
        if x.operation in ("fusion", "convert")
        for y in re.findall(r"(?:f32|bf16)\[([\d,]+)", x.result)
    }
    # The keys' and the values' matrices are left out, since a block of a larger one has their shape.
    matrices = ["4096,4096", "12288,4096", "4096,12288", "151936,4096", "32,2880,2880", "92160,2880"]
    assert not shapes & set(matrices) and within_memory(result)
    assert not [x for kind in ("f32", "bf16") for x in program.copies(kind, cache) if ",64,128]" in x.result]
    assert not result.built and any("triton" in x.rest for x in result.greedy_pass) == (card == "a100")


@MORE_FORMATS
@pytest.mark.parametrize("tokens", [1, 32])
def test_gpt_oss_in_mxfp4_reads_only_the_experts_that_were_chosen(tokens):
    """Only the kernel takes the codes and the scales, and `tests/kernels` shows that it reads no other expert."""
    result, weights = one_pass(Job(weights="MXFP4", shape="gpt-oss-20b"), tokens), 32 * 2880 * 2880
    for stack in (("s4", weights), ("u16", weights // 4), ("bf16", weights // 32)):
        readers = result.program.readers(result.greedy_pass, stack)
        assert len(readers) == (0 if stack[0] == "u16" else 3 * 2) and all("/expert_linear/" in x.rest for x in readers)
    assert result.written() < weights // 2 and not any(each.spilled or each.serialised for each in result.built)
