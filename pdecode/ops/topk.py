"""The k largest values along an axis that is not split over devices."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.operation import Operation

BLOCK = 128
TOP_K = Operation()  # Its kernels take the values and the rows that are wanted, with the setting `k`.


def top_k(values: Array, k: int, backend: Backend | None = None, wanted: Array | None = None) -> tuple[Array, Array]:
    """Returns the values and indices [..., k]. Rows that are not `wanted` [...] may get anything."""
    if backend is None or sharding.mesh_of(values) is not None:
        return _reference(values, k)
    search = TOP_K.select(backend, None, lambda x, _: _reference(x, k), lambda kernel: kernel, k=k)
    return search(values.astype(jnp.float32), wanted)


def _reference(values: Array, k: int) -> tuple[Array, Array]:
    """Finds the best blocks by their maxima, and searches only those."""
    if values.shape[-1] <= 2 * k * BLOCK:
        return tuple(lax.top_k(values, k))  # type: ignore[return-value]
    blocks, shape = rows_in_blocks(values), (*values.shape[:-1], k)
    best = lax.top_k(blocks.max(-1), k)[1]
    top, at = lax.top_k(lax.collapse(jnp.take_along_axis(blocks, best[..., None], 1, mode="clip"), 1), k)
    ids = jnp.take_along_axis(best, at // BLOCK, 1, mode="clip") * BLOCK + at % BLOCK
    return top.reshape(shape), ids.reshape(shape)


def rows_in_blocks(values: Array) -> Array:
    """Returns [rows, blocks, BLOCK]. All searches see the logits so, and XLA then finds their blocks' maxima once."""
    return in_blocks(lax.collapse(values[None], 0, -1), BLOCK)


def in_blocks(values: Array, size: int, fill: float = -jnp.inf) -> Array:
    """Reshapes [..., n] to [..., blocks, size]."""
    padded = pad_to(values, -1, size, constant_values=fill)
    return padded.reshape(*values.shape[:-1], padded.shape[-1] // size, size)  # With -1, an empty array would fail.
