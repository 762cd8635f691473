"""A layer: a mixer, by which tokens see each other, and then a feed-forward part."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode import native
from pdecode.models import sharding
from pdecode.models.backends import Backend, dispatch
from pdecode.models.config import Config
from pdecode.models.experts import Experts
from pdecode.models.matrix import Matrix, project
from pdecode.models.protocol import Feed, Model

_ACTIVATIONS: dict[str, Any] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class Norm(struct.PyTreeNode):
    weight: Array
    bias: Array | None = None

    def __call__(self, x: Array, config: Config) -> Array:
        x = x - x.mean(-1, keepdims=True) if config.layer_norm else x
        return self.stretch(x * inverse_rms(x, config), config)

    def stretch(self, x: Array, config: Config) -> Array:
        x *= self.weight + config.norm_offset
        return x if self.bias is None else x + self.bias


def inverse_rms(x: Array, config: Config) -> Array:
    return lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_eps)


class Layer(struct.PyTreeNode):
    """The weights of both parts, side by side, since their names are public."""

    attention_norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    mlp_norm: Norm
    up: Matrix | None = None
    down: Matrix | None = None
    gate: Matrix | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    experts: Experts | None = None  # in place of `gate`, `up` and `down`


class Arithmetic(struct.PyTreeNode):
    """How all the layers of one pass compute."""

    config: Config = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    mesh: sharding.AnyMesh | None = struct.field(pytree_node=False)
    adapts: bool = struct.field(pytree_node=False)  # whether LoRAs act at all
    adapted: Array | None  # [B, T] the tokens that they act on; None for all
    real: Array | None  # [B, T] where the kernel skips rows of zeros: the tokens that are no padding

    @staticmethod
    def of(model: Model, config: Config, feed: Feed, gates: tuple[bool, Array | None] = (True, None)) -> "Arithmetic":
        """For layers of this `config`, where and how the `model` runs."""
        real = feed.mask.any(2) if "native" in model.backend.candidates else None
        return Arithmetic(config, model.dtype, model.backend, model.mesh, *gates, real)

    def normed(self, norm: Norm, x: Array) -> Array:
        """Padding becomes zeros here, and as a rule stays so through the products that follow."""
        x = norm(x, self.config)
        return x if self.real is None else jnp.where(self.real[..., None], x, 0)

    def through(self, x: Array, *matrices: Matrix) -> list[Array]:
        adapted = self.adapts if self.adapted is None else self.adapted
        return project(x.astype(self.dtype), matrices, self.backend, adapted)

    def fuses(self, *matrices: Matrix) -> bool:
        """Whether one CPU kernel can run a half of a layer with these matrices, of which the last gives its result."""
        usual = self.dtype == "float32" and not (self.config.layer_norm or self.config.output_norms)
        loras = self._loras(matrices)
        alike = len({matrix.for_kernel.kind for matrix in matrices[:-1]}) == 1 and len(loras) in (0, len(matrices))
        weights = [matrix.for_kernel for matrix in matrices] + [native.Weights(x) for lora in loras for x in lora]
        readable = all(each.suits(self.dtype) for each in weights)
        return self.real is not None and self.mesh is None and usual and alike and readable

    def for_kernel(self, norm: Norm, x: Array, *matrices: Matrix) -> tuple[native.Stream, list[native.Weights]]:
        """The first operands of a half that `fuses`."""
        assert self.real is not None
        adapted, config = self.real if self.adapted is None else self.adapted, self.config
        numbers = config.norm_eps, config.norm_offset, config.residual_scale
        stream = native.Stream(x, self.real, norm.weight, *numbers, adapted, self._loras(matrices))
        return stream, [matrix.for_kernel for matrix in matrices]

    def _loras(self, matrices: Sequence[Matrix]) -> list[tuple[Array, Array]]:
        return [(each.lora.down, each.lora.up) for each in matrices if self.adapts and each.lora is not None]


class Mixer(Protocol):
    """A frozen dataclass of settings. Layers whose mixers are equal are traced once.

    Its state is one of the cache's pools, which commits an accepted path from what `mix` returned.
    """

    @property
    def pool(self) -> Hashable:
        """Layers whose mixers agree on this share a pool, and `index` counts among them."""

    def prepare(self, arithmetic: Arithmetic, feed: Feed, places: Array, pool: Any, lengths: Any) -> Any:
        """What is the same for all its layers in a pass. `places` [B, T] are the positions as they are encoded."""

    def mix(self, arithmetic: Arithmetic, layer: Layer, x: Array, prepared: Any, index: Array) -> tuple[Array, Any]:
        """What it adds to the residual stream, and what its state would need to commit these tokens."""

    def fused(self, arithmetic: Arithmetic, layer: Layer) -> Callable | None:
        """A CPU kernel with the arguments of `mix`, if it has one. It takes the stream itself, and returns the sum."""


@functools.partial(jax.jit, static_argnums=0, inline=False)
def run_layer(
    mixer: Mixer, arithmetic: Arithmetic, layer: Layer, x: Array, prepared: Any, index: Array
) -> tuple[Array, Any]:
    def mix(arithmetic: Arithmetic, layer: Layer, x: Array, prepared: Any, index: Array) -> tuple[Array, Any]:
        mixed, fresh = mixer.mix(arithmetic, layer, arithmetic.normed(layer.attention_norm, x), prepared, index)
        return _added(arithmetic, x, mixed, layer.attention_output_norm), fresh

    def feed(arithmetic: Arithmetic, layer: Layer, x: Array) -> Array:
        return _added(arithmetic, x, feed_forward(arithmetic, layer, x), layer.mlp_output_norm)

    def best(plain: Callable, kernel: Callable | None) -> Callable:
        return plain if kernel is None else dispatch(arithmetic.backend, plain, native=kernel)

    with jax.named_scope("attention"):
        x, fresh = best(mix, mixer.fused(arithmetic, layer))(arithmetic, layer, x, prepared, index)
    with jax.named_scope("mlp"):
        matrices = _gated_matrices(layer) if arithmetic.config.activation == "silu" else []
        fuses = bool(matrices) and arithmetic.fuses(*matrices)
        return best(feed, _fused_feed_forward if fuses else None)(arithmetic, layer, x), fresh


def _added(arithmetic: Arithmetic, x: Array, addition: Array, norm: Norm | None) -> Array:
    addition = addition if norm is None else norm(addition, arithmetic.config)
    return sharding.constrain_rows(x + addition * arithmetic.config.residual_scale, arithmetic.mesh)


def _fused_feed_forward(arithmetic: Arithmetic, layer: Layer, x: Array) -> Array:
    return native.feed_forward(*arithmetic.for_kernel(layer.mlp_norm, x, *_gated_matrices(layer)))


def _gated_matrices(layer: Layer) -> list[Matrix]:
    return [] if layer.gate is None else [x for x in (layer.gate, layer.up, layer.down) if x is not None]


def feed_forward(arithmetic: Arithmetic, layer: Layer, x: Array) -> Array:
    """What it adds to the residual stream `x`."""
    activation, x = _ACTIVATIONS[arithmetic.config.activation], arithmetic.normed(layer.mlp_norm, x)
    if layer.experts is not None:
        return layer.experts(x, arithmetic.real, arithmetic.dtype, arithmetic.backend)
    assert layer.up is not None and layer.down is not None
    if layer.gate is None:
        inner = activation(arithmetic.through(x, layer.up)[0])
    else:
        gate, up = arithmetic.through(x, layer.gate, layer.up)
        inner = activation(gate) * up
    return arithmetic.through(inner, layer.down)[0]
