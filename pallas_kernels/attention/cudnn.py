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

_FEWEST_TOKENS = 64
_MOST_BYTES = 2**26  # of gathered keys and values


def lacks(head_size: int, dtype: Any) -> str | None:
    if dtype != jnp.bfloat16:
        return "bfloat16"
    return None if head_size % 8 == 0 and head_size <= 128 else "a head size of 8, 16, 24, ..., 128"


def pays(inputs: Inputs) -> bool:
    batch, tokens, key_heads, dim = inputs.keys.shape
    gathered = 0 if inputs.store is None else 4 * batch * inputs.store.capacity * key_heads * dim
    return inputs.runs == 1 and tokens >= _FEWEST_TOKENS and gathered <= _MOST_BYTES


def attend(inputs: Inputs, window: int | None = None, implementation: Literal["cudnn", "xla"] = "cudnn") -> Array:
    """Returns [B, T, H, D]. Each run is a row of its own to cuDNN."""
    (batch, tokens, _, _), runs, store = inputs.queries.shape, inputs.runs, inputs.store

    def by_run(x: Array) -> Array:
        return x.reshape(batch * runs, tokens // runs, *x.shape[2:])

    real, mask = inputs.mask.any(2)[:, :, None, None], by_run(pad_to(inputs.windowed_mask(window), 2, 8))
    keys, values = (jnp.repeat(pad_to(x, 1, 8), runs, 0) for x in (inputs.keys, inputs.values))
    lengths = jnp.full(len(mask), mask.shape[2], jnp.int32)
    if store is not None:
        pages, slots = store.pages_at(jnp.arange(store.table.shape[2])), jnp.arange(store.capacity)
        stored = store.lengths.reshape(-1, 1, 1)
        mask = jnp.concatenate([mask, (slots < stored) & (slots > by_run(inputs.horizons(window))[..., None])], 2)
        keys, values = (
            jnp.concatenate([new, old[inputs.layer, pages].swapaxes(3, 4).reshape(len(new), -1, *new.shape[2:])], 1)
            for new, old in ((keys, store.keys), (values, store.values))
        )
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
