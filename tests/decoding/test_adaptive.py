"""Passes whose width follows the drafts' confidence, and recycling's hints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny

import pdecode
from pdecode.decoding import widths
from pdecode.decoding.drafting.successors import SUCCESSORS

METHOD = pdecode.Recycling(8, adaptive=True)
KERNELS = pytest.mark.parametrize("kernels", ["auto", pytest.param("xla", marks=pytest.mark.full)])


@functools.cache
def costly(folder, kernels, ridge=2.0):
    """Arithmetic outweighs reading its weights from four tokens on."""
    return tiny.on_device(pdecode.load(folder, kernels=kernels), ridge=ridge)


@KERNELS
def test_a_doubtful_pass_is_plain_and_a_sure_one_is_deep(folder, kernels):
    model = costly(folder, kernels).model

    def kept(confidence, rows=1, running=1):
        tree = pdecode.Tree.chain(jnp.ones((rows, 8), jnp.int32))
        tree = tree._replace(confidences=jnp.tile(confidence ** jnp.arange(8.0), (rows, 1)))
        live = jnp.arange(rows) < running
        return int((widths.narrowed(model, tree, live, widths.prices(model, live, 8, 1.4)).tokens[0] >= 0).sum())

    assert kept(0.01) == 1 < kept(0.5) < kept(0.98) == 8
    assert kept(0.8, rows=8, running=8) == 1
    assert kept(0.8, rows=8) > 1  # rows that have ended leave room


def test_a_budget_goes_to_the_likeliest_drafts_of_all_rows(folder):
    model, sure = costly(folder, "xla", 8.0).model, jnp.array([0.05, 0.97, 0.3, 0.05])
    tree = pdecode.Tree.chain(jnp.ones((4, 8), jnp.int32))._replace(confidences=sure[:, None] ** jnp.arange(8.0))
    live = jnp.ones(4, bool)
    kept = np.asarray(widths.narrowed(model, tree, live, widths.prices(model, live, 8, 1.4)).tokens >= 0)
    assert kept.sum() in widths.token_budgets(model, 4, 8)[:-1] and kept[:, 0].all() and kept[1].sum() > kept.sum() / 4
    assert tree.confidences[kept].min() >= tree.confidences[~kept].max()


def test_few_widths_are_compiled_and_none_where_width_is_free(folder):
    assert widths.token_budgets(costly(folder, "xla").model, 1, 8) == (1, 4, 8)
    assert widths.token_budgets(costly(folder, "xla", 100.0).model, 1, 8) == (8,)


@KERNELS
def test_the_tokens_are_the_oracles_at_every_width(folder, kernels):
    """The second call has seen its answer, and so takes wide passes where the first takes narrow ones."""
    lm, prompt = costly(folder, kernels), [int(token) for token in tiny.PROBE[:9]]
    options = {"method": METHOD, "max_new_tokens": 24, "stop_tokens": [], "memory": pdecode.DraftMemory()}
    results = [pdecode.generate(lm, prompt, **options) for _ in range(4)]
    assert [result.tokens for result in results] == [oracle.greedy(prompt, 24)] * 4
    assert results[0].stats.forward_passes > 20 and results[-1].stats.forward_passes < 16


@pytest.mark.full
def test_rows_that_are_packed_into_one_budget_get_the_oracles_tokens(folder):
    lm, prompts = costly(folder, "xla", 20.0), [tiny.words(row, 9) for row in range(4)]
    options = {"method": METHOD, "max_new_tokens": 24, "stop_tokens": [], "memory": pdecode.DraftMemory()}
    for _ in range(3):
        pdecode.generate_batch(lm, [prompts[1]] * 4, **options)
    results = pdecode.generate_batch(lm, prompts, **options)
    assert [result.tokens for result in results] == [oracle.greedy(prompt, 24) for prompt in prompts]
    assert results[1].stats.forward_passes < 12 and results[0].stats.forward_passes > 18


@pytest.mark.full
def test_hints_are_what_the_model_expected_after_a_displaced_draft(lm):
    prompt = [5, 6, 7, 5]
    method, seen = pdecode.Recycling(2), 0
    state = pdecode.init(lm.model, [prompt], [4], method=method, max_new_tokens=8, stop_tokens=[])
    for _ in range(4):
        before, draft = state.state.rows, int(jax.jit(method.propose)(state.state).tokens[0, 1])
        state = pdecode.step(lm.model, state)
        if state.state.rows.lengths[0] == before.lengths[0] + 1:
            expected = np.argsort(-oracle.logits([*before.text[0, : before.lengths[0]], draft])[-1])[:SUCCESSORS]
            hints, seen = state.state.scratch, seen + 1
            assert hints.tokens[0][hints.weights[0] > 0].tolist() == expected.tolist()
    assert seen
