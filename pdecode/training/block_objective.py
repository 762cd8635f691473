"""The set block objective (arXiv 2509.04185): next-token loss on the clean text, plus masked-token loss on blocks.

A row is the clean example followed by noised blocks of its answer, at the positions that they stand for. A noised
token sees its own block, both ways, and the clean tokens before that block. Slot i predicts token i, unshifted.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.launch import round_up
from pdecode.models import ForwardBatch, Transformer
from pdecode.sampling.scores import log_probability
from pdecode.training import hedging
from pdecode.training.data import Example
from pdecode.training.settings import Training


class Batch(NamedTuple):
    tokens: Any  # [B, T]
    positions: Any  # [B, T]
    blocks: Any  # [B, T] 0 for clean tokens, -1 for padding, otherwise the block's number
    starts: Any  # [B, T] the position at which a noised token's block begins
    masked: Any  # [B, T]
    scored: Any  # [B, n] the tokens that go through the head
    labels: Any  # [B, n]
    weights: Any  # [B, n, 2] in the next-token and the masked-token loss
    smoothing: Any  # [B, n] of hedged masks' labels; None where none is hedged

    def forward_batch(self) -> ForwardBatch:
        clean, ours, theirs = (self.blocks == 0)[:, None, :], self.blocks[:, :, None], self.blocks[:, None, :]
        horizon = jnp.where(self.blocks > 0, self.starts, self.positions + 1)
        mask = (clean & (self.positions[:, None, :] < horizon[:, :, None])) | ((ours > 0) & (ours == theirs))
        return ForwardBatch(self.tokens, self.positions, mask, self.blocks > 0, self.masked)


def losses(model: Transformer, batch: Batch, remat: bool = False) -> Array:
    """Returns the next-token loss, the masked-token loss and, for hedged masks, what shapes their entropy."""
    hidden = model.forward(None, batch.forward_batch(), remat=remat).hidden
    logits = model.logits(jnp.take_along_axis(hidden, batch.scored[:, :, None], 1, mode="clip"))
    logprobs = log_probability(logits, batch.labels)
    both = -(logprobs[..., None] * batch.weights).sum((0, 1))
    if batch.smoothing is None:
        return both
    shaping = hedging.shaping(logits, batch.labels, logprobs, batch.smoothing)
    return jnp.append(both, (shaping * batch.weights[..., 1]).sum())


class _Block(NamedTuple):
    start: int
    tokens: np.ndarray
    masked: np.ndarray
    hard: np.ndarray | None  # the tokens that hedged masks cannot foresee


class Noiser:
    """Lays examples out as batches, in at most three shapes, since each shape is compiled."""

    def __init__(
        self, examples: Sequence[Example], settings: Training, end_tokens: Collection[int], tokenizer: Any = None
    ) -> None:
        self._settings, self._end_tokens = settings, end_tokens
        self._largest = np.max([self._needs(example) for example in examples], 0)
        self._hard = hedging.HardTokens(examples, tokenizer) if settings.hedged else None

    def _needs(self, example: Example) -> tuple[int, int]:
        """Returns how many tokens an example has in all, and how many are scored."""
        answer, settings = len(example.answer or ()), self._settings
        noised = settings.copies * answer + settings.block_sizes[1] - 1
        return len(example.prompt) + answer + noised, noised + (0 if settings.gated else answer)

    def batch(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """Each of the two losses is a mean over the batch's tokens, and 0 if it has none."""
        needed = np.max([self._needs(example) for example in examples], 0)
        shares = (4, 2) if self._largest[0] > 256 else ()
        share = next((share for share in shares if (needed * share <= self._largest).all()), 1)
        width, scored = (round_up(-(-int(size) // share), 8) for size in self._largest)
        size = int(rng.integers(*self._settings.block_sizes, endpoint=True))
        batch = Batch(*map(np.stack, zip(*(self._row(example, size, width, scored, rng) for example in examples))))
        weights = batch.weights / np.maximum(batch.weights.sum((0, 1)), 1)
        return batch._replace(weights=weights, smoothing=batch.smoothing if self._hard else None)

    def _noised_copy(
        self, example: Example, hard_ones: np.ndarray | None, size: int, rng: np.random.Generator
    ) -> Iterator[_Block]:
        answer = np.array(example.answer)
        rate = 1.0 if rng.random() < self._settings.all_masked else rng.random()
        first = int(rng.integers(1, size + 1))  # verified blocks can start anywhere
        for start, length in [(0, first), *((start, size) for start in range(first, len(answer), size))]:
            tokens = answer[start : start + length]
            if answer[-1] in self._end_tokens:
                tokens = np.pad(tokens, (0, length - len(tokens)), "edge")
            masked = rng.random(len(tokens)) < rate
            hard = None if hard_ones is None else np.isin(start + np.arange(len(tokens)), hard_ones)
            if hard is not None and rate < 1:
                masked = hedging.masks(hard, masked, rng)
            if masked.any():
                yield _Block(len(example.prompt) + start, tokens, masked, hard)

    def _row(self, example: Example, size: int, width: int, scored: int, rng: np.random.Generator) -> Batch:
        clean = example.prompt + (example.answer or [])
        tokens, positions, numbers, starts = np.zeros((4, width), np.int32)
        heads, labels = np.zeros((2, scored), np.int32)
        weights, smoothing = np.zeros((scored, 2), np.float32), np.zeros(scored, np.float32)
        row = Batch(tokens, positions, numbers, starts, np.zeros(width, bool), heads, labels, weights, smoothing)
        row.blocks[len(clean) :] = -1
        row.tokens[: len(clean)], row.positions[: len(clean)] = clean, range(len(clean))
        # A gated adapter cannot change the clean half, so there is nothing to score there.
        count = 0 if self._settings.gated else len(example.answer or ())
        heads[:count], weights[:count, 0] = len(example.prompt) - 1 + np.arange(count), 1
        labels[:count] = clean[len(clean) - count :]

        # Spare copies fill what would be padding. Hedging leaves out some blocks, and so needs more.
        hard_ones, spares = (np.flatnonzero(self._hard.of(example)), 3) if self._hard else (None, 1)

        def noised(copies: int) -> list:
            return [block for _ in range(copies) for block in self._noised_copy(example, hard_ones, size, rng)]

        blocks, spare = noised(self._settings.copies), noised(spares)
        at = len(clean)
        for number, block in enumerate(blocks + [spare[i] for i in rng.permutation(len(spare))], 1):
            span, masks = slice(at, at + len(block.tokens)), slice(count, count + block.masked.sum())
            if span.stop <= width and masks.stop <= scored:
                row.tokens[span], row.masked[span] = np.where(block.masked, 0, block.tokens), block.masked
                row.positions[span] = block.start + np.arange(len(block.tokens))
                row.blocks[span], row.starts[span] = number, block.start
                heads[masks], labels[masks] = at + np.flatnonzero(block.masked), block.tokens[block.masked]
                smoothing[masks], weights[masks, 1] = (
                    (0, 1) if block.hard is None else hedging.smoothing_and_weights(block.hard[block.masked])
                )
                at, count = span.stop, masks.stop
        return row
