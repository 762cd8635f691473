"""Qwen3.5's own head for drafts: EAGLE's pairing and cache, on the final state and around a layer like the model's."""

import jax.numpy as jnp
from jax import Array

from pdecode.models import sharding
from pdecode.models.arithmetic import Arithmetic, Norm
from pdecode.models.drafts.eagle import Eagle
from pdecode.models.matrix import Matrix
from pdecode.models.transformer import Transformer


class NativeHead(Eagle):
    """Its `joint_norm` is the target's final one."""

    fusion: Matrix
    token_norm: Norm | None = None

    def fuse(self, arithmetic: Arithmetic, states: Array) -> Array:
        return arithmetic.normed(self.joint_norm, states[:, :, 0].astype(jnp.float32)).astype(arithmetic.dtype)

    def _pair(self, target: Transformer, arithmetic: Arithmetic, tokens: Array, before: Array) -> tuple[Array, Array]:
        token = arithmetic.normed(self.token_norm, self.embed(target, tokens))
        both = jnp.concatenate([token, arithmetic.normed(self.state_norm, before.astype(jnp.float32))], -1)
        x = sharding.constrain_rows(arithmetic.through(both, self.fusion)[0], arithmetic.mesh)
        return arithmetic.normed(self.layers[0].attention_norm, x), x
