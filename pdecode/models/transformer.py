"""The transformer. Families differ only in their `Config`.

Modules are `flax.struct` nodes. A model is therefore an ordinary pytree, which JAX flattens in C++ at each call.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.attention import Inputs, Store
from pdecode.devices import Device
from pdecode.errors import SettingError
from pdecode.models import attention, rope, sharding
from pdecode.models.backends import Backend
from pdecode.models.cache import Cache, KeysValues
from pdecode.models.config import Config
from pdecode.models.matrix import Matrix, project

_ACTIVATIONS: dict[str, Any] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class Feed(NamedTuple):
    """The layout of one pass."""

    tokens: Array  # [B, T]
    positions: Array  # [B, T]
    mask: Array  # [B, T, T] whether token i sees token j; all of them see their row's cache
    slots: Array | None = None  # [B, T] tokens of a block, on which a gated adapter acts
    masked: Array | None = None  # [B, T] slots whose token is not known yet
    before: Array | None = None  # [B, 1] the last cached token; needed where the feed opens with a mask

    @staticmethod
    def chain(tokens: Array, starts: Array) -> "Feed":
        """Ordinary causal text from the positions `starts` [B]."""
        batch, width = tokens.shape
        mask = jnp.broadcast_to(jnp.tri(width, dtype=bool), (batch, width, width))
        return Feed(tokens, starts[:, None] + jnp.arange(width, dtype=jnp.int32), mask)

    def anchors(self) -> tuple[Array, Array]:
        """[B, T] for each mask, the nearest known token on its left, and the number of masks between the two."""
        assert self.masked is not None
        distances = self.positions[:, :, None] - self.positions[:, None, :]
        left = self.mask & (distances > 0)
        known, far = left & ~self.masked[:, None, :], jnp.iinfo(jnp.int32).max
        reach = jnp.where(known, distances, far)
        tokens = jnp.take_along_axis(self.tokens, reach.argmin(-1), 1, mode="clip")
        if self.before is not None:
            tokens = jnp.where(known.any(-1), tokens, self.before)
        return tokens, (left & (distances < reach.min(-1, keepdims=True))).sum(-1)


class Norm(struct.PyTreeNode):
    weight: Array
    bias: Array | None = None

    def __call__(self, x: Array, config: Config) -> Array:
        x = x - x.mean(-1, keepdims=True) if config.layer_norm else x
        return self.stretch(x * _inverse_rms(x, config), config)

    def stretch(self, x: Array, config: Config) -> Array:
        x *= self.weight + config.norm_offset
        return x if self.bias is None else x + self.bias


def _inverse_rms(x: Array, config: Config) -> Array:
    return lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_eps)


class Layer(struct.PyTreeNode):
    attention_norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix
    gate: Matrix | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None


class Transformer(struct.PyTreeNode):
    embedding: Matrix  # [V, E]
    layers: tuple[Layer, ...]
    final_norm: Norm
    config: Config = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False, default="float32")  # of the products' operands and of the cache
    kernels: str = struct.field(pytree_node=False, default="auto")
    gated: bool = struct.field(pytree_node=False, default=False)  # whether LoRAs act on block slots only
    head: Matrix | None = None  # [V, E]; None where it is tied to the embedding
    positions: Matrix | None = None  # [context, E]
    mask_embedding: Array | None = None  # [E]; kept outside the vocabulary, so that no token is disturbed
    mask_offsets: Array | None = None  # [n, E] anchored masks add the row for their distance from the known text
    target: Device | None = struct.field(pytree_node=False, default=None)  # None: wherever the weights are

    @property
    def output(self) -> Matrix:
        return self.embedding if self.head is None else self.head

    @property
    def mesh(self) -> sharding.AnyMesh | None:
        return sharding.mesh_of(self.embedding.weight)

    @property
    def device(self) -> Device:
        return self.target or Device.holding(self.embedding.weight)

    @property
    def backend(self) -> Backend:
        return Backend(self.kernels, self.device)

    def located(self) -> "Transformer":
        """The model with its device written down, for programs in which the traced weights would no longer tell."""
        return self.replace(target=self.device)

    def logits(self, hidden: Array) -> Array:
        """[..., V] float32."""
        with jax.named_scope("head"):
            return self.by_token(self.cap(project(hidden, [self.output], self.backend)[0]))

    def by_token(self, values: Array) -> Array:
        """Splits `values` [B, ..., V] as the head is split. Left to itself, XLA may gather the head instead."""
        vocab = sharding.axis_for(self.mesh, "model", self.config.vocab)
        return sharding.constrain(values, self.mesh, sharding.row_spec(self.mesh, values.shape, vocab))

    def cap(self, logits: Array) -> Array:
        cap = self.config.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return Cache.empty(self.config, batch, capacity, self.dtype).sharded(self.mesh)


class _Settings(NamedTuple):
    """What a layer needs to know at trace time. Layers with equal settings are traced once."""

    config: Config
    dtype: str
    backend: Backend
    gated: bool
    window: int | None


def forward(model: Transformer, cache: Cache | None, feed: Feed, remat: bool = False) -> tuple[Array, KeysValues]:
    """One pass. Returns the final hidden states [B, T, E], and the keys and values that `Cache.append` takes."""
    model, config = model.located(), model.config
    positions = _encoded_positions(model, feed)
    x = _embed(model, feed, positions)
    rotations = {r: rope.rotation(r, config.head_size, positions) for r in dict.fromkeys(config.ropes) if r}
    stores = () if cache is None else cache.stores()
    plans = _attention_plans(model, feed, stores)
    run = jax.checkpoint(_layer, static_argnums=0) if remat else _layer
    keys, values = [], []
    for index, (layer, window, layer_rope) in enumerate(zip(model.layers, config.windows, config.ropes)):
        settings = _Settings(config, model.dtype, model.backend, model.gated, window)
        rotation = rotations[layer_rope] if layer_rope else None
        x, key, value = run(settings, layer, jnp.int32(index), x, feed, rotation, plans[window], stores)
        keys.append(key)
        values.append(value)
    # Writing the cache must depend on the last read of it, or XLA copies it. Barriers are dropped too early to help.
    after_reads = (0 * x[:, :, :1, None]).astype(model.dtype)
    keys[-1], values[-1] = keys[-1] + after_reads, values[-1] + after_reads
    return model.final_norm(x, config).astype(model.dtype), KeysValues(jnp.stack(keys), jnp.stack(values))


def _attention_plans(model: Transformer, feed: Feed, stores: tuple[Store, ...]) -> dict[int | None, attention.Plans]:
    def shape(heads: int) -> Any:
        return jax.ShapeDtypeStruct((*feed.tokens.shape, heads, config.head_size), model.dtype)

    config = model.config
    queries, keys = shape(config.heads), shape(config.key_heads)
    inputs = Inputs(queries, keys, keys, feed.mask, feed.positions, jnp.int32(0), stores)
    return {w: attention.plan(inputs, w, model.backend, model.mesh) for w in dict.fromkeys(config.windows)}


def _encoded_positions(model: Transformer, feed: Feed) -> Array:
    """An anchored mask stands one place early, at the position from which the causal model predicts its token."""
    return feed.positions if feed.masked is None or model.mask_offsets is None else feed.positions - feed.masked


def _embed(model: Transformer, feed: Feed, positions: Array) -> Array:
    config, tokens = model.config, feed.tokens
    if feed.masked is not None and config.mask_token is not None:
        tokens = jnp.where(feed.masked, config.mask_token, tokens)
    x = model.embedding.rows(tokens, model.backend)
    if feed.masked is not None and model.mask_embedding is not None:
        x = jnp.where(feed.masked[..., None], _embed_masks(model, model.mask_embedding, feed), x)
    x *= config.embedding_scale
    if model.positions is not None:
        x += model.positions.rows(jnp.clip(positions, 0, config.context - 1), model.backend)
    return sharding.constrain_rows(x, model.mesh)


def _embed_masks(model: Transformer, blank: Array, feed: Feed) -> Array:
    """An anchored mask that follows a known token looks like that token, whose successor the model already knows."""
    if model.mask_offsets is None:
        return blank
    tokens, gaps = feed.anchors()
    x = jnp.where(gaps[..., None] == 0, model.embedding.rows(tokens, model.backend), blank)
    return x + model.mask_offsets[jnp.minimum(gaps, len(model.mask_offsets) - 1)]


def _norm_heads(query: Array, key: Array, query_norm: Norm, key_norm: Norm, config: Config) -> tuple[Array, Array]:
    """One reduction serves both, which saves a launch. Each key stands beside its queries, and so in their shard."""
    heads = jnp.concatenate([query.reshape(*key.shape[:3], -1, config.head_size), key[:, :, :, None]], 3)
    factors = _inverse_rms(heads, config)
    query *= factors[:, :, :, :-1].reshape(*query.shape[:3], 1)
    return query_norm.stretch(query, config), key_norm.stretch(key * factors[:, :, :, -1], config)


@functools.partial(jax.jit, static_argnums=0, inline=False)
def _layer(
    settings: _Settings,
    layer: Layer,
    index: Array,
    x: Array,
    feed: Feed,
    rotation: rope.Rotation | None,
    plans: attention.Plans,
    stores: tuple[Store, ...],
) -> tuple[Array, Array, Array]:
    config, mesh = settings.config, sharding.mesh_of(layer.query.weight)
    adapted = (False if feed.slots is None else feed.slots) if settings.gated else True

    def through(x: Array, *matrices: Matrix) -> list[Array]:
        return project(x.astype(settings.dtype), matrices, settings.backend, adapted)

    def norm(norm: Norm | None, x: Array) -> Array:
        return x if norm is None else norm(x, config)

    with jax.named_scope("attention"):
        projected = through(layer.attention_norm(x, config), layer.query, layer.key, layer.value)
        query, key, value = (y.reshape(*x.shape[:2], -1, config.head_size) for y in projected)
        if layer.query_norm is not None and layer.key_norm is not None:
            query, key = _norm_heads(query, key, layer.query_norm, layer.key_norm, config)
        query *= config.query_scale
        if rotation is not None:
            query, key = rotation.apply(query) * rotation.query_scale, rotation.apply(key)
        query, key, value = (y.astype(settings.dtype) for y in (query, key, value))
        # Otherwise XLA makes them again for the cache, and keeps every layer's float32 products until then.
        key, value = lax.optimization_barrier((key, value))
        inputs = Inputs(query, key, value, feed.mask, feed.positions, index, stores)
        mixed = attention.attend(inputs, plans, settings.window, settings.backend, mesh).reshape(*x.shape[:2], -1)
        x = sharding.constrain_rows(x + norm(layer.attention_output_norm, through(mixed, layer.output)[0]), mesh)

    with jax.named_scope("mlp"):
        activation, normed = _ACTIVATIONS[config.activation], layer.mlp_norm(x, config)
        if layer.gate is None:
            inner = activation(through(normed, layer.up)[0])
        else:
            gate, up = through(normed, layer.gate, layer.up)
            inner = activation(gate) * up
        x = sharding.constrain_rows(x + norm(layer.mlp_output_norm, through(inner, layer.down)[0]), mesh)
    return x, key, value


def model_of(given: Any) -> Transformer:
    """The model itself, or that of what `pdecode.load` returns."""
    if not isinstance(model := getattr(given, "model", given), Transformer):
        raise SettingError(f"Expected what pdecode.load returns, or its `model`, not {type(given).__name__}.")
    return model
