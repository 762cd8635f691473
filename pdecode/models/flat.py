"""One flat batch: draft trees and prefill chunks side by side, so that a pass reads the weights once for all.

Each shard along `data` has one row of tokens, and each token has a segment id that names its text. Products, norms and
experts see just that. The mixers also get the `sections`, since a tree and a chunk want different tiles of queries.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pdecode.models.batch import ForwardBatch, Output, at_places


class Section(struct.PyTreeNode):
    """A batch [B, T] that fills a stretch of a flat batch [shards, N].

    Attributes:
        start: Where that stretch begins.
        origins: [shards, n] says which of its tokens each place there holds. It is None if they all stand in order.
    """

    batch: ForwardBatch
    shards: int = struct.field(pytree_node=False)
    start: int = struct.field(pytree_node=False, default=0)
    origins: Array | None = None

    @staticmethod
    def packed(batch: ForwardBatch, shards: int, budget: int) -> "Section":
        """Returns a section of so many places on each shard, which must be enough for all that is not padding."""
        section = Section(batch, shards)
        return section.replace(origins=jnp.argsort(~section.flat(batch.mask.any(2)), 1)[:, :budget])

    @property
    def size(self) -> int:
        return self.batch.tokens.size // self.shards if self.origins is None else self.origins.shape[1]

    def flat(self, values: Any) -> Any:
        """Turns each array [B, T, ...] of a pytree into this section's stretch [shards, n, ...]."""
        in_order = jax.tree.map(
            lambda x: x.reshape(self.shards, self.batch.tokens.size // self.shards, *x.shape[2:]), values
        )
        return in_order if self.origins is None else at_places(in_order, self.origins)

    def own(self, values: Any) -> Any:
        """Takes this section's tokens [B, T, ...] out of each array [shards, N, ...]. Those left out get zeros."""

        def take(x: Array) -> Array:
            x = x[:, self.start : self.start + self.size]
            if self.origins is not None:
                real = self.batch.mask.any(2).reshape(self.shards, -1)
                x = jnp.where(real.reshape(*real.shape, *[1] * (x.ndim - 2)), at_places(x, jnp.cumsum(real, 1) - 1), 0)
            return x.reshape(*self.batch.tokens.shape, *x.shape[2:])

        return jax.tree.map(take, values)

    def output(self, flat: Output) -> Output:
        """Returns its part of a flat pass's output."""
        return Output(self.own(flat.hidden), jax.tree.map(jax.vmap(self.own), flat.new_kv), self.own(flat.states))

    def _segment_ids(self) -> Array:
        (rows, tokens), ids = self.batch.tokens.shape, self.batch.segment_ids
        ids = jnp.arange(rows, dtype=jnp.int32)[:, None] % (rows // self.shards) if ids is None else ids
        return self.flat(jnp.repeat(ids, tokens // ids.shape[1], 1))

    def _mask(self, total: int) -> Array:
        """Returns [shards, n, total], which tokens of the flat batch each of its own sees."""
        rows, nodes = self.flat(tuple(jnp.indices(self.batch.tokens.shape)))
        mask = jnp.take_along_axis(self.flat(self.batch.mask), nodes[:, None], 2, mode="clip")
        mask &= rows[:, :, None] == rows[:, None]
        return jnp.pad(mask, [(0, 0), (0, 0), (self.start, total - self.start - self.size)])


def flatten(sections: Sequence[Section]) -> ForwardBatch:
    """Returns the flat batch that holds these sections, one after another. All must continue the same cache's texts."""
    placed, total = [], 0
    for section in sections:
        placed.append(section.replace(start=total))
        total += section.size

    def joined(name: str) -> Any:
        values = [getattr(x.batch, name) for x in placed]
        if all(x is None for x in values):
            return None
        given = (jnp.zeros(x.batch.tokens.shape, bool) if own is None else own for x, own in zip(placed, values))
        return jnp.concatenate([x.flat(own) for x, own in zip(placed, given)], 1)

    return ForwardBatch(
        mask=jnp.concatenate([x._mask(total) for x in placed], 1),
        segment_ids=jnp.concatenate([x._segment_ids() for x in placed], 1),
        sections=tuple(placed),
        **{name: joined(name) for name in ("tokens", "positions", "slots", "masked")},
    )


def by_section(mix: Callable[[Any, Any], Any], sections: Sequence[tuple[Section, Any]], values: Any) -> Any:
    """Calls `mix(metadata, values)` for each section with its metadata, and returns the results as flat arrays."""
    results = [section.flat(mix(metadata, section.own(values))) for section, metadata in sections]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *results)
