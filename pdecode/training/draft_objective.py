"""A drafter's objective: from some places in an answer, guess what the frozen target expects for the next few tokens.

The loss is the cross-entropy against the target's distribution, over the drafter's vocabulary. Each guess sees the text
before its anchor as the target's states, just as in decoding. An EAGLE-3 is unrolled on its own outputs and the true
tokens, which its paper calls training-time test. A DFlash fills one block at each anchor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.launch import power_of_two, round_up
from pdecode.models import ForwardBatch, Transformer, at_places
from pdecode.models.cache.kv import NewKV
from pdecode.models.drafts.dflash import DFlash
from pdecode.models.drafts.eagle import Eagle
from pdecode.training.data import Example
from pdecode.training.settings import Training

_DECAY = 0.8  # of the weight from one depth to the next: EAGLE-3's, and about DFlash's
_MIN_TOKENS = 64


class Batch(NamedTuple):
    tokens: Any  # [B, T]
    lengths: Any  # [B]
    anchors: Any  # [B, A] the places of the newest token, from which drafts start
    weights: Any  # [B, A, depth] of each guess in the loss; 0 past the end of the text


class Anchorer:
    """Lays examples out as batches, in few shapes, since each shape is compiled."""

    def __init__(self, examples: Sequence[Example], settings: Training) -> None:
        self._longest = round_up(max(len(e.prompt) + len(e.answer or ()) for e in examples), 8)
        self._anchors = min(settings.anchors, round_up(max(len(e.answer or ()) for e in examples), 8))
        self._depth = settings.block_size - 1

    def batch(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        lengths = np.array([len(e.prompt) + len(e.answer or ()) for e in examples], np.int32)
        width = min(max(power_of_two(int(lengths.max())), _MIN_TOKENS), self._longest)
        tokens = np.zeros((len(examples), width), np.int32)
        anchors = np.full((len(examples), self._anchors), tokens.shape[1], np.int32)
        for row, (prompt, answer) in enumerate(examples):
            tokens[row, : lengths[row]] = prompt + (answer or [])
            chosen = rng.permutation(np.arange(len(prompt), lengths[row] - 1))[: self._anchors]
            anchors[row, : len(chosen)] = chosen
        depths = np.arange(self._depth)
        weights = (anchors[..., None] + depths + 1 < lengths[:, None, None]) * _DECAY**depths
        return Batch(tokens, lengths, anchors, (weights / max(weights.sum(), 1)).astype(np.float32))


def loss(model: Transformer, batch: Batch, remat: bool) -> tuple[Array, Array]:
    """Its figures are the loss, how often a first guess is the text's token, and the tokens per pass of a chain."""
    draft: Any = model.draft
    places = batch.anchors[..., None] + jnp.arange(batch.weights.shape[2])
    hidden, logits = guesses(model, batch, remat)
    head = model.context(_text(batch)).project(hidden, draft.head or model.output)[0]
    expected = at_places(jax.nn.softmax(model.cap(head)), places)
    total = -((expected * jax.nn.log_softmax(logits)).sum(-1) * batch.weights).sum()

    best = logits.argmax(-1) if draft.vocabulary is None else draft.vocabulary[logits.argmax(-1)]
    accepted = jnp.cumprod((best == at_places(batch.tokens, places + 1)) & (batch.weights > 0), -1)
    share = batch.weights.sum(-1)  # of each anchor
    return total, jnp.stack([total, (share * accepted[..., 0]).sum(), (share * (1 + accepted.sum(-1))).sum()])


def guesses(model: Transformer, batch: Batch, remat: bool = False) -> tuple[Array, Array]:
    """Returns the target's last states [B, T, E], and the draft's logits [B, A, depth, V'] for the tokens after each
    anchor.
    """
    draft: Any = model.draft
    target = model.without_draft().located()
    hidden, _, states = target.forward(None, _text(batch), draft.target_layers)
    unroll: Any = _unrolled if isinstance(draft, Eagle) else _blocks
    return hidden, (jax.checkpoint(unroll) if remat else unroll)(draft, target, batch, states)


class _Earlier(NamedTuple):
    """Stands in for `AttentionMetadata`. Its earlier keys and values are plain arrays, through which gradients flow."""

    rotation: Any
    seen: NewKV  # [B, n, K, D] belongs to tokens that are not in this pass.
    mask: Array  # [B, T, n + T] spans those, and then this pass's.

    def attend(self, context: Any, query: Array, new_kv: NewKV, index: Array, sinks: None) -> tuple[Array, NewKV]:
        seen = NewKV(*(jnp.concatenate(pair, 1) for pair in zip(self.seen, new_kv)))
        return jax.nn.dot_product_attention(query, *seen, mask=self.mask[:, None], scale=1.0), seen


def _unrolled(draft: Eagle, target: Transformer, batch: Batch, states: Array) -> Array:
    text, anchors = _text(batch), batch.anchors
    of_text, mixer = target.context(text), draft.layers[0].mixer
    before = jnp.roll(draft.fuse(of_text, states), 1, 1)
    seen, before, logits = draft.entries(target, of_text, text, before), at_places(before, anchors), []
    itself = jnp.broadcast_to(jnp.eye(anchors.shape[1], dtype=bool), (*anchors.shape, anchors.shape[1]))
    for depth in range(batch.weights.shape[2]):
        places = anchors + depth
        visible = _sees_text(text, anchors, places, mixer.window) & (text.positions[:, None] > 0)
        earlier = _Earlier(mixer.rotation(places - 1), seen, jnp.concatenate([visible, *[itself] * (depth + 1)], 2))
        tokens = at_places(batch.tokens, places)
        guess, seen = draft.step(target, of_text.replace(token_mask=None), earlier, tokens, before)
        assert guess.carried is not None
        before = guess.carried
        logits.append(guess.logits)
    return jnp.stack(logits, 2)


def _blocks(draft: DFlash, target: Transformer, batch: Batch, states: Array) -> Array:
    text, (rows, count) = _text(batch), batch.anchors.shape
    numbers, offsets = jnp.divmod(jnp.arange(count * draft.slots), draft.slots)
    anchors = batch.anchors[:, numbers]
    together = jnp.broadcast_to(numbers[:, None] == numbers, (rows, len(numbers), len(numbers)))
    positions = anchors + offsets
    blocks = ForwardBatch(at_places(batch.tokens, anchors), positions, together, masked=positions > anchors)
    entries = draft.entries(target, text, states)

    def attention(layer: int) -> tuple[_Earlier, int]:
        mixer = draft.layers[layer].mixer
        mask = jnp.concatenate([_sees_text(text, anchors, blocks.positions, mixer.window), together], 2)
        return _Earlier(mixer.rotation(blocks.positions), entries[layer], mask), 0

    hidden = draft.fill(target, blocks, attention).reshape(rows, count, draft.slots, -1)[:, :, 1:]
    return draft.logits(target, target.context(blocks), hidden)


def _text(batch: Batch) -> ForwardBatch:
    text = ForwardBatch.chain(batch.tokens, jnp.zeros_like(batch.lengths))
    return text.only(text.positions < batch.lengths[:, None])


def _sees_text(text: ForwardBatch, anchors: Array, places: Array, window: int | None) -> Array:
    """Returns the mask [B, n, T] of queries at `places` [B, n], which see the text before their `anchors`."""
    at = text.positions[:, None]
    return (at < anchors[..., None]) & (True if window is None else places[..., None] - at < window)
