"""Any drafter gives exact output, even a wrong one. So each is held to an oracle's logits, through real rejections."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from marks import long, slow
from tiny_drafts import FORMATS, TARGET

import pdecode
from pdecode import Speculative
from pdecode.decoding.drafting.candidates import blended, ranked
from pdecode.decoding.loop import Decoder
from pdecode.decoding.methods.speculative import catch_up
from pdecode.engine.core import Core
from pdecode.engine.tickets import Ticket
from pdecode.models import ForwardBatch, Guess
from pdecode.training import draft_objective

EAGLE, DSPARK = "speculators EAGLE-3", "speculators DSpark"
IN_CI = "small model", "PARD", "SafeAILab EAGLE-3", "NVIDIA EAGLE-3", "z-lab DFlash", DSPARK
PROMPTS, LENGTHS = np.array([tiny.words(1, 29), tiny.words(2, 29)]), np.array([29, 2])
WIDTH, PATH = 6, [17, 201]
ACCEPTED = [(0, 5), (3, 0), (5, 1), (1, 2), (0, 0)]  # of each row, in each pass


@jax.jit
def along_the_path(model, state):
    """The draft's guess after the newest token, and after each token of `PATH`."""
    (cache, guess, context), draft = catch_up(model, state, WIDTH), model.draft
    tokens = jnp.hstack([state.rows.newest(), jnp.tile(jnp.array(PATH), (len(cache.lengths), 1))])
    for count in (2, 3) if guess.carried is not None else (3,) if draft.guess_cost else ():
        inherited = None if guess.carried is None else jnp.pad(guess.carried, [(0, 0), (1, 0), (0, 0)])
        guess = draft.guess(model, cache, ForwardBatch.chain(tokens[:, :count], cache.lengths), inherited, context)
    return guess


def texts_of(state):
    rows = jax.device_get(state.rows)
    return [text[:length].tolist() for text, length in zip(rows.text, rows.lengths)]


def check_guesses(name, model, state, rows=None):
    guess, texts = jax.device_get(along_the_path(model, state)), texts_of(state)
    for row, depth in itertools.product(range(len(texts)) if rows is None else rows, range(3)):
        logits, trust = FORMATS[name].guess(texts[row], PATH[:depth])
        np.testing.assert_allclose(guess.logits[row, depth], logits, atol=2e-3)
        assert trust is guess.trust is None or guess.trust[row, depth] == pytest.approx(trust, abs=1e-3)


def paths(tree, row):
    found = [()]
    for token, parent in zip(tree.tokens[row, 1:].tolist(), tree.parents[row, 1:].tolist()):
        found.append((*found[parent], token))
    return found


def right_for(texts, accepted, tree):
    """Trees in which so many nodes are right. Those are the last, so that the path is not the first nodes."""
    tokens, parents = np.zeros((2, 2, WIDTH), np.int32)
    for row, (text, count) in enumerate(zip(map(list, texts), accepted)):
        tokens[row] = [text[-1], *[TARGET.logits(text)[-1].argmin()] * (WIDTH - 1)]
        for step, node in enumerate(range(WIDTH - count, WIDTH)):
            text.append(int(TARGET.logits(text)[-1].argmax()))
            tokens[row, node], parents[row, node] = text[-1], node - 1 if step else 0
    return tree._replace(tokens=tokens, parents=parents)


def started(model, method, **options):
    start = pdecode.init(model, PROMPTS, LENGTHS, method=method, stop_tokens=[], **options)
    return Decoder(model, start.head, start.method), start.state


opened, closed = jax.jit(lambda decoder, state: decoder.method.open_pass(decoder.model, state)), jax.jit(Decoder.step)


@pytest.mark.parametrize("name", [*slow(EAGLE, *IN_CI), *long(*(x for x in FORMATS if x not in (EAGLE, *IN_CI)))])
def test_the_oracles_logits_and_trees(drafted, name):
    form, model = FORMATS[name], drafted(name).model
    (decoder, state), ids = started(model, Speculative(WIDTH, threshold=0, recycle=False)), form.ids()
    for accepted in ACCEPTED:
        check_guesses(name, model, state)
        state, tree = opened(decoder, state)
        for row, text in enumerate(texts := texts_of(state)):
            for path in (nodes := paths(tree, row)):
                if children := [other[-1] for other in nodes[1:] if other[:-1] == path]:
                    logits = {i: x for i, x in zip(ids, form.guess(text, list(path))[0]) if i < tiny.VOCAB}
                    best = sorted(logits.values(), reverse=True)[: len(children)]
                    np.testing.assert_allclose([logits[child] for child in children], best, atol=5e-3)
        state = closed(decoder, state, right_for(texts, accepted, tree))
        assert (state.rows.lengths - np.array([*map(len, texts)])).tolist() == [count + 1 for count in accepted]


