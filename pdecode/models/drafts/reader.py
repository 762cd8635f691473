"""The base of the drafts that read their target's states, and may borrow its embedding and head."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jax import Array

from pdecode.models import sharding
from pdecode.models.arithmetic import Arithmetic, Norm
from pdecode.models.config import Config
from pdecode.models.layer import Layer
from pdecode.models.matrix import Matrix
from pdecode.models.transformer import Transformer


class Reader(struct.PyTreeNode):
    fusion: Matrix | None  # [E, n * the target's E]; None where it takes the final state as it is
    state_norm: Norm | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    config: Config = struct.field(pytree_node=False)
    target_layers: tuple[int, ...] = struct.field(pytree_node=False)
    embedding: Matrix | None = None  # None: the target's
    head: Matrix | None = None  # [V', E]; None: the target's
    vocabulary: Array | None = None  # [V']
    joint_norm: Norm | None = None  # on the target's states, side by side
    part_norms: tuple[Norm, ...] = ()  # or on each of them
    agreement: float = struct.field(pytree_node=False, default=0.75)

    blanks = 0

    def weights_read(self, target: Transformer) -> tuple[Sequence[Layer], Matrix]:
        return self.layers, self.head or target.output

    def fuse(self, arithmetic: Arithmetic, states: Array) -> Array:
        """[B, T, E] from the target's `states` [B, T, n, E]."""
        parts = jnp.unstack(states.astype(jnp.float32), axis=2)
        x = jnp.concatenate([norm(x, self.config) for norm, x in zip(self.part_norms, parts)] or parts, -1)
        x = x if self.joint_norm is None else self.joint_norm(x, self.config)
        x = x if arithmetic.real is None else jnp.where(arithmetic.real[..., None], x, 0)
        if self.fusion is not None:
            x = arithmetic.through(sharding.constrain_rows(x, arithmetic.mesh), self.fusion)[0]
        return sharding.constrain_rows(x.astype(arithmetic.dtype), arithmetic.mesh)

    def embed(self, target: Transformer, tokens: Array) -> Array:
        return sharding.constrain_rows((self.embedding or target.embedding).rows(tokens, target.backend), target.mesh)

    def logits(self, target: Transformer, arithmetic: Arithmetic, hidden: Array) -> Array:
        return target.by_token(arithmetic.through(hidden, self.head or target.output)[0])
