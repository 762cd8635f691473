"""A row's text and its lists of ids, from which penalties and biases are worked out only in a pass that needs them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

NO_TOKEN = -1
_BLOCK, _WIDE_BLOCK = 1024, 16384  # tokens of a text that are looked at together

T = TypeVar("T")


class Bias(NamedTuple):
    """Each row's `logit_bias`, as lists."""

    ids: Any  # [B, n], with `NO_TOKEN` for none
    values: Any  # [B, n]

    @staticmethod
    def of(biases: Sequence[Mapping[int, float]], size: int) -> "Bias":
        ids, values = np.full((len(biases), size), NO_TOKEN, np.int32), np.zeros((len(biases), size), np.float32)
        for row, bias in enumerate(biases):
            ids[row, : len(bias)], values[row, : len(bias)] = list(bias), list(bias.values())
        return Bias(ids, values)


class History(NamedTuple):
    """What a row's next token depends on, beside its logits and its `Sampler`."""

    text: Array  # [B, capacity]
    lengths: Array  # [B]
    prompt_lengths: Array  # [B]
    stop_tokens: Array  # [B, n] ids, or `NO_TOKEN`
    bias: Bias

    @staticmethod
    def empty(rows: int) -> "History":
        zeros = jnp.zeros((rows, 1), jnp.int32)
        return History(zeros, zeros[:, 0], zeros[:, 0], zeros + NO_TOKEN, Bias(zeros, 0.0 * zeros))


def fold_text(add: Callable[[T, Array, Array], T], first: T, length: Array, capacity: int, wide: bool) -> T:
    """Folds over a text's positions in blocks, so that the cost follows its `length` and not its `capacity`.

    `add` takes the result so far, a block's positions, and which of those lie in the text and were in no earlier block.
    """
    size = min(_WIDE_BLOCK if wide else _BLOCK, capacity)

    def add_block(index: Array | int, result: T) -> T:
        positions = jnp.minimum(index * size, capacity - size) + jnp.arange(size, dtype=jnp.int32)
        return add(result, positions, (positions >= index * size) & (positions < length))

    return add_block(0, first) if size == capacity else lax.fori_loop(0, -(-length // size), add_block, first)


def add_at(table: Array, ids: Array, values: Array | int) -> Array:
    """Adds `values` to each row of `table` [B, V] at its `ids` [B, n]. An id outside the table is none."""
    values = jnp.broadcast_to(jnp.asarray(values, table.dtype), ids.shape)
    return jax.vmap(lambda row, at, x: row.at[at].add(x, mode="drop", wrap_negative_indices=False))(table, ids, values)