@pytest.mark.parametrize("name", [*slow(DSPARK), *long(EAGLE)])
def test_samples_on_a_mesh(drafted, name):
    model = drafted(name, mesh="data=2,model=2").model
    decoder, state = started(model, Speculative(WIDTH), n=2, sampling=pdecode.Sampling(1.0))
    for _ in range(3):
        check_guesses(name, model, state := closed(decoder, state))


@pytest.mark.parametrize("name", [*slow("speculators DFlash"), *long(EAGLE, "PARD")])
def test_in_the_engine_whatever_pages_a_text_is_given(drafted, name):
    """Packed chunks, shared beginnings, answers that come back in a prompt, a `PromptCache`, and too few pages."""
    lm, common, results, waits = drafted(name), tiny.words(3, 45), [], []
    options = pdecode.Options(
        method=Speculative(WIDTH), max_new_tokens=40, stop_tokens=[], seed=0, cache=pdecode.PromptCache()
    )

    def serve(core, prompts):
        for prompt in prompts:
            core.start(
                core.accept(prompt, options), Ticket(lambda e: isinstance(e, pdecode.Result) and results.append(e))
            )
        while core.busy:
            core.step()
            waits.extend(sequence for sequence in core.scheduler.waiting if sequence.reused is not None)
            state = core.runner.state  # which is a step ahead of the scheduler
            if rows := [x.row for x in core.scheduler.running if x.decoding and state.rows.running[x.row]]:
                check_guesses(name, lm.model, state, rows)

    core = Core(lm, options, 3, cache_tokens=128, open_ended=True)
    serve(core, [common])
    serve(core, [common + results[0].tokens + [9], [*common[:32], 8, 9], [*common[:20], 7], [5], [6, 7]])
    serve(Core(lm, options, 3, cache_tokens=128, open_ended=True), [[6, 7, *results[-1].tokens[:30]]])
    assert max(result.stats.cached_tokens for result in results) >= 45 + 40 - 1 - WIDTH and waits


@pytest.mark.full
def test_a_blocks_tree_is_its_likeliest_prefixes(drafted):
    """DDTree, by brute force."""
    form, width = FORMATS["z-lab DFlash"], 16
    decoder, state = started(drafted("z-lab DFlash").model, Speculative(width, recycle=False))
    state = state.replace(scratch=state.scratch._replace(boldness=state.scratch.boldness + 1))  # for deep paths
    logits = jnp.array([[form.guess(text, [0] * depth)[0] for depth in range(4)] for text in texts_of(state)])
    listed, tree = ranked(Guess(logits), None, state.rows, jnp.zeros((2, 4), int), 8), opened(decoder, state)[1]
    for row in range(2):
        tokens, chances = map(np.array, blended(jax.tree.map(lambda x: x[row], listed), None, np.ones(4, bool), 1, 1))  # noqa: B023
        ranks = [ranks for depth in range(1, 5) for ranks in itertools.product(range(8), repeat=depth)]
        prefixes = {tuple(tokens[range(len(r)), r]): chances[range(len(r)), r].prod() for r in ranks}
        found = [prefixes[path] for path in paths(tree, row)[1:]]
        np.testing.assert_allclose(found, sorted(prefixes.values(), reverse=True)[: width - 1], rtol=1e-2)
        assert len(set(paths(tree, row))) == width and max(map(len, paths(tree, row))) > 2


@pytest.mark.parametrize("name", [EAGLE, "z-lab DFlash"])
def test_training_scores_the_guesses_that_decoding_makes(drafted, name):
    anchors = np.array([[20, 3, 25], [1, 12, 7]])
    batch = draft_objective.Batch(PROMPTS, np.array([29, 16]), anchors, np.ones((2, 3, 4)))
    logits = jax.jit(draft_objective.guesses)(drafted(name).model, batch)[1]
    for row, number, depth in np.ndindex(2, 3, 4):
        text, known = PROMPTS[row].tolist(), anchors[row, number] + 1
        expected = FORMATS[name].guess(text[:known], text[known : known + depth])[0]
        np.testing.assert_allclose(logits[row, number, depth], expected, atol=2e-3)
