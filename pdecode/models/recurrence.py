"""The mixers whose state is `States`: LFM2's gated short convolution, and Gated DeltaNet.

A token sees its ancestors in the feed's mask, so a tree takes one pass. Tokens cannot see each other both ways.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode import native
from pdecode.models import delta_rule, sharding
from pdecode.models.arithmetic import Arithmetic, inverse_rms
from pdecode.models.backends import dispatch
from pdecode.models.layer import Layer
from pdecode.models.paging import STATE
from pdecode.models.protocol import Feed, at_places
from pdecode.models.states import States, Steps, texts_of

_BLOCK = 64  # tokens of a long text that are solved at once
_LEAST_SQUARE = 1e-6  # of a query's or key's length


class _Prepared(struct.PyTreeNode):
    pool: States | None
    lengths: Array | None
    feed: Feed
    earlier: Array  # [B, T, taps - 1] where a token's window lies, among its row's cached inputs and then the new ones
    lineage: Array  # [N, B, n, n] within each block
    owners: Array  # [N, B] which of its row's texts each block belongs to

    @property
    def real(self) -> Array:
        return self.feed.mask.any(2)


@dataclass(frozen=True)
class Recurrent:
    """Alone, it is the gated convolution, of the keys times the values, which the queries then gate."""

    @property
    def pool(self) -> int:
        return STATE

    def prepare(
        self, arithmetic: Arithmetic, feed: Feed, places: Array, pool: States | None, lengths: Array | None
    ) -> _Prepared:
        (batch, tokens), held, real = feed.tokens.shape, arithmetic.config.taps - 1, feed.mask.any(2)
        owners = jnp.zeros((batch, 1), jnp.int32) if feed.owners is None else feed.owners
        run, texts = tokens // owners.shape[1], 1 if lengths is None else len(lengths) // batch
        depths = feed.mask.sum(2, dtype=jnp.int32) - 1
        wanted = depths[..., None] + jnp.arange(-held, 0)
        ancestors = (feed.mask[:, :, None] & (depths[:, None, None] == wanted[..., None])).argmax(-1)
        cached = (jnp.repeat(owners, run, 1)[..., None] + 1) * held + wanted
        earlier = jnp.where(wanted < 0, cached, texts * held + ancestors)
        if pool is not None and feed.owners is None:
            return _Prepared(pool, lengths, feed, earlier, feed.mask[None], owners.T)
        size = min(tokens, _BLOCK) if run == tokens else math.gcd(run, _BLOCK)
        blocks = pad_to(real, 1, size).reshape(batch, -1, size).swapaxes(0, 1)
        lineage = jnp.tri(size, dtype=bool) & blocks[..., None] & blocks[..., None, :]
        return _Prepared(pool, lengths, feed, earlier, lineage, jnp.repeat(owners, len(blocks) * run // tokens, 1).T)

    def mix(self, arithmetic: Arithmetic, layer: Layer, x: Array, prepared: Any, index: Array) -> tuple[Array, Steps]:
        assert layer.key is not None and layer.value is not None and layer.convolution is not None
        gate, key, value = arithmetic.through(x, layer.query, layer.key, layer.value)
        heads, bias = math.gcd(x.shape[2], arithmetic.config.heads), layer.convolution.bias
        inputs = (key * value).reshape(*x.shape[:2], heads, -1).astype(arithmetic.dtype)
        taps = layer.convolution.weight[:, 0].T.reshape(-1, *inputs.shape[2:])
        mixed = _convolved(arithmetic, inputs, taps, prepared, index).reshape(x.shape)
        return arithmetic.through(gate * (mixed if bias is None else mixed + bias), layer.output)[0], Steps(inputs)

    def fused(self, arithmetic: Arithmetic, layer: Layer) -> None:
        return None


@dataclass(frozen=True)
class GatedDeltaNet(Recurrent):
    def mix(self, arithmetic: Arithmetic, layer: Layer, x: Array, prepared: Any, index: Array) -> tuple[Array, Steps]:
        config, delta, (batch, count, _) = arithmetic.config, layer.delta, x.shape
        assert config.delta is not None and delta is not None and layer.convolution is not None
        heads, _, size, value_size = config.delta

        def by_head(*parts: Array) -> Array:
            """What belongs to one key head lies together, and so in one shard."""
            return jnp.concatenate([part.reshape(*part.shape[:-1], heads, -1) for part in parts], -1)

        matrices: Any = layer.query, layer.key, layer.value, layer.attention_gate, delta.strength, delta.decay
        *projected, gate, strengths, decays = arithmetic.through(x, *matrices)
        inputs = by_head(*projected).astype(arithmetic.dtype)
        taps = by_head(*jnp.split(layer.convolution.weight[:, 0].T, [heads * size, 2 * heads * size], 1))
        mixed = jax.nn.silu(_convolved(arithmetic, inputs, taps, prepared, index))
        directions = mixed[..., : 2 * size].reshape(batch, count, heads, 2, size)
        directions *= lax.rsqrt(jnp.square(directions).sum(-1, keepdims=True) + _LEAST_SQUARE)
        decays = by_head(-jnp.exp(delta.log_rates) * jax.nn.softplus(decays + delta.decay_bias))
        tokens = delta_rule.Tokens(
            directions[:, :, :, :1] * size**-0.5,
            directions[:, :, :, 1:],
            mixed[..., 2 * size :].reshape(*decays.shape, value_size),
            by_head(jax.nn.sigmoid(strengths))[..., None],
            decays[..., None],
        )
        kernel = {"native": _on_cpu} if prepared.pool and not sharding.is_foreign(arithmetic.mesh) else {}
        results, updates = dispatch(arithmetic.backend, _in_blocks, None, **kernel)(arithmetic, tokens, prepared, index)
        results *= inverse_rms(results, config) * delta.norm.weight
        added = arithmetic.through(results.reshape(gate.shape) * jax.nn.silu(gate), layer.output)[0]
        return added, Steps(inputs, directions[:, :, :, 1], updates.reshape(batch, count, heads, -1), decays)


def _convolved(arithmetic: Arithmetic, inputs: Array, taps: Array, prepared: Any, index: Array) -> Array:
    """[B, T, K, C] float32. The `taps` are [taps, K, C]."""
    batch, _, *rest = inputs.shape
    last = prepared.pool and prepared.pool.read(index, prepared.lengths, arithmetic.mesh)[0]
    last = jnp.zeros((batch, len(taps) - 1, *rest), inputs.dtype) if last is None else last.swapaxes(1, 2)
    windows = at_places(jnp.concatenate([last.reshape(batch, -1, *rest), inputs], 1), prepared.earlier)
    terms = (x * tap for x, tap in zip(jnp.unstack(windows, axis=2), taps))  # as a reduction, a CPU takes far longer
    return jnp.where(prepared.real[..., None, None], sum(terms, inputs * taps[-1]), 0)


def _on_cpu(arithmetic: Arithmetic, tokens: delta_rule.Tokens, prepared: Any, index: Array) -> list[Array]:
    def run(matrices: Array, tokens: Any, feed: Feed, table: Array, lengths: Array, index: Array) -> list[Array]:
        texts = texts_of(feed.owners, feed.tokens.shape, len(lengths)), table[:, 0], lengths
        return native.delta_rule(matrices, texts, index, tokens, feed.mask)

    pool = prepared.pool
    _, rows, heads = spec = pool.spec(arithmetic.mesh)
    own = sharding.P(rows, None, heads)
    on_shards = sharding.per_shard(run, arithmetic.mesh, (spec, own, *[sharding.P(rows)] * 3, sharding.P()), own)
    return on_shards(pool.arrays[1], tokens, prepared.feed, pool.table, prepared.lengths, index)


def _in_blocks(arithmetic: Arithmetic, tokens: delta_rule.Tokens, prepared: Any, index: Array) -> list[Array]:
    """The delta rule for arrays [B, T, K, G or 1, n]."""
    first = prepared.pool and prepared.pool.read(index, prepared.lengths, arithmetic.mesh)[1]
    (blocks, batch, size, _), count, owners = prepared.lineage.shape, prepared.real.shape[1], prepared.owners

    def cut(x: Array) -> Array:
        x = pad_to(jnp.where(prepared.real[..., None, None, None], x, 0), 1, size)
        return x.reshape(batch, blocks, size, *x.shape[2:]).transpose(1, 0, 3, 4, 2, 5)

    def start(block: Array, left: Array) -> Array:
        if first is None:
            return left
        own = first if len(first) == batch else at_places(first.reshape(batch, -1, *left.shape[1:]), owners[block])
        opens = (block == 0) | (owners[block] != owners[block - 1])
        return own if blocks == 1 else jnp.where(opens[:, None, None, None, None], own, left)

    run = delta_rule.run_isolating if blocks == 1 and size > 1 else delta_rule.run
    results = run(jax.tree.map(cut, tokens), prepared.lineage, start)
    return [x.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, *tokens.values.shape[2:])[:, :count] for x in results]
