"""The tree methods against NumPy, and the drafters against their definitions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny
from marks import slow

import pdecode
from pdecode import Sampling, generate, native
from pdecode.decoding.loop import Decoder
from pdecode.decoding.methods import choice
from pdecode.decoding.tree import Tree

PLAIN = pdecode.Autoregressive()


@pytest.mark.parametrize("length", [1, 31, 32, 33, 100])
def test_greedy_tokens_and_logprobs(lm, length):
    prompt = tiny.PROBE.tolist() * 3
    prompt = prompt[:length]
    result = generate(lm, prompt, method=PLAIN, max_new_tokens=12, stop_tokens=[], logprobs=True)
    assert result.tokens == oracle.greedy(prompt, 12)
    truth = np.log(oracle.softmax(oracle.logits(prompt + result.tokens)))[length - 1 : -1]
    np.testing.assert_allclose(result.logprobs, truth[range(12), result.tokens], atol=1e-4)


@pytest.mark.parametrize("repetition, presence", [(1.8, 0.0), (1.0, 3.0), (0.6, -1.0)])
def test_penalties(lm, repetition, presence):
    prompt, sampling = tiny.PROBE.tolist(), Sampling(repetition_penalty=repetition, presence_penalty=presence)
    result = generate(lm, prompt, method=PLAIN, sampling=sampling, max_new_tokens=60, stop_tokens=[])
    assert result.tokens == oracle.greedy(prompt, 60, repetition, presence) != oracle.greedy(prompt, 60)


@pytest.mark.parametrize("family", ["gemma3", *slow("mistral", "gpt2", "nemotron")])
def test_windows_and_positions_under_a_tree(tmp_path, family):
    """Each decoded token is the best by one uncached pass over the whole text, up to the end of the context."""
    lm = pdecode.load(tiny.write(tmp_path, family, tokenizer=False))
    result = generate(
        lm, tiny.PROBE, method=pdecode.Lookahead(3, 4, 2), max_new_tokens=40, stop_tokens=[], logprobs=True
    )
    text = np.array([[*tiny.PROBE, *result.tokens]])
    np.testing.assert_allclose(result.logprobs, pdecode.score(lm.model, text, [text.size])[0, 40:], atol=1e-4)
    assert (len(result.tokens), bool(result.notes)) == ((24, True) if family == "gpt2" else (40, False))
    assert result.finish_reason == "length"


def test_score_and_its_gradient(lm):
    tokens, lengths = np.stack([tiny.PROBE, tiny.PROBE[::-1]]), np.array([40, 9])
    scores = pdecode.score(lm.model, tokens, lengths)
    for row, length in enumerate(lengths):
        truth = np.log(oracle.softmax(oracle.logits(tokens[row, :length])))[range(length - 1), tokens[row, 1:length]]
        np.testing.assert_allclose(scores[row], [0, *truth, *[0] * (40 - length)], atol=1e-4)

    def total(model):
        return pdecode.score(model, tokens, lengths).sum()

    gradient = jax.jit(jax.grad(total))(lm.model)
    ahead, behind = (total(jax.tree.map(lambda w, g, s=s: w + s * g, lm.model, gradient)) for s in (1e-6, -1e-6))
    assert float(ahead - behind) / 2e-6 == pytest.approx(
        sum(float((g**2).sum()) for g in jax.tree.leaves(gradient)), rel=0.02
    )


def test_init_and_step_make_a_loop_and_leave_their_inputs(lm):
    keys = jax.random.split(jax.random.key(0), 2)
    arguments = (lm.model, jnp.array([[5, 6, 7], [8, 9, 0]]), jnp.array([3, 2]), keys)
    options = {"method": pdecode.Recycling(4), "max_new_tokens": 9, "sampling": Sampling(np.array([0.0, 1.0]))}
    options |= {"limits": jnp.array([9, 4]), "memory": pdecode.decode(*arguments, **options).memory}
    decoded, state = pdecode.decode(*arguments, **options), pdecode.init(*arguments, **options)
    while not state.done:
        state = pdecode.step(lm.model, state)
    assert state.result().tokens.tolist() == decoded.tokens.tolist()
    assert decoded.tokens[0].tolist() == oracle.greedy([5, 6, 7], 9) and decoded.lengths.tolist() == [9, 4]


@pytest.mark.parametrize("wide", [False, True])
def test_of_equal_siblings_the_longest_path_wins(lm, wide):
    a, b, c, d, _ = answer = oracle.greedy([5, 6], 5)

    @dataclass(frozen=True)
    class Twins(pdecode.Drafter):
        def propose(self, state):
            return Tree(jnp.array([[a, b, c + 1, b, c, d + 1]]), jnp.array([[0, 0, 1, 0, 3, 4]]))

    result = generate(tiny.on_device(lm, wide=wide), [5, 6], method=Twins(), max_new_tokens=4)
    assert (result.tokens, result.commits) == (answer[:4], [1, 2, 2, 2])


def test_lookahead_layout_and_pool(lm):
    method = pdecode.Lookahead(window=2, ngram=3, guesses=2)
    prompt = [9, 1, 2, 9, 3, 4, 9, 5, 6, 9, 3, 4, 8]
    state = pdecode.init(lm.model, [prompt], [13], method=method, max_new_tokens=4).state
    state = state.replace(rows=state.rows.replace(text=state.rows.text.at[0, 13].set(9)))
    tree = method.propose(state)
    assert tree.parents[0].tolist() == [0, 0, 0, 2, 0, 4, 0, 6]  # two trajectories, then two candidates
    assert (tree.lineage()[0].sum(1) - 1).tolist() == [0, 1, 1, 2, 1, 2, 1, 2]
    assert tree.tokens[0, 4:].tolist() == [3, 4, 5, 6]  # the two most recent distinct continuations of 9


def test_recycling_learns_from_prompt_to_prompt(lm):
    options = {"method": pdecode.Recycling(6), "max_new_tokens": 40, "stop_tokens": [], "memory": pdecode.DraftMemory()}
    first, second = (generate(lm, [5, 6, 7], **options) for _ in range(2))
    assert first.tokens == second.tokens
    assert second.stats.forward_passes <= first.stats.forward_passes / 2
    del options["memory"]
    batch = pdecode.generate_batch(lm, [[5, 6, 7]] * 2, batch_size=1, **options)
    assert [r.stats.forward_passes for r in batch] == [first.stats.forward_passes, second.stats.forward_passes]


@pytest.mark.parametrize("method", [pdecode.Jacobi(3), pdecode.Lookahead(3, 3, 2), pdecode.Recycling(6)], ids=repr)
def test_drafters_save_passes_on_a_loop(lm, method):
    sampling = Sampling(presence_penalty=-50.0)
    tensors = jax.tree.map(jnp.zeros_like, lm.model)  # every logit is equal, so the first token comes for ever
    result = generate(lm.replace(model=tensors), [5, 6], method=method, sampling=sampling, max_new_tokens=30)
    assert result.tokens == [0] * 30 and result.stats.forward_passes <= 14


def test_the_automatic_choice_follows_the_cost_of_a_pass(lm, block_lm, diffusion_lm):
    assert choice.choose_method(diffusion_lm.model, 1) == pdecode.MaskedDiffusion()
    assert choice.choose_method(block_lm.model, 1) == pdecode.SetBlock(verify=True)
    widths = {}
    for ridge, batch in ((1.0, 1), (8.0, 1), (8.0, 16), (120.0, 1), (120.0, 16)):
        model = tiny.on_device(lm, ridge=ridge / 2).model  # its weights have four bytes
        widths[ridge, batch] = getattr(choice.choose_method(model, batch), "width", 1)
    assert widths[1, 1] == widths[8, 16] == 1 < widths[8, 1] < widths[120, 1]
    assert 1 < widths[120, 16] < widths[120, 1]


def test_lookahead_without_arguments_follows_the_cost_of_a_pass(lm, block_lm):
    def sized(ridge, batch, lm=lm):
        return choice.resolved(pdecode.Lookahead(), tiny.on_device(lm, ridge=ridge).model, batch)

    assert sized(4.0, 16) == pdecode.Autoregressive() and sized(4.0, 1).window == sized(500.0, 64).window == 0
    assert sized(500.0, 1) == sized(500.0, 1, block_lm) == pdecode.Recycling(32, adaptive=native.available(), window=10)
    assert choice.resolved(pdecode.Lookahead(ngram=3), lm.model, 1) == pdecode.Lookahead(5, 3, 5)
    result = generate(lm, tiny.PROBE, method=pdecode.Lookahead(), max_new_tokens=12, stop_tokens=[])
    assert result.tokens == oracle.greedy(tiny.PROBE, 12)


def test_a_window_beside_the_tree_runs_jacobi_iteration(lm):
    run = pdecode.init(lm.model, [tiny.PROBE], [len(tiny.PROBE)], method=pdecode.Recycling(2, window=3), stop_tokens=[])
    text, grid = [*tiny.PROBE, run.state.rows.newest().item()], np.array(run.state.scratch.grid[0])
    moved = Decoder(lm.model.located(), run.head, run.method).step(run.state).scratch.grid[0]
    for at, trajectory in enumerate(grid.tolist()):
        favourite = oracle.logits(text + grid[:at, 0].tolist() + trajectory)[-1].argmax()
        assert moved[at].tolist() == [*trajectory[1:], favourite]


@pytest.mark.full
def test_bfloat16_decodes_close_to_float32(folder):
    lm = pdecode.load(folder, dtype="bfloat16")
    result = generate(lm, tiny.PROBE, method=pdecode.Recycling(4), max_new_tokens=20, stop_tokens=[])
    truth = oracle.logits([*tiny.PROBE, *result.tokens])[39:-1]
    assert (truth.max(1) - truth[range(20), result.tokens]).max() < 0.3  # any other token is a near tie
