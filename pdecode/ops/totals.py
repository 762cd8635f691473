"""Sums along an array's last axis that do not depend on its other axes.

XLA chooses the order of a sum by the whole array's shape, so a token's norm would change with its batch. The CPU's
kernel has one order. Elsewhere an invariant model adds integers, for which the order does not matter.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.operation import Operation, with_gradient_of

_LIMBS, _LIMB_BITS = 4, 11  # A million limbs of so many bits still add up within an int32.

# Its kernels take float32 [..., n] with the setting `of`, which is "values", "squares" or "exponentials". They return
# [..., 1], the sum of those. For the last it is the sum's logarithm.
TOTAL = Operation()


def unfused(product: Array) -> Array:
    """Has a product rounded before anything is added to it. XLA fuses the two in some passes and not in others."""
    return jnp.where(product == product, product, jnp.nan)


def row_sum(x: Array, backend: Backend | None) -> Array:
    return _total(x, backend, "values", lambda x, add: add(x))


def sum_of_squares(x: Array, backend: Backend | None) -> Array:
    return _total(x, backend, "squares", lambda x, add: add(jnp.square(x)))


def log_total(x: Array, backend: Backend | None, peak: Array | None = None) -> Array:
    """Returns the log-sum-exp. Giving the `peak` [..., 1], the largest values, saves a reading."""

    def by(x: Array, add: Callable) -> Array:
        top = lax.stop_gradient(x.max(-1, keepdims=True) if peak is None else peak)
        return jnp.log(add(jnp.exp(x - top), 1.0)) + top

    return _total(x, backend, "exponentials", by)


def _total(x: Array, backend: Backend | None, of: str, by: Callable[[Array, Callable], Array]) -> Array:
    """`by` computes the total with a given sum, which takes the terms and perhaps a bound on their size."""

    def plain(x: Array) -> Array:
        return by(x, lambda terms, _=None: terms.sum(-1, keepdims=True))

    if backend is None or backend.training:
        return plain(x)
    reference = with_gradient_of(plain, lambda x: by(x, _in_integers)) if backend.invariant else plain
    if sharding.mesh_of(x) is not None:
        return reference(x)
    return TOTAL.select(backend, None, reference, lambda kernel: kernel, of=of)(x)


def _in_integers(terms: Array, bound: Array | float | None = None) -> Array:
    """Sums the terms as fixed-point numbers, with 44 bits below the largest."""
    largest = jnp.abs(terms).max(-1, keepdims=True) if bound is None else jnp.float32(bound)
    exponent = jnp.clip(lax.bitcast_convert_type(largest, jnp.int32) >> 23, 1, 252) + 1
    unit, inverse = (lax.bitcast_convert_type(own << 23, jnp.float32) for own in (exponent, 254 - exponent))
    rest, sums = jnp.nan_to_num(terms * inverse, posinf=0, neginf=0), []
    for _ in range(_LIMBS):  # Each step is exact.
        limb = jnp.trunc(rest * 2**_LIMB_BITS)
        rest = rest * 2**_LIMB_BITS - limb
        sums.append(limb.astype(jnp.int32).sum(-1, keepdims=True))
    total: jax.typing.ArrayLike = 0.0
    for own in reversed(sums):
        total = (total + own.astype(jnp.float32)) * 2.0**-_LIMB_BITS
    return jnp.where(jnp.isfinite(terms).all(-1, keepdims=True), total * unit, jnp.nan)
