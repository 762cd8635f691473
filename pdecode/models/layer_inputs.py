"""Inputs beside the embedding: Gemma 4's own one for each layer, and what DiffusionGemma expected of its canvas."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pdecode.models import sharding
from pdecode.models.arithmetic import ACTIVATIONS, Arithmetic, Norm, inverse_rms
from pdecode.models.matrix import Matrix
from pdecode.models.protocol import Feed


class LayerInputs(struct.PyTreeNode):
    embedding: Matrix  # [V, L * P]
    projection: Matrix  # [L * P, E]
    norm: Norm

    def __call__(self, arithmetic: Arithmetic, feed: Feed, embedded: Array) -> Array:
        """[B, T, L, P]. A mask has no token to look up."""
        config, shape = arithmetic.config, (*feed.tokens.shape, -1, len(self.norm.weight))
        own = self.embedding.rows(feed.tokens, arithmetic.backend) * shape[-1] ** 0.5
        own = own if feed.masked is None else jnp.where(feed.masked[..., None], 0, own)
        projected = arithmetic.through(embedded, self.projection)[0] * config.width**-0.5
        inputs = (own.reshape(shape) + self.norm(projected.reshape(shape), config)) * 0.5**0.5
        return sharding.constrain_rows(inputs, arithmetic.mesh)


class OwnInput(struct.PyTreeNode):
    gate: Matrix  # [P, E]
    projection: Matrix  # [E, P]
    norm: Norm

    @functools.partial(jax.jit, inline=False)
    def added(self, arithmetic: Arithmetic, x: Array, own: Array) -> Array:
        gate = ACTIVATIONS[arithmetic.config.activation](arithmetic.through(x, self.gate)[0])
        addition = self.norm(arithmetic.through(gate * own, self.projection)[0], arithmetic.config)
        return sharding.constrain_rows(x + addition, arithmetic.mesh)


class Conditioning(struct.PyTreeNode):
    norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix

    def __call__(self, arithmetic: Arithmetic, embedded: Array, expected: Array) -> Array:
        x = embedded + arithmetic.mlp(arithmetic.normed(self.norm, expected), self.gate, self.up, self.down)
        return sharding.constrain_rows(x * inverse_rms(x, arithmetic.config), arithmetic.mesh)
