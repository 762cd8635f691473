"""Seeds, and Gumbel noise that depends on (seed, output position, token id) alone.

The noise is a hash and not a stream, so it can be had for any few tokens, on any shard, in any order.
A seed travels as two 32-bit words, high then low, which are also the data of `jax.random.key(seed)`.
"""

import secrets
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdecode.checks import check_integer
from pdecode.errors import SettingError

_SEED_BITS = 53  # drawn and derived seeds survive JSON readers that use doubles


def mix(x: Any) -> Any:
    """Applies MurmurHash3's finaliser, a bijection on uint32 that maps 0 to 0."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def salts(keys: Array, positions: Array) -> tuple[Array, Array]:
    """Returns the part of `hashed` that is the same for all ids. native/search.cc can go on from it."""
    first = mix(keys[..., 1] + np.uint32(0x9E3779B9))
    second = mix(keys[..., 0] ^ mix(first ^ mix(positions.astype(jnp.uint32) + np.uint32(0x7F4A7C15))))
    return mix(first + second), second


def hashed(keys: Array, positions: Array, ids: Array) -> Array:
    """Returns uint32 for keys [..., 2], positions [...] and ids [..., n]."""
    first, second = salts(keys, positions)
    return mix(mix(mix(ids.astype(jnp.uint32)) ^ first[..., None]) + second[..., None])


def gumbel(keys: Array, positions: Array, ids: Array) -> Array:
    # Large noise comes from small uniforms, where float32 keeps all 32 bits, so rare tokens keep their chance.
    uniform = jnp.minimum((hashed(keys, positions, ids).astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def resolve_seed(seed: int | None) -> int:
    if seed is None:
        return secrets.randbits(_SEED_BITS)
    return check_integer("seed", seed, 0, 2**64 - 1)


def seed_words(seed: int) -> np.ndarray:
    return np.array(divmod(seed, 2**32), np.uint32)


def seed_of(words: Any) -> int:
    high, low = np.asarray(words).tolist()
    return high << 32 | low


def row_seed(seed: int, row: int) -> int:
    """Returns the seed of a job's row. Row 0 has the job's own."""
    return seed_of(seed_words(seed) ^ _row_offsets(np.array([row % 2**32], np.uint32))[0])


def _row_offsets(rows: np.ndarray) -> np.ndarray:
    return np.stack([mix(mix(rows)) >> (64 - _SEED_BITS), mix(rows)], -1)


def row_keys(key: Any, batch: int, samples: int = 1) -> Any:
    """Returns [B, 2] words from a seed, a JAX key, a key per row, or a key for every `samples` rows."""
    if isinstance(key, int | np.integer):
        key = seed_words(resolve_seed(int(key)))
    elif isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)[..., -2:]
    if getattr(key, "dtype", None) != np.uint32 or key.shape not in ((2,), (batch, 2), (batch // samples, 2)):
        raise SettingError(f"key must be a seed, a JAX key, or one key for each of the {batch} rows.")
    offsets = _row_offsets(np.arange(2 * batch // key.size, dtype=np.uint32))
    return (key.reshape(-1, 1, 2) ^ offsets).reshape(batch, 2)
