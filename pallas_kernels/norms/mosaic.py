"""The steps between a layer's products, for Hopper and newer GPUs. Each also adds up the last product's splits."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.launch import Interpret

_THREADS, _LANES = 128, 32  # of a program and of a warp
_MOST_PER_THREAD = 96  # values of a token that fit in its registers


def supports_width(width: int) -> bool:
    return width % 64 == 0 and width // _THREADS <= _MOST_PER_THREAD


def supports_heads(head_dim: int, group: int) -> bool:
    return (
        head_dim in (64, 128, 256)
        and (group + 2) * head_dim // (_THREADS if head_dim == 256 else _LANES) <= _MOST_PER_THREAD
    )


def _read(ref: Any) -> Array:
    return mosaic.read(ref, mosaic.vector)


def _summed(parts: Any, *index: Any) -> Array:
    return functools.reduce(jnp.add, (_read(parts.at[(part, *index)]) for part in range(parts.shape[0])))


def _inverse_rms(pieces: Sequence[Array], eps: float) -> Array:
    squares = [x * x for x in pieces]
    squares = [functools.reduce(jnp.add, squares)] if len({*map(len, pieces)}) == 1 else squares
    return lax.rsqrt(functools.reduce(jnp.add, (x.sum() for x in squares)) * (1 / sum(map(len, pieces))) + eps)


def add_and_norm(
    x: Array, parts: Array | None, weight: Array, eps: float, offset: float, dtype: Any, interpret: Interpret = False
) -> tuple[Array, Array]:
    """Returns `x` [N, E] plus the `parts` [n, N, E], and its RMS norm in `dtype`. A program takes one token."""

    def kernel(index: list[Array], operands: tuple, total: Any, normed: Any) -> None:
        (token,), (x, parts, weight) = index, operands
        values = [_read(x.at[token, at]) for at in pieces]
        values = values if parts is None else [own + _summed(parts, token, at) for own, at in zip(values, pieces)]
        factor = _inverse_rms(values, eps)
        for own, at in zip(values, pieces):
            normed[token, at] = (own * factor * (_read(weight.at[at]) + offset)).astype(dtype)
            total[token, at] = own

    even, rest = divmod(x.shape[1], _THREADS)  # Every warp holds all of what cannot be dealt out evenly.
    pieces = [pl.ds(start, size) for start, size in ((0, even * _THREADS), (even * _THREADS, rest)) if size]
    results = [jax.ShapeDtypeStruct(x.shape, own) for own in (x.dtype, dtype)]
    return tuple(mosaic.launch(kernel, "add_and_norm", results, x.shape[:1], interpret=interpret)((x, parts, weight)))


def prepare_heads(
    parts: Sequence[Array],
    weights: Sequence[Array] | None,
    rotation: Sequence[Array] | None,
    *,
    head_dim: int,
    query_scale: float,
    eps: float,
    offset: float,
    dtype: Any,
    interpret: Interpret = False,
) -> list[Array]:
    """Norms and rotates queries and keys. A program takes one token's key head, with its value and its queries.

    Args:
        parts: The products [n, B, T, heads * D] that give the queries, the keys and the values.
        weights: Those of the queries' and the keys' RMS norms, [D] each.
        rotation: The cosines and the sines [B, T, D / 2], and each token's own scale [B, T] for its queries.
        head_dim: D.
        query_scale: Multiplies all queries.
        eps: The norms'.
        offset: Is added to their weights.
        dtype: The type of the results.
        interpret: Whether to run it in the interpreter.

    Returns:
        The queries, keys and values, each [B, T, heads, D].
    """
    _, batch, tokens, _ = parts[0].shape
    key_heads, group, half = parts[1].shape[3] // head_dim, parts[0].shape[3] // parts[1].shape[3], head_dim // 2

    def kernel(at: list[Array], operands: tuple, queries: Any, keys: Any, values: Any) -> None:
        (row, token), head, (parts, weights, rotation) = mosaic.unravel(at[0], tokens), at[1], operands

        def halves(kind: int, head: Array) -> list[Array]:
            return [_summed(parts[kind], row, token, head, side) for side in range(2)]

        def prepared(kind: int, head: Array) -> list[Array]:
            first, second = sides = halves(kind, head)
            if weights is not None:
                factor = _inverse_rms(sides, eps)
                first, second = (x * factor * (_read(weights[kind].at[side]) + offset) for side, x in enumerate(sides))
            if rotation is None:
                return [first, second]
            cos, sin = (_read(x.at[row, token]) for x in rotation[:2])
            return [first * cos - second * sin, second * cos + first * sin]

        # All is read before anything is written, since a write makes the threads wait for each other.
        scale = query_scale if rotation is None else query_scale * rotation[2][row, token]
        made = [(keys.at[row, token, head], prepared(1, head)), (values.at[row, token, head], halves(2, head))]
        for member in range(group):
            made.append((queries.at[row, head, token, member], [x * scale for x in prepared(0, head * group + member)]))
        for ref, sides in made:
            ref[0], ref[1] = (x.astype(dtype) for x in sides)

    # The queries are laid out by key head, as attention reads them, so XLA finds that nothing need be transposed.
    shapes = (batch, key_heads, tokens, group, 2, half), *[(batch, tokens, key_heads, 2, half)] * 2
    results, sizes = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes], (batch * tokens, key_heads)
    in_halves = [x.reshape(*x.shape[:3], -1, 2, half) for x in parts], weights and [x.reshape(2, -1) for x in weights]
    queries, *others = mosaic.launch(kernel, "prepare_heads", results, sizes, interpret=interpret)(
        (*in_halves, rotation)
    )
    return [x.reshape(batch, tokens, -1, head_dim) for x in (queries.swapaxes(1, 2), *others)]
