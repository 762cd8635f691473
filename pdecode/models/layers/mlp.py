"""The dense feed-forward part."""

import functools
from typing import Any

import jax
from flax import struct
from jax import Array

from pallas_kernels.linear import Gating
from pdecode.models.config import ModelConfig
from pdecode.models.placement import Placement
from pdecode.ops import ForwardContext, Linear, Residual, Stream
from pdecode.ops.fused import FUSED_MLP

ACTIVATIONS: dict[str, Any] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class MLP(struct.PyTreeNode):
    up: Linear
    down: Linear
    gate: Linear | None
    activation: str = struct.field(pytree_node=False)

    @staticmethod
    def abstract(placement: Placement, config: ModelConfig, index: int = 0) -> "MLP":
        own = config.mlp
        inner = own.kv_shared_intermediate_size if config.shares_kv(index) else own.intermediate_size
        up = placement.linear(("mlp", "width"), (inner, config.hidden_size), own.bias)
        down = placement.linear(("width", "mlp"), (config.hidden_size, inner), own.bias)
        return MLP(up, down, up if own.gated else None, own.activation)

    def __call__(self, context: ForwardContext, x: Array) -> Array:
        return context.project(self._hidden(context, x), self.down)[0]

    def _hidden(self, context: ForwardContext, x: Array) -> Array:
        activation, gating = ACTIVATIONS[self.activation], Gating.of(self.activation)
        if self.gate is None:
            return activation(context.project(x, self.up)[0])
        if gating is not None:
            return context.project_in_parts(x, self.gate, self.up, gating=gating)[0][0]
        gates, ups = context.project(x, self.gate, self.up)
        return activation(gates) * ups

    def added(self, residual: Residual) -> Stream:
        """Returns the residual stream after it."""

        def unfused(residual: Residual, linears: Any) -> Stream:
            context, mlp = residual.context, self.replace(**dict(zip(("gate", "up", "down"), linears)))
            residual, x = residual.opened(context.dtype)
            return residual.plus(context.project_in_parts(mlp._hidden(context, x), mlp.down)[0])

        backend, mesh = residual.context.backend, residual.context.mesh
        operands = residual, (self.gate, self.up, self.down)
        if self.gate is None:
            return unfused(*operands)
        return FUSED_MLP.select(backend, mesh, unfused, lambda x: x, *operands, activation=self.activation)(*operands)
