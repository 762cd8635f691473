"""Seeded operands for trying a kernel against its reference, with NaN wherever nothing may look."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.attention import Inputs, Store
from pallas_kernels.launch import pad_to
from pallas_kernels.linear import Weights, formats

# These are the arguments of `matrix` for every format that a checkpoint or `load` can give.
FORMATS: dict[str, dict[str, Any]] = {
    "bfloat16": {"kind": "bfloat16"},
    "int8": {"kind": "int8"},
    "fp8": {"kind": "fp8"},
    "block fp8": {"kind": "fp8", "group": 128},
    "int4": {"kind": "int4", "group": 32, "scale": "bfloat16"},
    "AWQ": {"kind": "int4", "group": 128, "scale": "float16", "zero": True},
    "8-bit GPTQ": {"kind": "int8", "group": 64, "scale": "float16", "zero": True},
    "MXFP4": {"kind": "fp4", "group": 32, "scale": "bfloat16"},
}
_WHOLE_PAGES = 24


def _normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    return np.float32(scale) * rng.standard_normal(shape, np.float32)


def attention(
    tokens: int, lengths: Any, heads: int, key_heads: int, size: int, page: int, dtype: Any, chain: bool = False
) -> Inputs:
    """Returns a random mask or a `chain` in each run, after texts of `lengths` [B, runs] that share whole pages."""
    rng, lengths = np.random.default_rng(tokens), np.int32(lengths)
    (batch, runs), columns = lengths.shape, np.arange(lengths.max() // page + 2)
    own, whole = _WHOLE_PAGES + np.arange(lengths.size).reshape(batch, runs, 1), lengths[..., None] // page
    shared = rng.integers(_WHOLE_PAGES, size=(batch, runs, len(columns)))
    table = np.int32(np.where(columns < whole, shared, np.where(columns == whole, own, -1)))
    filled = np.arange(page) < np.append([page] * _WHOLE_PAGES, lengths % page)[:, None]
    stored = np.full((2, 2, len(filled), key_heads, page, size), np.nan, np.float32)
    stored[:, 1] = np.where(filled[:, None, :, None], _normal(rng, *stored[:, 1].shape), np.nan)

    run, place = np.divmod(np.arange(tokens), tokens // runs)
    mask = np.tri(tokens, dtype=bool) & (run[:, None] == run) & (rng.random((batch, tokens, tokens)) < 0.5 + chain)
    mask |= np.eye(tokens, dtype=bool)
    new = _normal(rng, 2, batch, tokens, key_heads, size)
    if tokens > 1:  # the last token is padding
        mask[:, -1], new[:, :, -1] = False, np.nan
    floats = _normal(rng, batch, tokens, heads, size, scale=3 / size**0.5), *new, *stored
    queries, keys, values, *pool = (x.astype(jnp.dtype(dtype)) for x in floats)
    layout = mask, np.int32(lengths[:, run] + place), np.int32(1)
    return jax.tree.map(jnp.asarray, Inputs(queries, keys, values, *layout, Store(*pool, table, lengths)))  # type: ignore


def held_as(inputs: Inputs, dtype: Any, lanes: int = 1) -> Inputs:
    """Returns the inputs with their store in this type, and its heads padded to a multiple of `lanes`."""
    assert inputs.store is not None
    keys, values = (pad_to(x, 4, lanes).astype(dtype) for x in inputs.store[:2])
    new_keys, new_values = (x.astype(dtype).astype(x.dtype) for x in (inputs.keys, inputs.values))
    return inputs._replace(keys=new_keys, values=new_values, store=inputs.store._replace(keys=keys, values=values))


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


def chosen(slots: int, vocab: int, width: int, weights: Any, dtype: Any, rows: int = 3) -> tuple[Array, ...]:
    """Returns the operands of `chosen_rows`, whose results are about 1 in size."""
    rng, peak = np.random.default_rng(slots), 127 if weights == jnp.int8 else 2
    x, ids = _normal(rng, rows, width, scale=width**-0.5 / peak), rng.integers(0, vocab, (rows, slots), np.int32)
    ids[0, 0], weight = vocab - 1, peak * (2 * rng.random((vocab, width), np.float32) - 1)
    return (
        jnp.asarray(x, dtype),
        jnp.asarray(weight, weights),
        jnp.asarray(ids),
        jnp.resize(jnp.array([slots, slots // 3, 0]), (rows,)),
    )


def matrix(seed: int, outs: int, width: int, kind: str, group: int = 0, scale: Any = "float32", **extras: bool) -> Any:
    """Returns `Weights` whose products with `inputs` are about 1 in size. The extras are `zero` and `bias`."""
    rng, stored = np.random.default_rng(seed), jnp.dtype(formats.stored_type(kind))
    packing, factors = formats.PACKED.get(stored.name, 1), (outs, width // group) if group else (outs,)
    size = outs * width * (stored.itemsize if packing > 1 else 1) // packing
    codes = jnp.asarray(np.frombuffer(rng.bytes(size), stored if packing > 1 else np.int8).reshape(outs, -1))
    bias = jnp.asarray(_normal(rng, outs)) if extras.get("bias") else None
    if kind in ("float32", "bfloat16"):
        return Weights((codes / 64).astype(kind), bias=bias)
    if kind == "fp8":  # Every code occurs, but for the two that stand for NaN.
        codes = lax.bitcast_convert_type(jnp.where(codes & 127 == 127, 0, codes), stored)
    scales = jnp.asarray(rng.uniform(0.5, 1.5, factors) / (4 if packing > 1 else 100), scale)
    zero = jnp.asarray(rng.integers(-8, 8, factors, np.int8)) if extras.get("zero") else None
    return Weights(codes, scales, bias, zero)


def matrix_like(seed: int, like: Weights, outs: int, width: int | None = None) -> Weights:
    """Returns a `matrix` in the format of another, which may be mere shapes."""
    form = formats.kind_of(like.values), like.group * like.grouped, like.scale is not None and like.scale.dtype
    return matrix(seed, outs, width or like.width, *form, zero=like.zero is not None, bias=like.bias is not None)


def inputs(rows: int, width: int, dtype: Any) -> Array:
    """Returns rows whose length is about 1."""
    return jnp.asarray(_normal(np.random.default_rng(rows), rows, width, scale=width**-0.5), dtype)


def like(shapes: Any) -> Any:
    """Returns normal numbers in place of each array of a pytree."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(_normal(rng, *x.shape), x.dtype), shapes)
