"""What all the parts of a layer compute with: norms, activations and products."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pdecode import native
from pdecode.models import sharding
from pdecode.models.backends import Backend
from pdecode.models.config import Config
from pdecode.models.matrix import Matrix, project
from pdecode.models.protocol import Feed, Model

ACTIVATIONS: dict[str, Any] = {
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

    def normed(self, norm: Norm | None, x: Array) -> Array:
        """Padding becomes zeros here, and as a rule stays so through the products that follow."""
        x = x if norm is None else norm(x, self.config)
        return x if self.real is None else jnp.where(self.real[..., None], x, 0)

    def through(self, x: Array, *matrices: Matrix) -> list[Array]:
        adapted = self.adapts if self.adapted is None else self.adapted
        return project(x.astype(self.dtype), matrices, self.backend, adapted)

    def mlp(self, x: Array, gate: Matrix | None, up: Matrix, down: Matrix) -> Array:
        activation = ACTIVATIONS[self.config.activation]
        if gate is None:
            return self.through(activation(self.through(x, up)[0]), down)[0]
        gates, ups = self.through(x, gate, up)
        return self.through(activation(gates) * ups, down)[0]

    def fuses(self, *matrices: Matrix) -> bool:
        """Whether one CPU kernel can run a half of a layer with these matrices, of which the last gives its result."""
        usual = self.dtype == "float32" and not (self.config.layer_norm or self.config.output_norms)
        loras = self._loras(matrices)
        alike = len({matrix.for_kernel.kind for matrix in matrices[:-1]}) == 1 and len(loras) in (0, len(matrices))
        weights = [matrix.for_kernel for matrix in matrices] + [native.Weights(x) for lora in loras for x in lora]
        readable = all(each.suits(self.dtype) for each in weights) and all(m.order is None for m in matrices)
        return self.real is not None and self.mesh is None and usual and alike and readable

    def for_kernel(self, norm: Norm | None, x: Array, *matrices: Matrix) -> tuple[native.Stream, list[native.Weights]]:
        """The first operands of a half that `fuses`."""
        assert self.real is not None and norm is not None
        adapted, config = self.real if self.adapted is None else self.adapted, self.config
        numbers = config.norm_eps, config.norm_offset, config.residual_scale
        stream = native.Stream(x, self.real, norm.weight, *numbers, adapted, self._loras(matrices))
        return stream, [matrix.for_kernel for matrix in matrices]

    def _loras(self, matrices: Sequence[Matrix]) -> list[tuple[Array, Array]]:
        return [(each.lora.down, each.lora.up) for each in matrices if self.adapts and each.lora is not None]
