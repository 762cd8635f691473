"""Builds the bounds of a head, a few rows at a time, so that memory stays near the index's own size."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import dot_transposed
from pdecode import sharding
from pdecode.head.bounds import Bound, Clusters, Sketch, length, rounding
from pdecode.models import PagedModel
from pdecode.ops import Linear
from pdecode.program_cache import Program, stored_jit
from pdecode.sampling.noise import hashed

Progress = Callable[[Sequence], Iterable]

_CHUNK_WEIGHTS = 2**23
_CLUSTER_SHARE = 0.015  # of the vocabulary, as in the paper
_LLOYD_ROUNDS = 5
_INT4_CLIPS = (1.0, 0.85, 0.7, 0.55)  # with 15 levels, clipping a row's largest weights lowers its error


def chunks(model: PagedModel, progress: Progress = iter) -> Iterator[Array]:
    """Yields the head's rows, an equal part of each shard at a time, so that no row leaves its device. See `_join`."""
    model, (vocab, width) = model.located(), model.output.weight.shape
    shards = sharding.axis_size(model.mesh, "model") if _split(model) else 1
    size, held = max(_CHUNK_WEIGHTS // width, 1), vocab // shards
    for start in progress(range(0, held, size)):
        # Waiting keeps the chunks from queueing up in memory.
        yield jax.block_until_ready(_chunk(model.without_layers(), start, min(size, held - start)))


def _join(model: PagedModel, parts: Sequence[Array]) -> Array:
    """Returns what was computed for each row of `chunks`, in the order of the tokens."""
    mesh, split = _split(model), sharding.P("model")
    return sharding.per_shard(jnp.concatenate, mesh, (split,), split)(list(parts))


def _split(model: PagedModel) -> sharding.AnyMesh | None:
    """Returns the mesh, if the head's rows are split over it."""
    mesh = model.mesh
    return mesh if sharding.axis_for(mesh, "model", model.config.vocab_size) and not sharding.is_foreign(mesh) else None


def _on_shards(function: Callable[[Linear], Array], model: PagedModel, out_spec: sharding.P) -> Array:
    matrix = model.output.replace(bias=None, lora=None)
    return sharding.per_shard(function, _split(model), (sharding.P("model"),), out_spec)(matrix)


def _rows(model: PagedModel, matrix: Linear, ids: Array) -> Array:
    """Returns rows as the dense head multiplies them: wide weights are rounded to the arithmetic's type."""
    rows = matrix.rows(ids, model.backend)
    return lax.reduce_precision(rows, 8, 7) if model.dtype == "bfloat16" and matrix.scale is None else rows


@stored_jit(static_argnums=2)
def _chunk(model: PagedModel, start: int, count: int) -> Array:
    return _on_shards(lambda matrix: _rows(model, matrix, start + jnp.arange(count)), model, sharding.P("model"))


def fingerprint(model: PagedModel) -> Array:
    """Returns [2] uint32: a hash of the head's values, whatever their type or sharding. It can be traced."""
    return _fingerprint(model.located().without_layers())


@Program
def _fingerprint(model: PagedModel) -> Array:
    def of_shard(matrix: Linear) -> Array:
        held, width = matrix.weight.shape
        first = lax.axis_index("model") * held if held < model.config.vocab_size else 0
        size = min(max(_CHUNK_WEIGHTS // width, 1), held)

        def add(index: Array, total: Array) -> Array:
            ids = index * size + jnp.arange(size)
            bits = lax.bitcast_convert_type(_rows(model, matrix, jnp.minimum(ids, held - 1)), jnp.uint32)
            places = lax.broadcasted_iota(jnp.uint32, bits.shape, 1)
            mixed = hashed(jnp.zeros((size, 2), jnp.uint32), first + ids, bits + places * jnp.uint32(0x9E3779B1))
            mixed = jnp.where(ids[:, None] < held, mixed, 0)
            return total + jnp.stack([mixed.sum(), (mixed * (2 * places + 1) ^ mixed >> 15).sum()])

        total = lax.fori_loop(0, -(-held // size), add, jnp.zeros(2, jnp.uint32))
        return lax.psum(total, "model") if held < model.config.vocab_size else total

    return _on_shards(of_shard, model, sharding.P())


def build_sketch(model: PagedModel, bits: int, progress: Progress) -> Sketch:
    vocab = model.config.vocab_size
    mean = functools.reduce(jnp.add, (rows.sum(0) for rows in chunks(model))) / vocab
    spread = jnp.sqrt(functools.reduce(jnp.add, (jnp.square(rows - mean).sum(0) for rows in chunks(model))) / vocab)
    exponents = jnp.round(jnp.log2(jnp.maximum(spread, 1e-20) / jnp.maximum(jnp.median(spread), 1e-20)))
    columns = lax.bitcast_convert_type((jnp.clip(exponents, -4, 8).astype(jnp.int32) + 127) << 23, jnp.float32)
    parts = [_sketch_rows(rows, mean, columns, bits) for rows in chunks(model, progress)]
    codes, scales, radii, slack = (_join(model, part) for part in zip(*parts))
    return Sketch(codes, scales, mean, columns, radii, slack)


@stored_jit(static_argnums=3)
def _sketch_rows(rows: Array, mean: Array, columns: Array, bits: int) -> tuple[Array, ...]:
    even = (rows - mean) / columns
    scales = int4_scales(even) if bits == 4 else _peaks(even) / 127
    codes = _encoded(even, scales, bits).astype(jnp.int8)
    wrong, unit = length(even - codes * scales[:, None]), rounding(rows.shape[1])
    radii, slack = wrong + unit * (length(even) + wrong), unit * (length(rows) + length(mean))
    return packed(codes) if bits == 4 else codes, scales, radii, slack


def int4_scales(rows: Array) -> Array:
    """Returns for each row the one of a few scales that gives it the least error."""
    options = jnp.array(_INT4_CLIPS)[:, None] * _peaks(rows) / 7
    errors = lax.map(lambda scales: length(rows - _encoded(rows, scales, 4) * scales[:, None]), options)
    return jnp.take_along_axis(options, errors.argmin(0)[None], 0)[0]


def packed(codes: Array) -> Array:
    nibbles = lax.bitcast_convert_type(codes, jnp.uint8) & 15
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def _peaks(rows: Array) -> Array:
    return jnp.maximum(jnp.abs(rows).max(1), 1e-30)


def _encoded(rows: Array, scales: Array, bits: int) -> Array:
    return jnp.clip(jnp.round(rows / scales[:, None]), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def build_clusters(model: PagedModel, progress: Progress) -> Clusters:
    """Clusters the head's rows by Lloyd's k-means, started from evenly spaced rows."""
    matrix = model.output
    vocab, width = matrix.weight.shape
    count = max(round(_CLUSTER_SHARE * vocab), 1)
    means = matrix.rows(jnp.arange(count) * (vocab // count), model.backend)
    for _ in progress(range(_LLOYD_ROUNDS)):
        sums, sizes = jnp.zeros((count, width)), jnp.zeros((count, 1))
        for rows in chunks(model):
            members = _nearest(rows, means)
            sums, sizes = sums.at[members].add(rows), sizes.at[members].add(1)
        means = jnp.where(sizes > 0, sums / jnp.maximum(sizes, 1), means)

    radii, parts = jnp.zeros(count), []
    for rows in chunks(model):
        parts.append(_nearest(rows, means))
        centres = means[parts[-1]]
        slack = rounding(width) * (length(rows) + length(centres))
        radii = radii.at[parts[-1]].max(length(rows - centres) + slack)
    return Clusters(means, _join(model, parts), radii)


@Program
def _nearest(rows: Array, means: Array) -> Array:
    return (jnp.square(means).sum(1) - 2 * dot_transposed(rows, means)).argmin(1).astype(jnp.int32)


def shard_bound(bound: Bound, model: PagedModel) -> Bound:
    """Splits what has a row for each token over the `model` axis."""
    mesh, vocab = model.mesh, model.config.vocab_size

    def constrain(bound: Any, _: Array) -> Any:
        by_token = sharding.P(sharding.axis_for(mesh, "model", vocab))
        return jax.tree.map(lambda x: sharding.constrain(x, mesh, by_token if len(x) == vocab else sharding.P()), bound)

    return bound if mesh is None else jax.jit(constrain, keep_unused=True)(bound, model.anchor)
