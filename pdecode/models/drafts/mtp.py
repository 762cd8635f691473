"""Qwen3.5's own head for drafts: EAGLE's pairing and cache, on the final state and around a layer like the model's."""

import jax.numpy as jnp
from jax import Array

from pdecode import sharding
from pdecode.models.drafts.eagle import Eagle
from pdecode.models.transformer import Transformer
from pdecode.ops import ForwardContext, Linear, Norm


class MTPHead(Eagle):
    """Its `joint_norm` is the target's final one."""

    fusion: Linear
    token_norm: Norm | None = None

    def fuse(self, context: ForwardContext, states: Array) -> Array:
        return context.normed(self.joint_norm, states[:, :, 0].astype(jnp.float32)).astype(context.dtype)

    def _pair(self, target: Transformer, context: ForwardContext, tokens: Array, before: Array) -> tuple[Array, Array]:
        token = context.normed(self.token_norm, self.embed(target, tokens))
        both = jnp.concatenate([token, context.normed(self.state_norm, before.astype(jnp.float32))], -1)
        x = sharding.constrain_rows(context.project(both, self.fusion)[0], context.mesh)
        return context.normed(self.layers[0].mixer_norm, x), x
