"""The CPU kernels as JAX functions. Their operands stand in the order in which handlers.cc reads them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import Inputs

GROUPS = {"int8": 64, "int4": 32}  # the columns that share a scale, as in integers.h
_NO_WINDOW = 2**30
_PRECISIONS, _TERMS = ("float32", "bfloat16", "fp8"), ("values", "squares", "exponentials")  # as in kernels.h

Weights = tuple[Any, Any, Any, Any]  # These are the values, scale, bias and zero points of `ops.quantization.Weights`.


class Lora(NamedTuple):
    """With `ranks` it is a bank of them, in float32, as `ops.lora.LoraBank` describes."""

    down: Array
    up: Array
    ranks: Array | None = None


class Stream(NamedTuple):
    """The residual stream, and the RMS norm through which half a layer reads it."""

    x: Array  # [B, T, E]
    real: Array  # [B, T]
    norm: Array  # [E]
    epsilon: float
    offset: float
    scale: float  # of what the half adds
    dtype: str  # to which the products' inputs are rounded
    adapted: Array  # [B, T] the tokens that the LoRAs act on, or for banks each token's slot
    loras: Sequence[Lora]  # for each of the half's matrices or for none


def _call(target: str, shapes: Sequence[Any], *operands: Any, **attributes: Any) -> list[Array]:
    """An operand may be a tuple of them, and None is passed as an empty array. A bare shape is of float32."""
    results = [jax.ShapeDtypeStruct(x, jnp.float32) if isinstance(x, tuple) else x for x in shapes]
    arrays = [np.zeros(0, np.float32) if x is None else x for x in jax.tree.leaves(operands, lambda x: x is None)]
    return list(jax.ffi.ffi_call(f"pdecode_{target}", results, vmap_method="sequential")(*arrays, **attributes))


def _floats(*arrays: Array | None) -> list[Array | None]:
    return [None if x is None else x.astype(jnp.float32) for x in arrays]


def _integers(*arrays: Array) -> list[Array]:
    return [x.astype(jnp.int32) for x in arrays]


def _checked(weights: Weights) -> tuple[Array | None, ...]:
    """The kernels trust these types."""
    values, scale, bias, zero = weights
    if scale is not None and (scale.ndim == 1 or scale.dtype.itemsize != 2):
        scale = scale.astype(jnp.float32)
    return values, scale, *_floats(bias), None if zero is None else zero.astype(jnp.int8)


def matmul(x: Array, matrices: Sequence[Weights]) -> list[Array]:
    """Returns `x @ w.T` in float32 for each of the matrices, which are of one kind. A row of zeros costs nothing."""
    shapes = [(*x.shape[:-1], len(matrix[0])) for matrix in matrices]
    return _call("matmul", shapes, _floats(x), *map(_checked, matrices))


def banked_lora(x: Array, banks: Sequence[Lora], slots: Array) -> list[Array]:
    """Returns what each bank adds to the product with `x`. Only the slots that some token has are read."""
    shapes = [(*x.shape[:-1], bank.up.shape[1]) for bank in banks]
    attributes = {"loras": np.int32(len(banks)), "operands": np.int32(_PRECISIONS.index(x.dtype.name))}
    return _call("banked_lora", shapes, _floats(x), _loras(banks, slots), **attributes)


def sketch_product(x: Array, steps: Array, codes: Array, scales: Array) -> Array:
    """`x` holds whole numbers of each row's step. They are under 2**15 in size, and add up to less than 2**24."""
    return _call("sketch_product", [(len(x), len(codes))], _floats(x, steps), _checked((codes, scales, None, None)))[0]


def chosen_rows(x: Array, weight: Array, ids: Array, counts: Array) -> Array:
    return _call("chosen_rows", [ids.shape], _floats(x), (weight, None, None, None), ids, counts)[0]


def take_rows(weight: Array, ids: Array) -> Array:
    """Returns rows of a bfloat16 matrix, in float32. An id outside the matrix gives zeros."""
    return _call("take_rows", [(*ids.shape, weight.shape[1])], weight, ids.astype(jnp.int32))[0]


def set_rows(stored: Array, at: Array, new: Array) -> Array:
    call = jax.ffi.ffi_call("pdecode_set_rows", stored, vmap_method="sequential", input_output_aliases={0: 0})
    return call(stored, *_integers(at), new.astype(stored.dtype))  # type: ignore


def top_k(values: Array, k: int, wanted: Array | None = None) -> tuple[Array, Array]:
    """Computes `lax.top_k` for a small k. NaN counts as -inf. Rows that are not `wanted` [...] are not searched."""
    shape = (*values.shape[:-1], k)
    best, ids = _call("top_k", [shape, jax.ShapeDtypeStruct(shape, jnp.int32)], _floats(values), wanted)
    return best, ids


