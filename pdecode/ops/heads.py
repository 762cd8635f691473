"""From the products of an attention layer to its queries, keys and values: their norms and their rotation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from pallas_kernels import samples
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.matmul import summed
from pdecode.ops.norm import Norm, inverse_rms, normalized
from pdecode.ops.operation import Operation
from pdecode.ops.totals import unfused
from pdecode.ops.trial import Trial, budget_of


class Rotation(NamedTuple):
    """Rotary position embeddings for the tokens of a pass."""

    cos: Array  # [B, T, 1, pairs] for the first dimensions of a head
    sin: Array  # [B, T, 1, pairs]
    query_scale: Array  # [B, T, 1, 1]

    def apply(self, x: Array) -> Array:
        pairs = self.cos.shape[-1]
        first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        (first_cos, first_sin), (second_cos, second_sin) = (
            (unfused(half * self.cos), unfused(half * self.sin)) for half in (first, second)
        )
        return jnp.concatenate([first_cos - second_sin, second_cos + first_sin, rest], -1)


class HeadSettings(NamedTuple):
    head_dim: int
    query_scale: float
    dtype: str
    joint_norm: bool = False  # Whether a norm spans all the heads.
    value_eps: float | None = None  # With it, the values get an RMS norm that has no weights.


def _trial(backend: Backend, parts: Any, norms: Any, rotation: Any, settings: HeadSettings) -> Trial:
    tokens, shapes = budget_of(parts[0].shape[1] * parts[0].shape[2]), [(len(x), x.shape[3]) for x in parts]

    def sample() -> tuple[Any, ...]:
        own = jax.tree.map(lambda x: x.update(shape=(1, tokens, *x.shape[2:])), sharding.shard_outlines(rotation))
        return samples.like(([jax.ShapeDtypeStruct((n, 1, tokens, size), "float32") for n, size in shapes], norms, own))

    def run(backend: Backend, parts: Any, norms: Any, rotation: Any) -> Any:
        return prepare_heads(backend, None, parts, norms, rotation, settings)

    extras = ", normed" * bool(norms[0]) + ", rotated" * bool(rotation)
    return Trial(f"heads of {tokens} tokens from {shapes}{extras}, under {settings}", run, sample, 2e-2)


HEADS = Operation(_trial)  # Its kernels take and return what `prepare_heads` does.


def prepare_heads(
    backend: Backend,
    mesh: sharding.AnyMesh | None,
    parts: Sequence[Array | None],
    norms: Sequence[Norm | None],
    rotation: Rotation | None,
    settings: HeadSettings,
) -> list[Any]:
    """Returns the queries, keys and values [B, T, heads, D], or None for those that the layer does not make.

    Args:
        backend: The kernels that the user asked for, and the device.
        mesh: The mesh that the operands are split over, or None.
        parts: The three products, as `matmul_in_parts` gives them. Without the last, the keys' gives the values too.
        norms: The queries' and the keys'.
        rotation: None for a layer without one.
        settings: The rest of what the layer does.
    """
    reference = functools.partial(_reference, settings=settings, backend=backend)
    if parts[1] is None or parts[2] is None:
        return reference(parts, norms, rotation)
    rows = sharding.axis_for(mesh, "data", parts[1].shape[1])
    heads = sharding.axis_for(mesh, "model", parts[1].shape[3] // settings.head_dim)
    in_specs = P(None, rows, None, heads), P(), P(rows)

    def on_shards(kernel: Callable) -> Callable:
        return sharding.per_shard(kernel, mesh, in_specs, P(rows, None, heads))

    operands = sharding.shard_outlines((parts, norms, rotation), mesh, in_specs)
    return HEADS.select(backend, mesh, reference, on_shards, *operands, settings=settings)(parts, norms, rotation)


def _reference(
    parts: Any, norms: Any, rotation: Rotation | None, settings: HeadSettings, backend: Backend
) -> list[Any]:
    def by_head(x: Any) -> Any:
        return x if x is None else summed(x).reshape(*x.shape[1:3], -1, settings.head_dim)

    query, key, value = map(by_head, parts)
    value = key if value is None else value
    if all(norms):
        query, key = _normed(query, key, norms[0], norms[1], settings, backend)
    elif norms[0] is not None:
        query = norms[0](query, backend)
    query *= settings.query_scale
    query = query if rotation is None else rotation.apply(query) * rotation.query_scale
    if key is None:
        return [query.astype(settings.dtype), None, None]
    key = key if rotation is None else rotation.apply(key)
    value = value if settings.value_eps is None else normalized(value, settings.value_eps, backend)
    return [x.astype(settings.dtype) for x in (query, key, value)]


def _normed(
    query: Array, key: Array, query_norm: Norm, key_norm: Norm, settings: HeadSettings, backend: Backend
) -> list[Array]:
    """One reduction serves both, which saves a launch. Each key stands beside its queries, in their shard."""
    if settings.joint_norm:
        return [
            norm(x.reshape(*x.shape[:2], -1), backend).reshape(x.shape)
            for norm, x in ((query_norm, query), (key_norm, key))
        ]
    heads = jnp.concatenate([query.reshape(*key.shape[:3], -1, settings.head_dim), key[:, :, :, None]], 3)
    factors = inverse_rms(heads, query_norm.eps, backend)
    query *= factors[:, :, :, :-1].reshape(*query.shape[:3], 1)
    return [query_norm.scaled(query), key_norm.scaled(key * factors[:, :, :, -1])]
