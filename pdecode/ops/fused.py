"""Operations that run half of a decoder layer at once: a norm, several products, and the residual's addition.

They have no reference of their own. The layer passes its unfused computation, which also gives the gradients.
"""

from flax import struct
from jax import Array

from pdecode.ops.context import ForwardContext
from pdecode.ops.norm import Norm
from pdecode.ops.operation import Operation

# Its kernels take a `Residual` and the gate, up and down `Linear`s, with the setting `activation`.
FUSED_MLP = Operation()
# Its kernels take a `Residual`, the query, key, value and output `Linear`s, the query's and key's `Norm`s, the
# rotation, the sinks and attention's `Inputs`, whose queries and keys are mere shapes. Its settings are `window`,
# `query_scale` and `cap`. They return the stream, and the new keys and values.
FUSED_ATTENTION = Operation()


class Residual(struct.PyTreeNode):
    """The residual stream, with the norms around the half of a layer that adds to it."""

    context: ForwardContext
    x: Array  # [B, T, E]
    norm: Norm | None
    output_norm: Norm | None
    scale: float = struct.field(pytree_node=False)  # It multiplies what is added.

    @property
    def normed(self) -> Array:
        return self.context.normed(self.norm, self.x)

    def plus(self, addition: Array) -> Array:
        addition = addition if self.output_norm is None else self.output_norm(addition)
        return self.context.by_rows(self.x + addition * self.scale)
