"""What all the operations of one forward pass have in common."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from pallas_kernels.linear import Gating
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.linear import Linear, project
from pdecode.ops.matmul import summed
from pdecode.ops.norm import Norm


class ForwardContext(struct.PyTreeNode):
    """Where and in which type a pass runs, and which of its tokens count."""

    dtype: str = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    mesh: sharding.AnyMesh | None = struct.field(pytree_node=False)
    token_mask: Array | None = None  # [B, T] is False for padding. It is None unless a kernel can skip padding.
    lora_mask: Array | None = None  # [B, T] marks the tokens that LoRAs act on. None stands for all of them.
    adapter_slots: Array | None = None  # [B, T] gives each token its adapter in the layers' banks, or 0 for none.
    routing: Array | None = None  # [B, T, top_k] is one layer's part of a `ForwardBatch.routing`.
    uses_lora: bool = struct.field(pytree_node=False, default=True)
    fp8_cache: bool = struct.field(pytree_node=False, default=False)

    @property
    def mixes_segments(self) -> bool:
        """Whether attention can take a flat batch as it is. The CPU's kernel finds each segment's queries itself."""
        return self.token_mask is not None

    def normed(self, norm: Norm | None, x: Array) -> Array:
        """Applies a norm, and turns padding into zeros, which as a rule stay so through the products that follow."""
        x = x if norm is None else norm(x, self.backend)
        return x if self.token_mask is None else jnp.where(self.token_mask[..., None], x, 0)

    def project(self, x: Array, *linears: Linear) -> list[Array]:
        """Returns `x` [B, T, in] through each of the linear layers, in float32."""
        return [*map(summed, self.project_in_parts(x, *linears))]

    def project_in_parts(self, x: Array, *linears: Linear, gating: Gating | None = None) -> list[Array]:
        """Is `project`, but each result is [parts, B, T, out], which the operation that follows adds up."""
        adapted = self.uses_lora if self.lora_mask is None else self.lora_mask
        return project(x.astype(self.dtype), linears, self.backend, adapted, gating, self.adapter_slots)

    def by_rows(self, x: Array) -> Array:
        """Keeps `x` [B, ...] split by rows alone, as the residual stream is."""
        return sharding.constrain_rows(x, self.mesh)
