"""Teaches masks where to be unsure, so that the paper's reveal rule does not make them guess.

The rule reveals the slots that fit its entropy budget, and then one more, however unsure. Left alone, that one is a
guess at what lies behind a word whose number of tokens the model cannot know. So the first token that is hard to
foresee learns to keep a little entropy, and is that one. The slots behind it learn to keep much, and those before it
none.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdecode.sampling import ranking
from pdecode.training.data import Example

# For the masks before a block's first hard token, for that one, and for those behind it.
_SMOOTHING = np.array([0.0, 0.08, 0.7])
_WEIGHTS = np.array([1.0, 3.0, 0.7])
_MARGIN, _SURE = 0.05, 2e-4  # how hard a label with no smoothing is pushed ahead, and the doubt at which that fades
_COMMON = 0.25  # a token that this share of the answers holds belongs to their format
_AT_RANDOM, _WITH_HOLE, _EASY_KEPT = 0.08, 0.25, 0.4  # shares of the blocks
_AT_HARD, _AFTER_HARD = 2.0, 8.0  # how much likelier than elsewhere a pass begins there


class HardTokens:
    """Those of an answer that are neither its format's, nor a digit or a one-token word copied from the prompt.

    A token that begins with a letter is the piece of a word, or a word spelled anew without its space.
    """

    def __init__(self, examples: Sequence[Example], tokenizer: Any) -> None:
        counts = Counter(token for example in examples for token in set(example.answer or ()))
        self._common = [token for token, count in counts.items() if count >= _COMMON * len(examples)]
        self._pieces = [] if tokenizer is None else [x for x in counts if tokenizer.decode([x])[:1].isalpha()]

    def of(self, example: Example) -> np.ndarray:
        """Returns a flag for each token of the answer."""
        answer = np.array(example.answer)
        rare = ~np.isin(answer, self._common)
        unforeseen = rare & (np.isin(answer, self._pieces) | ~np.isin(answer, example.prompt))
        return unforeseen | (rare & np.append(unforeseen[1:], False))


def masks(hard: np.ndarray, drawn: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns [k], a block's masks as decoding meets them: from some slot to its end, and at times an easy one left
    behind.

    A few blocks keep those that were `drawn` at random. Most with no hard token get none, and so are left out.
    """
    if not hard.any() and rng.random() > _EASY_KEPT:
        return np.zeros_like(drawn)
    if rng.random() < _AT_RANDOM:
        return drawn
    slots, odds = np.arange(len(hard)), 1 + _AT_HARD * hard + _AFTER_HARD * np.append(True, hard[:-1])
    start = rng.choice(slots, p=odds / odds.sum())
    hole = rng.integers(start + 1) if rng.random() < _WITH_HOLE else start
    return (slots >= start) | ((slots == hole) & ~hard)


def smoothing_and_weights(hard: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the label smoothing and the weight of each of a block's masks, in order."""
    kinds = np.where(np.cumsum(hard) > hard, 2, hard)
    return _SMOOTHING[kinds], _WEIGHTS[kinds]


def shaping(logits: Array, labels: Array, logprobs: Array, smoothing: Array) -> Array:
    """Returns [B, n], what turns a label's cross-entropy into a smoothed one or, with no smoothing, asks
    for a margin.
    """
    lead = ranking.take(logits, labels[..., None])[..., 0] - logits.mean(-1)
    doubt = jnp.maximum(-jnp.expm1(logprobs), 0)
    return jnp.where(smoothing > 0, smoothing * lead, _MARGIN * jnp.log(doubt + _SURE))
