"""The mixer of full or windowed attention. Its state is a `Pool`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.attention import Inputs, Store
from pdecode import native
from pdecode.models import attention_kernels, rope, sharding
from pdecode.models.arithmetic import Arithmetic, Norm, inverse_rms
from pdecode.models.config import Config, Rope
from pdecode.models.layer import Layer
from pdecode.models.matrix import Matrix
from pdecode.models.pool import KeysValues, Pool
from pdecode.models.protocol import Feed


class _Prepared(struct.PyTreeNode):
    feed: Feed
    rotation: rope.Rotation | None
    store: Store | None
    plans: attention_kernels.Plans
    rows_axis: str | None = struct.field(pytree_node=False)
    lent: KeysValues | None = None  # for a layer that makes none


@dataclass(frozen=True)
class Attention:
    window: int | None
    rope: Rope | None

    @property
    def pool(self) -> int | None:
        return self.window

    def prepare(
        self, arithmetic: Arithmetic, feed: Feed, places: Array, pool: Pool | None, lengths: Array
    ) -> _Prepared:
        config, mesh = arithmetic.config, arithmetic.mesh
        store = None if pool is None else pool.store(lengths, feed.owners)
        rows = sharding.axis_for(mesh, "data", len(feed.tokens)) if pool is None else pool.rows_axis
        inputs = _outline(arithmetic, feed, jnp.int32(0), store)
        scoring = attention_kernels.Scoring(config.sinks, config.attention_cap)
        plans = attention_kernels.plan(inputs, scoring, self.window, arithmetic.backend, mesh, rows)
        rotation = None if self.rope is None else rope.rotation(self.rope, config.head_size, places)
        return _Prepared(feed, rotation, store, plans, rows)

    def mix(
        self, arithmetic: Arithmetic, layer: Layer, x: Array, prepared: Any, index: Array
    ) -> tuple[Array, KeysValues]:
        config, rotation = arithmetic.config, prepared.rotation
        query, key, value, gate = _heads(arithmetic, x, layer.query, layer.key, layer.value, layer.attention_gate)
        value = key if value is None else value
        if layer.query_norm is not None and layer.key_norm is not None:
            query, key = _norm_heads(query, key, layer.query_norm, layer.key_norm, config)
        elif layer.query_norm is not None:
            query = layer.query_norm(query, config)
        query *= config.query_scale
        query = query if rotation is None else rotation.apply(query) * rotation.query_scale
        if key is None:
            fresh = prepared.lent
        else:
            key = key if rotation is None else rotation.apply(key)
            value = value * inverse_rms(value, config) if config.value_norms else value
            fresh = KeysValues(key.astype(arithmetic.dtype), value.astype(arithmetic.dtype))
        mixed, fresh = self.attend(arithmetic, query.astype(arithmetic.dtype), fresh, prepared, index, layer.sinks)
        mixed = mixed if gate is None else mixed * jax.nn.sigmoid(gate)
        return arithmetic.through(mixed.reshape(*x.shape[:2], -1), layer.output)[0], fresh

    def fused(self, arithmetic: Arithmetic, layer: Layer) -> Callable | None:
        usual = layer.attention_gate is None and len(matrices := _matrices(layer)) == 4
        fits = usual and arithmetic.fuses(*matrices)
        return self._on_cpu if fits and arithmetic.config.head_size % 8 == 0 else None

    def _on_cpu(
        self, arithmetic: Arithmetic, layer: Layer, x: Array, prepared: Any, index: Array
    ) -> tuple[Array, KeysValues]:
        x, keys, values = native.mix(
            *arithmetic.for_kernel(layer.attention_norm, x, *_matrices(layer)),
            [None if norm is None else norm.weight for norm in (layer.query_norm, layer.key_norm)],
            prepared.rotation,
            layer.sinks,
            _outline(arithmetic, prepared.feed, index, prepared.store),
            self.window,
            arithmetic.config.query_scale,
            arithmetic.config.attention_cap,
        )
        return x, KeysValues(keys, values)

    def attend(
        self, arithmetic: Arithmetic, query: Array, fresh: KeysValues, prepared: Any, index: Array, sinks: Any
    ) -> tuple[Array, KeysValues]:
        feed, (key, value) = prepared.feed, fresh
        if feed.tokens.shape[1] > 1:
            # A weight of zero does not silence a NaN value, which would spoil the tokens that do not see it: other
            # texts, earlier tokens and other branches. So the NaN moves to the key, which the mask does silence.
            key, value = key + 0 * value, jnp.where(jnp.isfinite(value), value, 0)
        # Otherwise XLA makes them again for the cache, and keeps every layer's float32 products until then.
        key, value = lax.optimization_barrier((key, value))
        inputs = Inputs(query, key, value, feed.mask, feed.positions, index, prepared.store)
        where = arithmetic.backend, arithmetic.mesh, prepared.rows_axis
        cap = arithmetic.config.attention_cap
        return attention_kernels.attend(inputs, sinks, cap, prepared.plans, self.window, *where), KeysValues(key, value)

    def keys_values(self, arithmetic: Arithmetic, layer: Layer, x: Array, places: Array) -> KeysValues:
        """[B, T, K, D] for tokens that are only looked at, and ask nothing themselves."""
        config = arithmetic.config
        key, value = _heads(arithmetic, x, layer.key, layer.value)
        key = key if layer.key_norm is None else layer.key_norm(key, config)
        key = key if self.rope is None else rope.rotation(self.rope, config.head_size, places).apply(key)
        return KeysValues(key.astype(arithmetic.dtype), value.astype(arithmetic.dtype))


def _matrices(layer: Layer) -> list[Matrix]:
    return [x for x in (layer.query, layer.key, layer.value, layer.output) if x is not None]


def _heads(arithmetic: Arithmetic, x: Array, *matrices: Matrix | None) -> list[Any]:
    """[B, T, heads, D] for each matrix, and None for None."""
    results = iter(arithmetic.through(x, *(matrix for matrix in matrices if matrix is not None)))
    return [matrix and next(results).reshape(*x.shape[:2], -1, arithmetic.config.head_size) for matrix in matrices]


def _outline(arithmetic: Arithmetic, feed: Feed, index: Array, store: Store | None) -> Inputs:
    """With mere shapes for the queries, keys and values."""
    config = arithmetic.config
    queries, keys = (
        jax.ShapeDtypeStruct((*feed.tokens.shape, heads, config.head_size), arithmetic.dtype)
        for heads in (config.heads, config.key_heads)
    )
    return Inputs(queries, keys, keys, feed.mask, feed.positions, index, store)  # type: ignore[arg-type]


def _norm_heads(query: Array, key: Array, query_norm: Norm, key_norm: Norm, config: Config) -> tuple[Array, Array]:
    """One reduction serves both, which saves a launch. Each key stands beside its queries, and so in their shard."""
    if config.joint_head_norms:
        query, key = (
            n(x.reshape(*x.shape[:2], -1), config).reshape(x.shape) for n, x in ((query_norm, query), (key_norm, key))
        )
        return query, key
    heads = jnp.concatenate([query.reshape(*key.shape[:3], -1, config.head_size), key[:, :, :, None]], 3)
    factors = inverse_rms(heads, config)
    query *= factors[:, :, :, :-1].reshape(*query.shape[:3], 1)
    return query_norm.stretch(query, config), key_norm.stretch(key * factors[:, :, :, -1], config)