def totals(x: Array, of: str) -> Array:
    return _call("totals", [(*x.shape[:-1], 1)], _floats(x), terms=np.int32(_TERMS.index(of)))[0]


def contenders(
    x: Array, weight: Array, bounds: Sequence[Array], noise: Sequence[Array], ranks: Array, slots: int
) -> list[Array]:
    """Returns the ids [B, slots] of the tokens that may have the best scores, their number, and the logits computed.

    `bounds` are the centres and their margins. `noise` has the temperatures, margins and salts of kernels.h's `Search`.
    """
    shapes = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((len(x), slots), (len(x),), (len(x),))]
    operands = _floats(x, *bounds, *noise[:2]), noise[2:], _integers(ranks), (weight, None, None, None)
    return _call("contenders", shapes, operands)


def attention(inputs: Inputs, window: int | None, sinks: Array | None = None, cap: float | None = None) -> Array:
    [result] = _attend("attention", [inputs.queries.shape], inputs, window, cap, _floats(*inputs[:3], sinks))
    return result.astype(inputs.queries.dtype)


def mix(
    stream: Stream,
    matrices: Sequence[Weights],
    head_norms: Sequence[Array | None],
    rotation: Sequence[Array] | None,
    sinks: Array | None,
    inputs: Inputs,
    window: int | None,
    query_scale: float,
    cap: float | None,
    fp8_cache: bool,
) -> list[Array]:
    """Returns the stream after attention, and the new keys and values.

    Of those and the queries, `inputs` holds only shapes.

    The matrices are the queries', keys', values' and output's.
    """
    operands, attributes = _half(stream, matrices)
    turning = _floats(*head_norms), _floats(*rotation) if rotation else (None, None, None)
    shapes = [stream.x.shape, inputs.keys.shape, inputs.keys.shape]
    attributes["query_scale"] = np.float32(query_scale)
    attributes["pairs"] = np.int32(rotation[0].shape[-1] if rotation else 0)
    attributes["cached"] = np.int32(_PRECISIONS.index("fp8" if fp8_cache else "float32"))
    x, *new = _attend("mix", shapes, inputs, window, cap, operands, turning, _floats(sinks), **attributes)
    return [x, *(own.astype(stream.dtype) for own in new)]


def feed_forward(stream: Stream, matrices: Sequence[Weights]) -> Array:
    """Returns the stream after the gate, up and down matrices, with SiLU."""
    operands, attributes = _half(stream, matrices)
    return _call("feed_forward", [stream.x.shape], operands, **attributes)[0]


def experts(x: Array, ids: Array, shares: Array, matrices: Sequence[Weights], gating: Any) -> Array:
    """Runs x [N, E] through the experts `ids` [N, chosen] of the stacked gate, up and down matrices."""
    operands = _floats(x, shares), ids.astype(jnp.int32), *map(_checked, matrices)
    return _call("experts", [x.shape], operands, **{name: np.float32(x) for name, x in gating._asdict().items()})[0]


def delta_rule(
    matrices: Array, texts: Sequence[Array], layer: Array, tokens: Sequence[Array], mask: Array
) -> list[Array]:
    """Returns the results and the updates, from a pool's `matrices`. `texts` are the last three of delta::Layout."""
    return _call("delta_rule", [tokens[2].shape] * 2, matrices, _integers(*texts, layer), _floats(*tokens), mask)


def delta_commit(
    matrices: Array, texts: Sequence[Array], steps: Sequence[Array], offsets: Array, counts: Array
) -> Array:
    call = jax.ffi.ffi_call("pdecode_delta_commit", matrices, vmap_method="sequential", input_output_aliases={0: 0})
    return call(matrices, *_integers(*texts), *_floats(*steps), *_integers(offsets, counts))  # type: ignore


def _loras(loras: Sequence[Lora], slots: Array) -> Any:
    return _integers(slots), [((x.down, None, None, None), (x.up, None, None, None), x.ranks) for x in loras]


def _half(stream: Stream, matrices: Sequence[Weights]) -> tuple[Any, dict[str, Any]]:
    loras = _loras(stream.loras, stream.adapted) if stream.loras else ()
    operands = _floats(stream.x), stream.real, _floats(stream.norm), loras, *map(_checked, matrices)
    attributes = {name: np.float32(getattr(stream, name)) for name in ("epsilon", "offset", "scale")}
    return operands, attributes | {
        "loras": np.int32(len(stream.loras)),
        "operands": np.int32(_PRECISIONS.index(stream.dtype)),
    }


def _attend(
    target: str, shapes: Any, inputs: Inputs, window: int | None, cap: float | None, *first: Any, **more: Any
) -> list[Array]:
    last = inputs.mask, inputs.positions, inputs.layer, inputs.store or ()
    more["cap"] = np.float32(cap or 0)
    return _call(target, shapes, *first, *last, window=np.int32(min(window or _NO_WINDOW, _NO_WINDOW)), **more)
