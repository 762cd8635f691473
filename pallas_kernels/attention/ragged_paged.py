"""Block-masked attention by `ragged_paged_attention`, which JAX ships for TPUs and which has run on real chips.

That kernel wants the new tokens in the cache already, and each key beside its value. So a layer's pages are first
copied into its layout. It knows only causal masks, and plain JAX takes any other.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.attention import reference
from pallas_kernels.attention.inputs import Inputs
from pallas_kernels.launch import Interpret, pad_to

_LANES, _PAGE = 128, 128
_PAGES_IN_A_BLOCK, _QUERIES_IN_A_BLOCK = 4, 32


def supports(key_heads: int, dtype: Any) -> bool:
    """Returns whether the kernel can tile a token's keys and values."""
    words = 2 * key_heads * jnp.dtype(dtype).itemsize // 4
    return words in (1, 2, 4) or words % 8 == 0


def _is_causal(inputs: Inputs) -> Array:
    """Returns whether each run is a chain that continues its text, with any padding at its end."""
    tokens, real = inputs.mask.shape[1], inputs.mask.any(2)
    run, place = jnp.divmod(jnp.arange(tokens), tokens // inputs.runs)
    chains = jnp.tri(tokens, dtype=bool) & (run[:, None] == run) & real[:, :, None]
    starts = 0 if inputs.store is None else inputs.store.lengths[:, run]
    return (inputs.mask == chains).all() & ((inputs.positions == starts + place) | ~real).all()


def _of_chains(inputs: Inputs, window: int | None, cap: float | None, interpret: Interpret) -> Array:
    from jax.experimental.pallas.ops.tpu import ragged_paged_attention as shipped

    (batch, tokens, heads, dim), store = inputs.queries.shape, inputs.store
    texts, length = batch * inputs.runs, tokens // inputs.runs

    def paired(keys_and_values: Sequence[Array], seen: Array) -> Array:
        """Returns [texts, n, 2 K, D]. What nothing sees may be NaN, which the kernel's mask does not silence."""
        both = jnp.stack(keys_and_values, 3).reshape(texts, -1, 2 * inputs.keys.shape[2], dim)
        return jnp.where(seen.reshape(texts, -1, 1, 1), both, 0)

    whole, starts = paired([inputs.keys, inputs.values], inputs.mask.any(2)), jnp.zeros(texts, jnp.int32)
    if store is not None:
        starts, slots = store.lengths.ravel(), jnp.arange(store.capacity)
        seen = (slots < starts[:, None]) & (slots > inputs.horizons(window).reshape(texts, -1).min(1, keepdims=True))
        stored = jnp.pad(paired(inputs.stored_texts(), seen), [(0, 0), (0, length), (0, 0), (0, 0)])
        whole = jax.vmap(lax.dynamic_update_slice_in_dim, (0, 0, 0, None))(stored, whole, starts, 0)
    pages = pad_to(pad_to(whole, 1, _PAGE * _PAGES_IN_A_BLOCK), 3, _LANES)
    pages = pages.reshape(-1, _PAGE, *pages.shape[2:])
    queries = pad_to(pad_to(inputs.queries.reshape(-1, heads, dim), 2, _LANES), 0, _QUERIES_IN_A_BLOCK)
    table, ends = jnp.arange(len(pages), dtype=jnp.int32).reshape(texts, -1), length * jnp.arange(texts + 1)
    operands, options = (queries, pages, starts + length, table, ends, jnp.array([texts])), {"soft_cap": cap}
    blocks = {"num_kv_pages_per_block": _PAGES_IN_A_BLOCK, "num_queries_per_block": _QUERIES_IN_A_BLOCK}
    with pltpu.force_tpu_interpret_mode(interpret) if interpret else contextlib.nullcontext():
        result = shipped.ragged_paged_attention(*operands, sliding_window=window, **options, **blocks)
    return result[: batch * tokens, :, :dim].reshape(inputs.queries.shape)


def attend(inputs: Inputs, window: int | None = None, interpret: Interpret = False, cap: float | None = None) -> Array:
    """Computes what `reference.attend` does."""
    return lax.cond(
        _is_causal(inputs),
        lambda: _of_chains(inputs, window, cap, interpret),
        lambda: reference.attend(inputs, window, cap, wide=True),
    )
