"""Rotary position embeddings (arXiv 2104.09864), with the stretching of Llama 3, YaRN and LongRoPE."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.launch import dot_transposed
from pdecode.models.config import Rope
from pdecode.ops.heads import Rotation


def rotation(rope: Rope, head_size: int, positions: Array) -> Rotation:
    at = positions[:, :, None, None]
    angles = at.astype(jnp.float32) * _frequencies(rope, head_size)
    growth = rope.query_growth * jnp.log1p(at // rope.trained_context) if rope.query_growth else jnp.zeros(at.shape)
    # Scaling by a matrix product stops XLA from fusing the cosines into every layer and computing them there again.
    scaling = rope.magnitude * jnp.eye(angles.shape[-1])
    return Rotation(dot_transposed(jnp.cos(angles), scaling), dot_transposed(jnp.sin(angles), scaling), 1 + growth)


def _frequencies(rope: Rope, head_size: int) -> np.ndarray:
    turning = int(head_size * rope.share)
    head_size = head_size if rope.scaling == "proportional" else turning
    # float32, as in training: at long positions the rounding of a frequency shows.
    pairs = np.arange(head_size // 2, dtype=np.float32)
    base = 1 / np.float32(rope.theta) ** (2 * pairs / head_size)
    base = np.where(pairs < turning // 2, base / np.array(rope.divisors or 1, np.float32), 0)
    kept = np.zeros_like(base)
    if rope.scaling == "llama3":
        kept = (rope.trained_context * base / (2 * math.pi) - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)
    elif rope.scaling == "yarn":

        def pair_with(turns: float) -> float:
            return head_size * math.log(rope.trained_context / (2 * math.pi * turns)) / (2 * math.log(rope.theta))

        low, high = pair_with(rope.fast_turns), pair_with(rope.slow_turns)
        low, high = (math.floor(low), math.ceil(high)) if rope.whole_pairs else (low, high)
        low, high = max(low, 0), min(high, head_size - 1)
        kept = 1 - (pairs - low) / max(high - low, 1e-3)
    kept = np.clip(kept, 0, 1)
    return (base * kept + base / rope.factor * (1 - kept)).astype(np.float32)
