"""Masked diffusion, for models whose tokens all see each other: LLaDA (arXiv 2502.09992) and Dream (arXiv 2508.15487).

The canvas is the prompt followed by a mask for each token of the limit. It is filled block by block, left to right.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pdecode.checks import check_choice, check_integer, check_number
from pdecode.decoding.method import MAX_WIDTH
from pdecode.decoding.methods import reveal
from pdecode.decoding.methods.blocks import Block, BlockMethod
from pdecode.decoding.state import Rows, State
from pdecode.errors import SettingError
from pdecode.models import Cache, ForwardBatch, PagedModel

_DEFAULT_THRESHOLD = 0.9
_HEAD_SIZES = 8  # XLA needs fixed shapes, so the head is compiled for this many counts of masked slots


@dataclass(frozen=True)
class MaskedDiffusion(BlockMethod):
    """Decodes LLaDA and Dream. At most one of `gamma`, `threshold` and `steps` may be given.

    Attributes:
        block_size: The slots that are filled together. Blocks follow each other from left to right.
        gamma: The entropy, in nats, that a pass may spend, as in `SetBlock`.
        threshold: A pass reveals every slot whose top probability reaches this, and always the best one (Fast-dLLM,
            arXiv 2505.22618). This is the default rule, at 0.9.
        steps: So many passes fill a block.
        prefix_cache: Keeps the keys of the text before a block while it is filled. That is cheaper, and approximate.

    Raises:
        SettingError: A value is out of range, two rules are given, or the model is causal.
    """

    block_size: int = 32
    gamma: Any = None
    threshold: Any = None
    steps: int | None = None
    prefix_cache: bool = False

    traced = ("gamma", "threshold")
    causal = autoregressive = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("block_size", self.block_size, 1, MAX_WIDTH)
        check_choice("prefix_cache", self.prefix_cache, (True, False))
        if sum(rule is not None for rule in (self.gamma, self.threshold, self.steps)) > 1:
            raise SettingError("Give only one of gamma, threshold and steps: each is a different reveal rule.")
        if self.gamma is not None:
            check_number("gamma", self.gamma, 0)
        if self.threshold is not None:
            check_number("threshold", self.threshold, 0, 1)
        if self.steps is not None:
            check_integer("steps", self.steps, 1)

    @property
    def uses_cache(self) -> bool:
        return self.prefix_cache

    def new_scratch(self, model: PagedModel, rows: Rows) -> Block:
        at = rows.produced[:, None] + jnp.arange(self.block_size)
        given, masked = _given(rows, at), at < rows.limits[:, None]
        return super().new_scratch(model, rows)._replace(tokens=jnp.maximum(given, 0), masked=masked & (given < 0))

    def choose(self, entropy: Array, top: Array, block: Block) -> Array:
        if self.gamma is not None:
            return reveal.entropy_bounded(entropy, block.masked, self.gamma)
        if self.steps is not None:
            return reveal.scheduled(top, block.masked, self.steps - block.age)
        return reveal.confident(top, block.masked, _DEFAULT_THRESHOLD if self.threshold is None else self.threshold)

    def predict(self, model: PagedModel, state: State) -> tuple[State, Array]:
        rows, block, shift = state.rows, state.scratch, int(model.config.shifted)
        starts = rows.lengths - shift  # the first position whose output the block needs

        def run(cache: Cache | None, first: Array, width: int) -> tuple[Array, Any]:
            hidden, new_kv, _ = model.forward(cache, _canvas(rows, block, first, width))
            at = (starts - first)[:, None] + jnp.arange(self.block_size)
            return jnp.take_along_axis(hidden, at[:, :, None], 1, mode="clip"), new_kv

        whole = functools.partial(run, None, jnp.zeros_like(starts), rows.text.shape[1])
        if not self.prefix_cache:
            return state, _masked_logits(model, whole()[0], block.masked)

        # Each row takes the path that it would take alone, whatever stage the others are at.
        opening = rows.running & (block.age == 0)
        nothing = jnp.zeros((*block.tokens.shape, model.config.hidden_size), model.dtype)

        def refresh(cache: Cache) -> tuple[Array, Cache]:
            hidden, new_kv = whole()
            emptied = cache.replace(lengths=jnp.where(opening, 0, cache.lengths))
            return hidden, model.commit(emptied, new_kv, jnp.where(opening, starts, 0))

        opened, cache = lax.cond(opening.any(), refresh, lambda cache: (nothing, cache), state.cache)
        width = rows.outputs + shift
        resumed = lax.cond((rows.running & ~opening).any(), lambda: run(cache, starts, width)[0], lambda: nothing)
        hidden = jnp.where(opening[:, None, None], opened, resumed)
        return state.replace(cache=cache), _masked_logits(model, hidden, block.masked)


def _given(rows: Rows, at: Array) -> Array:
    """Returns the template's tokens at output positions `at`, or -1."""
    if rows.template is None:
        return jnp.full(at.shape, -1, jnp.int32)
    return jnp.take_along_axis(rows.template, jnp.maximum(at, 0), 1, mode="clip")


def _canvas(rows: Rows, block: Block, first: Array, width: int) -> ForwardBatch:
    positions = first[:, None] + jnp.arange(width, dtype=jnp.int32)
    slot = positions - rows.lengths[:, None]
    in_block = jnp.take_along_axis(jnp.where(block.masked, -1, block.tokens), jnp.maximum(slot, 0), 1, mode="clip")
    ahead = jnp.where(slot < block.tokens.shape[1], in_block, _given(rows, positions - rows.prompt_lengths[:, None]))
    tokens = jnp.where(slot < 0, rows.read(first, width), ahead)
    real = (positions < (rows.prompt_lengths + rows.limits)[:, None]) & rows.running[:, None]
    mask = real[:, :, None] & real[:, None, :]
    return ForwardBatch(jnp.maximum(tokens, 0), positions, mask, masked=tokens < 0)


def _masked_logits(model: PagedModel, hidden: Array, masked: Array) -> Array:
    """Runs the head on the masked slots, rounded up to an eighth of the block. The other slots' logits mean nothing."""
    size = masked.shape[1]
    step = -(-size // _HEAD_SIZES)
    packed = jnp.take_along_axis(hidden, jnp.argsort(~masked, axis=1, stable=True)[:, :, None], 1, mode="clip")
    places = jnp.maximum(jnp.cumsum(masked, 1) - 1, 0)[:, :, None]

    def first(count: int) -> Array:
        return jnp.take_along_axis(model.logits(packed[:, :count]), places, 1, mode="clip")

    branches = [functools.partial(first, count) for count in range(step, size + step, step)]
    return lax.switch((masked.sum(1).max() - 1) // step, branches)
