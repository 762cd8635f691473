import string

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
import tiny
from marks import long, slow

import pdecode
from pdecode import MaskedDiffusion, SetBlock, generate
from pdecode.decoding.loop import Decoder
from pdecode.decoding.methods import masked_diffusion, reveal
from pdecode.decoding.methods.blocks import Block
from pdecode.decoding.methods.unverified_blocks import SlidingBlocks
from pdecode.models import ForwardBatch, with_arrays
from pdecode.sampling.scores import log_probability
from pdecode.training.blocks import split_model

ALL = np.ones((1, 4), bool)


def test_reveal_rules():
    entropy, top = np.array([[0.9, 0.06, 0.5, 0.02]]), np.array([[0.3, 0.95, 0.5, 0.91]])
    assert reveal.entropy_bounded(entropy, ALL, 0.1).tolist() == [[False, True, True, True]]
    assert reveal.entropy_bounded(entropy, ALL, 0.0).tolist() == [[False, False, False, True]]
    assert reveal.entropy_bounded(entropy, entropy > 0.1, 0.1).tolist() == [[False, False, True, False]]
    assert reveal.confident(top, ALL, 0.9).tolist() == [[False, True, False, True]]
    assert reveal.confident(top, ALL, 1.0).tolist() == [[False, True, False, False]]
    assert reveal.scheduled(top, ALL, np.array([3])).tolist() == [[False, True, False, True]]
    np.testing.assert_allclose(reveal.certainty(jnp.array([0.0, -jnp.inf, 0.0])), [np.log(2), 0.5], rtol=1e-6)


def test_runs_in_order_against_a_plain_loop():
    rng = np.random.default_rng(0)
    entropy, top, masked = rng.random((200, 6)) ** 3, rng.random((200, 6)) ** 0.1, rng.random((200, 6)) < 0.7
    by_entropy = np.asarray(reveal.entropy_bounded_run(entropy, masked, 0.3))
    by_top = np.asarray(reveal.confident_run(top, masked, 0.9))
    for row, holes in enumerate(map(np.flatnonzero, masked)):
        runs = [holes[:1]] + [holes[:n] for n in range(2, 7) if entropy[row, holes[1:n]].sum() <= 0.3]
        assert np.flatnonzero(by_entropy[row]).tolist() == runs[-1].tolist()
        runs = [holes[:1]] + [holes[:n] for n in range(2, 7) if (top[row, holes[:n]] >= 0.9).all()]
        assert np.flatnonzero(by_top[row]).tolist() == runs[-1].tolist()


@pytest.mark.full
@pytest.mark.parametrize("rule", [{"gamma": 0.0}, {"threshold": 0.999}])
def test_in_order_commits_from_left_to_right(block_lm, rule):
    def ordered(in_order):
        method = SetBlock(4, verify=False, in_order=in_order, **rule)
        results = [generate(block_lm, x, method=method, max_new_tokens=20, stop_tokens=[]) for x in ("go C", "7 + ?")]
        return all(result.commits == sorted(result.commits) for result in results)

    assert ordered(True) and not ordered(False)


@pytest.mark.parametrize(
    "entropies, revealed",
    [
        ([0.0, 0.05, 0.2, 0.0, 0.0, 0.0], [0, 1, 2, 3, 4, 5]),
        ([0.0, 0.0, 0.4, 0.0, 0.0, 0.0], [0, 1]),  # Nothing behind an unsure slot is in the block.
        ([3.0, 0.0, 0.0, 1.0, 0.0, 0.0], [0, 1, 2]),
        ([0.0, 1.0, 8.0, 0.0, 0.0, 0.0], [0, 1]),  # A hedged adapter vouches for the second.
        ([2.0, 0.08, 0.09, 0.25, 9.0, 9.0], [1, 2]),  # Within the block, the rule is the paper's.
    ],
)
def test_a_sliding_block_ends_where_it_grows_unsure(entropies, revealed):
    block = Block(None, np.ones((1, 6), bool), None, None, None, own=np.array([3.0]))
    chosen = SlidingBlocks(6, 0.1, None, False).choose(np.array([entropies]), None, block)
    assert np.flatnonzero(chosen).tolist() == revealed


