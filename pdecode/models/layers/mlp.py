"""The dense feed-forward part."""

import functools
from typing import Any

import jax
from flax import struct
from jax import Array

from pdecode.models.config import ModelConfig
from pdecode.models.placement import Placement
from pdecode.ops import ForwardContext, Linear, Residual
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
        activation = ACTIVATIONS[self.activation]
        if self.gate is None:
            return context.project(activation(context.project(x, self.up)[0]), self.down)[0]
        gates, ups = context.project(x, self.gate, self.up)
        return context.project(activation(gates) * ups, self.down)[0]

    def added(self, residual: Residual) -> Array:
        """Returns the residual stream after it."""

        def unfused(residual: Residual, linears: Any) -> Array:
            mlp = self.replace(**dict(zip(("gate", "up", "down"), linears)))
            return residual.plus(mlp(residual.context, residual.normed))

        backend, mesh = residual.context.backend, residual.context.mesh
        operands = residual, (self.gate, self.up, self.down)
        if self.gate is None:
            return unfused(*operands)
        return FUSED_MLP.select(backend, mesh, unfused, lambda x: x, *operands, activation=self.activation)(*operands)
