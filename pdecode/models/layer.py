"""A layer: a mixer, by which tokens see each other, and then a feed-forward part."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode import native
from pdecode.models import sharding
from pdecode.models.arithmetic import Arithmetic, Norm, inverse_rms
from pdecode.models.backends import dispatch
from pdecode.models.experts import Experts, Router
from pdecode.models.layer_inputs import OwnInput
from pdecode.models.matrix import Matrix
from pdecode.models.protocol import Feed


class Convolution(struct.PyTreeNode):
    weight: Array  # [channels, 1, taps], the newest token's last
    bias: Array | None = None


class Delta(struct.PyTreeNode):
    """What decides, for each value head of a DeltaNet, how much a token writes and how much is forgotten."""

    strength: Matrix
    decay: Matrix
    decay_bias: Array
    log_rates: Array
    norm: Norm  # on its results; it has no offset


class ExpertNorms(struct.PyTreeNode):
    dense_output: Norm
    input: Norm
    output: Norm


class Layer(struct.PyTreeNode):
    """The weights of both parts, side by side, since their names are public."""

    attention_norm: Norm | None
    query: Matrix
    key: Matrix | None  # None where it borrows another layer's keys and values
    value: Matrix | None  # None also where the keys' matrix makes them
    output: Matrix
    mlp_norm: Norm | None
    up: Matrix | None = None
    down: Matrix | None = None
    gate: Matrix | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    experts: Experts | None = None  # in place of `gate`, `up` and `down`, or beside them
    dense_share: Router | None = None  # [1, E] the gate of a dense part beside experts
    expert_norms: ExpertNorms | None = None  # or the norms by which the two are joined
    sinks: Array | None = None  # [H]
    attention_gate: Matrix | None = None
    convolution: Convolution | None = None
    delta: Delta | None = None
    own_input: OwnInput | None = None
    multiplier: Array | None = None  # [1]
    canvas_multiplier: Array | None = None  # [1] in its place, while a canvas is denoised


class Mixer(Protocol):
    """A frozen dataclass of settings. Layers whose mixers are equal are traced once.

    Its state is one of the cache's pools, which commits an accepted path from what `mix` returned.
    """

    @property
    def pool(self) -> int | None:
        """Its window, or `STATE`. Layers whose mixers agree on this share a pool, and `index` counts among them."""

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


def run_layer_twice(
    mixer: Mixer, arithmetic: Arithmetic, layer: Layer, x: Array, prepared: Any, index: Array
) -> tuple[Array, Any]:
    """`run_layer`, whose gradient computes it again rather than keep what is inside it.

    XLA's CPU back end drops the barrier of `jax.checkpoint`, and merges the two runs. It cannot see into a branch.
    """
    run, operands = jax.checkpoint(functools.partial(run_layer, mixer)), (arithmetic, layer, x, prepared, index)
    if arithmetic.backend.device.platform != "cpu":
        return run(*operands)

    def never(*operands: Any) -> tuple[Array, Any]:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(run, *operands))

    return lax.cond(lax.optimization_barrier(index) >= 0, run, never, *operands)


def _added(arithmetic: Arithmetic, x: Array, addition: Array, norm: Norm | None) -> Array:
    addition = addition if norm is None else norm(addition, arithmetic.config)
    return sharding.constrain_rows(x + addition * arithmetic.config.residual_scale, arithmetic.mesh)


def _fused_feed_forward(arithmetic: Arithmetic, layer: Layer, x: Array) -> Array:
    return native.feed_forward(*arithmetic.for_kernel(layer.mlp_norm, x, *_gated_matrices(layer)))


def _gated_matrices(layer: Layer) -> list[Matrix]:
    alone = layer.gate is not None and layer.experts is None
    return [x for x in (layer.gate, layer.up, layer.down) if x is not None and alone]


def feed_forward(arithmetic: Arithmetic, layer: Layer, x: Array) -> Array:
    """What it adds to the residual stream `x`."""
    config, normed, norms = arithmetic.config, arithmetic.normed(layer.mlp_norm, x), layer.expert_norms
    dense: Any = layer.up and layer.down and arithmetic.mlp(normed, layer.gate, layer.up, layer.down)
    if layer.experts is None:
        return dense
    experts = functools.partial(layer.experts, real=arithmetic.real, dtype=arithmetic.dtype, backend=arithmetic.backend)
    if norms is not None:
        routed = experts(arithmetic.normed(norms.input, x), routed_by=x * inverse_rms(x, config) * config.width**-0.5)
        return norms.dense_output(dense, config) + norms.output(routed, config)
    if layer.dense_share is not None:
        return experts(normed) + dense * jax.nn.sigmoid(layer.dense_share(normed))
    return experts(normed)
