"""A decoder layer: a mixer, by which tokens see each other, and then a feed-forward part."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode.models.batch import ForwardBatch
from pdecode.models.cache import PoolSpec
from pdecode.models.config import ModelConfig
from pdecode.models.layers.inputs import PerLayerInput
from pdecode.models.layers.mlp import MLP
from pdecode.models.layers.moe import MoE
from pdecode.models.placement import Placement
from pdecode.ops import ForwardContext, Norm, Residual, Stream

MIXERS: dict[str, Any] = {}  # It holds each mixer's class under the `kind` that a configuration names.


class Mixer(struct.PyTreeNode, kw_only=True):
    """The base of attention and of the recurrent layers. Give a subclass a `kind`, and it is registered under that.

    Attributes:
        cache_spec: What it caches, as a `cache.pool.Spec`. Layers whose specs are equal share a pool, and each has
            its `index` there.
    """

    cache_spec: Any = struct.field(pytree_node=False)

    def __init_subclass__(cls, kind: str) -> None:
        super().__init_subclass__()
        MIXERS[kind] = cls

    @classmethod
    def abstract(cls, placement: Placement, config: ModelConfig, index: int, inputs: int) -> Self:
        """Returns layer `index`'s mixer without its values. It reads so many `inputs` of the hidden size at once."""
        raise NotImplementedError

    def prepare(self, context: ForwardContext, batch: ForwardBatch, places: Array, pool: Any, lengths: Any) -> Any:
        """Returns the metadata of a pass, which all layers with equal `settings` share.

        `places` [B, T] are the positions as they are encoded. Without a cache, `pool` and `lengths` are None.
        """
        raise NotImplementedError

    def __call__(self, context: ForwardContext, x: Array, metadata: Any, index: Array) -> tuple[Array, Any]:
        """Returns what it adds to the residual stream, and what its pool would need to commit any of these tokens."""
        raise NotImplementedError

    def added(self, residual: Residual, metadata: Any, index: Array) -> tuple[Stream, Any]:
        """Returns the residual stream after it, in place of what it adds. A subclass may fuse the steps."""
        residual, x = residual.opened()
        mixed, new_kv = self(residual.context, x, metadata, index)
        return residual.plus(mixed[None]), new_kv

    @property
    def settings(self) -> Any:
        """Its class and its static fields."""
        return jax.tree.structure(self).node_data()  # type: ignore[attr-defined]


class DecoderLayer(struct.PyTreeNode):
    mixer_norm: Norm | None
    mixer: Any
    mixer_output_norm: Norm | None
    mlp_norm: Norm | None
    mlp: MLP | MoE
    mlp_output_norm: Norm | None
    per_layer_input: PerLayerInput | None
    multiplier: Array | None  # [1] scales the residual stream at the layer's end.
    canvas_multiplier: Array | None  # [1] takes its place while a canvas is denoised.
    residual_scale: float = struct.field(pytree_node=False)

    @staticmethod
    def abstract(placement: Placement, config: ModelConfig, index: int = 0, inputs: int = 1) -> "DecoderLayer":
        """Returns a layer without its values. Its mixer reads so many `inputs` of the hidden size, side by side."""
        before, after = (placement.norm(config) if has else None for has in (config.norm.inputs, config.norm.outputs))
        kind = (config.recurrence if index in config.recurrence.layers else config.attention).kind
        mixer, mlp = MIXERS[kind].abstract(placement, config, index, inputs), MLP.abstract(placement, config, index)
        sparse = config.moe.num_experts and index not in config.moe.dense_layers
        extra = PerLayerInput.abstract(placement, config) if config.per_layer_input_size else None
        one, other = (placement.array((1,)) if has else None for has in (config.layer_multipliers, config.canvas))
        part = MoE.abstract(placement, config, mlp) if sparse else mlp
        return DecoderLayer(before, mixer, after, before, part, after, extra, one, other, config.residual_scale)


def pools_of(layers: Sequence[DecoderLayer]) -> tuple[PoolSpec, ...]:
    """Returns a pool for each kind of cache among the layers, in the order in which they first appear."""
    return tuple(PoolSpec(*pair) for pair in Counter(layer.mixer.cache_spec for layer in layers).items())


LayerOutput = tuple[Stream, Any, Array | None]  # the residual stream, the mixer's new entries, and any experts' numbers


@functools.partial(jax.jit, inline=False)
def after_mlp(mlp: MLP | MoE, residual: Residual) -> tuple[Stream, Array | None]:
    """Returns the residual stream and any experts' numbers. Layers whose mixers differ still share this trace."""
    return mlp.added(residual) if isinstance(mlp, MoE) else (mlp.added(residual), None)


@functools.partial(jax.jit, inline=False)
def run_layer(context: ForwardContext, layer: DecoderLayer, x: Stream, metadata: Any, index: Array) -> LayerOutput:
    """Runs a layer. Equal ones are traced once."""
    with jax.named_scope("attention"):
        residual = Residual(context, x, layer.mixer_norm, layer.mixer_output_norm, layer.residual_scale)
        x, new_kv = layer.mixer.added(residual, metadata, index)
    with jax.named_scope("mlp"):
        residual = Residual(context, x, layer.mlp_norm, layer.mlp_output_norm, layer.residual_scale)
        x, experts = after_mlp(layer.mlp, residual)
    return x, new_kv, experts


def run_layer_twice(context: ForwardContext, *operands: Any) -> LayerOutput:
    """Is `run_layer`, but its gradient computes the layer again rather than keep what is inside it.

    XLA's CPU back end drops the barrier of `jax.checkpoint`, and merges the two runs. It cannot see into a branch.
    """
    run = jax.checkpoint(run_layer)
    if context.backend.device.platform != "cpu":
        return run(context, *operands)

    def never(*operands: Any) -> LayerOutput:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(run, *operands))

    return lax.cond(lax.optimization_barrier(operands[-1]) >= 0, run, never, context, *operands)
