"""Seeded operands for trying a kernel against its reference, with NaN wherever nothing may look."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import Inputs, Store

_WHOLE_PAGES = 24


def _normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    return np.float32(scale) * rng.standard_normal(shape, np.float32)


def attention(tokens: int, lengths: Any, heads: int, key_heads: int, size: int, page: int, dtype: Any) -> Inputs:
    """Returns a random mask in each run, after texts of `lengths` [B, runs]. They share whole pages, in any order."""
    rng, lengths = np.random.default_rng(tokens), np.int32(lengths)
    (batch, runs), columns = lengths.shape, np.arange(lengths.max() // page + 2)
    own, whole = _WHOLE_PAGES + np.arange(lengths.size).reshape(batch, runs, 1), lengths[..., None] // page
    shared = rng.integers(_WHOLE_PAGES, size=(batch, runs, len(columns)))
    table = np.int32(np.where(columns < whole, shared, np.where(columns == whole, own, -1)))
    filled = np.arange(page) < np.append([page] * _WHOLE_PAGES, lengths % page)[:, None]
    stored = np.full((2, 2, len(filled), key_heads, page, size), np.nan, np.float32)
    stored[:, 1] = np.where(filled[:, None, :, None], _normal(rng, *stored[:, 1].shape), np.nan)

    run, place = np.divmod(np.arange(tokens), tokens // runs)
    mask = np.tri(tokens, dtype=bool) & (run[:, None] == run) & (rng.random((batch, tokens, tokens)) < 0.5)
    mask |= np.eye(tokens, dtype=bool)
    new = _normal(rng, 2, batch, tokens, key_heads, size)
    if tokens > 1:  # the last token is padding
        mask[:, -1], new[:, :, -1] = False, np.nan
    floats = _normal(rng, batch, tokens, heads, size, scale=3 / size**0.5), *new, *stored
    queries, keys, values, *pool = (x.astype(jnp.dtype(dtype)) for x in floats)
    layout = mask, np.int32(lengths[:, run] + place), np.int32(1)
    return jax.tree.map(jnp.asarray, Inputs(queries, keys, values, *layout, Store(*pool, table, lengths)))  # type: ignore


def sketch(rows: int, vocab: int, width: int, bits: int, dtype: Any) -> tuple[Array, Array, Array]:
    """Returns the operands of `sketch_product`, whose results are about 1 in size."""
    rng = np.random.default_rng(rows)
    codes = rng.integers(0, 256, (vocab, width * bits // 8), np.uint8).view(np.int8 if bits == 8 else np.uint8)
    x, scales = _normal(rng, rows, width, scale=width**-0.5), _normal(rng, vocab, scale=2.0 ** (2 - bits))
    return jnp.asarray(x, dtype), jnp.asarray(codes), jnp.asarray(scales)


def margins(rows: int, vocab: int) -> tuple[Array, Array, Array]:
    """Returns the further operands of `sketch_bounds`."""
    rng = np.random.default_rng(vocab)
    factors, radii, slack = (jnp.asarray(rng.random(shape, np.float32)) for shape in ((rows, 4), vocab, vocab))
    return factors, radii, slack


def chosen(slots: int, vocab: int, width: int, weights: Any, dtype: Any) -> tuple[Array, Array, Array, Array]:
    """Returns the operands of `chosen_rows`, whose results are about 1 in size."""
    rng, peak = np.random.default_rng(slots), 127 if weights == jnp.int8 else 2
    x, ids = _normal(rng, 3, width, scale=width**-0.5 / peak), rng.integers(0, vocab, (3, slots), np.int32)
    ids[0, 0], weight = vocab - 1, peak * (2 * rng.random((vocab, width), np.float32) - 1)
    return jnp.asarray(x, dtype), jnp.asarray(weight, weights), jnp.asarray(ids), jnp.array([slots, slots // 3, 0])


def ragged(tile: int, outs: int, width: int, weights: Any, dtype: Any) -> tuple[Array, Array, Array]:
    """Returns the operands of a ragged product. One matrix owns no tile, and the last tile has no owner."""
    rng, peak = np.random.default_rng(tile), 127 if weights == jnp.int8 else 2
    x, weight = _normal(rng, 4 * tile, width, scale=width**-0.5 / peak), peak * (2 * rng.random((3, outs, width)) - 1)
    x[-tile:], weight[1] = np.nan, 0 if weights == jnp.int8 else np.nan
    return jnp.asarray(x, dtype), jnp.asarray(weight, weights), jnp.array([0, 2, 2, -1])
