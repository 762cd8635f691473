"""The running softmax of flash attention (arXiv 2205.14135): one block of keys at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import fp8
from pallas_kernels.launch import dot_transposed, precision

FLOOR = -1e30  # finite, so that a query with no key gives 0 and not NaN


class Partial(NamedTuple):
    peak: Array  # [queries, 1] the largest score so far
    total: Array  # [queries, 1] the sum of exp(score - peak)
    sums: Array  # [queries, D] the values, weighted likewise

    @staticmethod
    def empty(*shape: int) -> "Partial":
        column = (*shape[:-1], 1)
        zeros = jnp.zeros(column, jnp.float32)
        return Partial(jnp.full(column, FLOOR, jnp.float32), zeros, jnp.zeros(shape, jnp.float32))

    def add(self, queries: Array, keys: Array, values: Array, visible: Array, cap: float | None = None) -> "Partial":
        """Takes in keys and values [keys, D], of which each query sees `visible` [queries, keys]."""
        scores = dot_transposed(queries, keys)
        scores = jnp.where(visible, scores if cap is None else cap * jnp.tanh(scores / cap), -jnp.inf)
        peak = jnp.maximum(self.peak, lax.stop_gradient(scores).max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        weighted = jnp.dot(
            weights.astype(values.dtype), values, precision=precision(values.dtype), preferred_element_type=jnp.float32
        )
        return Partial(peak, self.total * decay + weights.sum(-1, keepdims=True), self.sums * decay + weighted)

    def add_stored(
        self, queries: Array, keys: Array, values: Array, first: Array, length: Array, horizon: Array, cap: float | None
    ) -> "Partial":
        """Takes in a stored block from position `first`. A query sees what is above its `horizon` [queries, 1]."""
        if keys.dtype != queries.dtype:
            keys, values = (fp8.widened(x).astype(queries.dtype) for x in (keys, values))
        slots = first + lax.broadcasted_iota(jnp.int32, (len(queries), len(keys)), 1)
        places = first + lax.broadcasted_iota(jnp.int32, values.shape, 0)
        values = jnp.where((places < length) & (places > horizon.min()), values, jnp.zeros_like(values))
        return self.add(queries, keys, values, (slots < length) & (slots > horizon), cap)

    def result(self) -> Array:
        return self.sums / jnp.where(self.total == 0, 1, self.total)

    def log_total(self) -> Array:
        return self.peak + jnp.log(jnp.maximum(self.total, 1))  # a total is 0 or at least 1
