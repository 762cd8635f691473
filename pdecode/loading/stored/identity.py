"""Hashes that tell one model's weights from another's, whatever their type, quantisation or mesh.

The identity covers every weight. The sample hash covers the vectors and one row of each matrix, and so costs nothing.
It names what only saves time, such as primed tables, and it was the identity in format versions 1 and 2.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from pdecode import sharding
from pdecode.models import PagedModel
from pdecode.models.adapter import adapter_arrays
from pdecode.ops import gathered
from pdecode.program_cache import Program

_ROUNDED_AT_ONCE = 2**20  # weights, so that the rounded copy stays in the processor's cache


class Source(NamedTuple):
    """What is known of a model's weights as they were read. Quantising loses those, so it is kept beside them."""

    sample_hash: str
    identity: str | None = None  # of the weights that pdecode quantised
    quantised_identity: str | None = None  # of what it made of them


def base_arrays(model: PagedModel) -> dict[str, jax.Array]:
    """Returns the model's arrays by name, without those of an adapter or a draft."""
    added = adapter_arrays(model)
    return {name: array for name, array in model.arrays().items() if name not in added and not _is_a_key(array)}


def _is_a_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def hash_array(array: np.ndarray) -> bytes:
    """Returns a hash of all its values. Floats are rounded to bfloat16 first, the narrowest type that they run in."""
    digest, values = xxhash.xxh3_128(), np.ascontiguousarray(array).ravel()
    rounds = jnp.issubdtype(values.dtype, jnp.floating) and values.itemsize > 1 and values.dtype != jnp.bfloat16
    for start in range(0, len(values), _ROUNDED_AT_ONCE):
        part = values[start : start + _ROUNDED_AT_ONCE]
        part = part.astype(np.float32, copy=False).astype(jnp.bfloat16) if rounds else part
        digest.update(part.view(np.uint8).data)
    return digest.digest()


def joined(parts: Mapping[str, bytes]) -> str:
    """Returns one hash of the named parts."""
    return hashlib.sha256(b"".join(name.encode() + parts[name] for name in sorted(parts))).hexdigest()[:32]


def identity_of(model: PagedModel) -> str:
    """Returns the identity of the arrays that the model holds. They visit the host one at a time."""

    def on_host(array: jax.Array) -> np.ndarray:
        if [device.platform for device in array.devices()] == ["cpu"]:
            return np.asarray(array)
        copy = jnp.copy(array)  # JAX keeps the host's copy of an array for as long as that array lives
        return np.asarray(copy if copy.is_fully_addressable else gathered(copy))

    return joined({name: hash_array(on_host(jnp.asarray(array))) for name, array in base_arrays(model).items()})


def sample(array: Any) -> Any:
    """Returns the part of an array that enters the sample hash: a vector whole, and a matrix's middle row."""
    return array if array.ndim <= 1 else array[len(array) // 2]


def hash_samples(samples: Mapping[str, np.ndarray]) -> str:
    return joined({name: np.asarray(x, np.float32).astype(jnp.bfloat16).tobytes() for name, x in samples.items()})


def sample_hash_of(arrays: dict[str, jax.Array]) -> str:
    """Returns the sample hash of some named arrays. Only the samples leave the devices."""
    return hash_samples(jax.device_get(_samples(arrays)))


@Program
def _samples(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: sharding.replicate(sample(x), sharding.mesh_of(x)) for name, x in arrays.items()}
