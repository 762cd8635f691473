"""Lets a user's own model, written in Flax NNX or as any other pytree, run under pdecode."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import NamedSharding

from pdecode import sharding
from pdecode.checks import check_integer, check_type
from pdecode.errors import SettingError
from pdecode.models.base import PagedModel
from pdecode.models.batch import ForwardBatch, Output
from pdecode.models.cache import Cache, CacheSpec, KVPool, NewKV, PoolSpec, stack_layers
from pdecode.models.config import AttentionConfig, MLPConfig, ModelConfig
from pdecode.models.layers.attention import AttentionMetadata
from pdecode.ops import ForwardContext
from pdecode.ops.attention import Scoring


class LayerCache(struct.PyTreeNode):
    """One layer's view of the KV cache. It is opaque: pass it to `paged_attention`, and hand on what comes back."""

    spec: CacheSpec = struct.field(pytree_node=False)
    context: ForwardContext
    batch: ForwardBatch
    pool: KVPool | None
    lengths: Array | None
    index: Array
    new_kv: NewKV | None = None


@runtime_checkable
class Model(Protocol):
    """What a causal language model of your own must have, to be decoded by pdecode.

    It must be a pytree, as a `flax.nnx.Module` is. Its arrays are used as they are, with their sharding. The cache is
    bfloat16 if its largest array is, and otherwise float32.

    Attributes:
        vocab_size: The number of logits.
        hidden_size: The size of the states that `__call__` returns.
        max_model_len: The most tokens that a prompt and its output may have together.
        cache_specs: A `CacheSpec` for each attention layer, in order.
    """

    vocab_size: int
    hidden_size: int
    max_model_len: int
    cache_specs: Sequence[CacheSpec]

    def __call__(self, tokens: Array, positions: Array, caches: Sequence[Any]) -> tuple[Array, Sequence[Any]]:
        """Runs the layers. Tokens may see each other only through `paged_attention`.

        A row may hold a draft tree, padding, or pieces of several prompts, so take positions only from `positions`.

        Args:
            tokens: [B, T] holds token ids.
            positions: [B, T] holds each token's position in its own text.
            caches: One for each of `cache_specs`.

        Returns:
            The final hidden states [B, T, E], and the caches as `paged_attention` returned them.
        """

    def logits(self, hidden: Array) -> Array:
        """Returns the logits [..., V] for some of the hidden states [..., E]."""


def paged_attention(
    queries: Array,
    keys: Array,
    values: Array,
    cache: Any,
    *,
    scale: float | None = None,
    logit_cap: float | None = None,
) -> tuple[Array, Any]:
    """Attends to the cached text and to the new tokens, with the best kernel for the device.

    It applies the mask of the pass and the layer's sliding window. Apply rotary embeddings before you call it.

    Args:
        queries: [B, T, H, D].
        keys: [B, T, K, D], where K divides H.
        values: [B, T, K, D].
        cache: This layer's entry in the `caches` that your model was called with.
        scale: Multiplies the scores. The default is one over the square root of D.
        logit_cap: If given, a score s counts as `logit_cap * tanh(s / logit_cap)`.

    Returns:
        The result [B, T, H, D], and the cache that your model must return for this layer.

    Raises:
        SettingError: A shape is not what the layer's `CacheSpec` says, or this cache has been used already.
    """
    if not isinstance(cache, LayerCache) or cache.new_kv is not None:
        raise SettingError("paged_attention takes one of the caches that the model was called with, each just once.")
    spec, context, heads = cache.spec, cache.context, queries.shape[2] if queries.ndim == 4 else 1
    shapes = [(*cache.batch.tokens.shape, count, spec.head_dim) for count in (heads, *[spec.num_kv_heads] * 2)]
    if (found := [x.shape for x in (queries, keys, values)]) != shapes or heads % spec.num_kv_heads:
        raise SettingError(f"The queries, keys and values {found} do not fit {spec} and tokens {shapes[0][:2]}.")
    scoring = Scoring(spec.window, cap=logit_cap)
    new_kv = NewKV(keys.astype(context.dtype), values.astype(context.dtype))
    metadata = AttentionMetadata.build(context, cache.batch, cache.pool, cache.lengths, heads, spec, scoring)
    scaled = queries * (spec.head_dim**-0.5 if scale is None else scale)
    result, new_kv = metadata.attend(context, scaled.astype(context.dtype), new_kv, cache.index, None)
    return result.astype(queries.dtype), cache.replace(new_kv=new_kv)


