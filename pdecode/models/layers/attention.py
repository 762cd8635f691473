"""Full and sliding-window attention, with grouped queries."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels import fp8
from pallas_kernels.attention import Inputs, Store
from pdecode import sharding
from pdecode.models.batch import ForwardBatch
from pdecode.models.cache import CacheSpec, KVPool, NewKV
from pdecode.models.config import AttentionConfig, ModelConfig, Rope
from pdecode.models.flat import Section, by_section
from pdecode.models.layers.decoder import Mixer
from pdecode.models.layers.rope import rotation
from pdecode.models.placement import Placement
from pdecode.ops import ForwardContext, Linear, Norm, Residual, Stream, attention
from pdecode.ops.attention import Plans, Scoring
from pdecode.ops.fused import FUSED_ATTENTION
from pdecode.ops.heads import HeadSettings, Rotation, prepare_heads
from pdecode.ops.matmul import summed


class AttentionMetadata(struct.PyTreeNode):
    """What the attention layers of one kind share in a pass."""

    mask: Array
    positions: Array
    store: Store | None
    plans: Plans
    scoring: Scoring = struct.field(pytree_node=False)
    rows_axis: str | None = struct.field(pytree_node=False)
    rotation: Rotation | None = None
    shared_kv: NewKV | None = None  # It is set for a layer that makes no keys and values of its own.
    sections: tuple[tuple[Section, "AttentionMetadata"], ...] = ()  # Each gets a kernel's call with its own tiles.

    @staticmethod
    def build(
        context: ForwardContext, batch: ForwardBatch, pool: Any, lengths: Any, heads: int, spec: Any, scoring: Scoring
    ) -> "AttentionMetadata":
        if batch.sections and not context.mixes_segments:
            shared = pool, lengths, heads, spec, scoring
            sections = tuple((x, AttentionMetadata.build(context, x.batch, *shared)) for x in batch.sections)
            return AttentionMetadata(batch.mask, batch.positions, None, {}, scoring, None, sections=sections)
        if context.backend.invariant and not context.mixes_segments:
            scoring = scoring._replace(aligned="chains" if batch.holds_only_chains else "trees")
        store = None if pool is None else pool.store(lengths, batch.segment_ids)
        rows = sharding.axis_for(context.mesh, "data", len(batch.tokens)) if pool is None else pool.rows_axis
        sizes = heads, spec.num_kv_heads, spec.head_dim
        inputs = attention.outline(sizes, context.dtype, batch.mask, batch.positions, jnp.int32(0), store)
        plans = attention.plan(context, inputs, scoring, rows)
        return AttentionMetadata(batch.mask, batch.positions, store, plans, scoring, rows)

    def attend(
        self, context: ForwardContext, query: Array, new: NewKV, index: Array, sinks: Any
    ) -> tuple[Array, NewKV]:
        """Returns the result [B, T, H, D], and the new keys and values as they are to be cached."""
        # New tokens are seen as they will be cached, or else a draft tree would give other tokens than plain decoding.
        key, value = map(fp8.rounded, new) if context.fp8_cache else new
        if query.shape[1] > 1:
            # A weight of zero does not silence a NaN value, which would spoil the tokens that do not see it: other
            # texts, earlier tokens and other branches. So the NaN moves to the key, which the mask does silence.
            key, value = key + 0 * value, jnp.where(jnp.isfinite(value), value, 0)
        # Otherwise XLA makes them again for the cache, and keeps every layer's float32 products until then.
        key, value = lax.optimization_barrier((key, value))

        def mix(own: AttentionMetadata, heads: tuple[Array, Array, Array]) -> Array:
            inputs = Inputs(*heads, own.mask, own.positions, index, own.store)
            return attention.attend(context, inputs, sinks, own.plans, own.scoring, own.rows_axis)

        heads = query, key, value
        return by_section(mix, self.sections, heads) if self.sections else mix(self, heads), NewKV(key, value)


class Attention(Mixer, kind="attention"):
    query: Linear
    key: Linear | None  # It is None in a layer that shares another's keys and values.
    value: Linear | None  # It is None there too, and where the keys' matrix makes the values.
    output: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    sinks: Array | None  # [H]
    gate: Linear | None
    config: AttentionConfig = struct.field(pytree_node=False)
    window: int | None = struct.field(pytree_node=False)
    rope: Rope | None = struct.field(pytree_node=False)
    norm_eps: float = struct.field(pytree_node=False)

    @classmethod
    def abstract(cls, placement: Placement, config: ModelConfig, index: int, inputs: int) -> Self:
        window, has_kv, width = config.windows[index], not config.shares_kv(index), config.hidden_size
        own = config.attention.for_window(window)
        queries, keys = own.num_heads * own.head_dim, own.num_kv_heads * own.head_dim
        query = placement.linear(("heads", "width"), (queries, inputs * width), own.qkv_bias)
        key = placement.linear(("key_heads", "width"), (keys, inputs * width), own.qkv_bias) if has_kv else None
        normed_queries, normed_keys = (queries, keys) if own.joint_qk_norm else (own.head_dim, own.head_dim)
        return cls(
            query=query,
            key=key,
            value=key if window is not None or own.full_values else None,
            output=placement.linear(("width", "heads"), (width, queries), own.output_bias),
            query_norm=placement.norm(config, normed_queries) if own.qk_norm else None,
            key_norm=placement.norm(config, normed_keys) if own.qk_norm and key else None,
            sinks=placement.array((own.num_heads,)) if own.sinks else None,
            gate=query if own.gated else None,
            config=own,
            window=window,
            rope=config.ropes[index],
            norm_eps=config.norm.eps,
            # Under masked diffusion, a canvas is cached anew from its start, so all of it is held.
            cache_spec=CacheSpec(own.num_kv_heads, own.head_dim, window if config.causal else None),
        )

    def prepare(
        self, context: ForwardContext, batch: ForwardBatch, places: Array, pool: KVPool | None, lengths: Array
    ) -> AttentionMetadata:
        scoring, heads = Scoring(self.window, self.config.sinks, self.config.logit_cap), self.config.num_heads
        metadata = AttentionMetadata.build(context, batch, pool, lengths, heads, self.cache_spec, scoring)
        return metadata.replace(rotation=self.rotation(places))

    def rotation(self, places: Array) -> Rotation | None:
        return None if self.rope is None else rotation(self.rope, self.config.head_dim, places)

    def __call__(self, context: ForwardContext, x: Array, metadata: Any, index: Array) -> tuple[Array, NewKV]:
        mixed, new_kv = self._mixed(context, x, metadata, index)
        return context.project(mixed, self.output)[0], new_kv

    def _mixed(self, context: ForwardContext, x: Array, metadata: Any, index: Array) -> tuple[Array, NewKV]:
        """Returns what the output's matrix takes."""
        config, linears = self.config, (self.query, self.key, self.value, self.gate)
        products = iter(context.project_in_parts(x, *filter(None, linears)))
        *parts, gate = (None if linear is None else next(products) for linear in linears)
        value_eps, norms = self.norm_eps if config.value_norm else None, (self.query_norm, self.key_norm)
        settings = HeadSettings(config.head_dim, config.query_scale, context.dtype, config.joint_qk_norm, value_eps)
        query, key, value = prepare_heads(context.backend, context.mesh, parts, norms, metadata.rotation, settings)
        new_kv = metadata.shared_kv if key is None else NewKV(key, value)
        mixed, new_kv = metadata.attend(context, query, new_kv, index, self.sinks)
        mixed = mixed.reshape(*x.shape[:2], -1)
        return mixed if gate is None else mixed * jax.nn.sigmoid(summed(gate)), new_kv

    def _unfused(self, residual: Residual, metadata: Any, index: Array) -> tuple[Stream, NewKV]:
        return self._after_the_norm(*residual.opened(residual.context.dtype), metadata, index)

    @functools.partial(jax.jit, inline=False)  # The first layer's norm differs, and the rest is not built twice for it.
    def _after_the_norm(self, residual: Residual, x: Array, metadata: Any, index: Array) -> tuple[Stream, NewKV]:
        mixed, new_kv = self._mixed(residual.context, x, metadata, index)
        return residual.plus(residual.context.project_in_parts(mixed, self.output)[0]), new_kv

    def added(self, residual: Residual, metadata: Any, index: Array) -> tuple[Stream, NewKV]:
        config, context, operands = self.config, residual.context, (self, residual, metadata, index)
        if type(self) is not Attention:
            return Mixer.added(*operands)
        unusual = self.gate or not self.value or config.joint_qk_norm or config.value_norm
        if unusual or not isinstance(metadata, AttentionMetadata):
            return Attention._unfused(*operands)

        def arguments(own: Attention, residual: Residual, data: AttentionMetadata, index: Array) -> tuple[Any, ...]:
            sizes = config.num_heads, config.num_kv_heads, config.head_dim
            inputs = attention.outline(sizes, context.dtype, data.mask, data.positions, index, data.store)
            linears, norms = (own.query, own.key, own.value, own.output), (own.query_norm, own.key_norm)
            return residual, linears, norms, data.rotation, own.sinks, inputs

        def fused(kernel: Callable) -> Callable:
            return lambda *operands: ((results := kernel(*arguments(*operands)))[0], NewKV(*results[1:]))

        settings = {"window": self.window, "query_scale": config.query_scale, "cap": config.logit_cap}
        backend, mesh, given = context.backend, context.mesh, arguments(*operands)
        return FUSED_ATTENTION.select(backend, mesh, Attention._unfused, fused, *given, **settings)(*operands)

    def keys_values(self, context: ForwardContext, x: Array, places: Array) -> NewKV:
        """Returns the keys and values [B, T, K, D] of tokens that are only looked at, and have no queries."""
        assert self.key is not None and self.value is not None
        products, turn = context.project(x, self.key, self.value), self.rotation(places)
        key, value = (y.reshape(*x.shape[:2], -1, self.config.head_dim) for y in products)
        key = key if self.key_norm is None else self.key_norm(key, context.backend)
        return NewKV((key if turn is None else turn.apply(key)).astype(context.dtype), value.astype(context.dtype))
