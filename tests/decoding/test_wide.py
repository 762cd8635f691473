"""The forms that accelerators take, run on this CPU, against NumPy and against the forms that suit it."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny
from marks import slow

import pdecode
from pdecode import Sampling, Tree, generate, generate_batch
from pdecode.decoding.drafting import growth, successors
from pdecode.decoding.drafting.guesses import SUFFIX, best_matches

SAMPLINGS = [
    Sampling(),
    Sampling(repetition_penalty=1.5, presence_penalty=1.0),
    Sampling(0.8, top_k=10, top_p=0.7),
    Sampling(1.5, top_p=0.95, presence_penalty=2.0),
    Sampling(1.2, min_p=0.1, repetition_penalty=1.3),
]
OPTIONS = {"sampling": SAMPLINGS, "max_new_tokens": 40, "stop_tokens": [], "seeds": range(len(SAMPLINGS))}
PROMPTS = [[5, 6, row] for row in range(len(SAMPLINGS))]


@pytest.fixture(scope="module")
def wide(lm):
    return tiny.on_device(lm, wide=True)


@dataclass(frozen=True)
class Clairvoyant(pdecode.Drafter):
    """Drafts five tokens of the answer to the prompt's last token, each after a wrong sibling."""

    answers: tuple

    def propose(self, state):
        rows = state.rows
        right = jnp.array(self.answers).at[rows.text[:, 2:3], rows.produced[:, None] + jnp.arange(5)].get(mode="clip")
        tokens = jnp.concatenate([rows.newest(), right + 1, right], 1)
        return Tree(tokens, jnp.broadcast_to(jnp.array([0, *[0, 6, 7, 8, 9] * 2]), tokens.shape))


@pytest.fixture(scope="module")
def plain(lm):
    return generate_batch(lm, PROMPTS, method=pdecode.Autoregressive(), logprobs="warped", **OPTIONS)


@pytest.fixture(scope="module")
def clairvoyant(plain):
    return Clairvoyant(tuple(tuple(result.tokens) for result in plain))


@pytest.mark.parametrize("mesh", [None, *slow("data=2,model=2")])
def test_every_node_draws_with_its_own_position_and_penalties(folder, plain, clairvoyant, mesh):
    wide = tiny.on_device(pdecode.load(folder, mesh=mesh), wide=True)
    results = generate_batch(wide, PROMPTS, method=clairvoyant, logprobs="warped", **OPTIONS)
    assert results[1].tokens == oracle.greedy(PROMPTS[1], 40, 1.5, 1.0)
    for ours, theirs in zip(results, plain):
        assert ours.tokens == theirs.tokens and ours.stats.forward_passes == 1 + 7
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)


@pytest.mark.full
def test_the_certified_head_counts_only_the_accepted_path(lm, wide, plain, clairvoyant):
    options = OPTIONS | {"method": clairvoyant, "head": pdecode.certified_head(lm, measure=False)}
    ours, serial = (generate_batch(model, PROMPTS, **options) for model in (wide, lm))
    assert [result.tokens for result in ours] == [result.tokens for result in plain]
    rates = [result.stats.head_fallback_rate for result in ours]
    assert rates == pytest.approx([r.stats.head_fallback_rate for r in serial], abs=0.03) and rates[0] == 0 < rates[3]


@pytest.mark.full
def test_constraints(lm, wide):
    options = {"constraint": pdecode.Regex("(true,|10;){12}"), "sampling": Sampling(1.0), "seed": 2}
    ours, plain = generate(wide, "a", method=pdecode.Recycling(6), **options), generate(lm, "a", **options)
    assert ours.valid and ours.tokens == plain.tokens and ours.stats.forward_passes < len(ours.tokens)


def test_a_row_fails_at_the_node_whose_logits_are_not_finite(wide):
    answer = oracle.greedy([5, 6, 0], 6)
    assert len({5, 6, 0, *answer[:3]}) == 6

    # Only the head sees this NaN: one in a layer would reach every node through attention's weights of zero.
    class Spoiled(pdecode.Transformer):
        def logits(self, hidden):
            logits = super().logits(hidden)
            return jnp.where(logits.argmax(-1, keepdims=True) == answer[3], jnp.nan, logits)

    model = Spoiled(**vars(wide.model))
    decoded = pdecode.decode(model, [[5, 6, 0]], [3], method=Clairvoyant((tuple(answer),)), max_new_tokens=6)
    assert (decoded.status[0], decoded.tokens[0].tolist()) == (pdecode.Status.NON_FINITE, [*answer[:3], 0, 0, 0])


