"""Inputs beside the embedding: Gemma 4's own one for each layer, and what DiffusionGemma expected of its canvas."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pdecode.models.batch import ForwardBatch
from pdecode.models.config import ModelConfig
from pdecode.models.layers.mlp import ACTIVATIONS, MLP
from pdecode.models.placement import Placement
from pdecode.ops import ForwardContext, Linear, Norm, normalized
from pdecode.ops.totals import unfused


class LayerInputs(struct.PyTreeNode):
    """Makes every layer's own input, of size P."""

    embedding: Linear  # [V, L * P]
    projection: Linear  # [L * P, E]
    norm: Norm

    def __call__(self, context: ForwardContext, batch: ForwardBatch, embedded: Array) -> Array:
        """Returns [B, T, L, P]. A mask has no token to look up."""
        shape = (*batch.tokens.shape, -1, len(self.norm.weight))
        own = unfused(self.embedding.rows(batch.tokens, context.backend) * shape[-1] ** 0.5)
        own = own if batch.masked is None else jnp.where(batch.masked[..., None], 0, own)
        projected = context.project(embedded, self.projection)[0] * embedded.shape[-1] ** -0.5
        return context.by_rows((own.reshape(shape) + self.norm(projected.reshape(shape), context.backend)) * 0.5**0.5)


class PerLayerInput(struct.PyTreeNode):
    """Adds a layer's own input to the residual stream, under a gate."""

    gate: Linear  # [P, E]
    projection: Linear  # [E, P]
    norm: Norm
    activation: str = struct.field(pytree_node=False)

    @staticmethod
    def abstract(placement: Placement, config: ModelConfig) -> "PerLayerInput":
        shape = config.per_layer_input_size, config.hidden_size
        linears = placement.linear(("mlp", "width"), shape), placement.linear(("width", "mlp"), shape[::-1])
        return PerLayerInput(*linears, placement.norm(config), config.mlp.activation)

    @functools.partial(jax.jit, inline=False)
    def added(self, context: ForwardContext, x: Array, own: Array) -> Array:
        gate = ACTIVATIONS[self.activation](context.project(x, self.gate)[0])
        return context.by_rows(x + self.norm(context.project(gate * own, self.projection)[0], context.backend))


class Conditioning(struct.PyTreeNode):
    """Adds what the last denoising step expected to a canvas's embeddings."""

    norm: Norm
    mlp: MLP

    def __call__(self, context: ForwardContext, embedded: Array, expected: Array) -> Array:
        x = embedded + self.mlp(context, context.normed(self.norm, expected))
        return context.by_rows(normalized(x, self.norm.eps, context.backend))