class CustomModel(PagedModel):
    """Holds a `Model`'s own arrays as a flat list, which JAX passes to a program faster than it would the module."""

    leaves: list[Array]
    structure: Any = struct.field(pytree_node=False)
    specs: tuple[CacheSpec, ...] = struct.field(pytree_node=False)

    @staticmethod
    def of(model: Model) -> "CustomModel":
        (leaves, structure), specs = jax.tree.flatten(model), tuple(model.cache_specs)
        if not specs or not leaves or not all(hasattr(leaf, "dtype") for leaf in leaves):
            raise SettingError("A model must be a pytree of arrays, as a flax.nnx.Module is, with some cache_specs.")
        for spec in specs:
            check_type("Each of cache_specs", spec, CacheSpec, "pdecode.CacheSpec(num_kv_heads=8, head_dim=128)")
        sizes = "vocab_size", "hidden_size", "max_model_len"
        vocab, hidden, length = (check_integer(name, getattr(model, name), 1) for name in sizes)
        # The sizes of attention and of the MLP serve only to estimate the memory of a pass.
        attention = AttentionConfig(specs[0].num_kv_heads, specs[0].num_kv_heads, specs[0].head_dim, 1.0)
        windows = tuple(spec.window for spec in specs)
        config = ModelConfig(vocab, hidden, length, windows, (None,) * len(specs), attention, MLPConfig(4 * hidden))
        pools = tuple(PoolSpec(*pair) for pair in Counter(specs).items())
        wrapped = CustomModel(leaves, structure, specs, config=config, own_pools=pools)
        return wrapped.replace(dtype="bfloat16" if wrapped.anchor.dtype == jnp.bfloat16 else "float32")

    @property
    def anchor(self) -> Array:
        return max(self.leaves, key=lambda leaf: leaf.size)

    def forward(
        self, cache: Cache | None, batch: ForwardBatch, layers: Sequence[int] = (), remat: bool = False
    ) -> Output:
        if layers:
            raise SettingError("A drafter with target_layers needs a model that pdecode.load returned.")
        new_kv: dict[Any, list[NewKV]] = {pool.spec: [] for pool in self.own_pools}
        pools, lengths = ({}, None) if cache is None else (dict(zip(new_kv, cache.pools)), cache.lengths)
        context, indices = self.context(batch), [self.specs[:at].count(spec) for at, spec in enumerate(self.specs)]
        caches = [
            LayerCache(x, context, batch, pools.get(x), lengths, jnp.int32(i)) for x, i in zip(self.specs, indices)
        ]
        tokens = batch.tokens.clip(0, self.config.vocab_size - 1)
        positions = batch.positions.clip(0, self.config.max_model_len - 1)
        hidden, used = self.structure.unflatten(self.leaves)(tokens, positions, caches)
        if [x.spec for x in used if getattr(x, "new_kv", None)] != list(self.specs):
            raise SettingError("The model must return every cache, in order, as pdecode.paged_attention returned it.")
        if hidden.shape != (*tokens.shape, self.config.hidden_size):
            raise SettingError(f"The model's hidden states {hidden.shape} do not fit its hidden_size and its tokens.")
        for own in used:
            new_kv[own.spec].append(own.new_kv)
        stacked = tuple(stack_layers(own, jnp.nan_to_num(hidden)) for own in new_kv.values())
        return Output(hidden.astype(self.dtype), stacked, hidden[:, :, None][:, :, :0].astype(self.dtype))

    def logits(self, hidden: Array) -> Array:
        logits = self.structure.unflatten(self.leaves).logits(hidden)
        if logits.shape != (*hidden.shape[:-1], self.config.vocab_size):
            raise SettingError(f"The model's logits {logits.shape} do not fit its vocab_size and its hidden states.")
        return self.by_token(logits.astype(jnp.float32))


def with_automatic_axes(model: PagedModel) -> PagedModel:
    """Returns the same buffers on a mesh whose axes XLA may use freely, which those of `jax.make_mesh` are not."""
    if not isinstance(where := model.anchor.sharding, NamedSharding):
        return model
    mesh: Any = sharding.make_mesh(where.mesh)  # type: ignore[arg-type]
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, getattr(x.sharding, "spec", jax.P()))), model)


def model_of(given: Any) -> PagedModel:
    """Returns the model that decoding uses, given a `LanguageModel`, its `model`, or a user's `Model`."""
    if isinstance(given, Model):
        return CustomModel.of(given)
    if not isinstance(model := getattr(given, "model", given), PagedModel):
        raise SettingError(
            f"Expected what pdecode.load returns, its `model`, or a pdecode.Model, not {type(given).__name__}. The "
            "last has vocab_size, hidden_size, max_model_len, cache_specs, __call__ and logits."
        )
    return model