def test_a_sliding_block_that_is_never_sure_is_causal_decoding_with_few_masks(lm):
    """Untrained masks are unsure, so each pass commits just the causal model's token."""
    untrained = lm.replace(model=with_arrays(*split_model(lm.model, pdecode.Training(gated=True, block_size=8))))
    options = {"method": SetBlock(gamma=0.0, verify=False), "max_new_tokens": 30, "stop_tokens": []}
    for model in (untrained, tiny.on_device(untrained, wide=True)):
        assert generate(model, [5, 6], **options).tokens == oracle.greedy([5, 6], 30)
    run = pdecode.init(untrained.model, [[5, 6]], [2], **options)
    block = jax.jit(Decoder.run)(Decoder(untrained.model.located(), run.head, run.method), run.state, 12).scratch
    assert (run.method._fed(run.state.scratch).sum(), run.method._fed(block).sum()) == (8, 4)


def test_a_trained_model_commits_several_tokens_per_pass(block_lm):
    rules = ({"gamma": 0.5}, {"threshold": 0.8}, {"gamma": 0.5, "in_order": True})
    unverified = [(SetBlock(verify=False, **rule), 2.5) for rule in rules]
    for method, least in (*unverified, (SetBlock(), 2), (SetBlock(branches=2), 2.5)):
        results = [generate(block_lm, f"go {x}", method=method, max_new_tokens=20) for x in "CKX"]
        assert [result.text for result in results] == [tiny.recital(x) for x in "CKX"]
        assert min(result.stats.tokens_per_pass for result in results) >= least


@pytest.mark.parametrize("branches", [*slow(0), *long(2)])
def test_untrained_blocks_cost_hardly_a_pass(lm, branches):
    untrained = lm.replace(model=with_arrays(*split_model(lm.model, pdecode.Training(gated=True, block_size=4))))
    options = {"max_new_tokens": 200, "stop_tokens": [], "batch_size": 1}
    prompts, width = [[5, 6], [40, 41, 42], [7]], 4 + (4 * branches or 1)
    blocks = pdecode.generate_batch(untrained, prompts, method=SetBlock(branches=branches), **options)
    recycled = pdecode.generate_batch(lm, prompts, method=pdecode.Recycling(width), **options)
    assert [result.tokens for result in blocks] == [result.tokens for result in recycled]
    ours, theirs = (sum(result.stats.forward_passes for result in results) for results in (blocks, recycled))
    assert 0.98 * ours <= theirs < 580


def test_a_threshold_reveals_all_that_reach_it_and_else_one(block_lm):
    flat = block_lm.replace(model=jax.tree.map(jnp.zeros_like, block_lm.model))
    for threshold, passes in ((0.0, 1 + 2), (0.5, 1 + 8)):  # the prompt's pass, and then two blocks of four
        method = SetBlock(threshold=threshold, verify=False)
        assert generate(flat, [5, 6], method=method, max_new_tokens=9).stats.forward_passes == passes


def test_uniform_logits_take_one_pass_per_slot(block_lm, diffusion_lm):
    for lm, method in ((block_lm, SetBlock(gamma=0.5, verify=False)), (diffusion_lm, MaskedDiffusion(4, gamma=0.5))):
        flat = lm.replace(model=jax.tree.map(jnp.zeros_like, lm.model))
        assert generate(flat, [5, 6], method=method, max_new_tokens=9).stats.forward_passes == 9


@pytest.mark.full
@pytest.mark.parametrize(
    "family, method",
    [("dream", MaskedDiffusion(4, gamma=6.0)), ("nemotron", SetBlock(verify=False)), ("nemotron", None)],
)
def test_the_mask_token_is_never_emitted(tmp_path, family, method):
    tensors = tiny.weights(family)
    head = tensors["diffusion_head.weight" if family == "nemotron" else "lm_head.weight"]
    head[tiny.MASK], head[tiny.MASK + 1] = 50 * head[9], -50 * head[9]  # one of the two always wins
    lm = pdecode.load(tiny.write(tmp_path, family, tensors))
    result = generate(lm, "a <|mask|> b", method=method, max_new_tokens=20, stop_tokens=[])
    assert tiny.MASK not in result.tokens and len(set(result.tokens)) > 1
    for raw in (False, True):
        assert tiny.MASK not in pdecode.text.prompts.encode_prompt(lm, "a <|mask|> b", pdecode.Options(raw=raw))


@pytest.mark.full
def test_nemotron_verified_blocks_are_its_autoregressive_output(tmp_path):
    lm = pdecode.load(tiny.write(tmp_path, "nemotron", tokenizer=False))
    chosen, plain = (generate(lm, [5, 6], method=m, max_new_tokens=20) for m in (None, pdecode.Autoregressive()))
    assert chosen.tokens == plain.tokens and "VerifiedBlocks" in chosen.stats.method


