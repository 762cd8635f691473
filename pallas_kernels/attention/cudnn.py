"""Block-masked attention by cuDNN, which JAX brings along for Ampere and newer GPUs.

cuDNN's public form takes contiguous keys, and returns its log-sum-exp too coarsely to merge parts. So a layer's pages
are gathered behind the new keys, for one call. That pays for many queries, whose scores XLA would write out.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.launch import pad_to


def lacks(head_size: int, dtype: Any) -> str | None:
    if dtype != jnp.bfloat16:
        return "bfloat16"
    return None if head_size % 8 == 0 and head_size <= 128 else "a head size of 8, 16, 24, ..., 128"


def attend(inputs: Inputs, window: int | None = None, implementation: Literal["cudnn", "xla"] = "cudnn") -> Array:
    """Returns [B, T, H, D]. Each run is a row of its own to cuDNN."""
    (batch, tokens, _, _), runs, store = inputs.queries.shape, inputs.runs, inputs.store

    def by_run(x: Array) -> Array:
        return x.reshape(batch * runs, tokens // runs, *x.shape[2:])

    real, mask = inputs.mask.any(2)[:, :, None, None], by_run(pad_to(inputs.windowed_mask(window), 2, 8))
    keys, values = (jnp.repeat(pad_to(x, 1, 8), runs, 0) for x in (inputs.keys, inputs.values))
    lengths = jnp.full(len(mask), mask.shape[2], jnp.int32)
    if store is not None:
        stored, slots = store.lengths.reshape(-1, 1, 1), jnp.arange(store.capacity)
        mask = jnp.concatenate([mask, (slots < stored) & (slots > by_run(inputs.horizons(window))[..., None])], 2)
        keys, values = (jnp.concatenate(pair, 1) for pair in zip((keys, values), inputs.stored_texts()))
        lengths += stored[:, 0, 0]
    keys, values = (jnp.where(mask.any(1)[:, :, None, None], x, 0) for x in (keys, values))  # a mask hides no NaN
    result = jax.nn.dot_product_attention(
        by_run(inputs.queries),
        keys,
        values,
        mask=mask[:, None],
        scale=1.0,
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )
    return jnp.where(real, result.reshape(inputs.queries.shape), 0)
