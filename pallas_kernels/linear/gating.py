"""The activation of a gated MLP, in a form that every kernel can apply to its results."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Gating(NamedTuple):
    """It is g sigmoid(slope g + cubic g^3) (u + offset), with the gate g under the limit and u within it."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0

    @staticmethod
    def of(activation: str, clamp: tuple[float, float] | None = None) -> "Gating | None":
        """Returns None for an activation that does not have this form."""
        if clamp is not None:
            return Gating(clamp[0], limit=clamp[1], offset=1.0)
        slope = math.sqrt(8 / math.pi)  # tanh(x) is 2 sigmoid(2x) - 1.
        return {"silu": Gating(), "gelu_tanh": Gating(slope, 0.044715 * slope)}.get(activation)

    def apply(self, gate: Array, up: Array) -> Array:
        if self.limit < math.inf:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        slope = self.slope + self.cubic * gate**2 if self.cubic else self.slope
        return gate * jax.nn.sigmoid(slope * gate) * (up + self.offset)
