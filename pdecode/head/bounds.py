"""Bounds on logits. Both kinds give each row w a cheap centre q, so that |w.h - q.h| <= |w - q| |h|."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from pallas_kernels.head.reference import around
from pallas_kernels.launch import dot_transposed
from pdecode.ops import Backend
from pdecode.ops.sparse_head import rounding_step, sketch_bounds, sketch_product

_MOST_ROUNDED = 0.51  # steps by which rounding moves a value, with the error of dividing by the step
_UNDERFLOW = 1e-30  # more than all the products of a row can lose by being flushed to zero


def rounding(width: int) -> float:
    """Bounds the error of a float32 dot product, in any order and even with truncation, relative to |a| |b|."""
    return (width + 16) * 2.0**-23


def length(x: Array) -> Array:
    """Returns at least the Euclidean length along the last axis, however small or large the entries."""
    x = x.astype(jnp.float32)
    peak = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), _UNDERFLOW)
    return (peak * jnp.linalg.norm(x / peak, axis=-1, keepdims=True))[..., 0] * (1 + rounding(x.shape[-1]))


class Sketch(struct.PyTreeNode):
    """Each row's centre is a low-precision copy of itself: mean + scale * codes * columns."""

    codes: Array  # [V, E] int8, or [V, E / 2] pairs of int4
    scales: Array  # [V]
    mean: Array  # [E]
    columns: Array  # [E] powers of two that even out the columns; multiplying by them is exact
    radii: Array  # [V] the error per unit of |h * columns|
    slack: Array  # [V] the rounding of the exact logit and of the mean's, per unit of |h|
    directions: Array | None = None  # [n, E] along which the errors were made small, as `coarse` describes

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), len(self.mean)

    def centres(self, hidden: Array, backend: Backend) -> Array:
        """Less the mean's share, which ranks nothing."""
        return sketch_product(self._evened(hidden), self.codes, self.scales, backend)

    def interval(self, hidden: Array, centres: Array | None, backend: Backend) -> tuple[Array, Array]:
        """Returns the two bounds [B, V] around the `centres`, for callers that have them."""
        if centres is None:
            return sketch_bounds(self._evened(hidden), self.codes, self.scales, self.margins(hidden), backend)
        return around(centres, *self.margins(hidden))

    def _evened(self, hidden: Array) -> Array:
        return (hidden * self.columns).astype(hidden.dtype)

    def margins(self, hidden: Array) -> tuple[Array, Array, Array]:
        """Returns the operands of `around`. They allow for a product that has rounded the hidden state to integers.

        With a row w, its centre q and the rounded state g, w.h - q.g is (w - q).g + w.(h - g). The slack bounds |w|.
        """
        width, moved = len(self.mean), _MOST_ROUNDED * rounding_step(self._evened(hidden))[:, 0]
        per_radius = self._reach(hidden * self.columns) + moved * width**0.5
        per_slack = length(hidden) + moved * length(1 / self.columns) / rounding(width)
        factors = (hidden * self.mean).sum(-1), per_radius, per_slack, jnp.full(len(hidden), _UNDERFLOW)
        return jnp.stack(factors, 1), self.radii, self.slack

    def _reach(self, x: Array) -> Array:
        """Returns the most that a row's error e can add to its product with `x`, per unit of its radius.

        With directions A, the radius is the length of (e, A e). For any z, e.x is (e, A e).(x - z A, z).
        """
        if self.directions is None:
            return length(x)
        shares = dot_transposed(x, self.directions) / (1 + jnp.square(self.directions).sum(1))
        rest = x - dot_transposed(shares, self.directions.T)
        lost = rounding(len(self.directions)) * (length(x) + length(shares) * length(self.directions.ravel()))
        return length(jnp.concatenate([rest, shares], 1)) + lost


class Clusters(struct.PyTreeNode):
    """The bound of CSV-Decode (arXiv 2511.21702): a row's centre is its cluster's mean, with the cluster's radius."""

    means: Array  # [clusters, E]
    members: Array  # [V] each row's cluster
    radii: Array  # [clusters] the error per unit of |h|, rounding included

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.members), self.means.shape[1]

    def centres(self, hidden: Array, backend: Backend) -> Array:
        return dot_transposed(hidden.astype(jnp.float32), self.means)[..., self.members]

    def interval(self, hidden: Array, centres: Array | None, backend: Backend) -> tuple[Array, Array]:
        centres = self.centres(hidden, backend) if centres is None else centres
        errors = self.radii[self.members] * length(hidden)[:, None] + _UNDERFLOW
        return centres - errors, centres + errors


Bound = Sketch | Clusters
