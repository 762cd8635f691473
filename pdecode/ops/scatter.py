"""Writes rows of a cache in place."""

import math

import jax.numpy as jnp
from jax import Array, lax

from pdecode.ops.backend import Backend
from pdecode.ops.operation import Operation
from pdecode.sharding import AnyMesh

SET_ROWS = Operation()  # Its kernels take the first three arguments of `set_rows`.


def set_rows(stored: Array, at: Array, new: Array, backend: Backend, mesh: AnyMesh | None) -> Array:
    """Writes rows at `at`, which indexes the leading axes of `stored` as one. It drops those past the end."""
    return SET_ROWS.select(backend, mesh, _scattered, lambda kernel: kernel, stored)(stored, at, new)


def _scattered(stored: Array, at: Array, new: Array) -> Array:
    """Flattens the array, since every compiler scatters whole rows in place.

    With a window on both sides of the indexed axes, the TPU's picks a layout that the kernels cannot read, and so
    copies the cache at every pass.
    """
    row, at = new.shape[at.ndim :], at.ravel()
    leading = stored.shape[: -len(row)]
    count = math.prod(leading)
    at = jnp.where(at < count, at, count + jnp.arange(len(at)))  # They are unique, so no write need be atomic.
    new = new.reshape(-1, *row)

    def flattened(stored: Array) -> Array:
        return stored.reshape(count, *row).at[at].set(new, mode="drop", unique_indices=True).reshape(stored.shape)

    def as_it_is(stored: Array) -> Array:
        """The CPU's compiler copies an array that is reshaped in a loop, if it has an axis of size 1."""
        strides = [math.prod(leading[axis + 1 :]) for axis in range(len(leading))]
        index = (lax.div(at, strides[0]), *(lax.rem(lax.div(at, s), n) for s, n in zip(strides[1:], leading[1:])))
        return stored.at[index].set(new, mode="drop", unique_indices=True)

    return lax.platform_dependent(stored, cpu=as_it_is, default=flattened)
