"""RMS norm and layer norm."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax


class Norm(struct.PyTreeNode):
    """An RMS norm, or a layer norm if it has a bias."""

    weight: Array
    bias: Array | None
    eps: float = struct.field(pytree_node=False)
    offset: float = struct.field(pytree_node=False, default=0.0)  # It is added to every stored weight.

    def __call__(self, x: Array) -> Array:
        x = x if self.bias is None else x - x.mean(-1, keepdims=True)
        return self.scaled(x * inverse_rms(x, self.eps))

    def scaled(self, x: Array) -> Array:
        """Applies the weights to an `x` that is normalised already."""
        x *= self.weight + self.offset
        return x if self.bias is None else x + self.bias


def inverse_rms(x: Array, eps: float) -> Array:
    return lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
