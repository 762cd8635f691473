"""The head's products in plain JAX.

Codes are [V, E] int8, or [V, E / 2] uint8 holding two int4 each, the even column in the low half.
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.launch import dot_transposed, precision


def code_planes(codes: Array) -> list[Array]:
    """Returns the int32 values of the codes: one plane for int8; the even and the odd columns for int4."""
    wide = codes.astype(jnp.int32)
    return [wide] if codes.dtype == jnp.int8 else [(wide << 28) >> 28, (wide << 24) >> 28]


def input_planes(x: Array, codes: Array) -> list[Array]:
    """Returns the columns of x that meet each of `code_planes`."""
    return [x] if codes.dtype == jnp.int8 else [x[..., 0::2], x[..., 1::2]]


def planes_product(planes: list[Array], codes: Array) -> Array:
    """Small integers are exact in every float type, so this rounds only in the float32 sum."""
    first, *rest = (
        dot_transposed(x, plane.astype(jnp.float32).astype(x.dtype)) for x, plane in zip(planes, code_planes(codes))
    )
    return sum(rest, first)


def sketch_product(x: Array, codes: Array, scales: Array) -> Array:
    """Returns [N, E] times the codes, each row with its scale [V], as [N, V] float32."""
    return planes_product(input_planes(x, codes), codes) * scales


def around(centres: Array, factors: Array, radii: Array, slack: Array) -> tuple[Array, Array]:
    """With a row's four `factors` [N, 4], its bounds are centres + f0 -+ (radii * f1 + slack * f2 + f3)."""
    return interval(centres, [factors[:, index, None] for index in range(4)], radii, slack)


def interval(centres: Array, factors: list[Array], radii: Array, slack: Array) -> tuple[Array, Array]:
    """Returns the two bounds, for operands that broadcast to the centres."""
    centres, errors = centres + factors[0], radii * factors[1] + slack * factors[2] + factors[3]
    return centres - errors, centres + errors


def sketch_bounds(x: Array, codes: Array, scales: Array, *margins: Array) -> tuple[Array, Array]:
    return around(sketch_product(x, codes, scales), *margins)


def chosen_rows(x: Array, weight: Array, ids: Array, counts: Array) -> Array:
    """Returns [B, R] float32: x[b] . weight[ids[b, r]] for r < counts[b], and 0 after."""
    rows = weight[ids].astype(x.dtype)
    products = jnp.einsum("be,bre->br", x, rows, precision=precision(x.dtype), preferred_element_type=jnp.float32)
    return jnp.where(jnp.arange(ids.shape[1]) < counts[:, None], products, 0)