def paths(tokens, parents):
    found = [()]
    for node in range(1, len(tokens)):
        assert parents[node] < node
        found.append((*found[parents[node]], int(tokens[node])))
    return set(found)


@pytest.mark.full
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_enough_rounds_give_the_best_first_tree(lm, temperature):
    options = {"method": pdecode.Recycling(12), "sampling": Sampling(temperature), "stop_tokens": []}
    prompt, depths, same = np.array([tiny.PROBE[np.arange(30) % 7]]), [], []
    state = pdecode.init(
        lm.model, prompt, [30], memory=pdecode.decode(lm.model, prompt, [30], **options).memory, **options
    )

    @jax.jit
    def both(state):
        operands = jax.tree.map(lambda x: x[0], state.rows), state.rows.newest(SUFFIX)[0], state.memory, 12
        return growth.node_by_node(*operands), growth.level_by_level(*operands, rounds=12)

    for _ in range(15):
        serial, wide = (paths(tree.tokens, tree.parents) for tree in jax.device_get(both(state.state)))
        same.append(len(serial & wide))
        depths.append(max(map(len, wide)))
        state = pdecode.step(lm.model, state)
    # Of two nodes with equal chances, either may come last.
    assert min(same) >= 11 and np.median(same) == 12 and max(depths) > 2


@pytest.mark.full
def test_a_copy_goes_deeper_than_the_rounds(wide):
    flat = wide.replace(model=jax.tree.map(jnp.zeros_like, wide.model))  # the first token comes for ever
    commits = generate(flat, [5, 6], method=pdecode.Recycling(32), max_new_tokens=100).commits
    assert np.bincount(commits).max() > 2 * growth._ROUNDS


@pytest.mark.parametrize("length, planted", [(100, 40), (2500, 1020), (2500, 2400)])
def test_matches_against_a_plain_loop(long_folder, length, planted):
    """A long text is searched in blocks, and one match straddles two."""
    rng, model = np.random.default_rng(0), pdecode.load(long_folder).model
    text, suffix = rng.integers(5, 9, length), rng.integers(5, 9, SUFFIX)
    text[:3], text[planted : planted + SUFFIX] = suffix[-3:], suffix
    row = jax.tree.map(lambda x: x[0], pdecode.init(model, [text], [length], limits=0, max_new_tokens=4).state.rows)

    def match(at):
        sizes = range(min(SUFFIX, at + 1) + 1)
        return max(n for n in sizes if (text[at + 1 - n : at + 1] == suffix[SUFFIX - n :]).all()), at, text[at + 1]

    best = max(matches := [match(at) for at in range(length - 1)])
    second = max(other for other in matches if other[2] != best[2])
    assert np.array(jax.jit(best_matches)(row, suffix)).tolist() == [list(best), list(second)]


@pytest.mark.parametrize("rows", [4, 40])
def test_of_writes_to_one_slot_only_the_last_is_made(rows):
    """A CPU writes in order, so the result alone would not show a race: the slots written must be distinct too."""
    rng = np.random.default_rng(0)
    slots, valid = rng.integers(0, 9, (rows, 10, 3)), rng.random((rows, 10, 1)) < 0.8
    kept = np.asarray(successors._last_writers(slots, valid, 9)).ravel()
    last = {slot: turn for turn, slot in enumerate(np.where(valid, slots, 9).ravel()) if slot < 9}
    assert {int(kept[turn]): turn for turn in np.flatnonzero(kept < 9)} == last and (kept < 9).sum() == len(last)

    learn = functools.partial(successors.Successors.empty().learn, jnp.full((1, 3, 3), 7))
    predictions = np.full((1, 3, 8), 0.125, np.float32), np.arange(24, dtype=np.int32).reshape(1, 3, 8)
    tokens, _ = learn(predictions, np.array([[True, True, False]])).lookup(jnp.full(3, 7))
    assert tokens.tolist() == [list(range(8, 16))] * 3