def test_a_method_that_the_model_cannot_run_is_refused(lm, diffusion_lm):
    with pytest.raises(pdecode.SettingError, match="pdecode train"):
        generate(lm, "a", method=SetBlock())
    with pytest.raises(pdecode.SettingError, match="It can run: Autoregressive, Jacobi, Lookahead, Recycling"):
        generate(lm, "a", method=MaskedDiffusion())
    with pytest.raises(pdecode.SettingError, match="It can run: MaskedDiffusion"):
        generate(diffusion_lm, "a", method=pdecode.Lookahead())


@jax.jit
def canvas_logits(model, tokens):
    batch = ForwardBatch.chain(tokens, jnp.zeros(len(tokens), jnp.int32))
    return model.logits(model.forward(None, batch._replace(mask=jnp.ones_like(batch.mask)))[0])


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_diffusion_is_the_textbook_loop(tmp_path, family):
    lm = pdecode.load(tiny.write(tmp_path, family, tokenizer=False))
    canvas = np.array([5, 6, 7] + [tiny.MASK] * 10)
    for block in (range(3, 7), range(7, 11), range(11, 13)):
        while holes := [at for at in block if canvas[at] == tiny.MASK]:
            logits = np.array(canvas_logits(lm.model, canvas[None]))[0, np.array(holes) - (family == "dream")]
            logits[:, tiny.MASK] = -np.inf
            top = np.asarray(jax.nn.softmax(logits)).max(1)
            canvas[holes] = np.where((top >= 0.12) | (top == top.max()), logits.argmax(1), tiny.MASK)
    options = {"max_new_tokens": 10, "stop_tokens": []}
    assert generate(lm, [5, 6, 7], method=MaskedDiffusion(4, threshold=0.12), **options).tokens == canvas[3:].tolist()


def test_the_prefix_cache_is_exact_where_nothing_can_go_stale(tmp_path):
    """With one layer, a token's keys do not depend on any other token."""
    lm = pdecode.load(tiny.write(tmp_path, "dream", tokenizer=False, num_hidden_layers=1))
    methods = [MaskedDiffusion(4, steps=3, prefix_cache=cached) for cached in (False, True)]
    plain, cached = (generate(lm, [5, 6, 7], method=m, max_new_tokens=12, stop_tokens=[]) for m in methods)
    assert plain.tokens == cached.tokens and cached.stats.forward_passes == 9


def test_only_masked_slots_go_through_the_head():
    widths = []

    class Spy:
        def logits(self, hidden):
            jax.debug.callback(lambda: widths.append(hidden.shape[1]))
            return hidden

    hidden, masked = jnp.arange(8.0).reshape(1, 8, 1), np.array([[0, 1, 0, 0, 1, 1, 0, 0]], bool)
    assert masked_diffusion._masked_logits(Spy(), hidden, masked)[masked].ravel().tolist() == [1, 4, 5]
    jax.effects_barrier()
    assert widths == [3]


@pytest.mark.full
def test_a_diffusion_model_learns_its_task_and_infills(tmp_path):
    """It is trained until it is sure, and on given tails too, so that no processor's rounding decides a token."""
    lm, steps = pdecode.load(tiny.write(tmp_path, "llada")), 500
    ended = np.array([lm.tokenizer.encode(x + tiny.recital(x, 9)) + [tiny.END] * 7 for x in string.ascii_uppercase])
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(5e-3, steps)))

    @jax.jit
    def learn(model, state, texts, masked):
        def loss(model):
            return -(log_probability(canvas_logits(model, jnp.where(masked, tiny.MASK, texts)), texts) * masked).mean()

        updates, state = optimiser.update(jax.grad(loss)(model), state)
        return optax.apply_updates(model, updates), state

    model, state, rng = lm.model, optimiser.init(lm.model), np.random.default_rng(0)
    for _ in range(steps):
        given = (rng.random((26, 1)) < 0.3) & (ended == tiny.END)
        masked = (rng.random(ended.shape) < 1.2 * rng.random((26, 1))) & (np.arange(18) > 1) & ~given
        model, state = learn(model, state, np.where(given, lm.tokenizer.encode("?")[-1], ended), masked)
    lm, options = lm.replace(model=model), {"raw": True, "method": MaskedDiffusion(4), "logprobs": True}
    for letter in string.ascii_uppercase:
        result = generate(lm, letter, max_new_tokens=16, **options)
        assert (result.text, result.finish_reason) == (tiny.recital(letter, 9), "stop")
        assert result.stats.forward_passes < len(result.tokens) and min(result.logprobs) > np.log(0.6)
    filled = generate(lm, "A", infill="B[MASK][MASK]E[MASK]GHIJ" + "?" * 7, **options)
    assert (filled.text, filled.finish_reason) == ("BCDEFGHIJ???????", "stop") and min(filled.logprobs) > np.log(0.6)
