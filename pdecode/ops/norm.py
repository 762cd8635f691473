"""RMS norm and layer norm."""

from flax import struct
from jax import Array, lax

from pdecode.ops.backend import Backend
from pdecode.ops.totals import row_sum, sum_of_squares, unfused


class Norm(struct.PyTreeNode):
    """An RMS norm, or a layer norm if it has a bias."""

    weight: Array
    bias: Array | None
    eps: float = struct.field(pytree_node=False)
    offset: float = struct.field(pytree_node=False, default=0.0)  # It is added to every stored weight.

    def __call__(self, x: Array, backend: Backend | None) -> Array:
        x = x if self.bias is None else x - unfused(row_sum(x, backend) / x.shape[-1])
        return self.scaled(normalized(x, self.eps, backend))

    def scaled(self, x: Array) -> Array:
        """Applies the weights to an `x` that is normalised already."""
        x = unfused(x * (self.weight + self.offset))
        return x if self.bias is None else x + self.bias


def normalized(x: Array, eps: float, backend: Backend | None) -> Array:
    """Divides by the root mean square.

    For a lone token that is one number, which XLA would regroup with any other scalar before or after it.
    """
    in_order = backend is not None and backend.keeps_order
    apart = lax.optimization_barrier if in_order else lambda x: x
    return apart((x := apart(x)) * inverse_rms(x, eps, backend))


def inverse_rms(x: Array, eps: float, backend: Backend | None) -> Array:
    return lax.rsqrt(unfused(sum_of_squares(x, backend) / x.shape[-1]) + eps)
