"""The eight-bit floats of weights, activations and the KV cache, with four bits of exponent and three of mantissa."""

import jax
import jax.numpy as jnp
from jax import Array, lax

FP8 = jnp.float8_e4m3fn
LARGEST, _SMALLEST = 448.0, 2.0**-9


def as_bytes(x: Array) -> Array:
    """Returns fp8 as int8, for `widened`, and any other array as it is. Triton has no fp8 before the Ada cards."""
    return lax.bitcast_convert_type(x, jnp.int8) if x.dtype == FP8 else x


def widened(codes: Array) -> Array:
    """Returns float32, for fp8 or for its bytes. Those are a float16's upper bits, with one bit less of exponent."""
    if codes.dtype != jnp.int8:
        return codes.astype(jnp.float32)
    wide = codes.astype(jnp.int16)  # This repeats the sign, of which the mask keeps the copy that lands on top.
    values = lax.bitcast_convert_type(wide << 7 & ~0x4000, jnp.float16).astype(jnp.float32) * 256
    return jnp.where(jnp.abs(values) > LARGEST, jnp.nan, values)


@jax.custom_jvp
def rounded(x: Array) -> Array:
    """Returns the nearest numbers that fp8 holds, in the type of `x`. Its gradient is that of the identity.

    What is too large becomes the largest, but an infinity becomes NaN. A cast there and back would not do, since XLA
    may drop that.
    """
    wide = jnp.where(jnp.isinf(x), jnp.nan, jnp.clip(x, -LARGEST, LARGEST)).astype(jnp.float32)
    subnormal = jnp.round(wide / _SMALLEST) * _SMALLEST
    return jnp.where(jnp.abs(wide) < 8 * _SMALLEST, subnormal, lax.reduce_precision(wide, 8, 3)).astype(x.dtype)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))


def by_rows(x: Array) -> tuple[Array, Array]:
    """Returns `rounded` codes [..., n] and their scale [..., 1], in float32. Each row is rounded by itself."""
    scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32), 1e-30) / LARGEST
    return rounded(x / scale), scale
