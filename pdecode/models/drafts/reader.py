"""The base of the drafts that read their target's states, and may borrow its embedding and head."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jax import Array

from pdecode import sharding
from pdecode.models.config import ModelConfig
from pdecode.models.layers.decoder import DecoderLayer
from pdecode.models.transformer import Transformer
from pdecode.ops import ForwardContext, Linear, Norm


class Reader(struct.PyTreeNode):
    fusion: Linear | None  # [E, n * the target's E]; None where it takes the final state as it is
    state_norm: Norm | None
    layers: tuple[DecoderLayer, ...]
    final_norm: Norm
    config: ModelConfig = struct.field(pytree_node=False)
    target_layers: tuple[int, ...] = struct.field(pytree_node=False)
    embedding: Linear | None = None  # None: the target's
    head: Linear | None = None  # [V', E]; None: the target's
    vocabulary: Array | None = None  # [V']
    joint_norm: Norm | None = None  # on the target's states, side by side
    part_norms: tuple[Norm, ...] = ()  # or on each of them
    agreement: float = struct.field(pytree_node=False, default=0.75)

    blanks = 0

    def weights_read(self, target: Transformer) -> tuple[Sequence[DecoderLayer], Linear]:
        return self.layers, self.head or target.output

    def fuse(self, context: ForwardContext, states: Array) -> Array:
        """Returns [B, T, E] from the target's `states` [B, T, n, E]."""
        parts = jnp.unstack(states.astype(jnp.float32), axis=2)
        x = jnp.concatenate([norm(x, None) for norm, x in zip(self.part_norms, parts)] or parts, -1)
        x = context.normed(self.joint_norm, x)
        if self.fusion is not None:
            x = context.project(sharding.constrain_rows(x, context.mesh), self.fusion)[0]
        return sharding.constrain_rows(x.astype(context.dtype), context.mesh)

    def embed(self, target: Transformer, tokens: Array) -> Array:
        return sharding.constrain_rows((self.embedding or target.embedding).rows(tokens, target.backend), target.mesh)

    def logits(self, target: Transformer, context: ForwardContext, hidden: Array) -> Array:
        return target.by_token(context.project(hidden, self.head or target.output)[0])
