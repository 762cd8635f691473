import contextlib
import json
import types

import jax
import numpy as np
import optax
import pytest
import tiny

import pdecode
from pdecode import Training
from pdecode.sampling.scores import log_probability
from pdecode.training import hedging
from pdecode.training.block_objective import Noiser
from pdecode.training.data import Example

# A star marks a hard token: spelled anew, new to the prompt, or of a word that takes several.
PROMPT = " Zurich| is| 4|1| for| Ann| Lee| K|ob"
ANSWER = "city|:|Z*|ur*|,| 4|1|,| Ann| Lee|,| Bo*|,| K*|ob*|."
OTHERS = [f"city|:|{name}|,|." for name in "ABCDE"]
WORDS = sorted({word for text in (PROMPT, ANSWER, *OTHERS) for word in text.replace("*", "").split("|")})
TOKENIZER = types.SimpleNamespace(decode=lambda tokens: "".join(WORDS[token] for token in tokens))
HARD = [word.endswith("*") for word in ANSWER.split("|")]


def ids(text):
    return [WORDS.index(word) for word in text.replace("*", "").split("|")]


EXAMPLES = [Example(ids(PROMPT), ids(answer)) for answer in (ANSWER, *OTHERS)]


def test_hard_tokens_are_those_that_neither_the_format_nor_the_prompt_foretells():
    assert hedging.HardTokens(EXAMPLES, TOKENIZER).of(EXAMPLES[0]).tolist() == HARD


def test_without_a_tokenizer_what_the_prompt_holds_is_easy():
    hard = hedging.HardTokens(EXAMPLES, None).of(EXAMPLES[0])
    assert [word for word, flag in zip(ANSWER.split("|"), hard) if flag] == ["Z*", "ur*", " Bo*"]


@pytest.mark.parametrize("all_masked", [0.0, 1.0])
def test_a_mask_is_smoothed_by_the_hard_tokens_that_are_masked_up_to_it(all_masked):
    settings = Training(block_size=6, block_sizes=(6, 6), hedged=True, all_masked=all_masked)
    noiser, prompt, seen = Noiser(EXAMPLES, settings, ids("."), TOKENIZER), len(ids(PROMPT)), {}
    for seed in range(30):
        batch = jax.tree.map(lambda x: x[0], noiser.batch(EXAMPLES[:1], np.random.default_rng(seed)))
        hard = batch.masked & np.isin(batch.positions - prompt, np.flatnonzero(HARD))
        assert not batch.smoothing[batch.weights[:, 1] == 0].any()
        for index in np.flatnonzero(batch.weights[:, 1]):
            slot = batch.scored[index]
            behind = (hard & (batch.blocks == batch.blocks[slot]) & (batch.positions < batch.positions[slot])).any()
            kind = "behind" if behind else "first" if hard[slot] else "before"
            seen.setdefault(kind, set()).add(batch.smoothing[index])
    (before,), (first,), (behind,) = seen["before"], seen["first"], seen["behind"]
    assert 0 == before < first < behind < 1


def test_shaping_makes_the_loss_a_smoothed_one_and_asks_sure_labels_for_a_margin():
    rng = np.random.default_rng(0)
    logits, labels = np.float32(rng.normal(0, 2, (1, 3, 50))), rng.integers(50, size=(1, 3))
    smoothing = np.float32([[0.1, 0.7, 0]])
    logits[0, 2, labels[0, 2]] = 12

    def loss(logits):
        logprobs = log_probability(logits, labels)
        return hedging.shaping(logits, labels, logprobs, smoothing) - logprobs

    def expected(logits):
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(np.eye(50)[labels], smoothing[..., None]))

    np.testing.assert_allclose(loss(logits)[0, :2], expected(logits)[0, :2], rtol=1e-5)
    ours, plain = (jax.grad(lambda x, f=f: f(x)[0, 2])(logits)[0, 2, labels[0, 2]] for f in (loss, expected))
    assert ours < 5 * plain < 0


@pytest.mark.full
def test_the_hedged_demo_adapter_keeps_the_format_under_the_papers_rule():
    """A guess at a name's length breaks the JSON. Without hedging that happens in more than a quarter of the rows."""
    from people import held_out_examples

    lm, rows = pdecode.load(tiny.SMOL, adapter=pdecode.shipped("demo-adapter-hedged")), held_out_examples(16, seed=5)
    method, prompts, whole, right = pdecode.SetBlock(20, verify=False), [row["prompt"] for row in rows], 0, 0
    results = pdecode.generate_batch(lm, prompts, method=method, max_new_tokens=64, batch_size=2)
    for result, row in zip(results, rows):
        with contextlib.suppress(ValueError):
            record = json.loads(result.text)
            whole += 1
            right += sum(record.get(key) == value for key, value in json.loads(row["completion"]).items())
    assert whole >= 15 and right >= 0.85 * 5 * len(rows)
    assert np.mean([result.stats.tokens_per_pass for result in results]) >= 3
