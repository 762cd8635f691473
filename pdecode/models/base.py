"""All that decoding and the engine know of a model, be it pdecode's transformer or a user's own."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pallas_kernels.fp8 import FP8
from pdecode import sharding
from pdecode.checks import check_type
from pdecode.devices import Device
from pdecode.errors import SettingError
from pdecode.models.batch import ForwardBatch, Output
from pdecode.models.cache import Cache, CacheLayout, CacheSpec, PoolSpec, RoutingSpec
from pdecode.models.config import ModelConfig
from pdecode.models.drafts.protocol import Draft
from pdecode.models.names import named_arrays, with_arrays
from pdecode.models.spelling import Spelling
from pdecode.ops import Backend, ForwardContext, Linear, quantization


class PagedModel(struct.PyTreeNode, kw_only=True):
    """A pytree of weights with a forward pass over a paged KV cache.

    A subclass gives `anchor`, `forward` and `logits`. The rest follows from its settings.

    Attributes:
        own_pools: Its part of the cache, without a draft's.
        dtype: The type of the products' operands and, as a rule, of the cache.
        fp8_cache: Whether its own keys and values are rounded to fp8. A draft's and a recurrent state never are.
        target: Its device. None stands for wherever the weights are.
        gated: Whether LoRAs act on a block's slots only.
        training: See `Backend`.
        invariant: Likewise. The CPU's kernels are invariant even without it.
    """

    config: ModelConfig = struct.field(pytree_node=False)
    own_pools: tuple[PoolSpec, ...] = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False, default="float32")
    fp8_cache: bool = struct.field(pytree_node=False, default=False)
    kernels: str = struct.field(pytree_node=False, default="auto")
    target: Device | None = struct.field(pytree_node=False, default=None)
    spelling: Spelling = struct.field(pytree_node=False, default=Spelling())
    gated: bool = struct.field(pytree_node=False, default=False)
    training: bool = struct.field(pytree_node=False, default=False)
    invariant: bool = struct.field(pytree_node=False, default=False)
    draft: Draft | None = None

    @property
    def anchor(self) -> Array:
        """A large weight, which shows where the model lies and how it is sharded."""
        raise NotImplementedError

    def forward(
        self, cache: Cache | None, batch: ForwardBatch, layers: Sequence[int] = (), remat: bool = False
    ) -> Output:
        """Runs one pass, which only reads the cache. Negative `layers` count back, as far as the embeddings."""
        raise NotImplementedError

    def logits(self, hidden: Array) -> Array:
        """Returns [..., V] in float32."""
        raise NotImplementedError

    def check_has_a_head(self, purpose: str) -> None:
        if self.config.num_labels:
            raise SettingError(f"{purpose} needs a language model, and this is a classifier. Use pdecode.reward.")

    def blend(self, probabilities: Array) -> Array:
        """Returns the mean embedding [..., E] under `probabilities` [..., V]. Only a model with a canvas needs it."""
        raise NotImplementedError

    @property
    def output(self) -> Linear:
        """The output head, for a certified head that skips part of its product. See `has_own_head`."""
        raise SettingError("A certified head needs a model that pdecode.load returned, whose head it can read.")

    @property
    def has_own_head(self) -> bool:
        """Whether `logits` is the user's code, so that there is no `output`."""
        return True

    @property
    def active_weights(self) -> Any:
        """A pytree of the weights that a pass multiplies by, experts included."""
        return self.without_draft()

    @property
    def draft_cost(self) -> float:
        """The time of the draft's first pass, as a share of the model's."""
        raise NotImplementedError

    def pass_cost(self, tokens: int) -> float:
        """Returns the calculated time of a pass, in units of reading the weights that one token needs."""
        return self.device.pass_cost(tokens, quantization.kind_of(self.anchor), self.dtype, kernel=False)

    @property
    def skips_padding(self) -> bool:
        """Whether a token that is padding costs next to nothing."""
        return False

    def without_layers(self) -> Self:
        """Returns the model for programs that run no pass. A call costs time for each array, even an unused one."""
        return self

    def shortened(self) -> tuple[Self, float]:
        """Returns a model that stands for this one when passes are timed, and the share of the layers that it has."""
        return self, 1.0

    @property
    def formats(self) -> str:
        """The types of its arithmetic, its cache and its weights, in words."""
        extras = ", an fp8 cache" * self.fp8_cache + ", invariant" * self.invariant
        return f"{self.dtype}{extras}, weights in {self.anchor.dtype}"

    def without_draft(self) -> Self:
        """Returns the model alone, for gradients and for methods that use no draft."""
        return self.replace(draft=None)

    def located(self) -> Self:
        """Returns the model with its device written down, since traced weights no longer tell it."""
        return self.replace(target=self.device)

    @property
    def mesh(self) -> sharding.AnyMesh | None:
        return sharding.mesh_of(self.anchor)

    @property
    def device(self) -> Device:
        return self.target or Device.holding(self.anchor)

    @property
    def backend(self) -> Backend:
        return Backend(self.kernels, self.device, self.training, self.invariant and not self.training)

    def context(self, batch: ForwardBatch) -> ForwardContext:
        """Returns what the operations of a pass over this batch have in common."""
        real = batch.mask.any(2) if self.backend.has_linear_kernel else None
        return ForwardContext(self.dtype, self.backend, self.mesh, real, fp8_cache=self.fp8_cache)

    def arrays(self, containing: str = "") -> dict[str, Array]:
        """Returns the model's arrays by name, such as `layers.3.query.weight`, without a draft's.

        Args:
            containing: Keeps only the names that hold this text. `arrays("lora")` are a LoRA's.
        """
        return {name: x for name, x in named_arrays(self.without_draft()).items() if containing in name}

    def with_arrays(self, arrays: Mapping[str, Array]) -> Self:
        """Returns the model with some arrays replaced. They may be traced, so a loss can be a function of just those.

        Args:
            arrays: New values, under the names that `arrays()` gives.

        Raises:
            SettingError: A name is unknown, or a shape differs.
        """
        check_type("arrays", arrays, Mapping, "model.arrays('lora')")
        own = named_arrays(self)
        for name, array in arrays.items():
            if name not in own:
                raise SettingError(f"The model has no array {name!r}. Its `arrays()` lists the names.")
            if jnp.shape(array) != own[name].shape:
                raise SettingError(f"{name} has shape {jnp.shape(array)}, but the model's has {own[name].shape}.")
        return with_arrays(self, arrays)

    @property
    def pools(self) -> tuple[PoolSpec, ...]:
        return self.own_pools + (() if self.draft is None else self.draft.pools)

    @property
    def routing_spec(self) -> RoutingSpec | None:
        """That of its first pool, if it caches the experts that each token was sent to."""
        return spec if self.own_pools and isinstance(spec := self.own_pools[0].spec, RoutingSpec) else None

    @property
    def cache_layout(self) -> CacheLayout:
        device, mesh, pools = self.device, self.mesh, zip(self.pools, self._pool_types)
        return CacheLayout(device.page_size, tuple(spec.layout(n, device, dtype, mesh) for (spec, n), dtype in pools))

    @property
    def _pool_types(self) -> list[str]:
        narrow = [self.fp8_cache and isinstance(spec, CacheSpec) for spec, _ in self.own_pools]
        return [jnp.dtype(FP8).name if x else self.dtype for x in narrow + [False] * (len(self.pools) - len(narrow))]

    def empty_cache(self, pages: Sequence[int], shards: int) -> Cache:
        """Returns a cache with no rows, and so many pages in each pool on each of `shards` along the mesh's `data`."""
        sized = zip(self.pools, pages, self._pool_types)
        pools = (spec.empty(layers, shards, count, dtype, self.backend) for (spec, layers), count, dtype in sized)
        return Cache(tuple(pools), jnp.zeros(shards, jnp.int32)).sharded(self.mesh)

    def commit(
        self, cache: Cache, new_kv: Any, counts: Array, offsets: Array | None = None, segment_ids: Array | None = None
    ) -> Cache:
        """Adds `counts` tokens of a pass to each text: those whose `offsets` [B, T] are lower, or else the first."""
        shape = jax.tree.leaves(new_kv)[0].shape[1:3]
        offsets = jnp.broadcast_to(jnp.arange(shape[1]), shape) if offsets is None else offsets
        return cache.commit(new_kv, counts, offsets, segment_ids, self.mesh)

    def by_token(self, values: Array) -> Array:
        """Splits `values` [B, ..., V] as their head is split. Left to itself, XLA may gather the head instead."""
        return sharding.constrain_by_token(values, self.mesh)

    def cap(self, logits: Array) -> Array:
        cap = self.config.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)
