"""The mixers that keep one state for a text: LFM2's gated short convolution, and Gated DeltaNet.

A token sees its ancestors in the batch's mask, so a tree takes one pass. Tokens cannot see each other both ways.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.launch import pad_to
from pdecode import sharding
from pdecode.models.batch import ForwardBatch, at_places
from pdecode.models.cache.states import StateSpec, Steps, texts_of
from pdecode.models.config import ModelConfig
from pdecode.models.flat import Section, by_section
from pdecode.models.layers.decoder import Mixer
from pdecode.models.placement import Placement
from pdecode.ops import ForwardContext, Linear, Norm, delta_rule, normalized
from pdecode.ops.totals import sum_of_squares

_BLOCK = 64  # So many tokens of a long text are solved at once.
_LEAST_SQUARE = 1e-6  # It is added to the squared length of a query or a key.


class Convolution(struct.PyTreeNode):
    weight: Array  # [channels, 1, taps] has the newest token's tap last.
    bias: Array | None

    @staticmethod
    def abstract(placement: Placement, config: ModelConfig, channels: int) -> "Convolution":
        bias = placement.array((channels,)) if config.recurrence.bias else None
        return Convolution(placement.array((channels, 1, config.recurrence.kernel_size)), bias)


class RecurrentMetadata(struct.PyTreeNode):
    """What the recurrent layers share in a pass.

    Attributes:
        earlier: [B, T, taps - 1] says where a token's window lies, among its row's cached inputs and then the new ones.
        lineage: [N, B, n, n] says which tokens of its block each token descends from.
        block_segments: [N, B] says which of its row's texts each block belongs to.
    """

    pool: Any
    lengths: Any
    batch: ForwardBatch
    earlier: Array
    lineage: Array
    block_segments: Array

    def convolved(self, context: ForwardContext, inputs: Array, taps: Array, index: Array) -> Array:
        """Returns [B, T, K, C] in float32, for `taps` [taps, K, C]."""
        rows, _, *rest = inputs.shape
        last = self.pool and self.pool.read(index, self.lengths, context.mesh)[0]
        last = jnp.zeros((rows, len(taps) - 1, *rest), inputs.dtype) if last is None else last.swapaxes(1, 2)
        windows = at_places(jnp.concatenate([last.reshape(rows, -1, *rest), inputs], 1), self.earlier)
        terms = (x * tap for x, tap in zip(jnp.unstack(windows, axis=2), taps))  # A CPU is far slower at a reduction.
        return jnp.where(self.batch.mask.any(2)[..., None, None], sum(terms, inputs * taps[-1]), 0)


class FlatMetadata(struct.PyTreeNode):
    """Stands for a `RecurrentMetadata` in a flat batch, whose trees and chains are solved apart."""

    sections: tuple[tuple[Section, RecurrentMetadata], ...]

    def convolved(self, context: ForwardContext, inputs: Array, taps: Array, index: Array) -> Array:
        return by_section(lambda own, x: own.convolved(context, x, taps, index), self.sections, inputs)


def _prepare(self: Mixer, _: Any, batch: ForwardBatch, places: Any, pool: Any, lengths: Any) -> Any:
    if batch.sections:
        return FlatMetadata(tuple((x, _prepare(self, _, x.batch, None, pool, lengths)) for x in batch.sections))
    (rows, tokens), held, real = batch.tokens.shape, self.cache_spec.inputs[0], batch.mask.any(2)
    segments = jnp.zeros((rows, 1), jnp.int32) if batch.segment_ids is None else batch.segment_ids
    run, texts = tokens // segments.shape[1], 1 if lengths is None else len(lengths) // rows
    depths = batch.mask.sum(2, dtype=jnp.int32) - 1
    wanted = depths[..., None] + jnp.arange(-held, 0)
    ancestors = (batch.mask[:, :, None] & (depths[:, None, None] == wanted[..., None])).argmax(-1)
    cached = (jnp.repeat(segments, run, 1)[..., None] + 1) * held + wanted
    earlier = jnp.where(wanted < 0, cached, texts * held + ancestors)
    if pool is not None and batch.segment_ids is None:
        return RecurrentMetadata(pool, lengths, batch, earlier, batch.mask[None], segments.T)
    size = min(tokens, _BLOCK) if run == tokens else math.gcd(run, _BLOCK)
    blocks = pad_to(real, 1, size).reshape(rows, -1, size).swapaxes(0, 1)
    lineage = jnp.tri(size, dtype=bool) & blocks[..., None] & blocks[..., None, :]
    by_block = jnp.repeat(segments, len(blocks) * run // tokens, 1).T
    return RecurrentMetadata(pool, lengths, batch, earlier, lineage, by_block)


class ShortConv(Mixer, kind="short_conv"):
    """Convolves the gated values along the text, and gates the result."""

    output_gate: Linear
    input_gate: Linear
    value: Linear
    output: Linear
    convolution: Convolution

    prepare = _prepare  # type: ignore[assignment]

    @classmethod
    def abstract(cls, placement: Placement, config: ModelConfig, index: int, inputs: int) -> Self:
        width, own = config.hidden_size, config.recurrence
        into, out = (placement.linear(x, (width, width), own.bias) for x in (("heads", "width"), ("width", "heads")))
        heads = math.gcd(width, config.attention.num_heads)  # The state is split over devices as attention's is.
        spec = StateSpec(heads, (own.kernel_size - 1, width // heads))
        return cls(into, into, into, out, Convolution.abstract(placement, config, width), cache_spec=spec)

    def __call__(self, context: ForwardContext, x: Array, metadata: Any, index: Array) -> tuple[Array, Steps]:
        output_gate, input_gate, value = context.project(x, self.output_gate, self.input_gate, self.value)
        inputs = (input_gate * value).reshape(*x.shape[:2], self.cache_spec.heads, -1).astype(context.dtype)
        taps = self.convolution.weight[:, 0].T.reshape(-1, *inputs.shape[2:])
        mixed = metadata.convolved(context, inputs, taps, index).reshape(x.shape)
        mixed = mixed if self.convolution.bias is None else mixed + self.convolution.bias
        return context.project(output_gate * mixed, self.output)[0], Steps(inputs)


class GatedDeltaNet(Mixer, kind="gated_delta_net"):
    """Linear attention under the gated delta rule. `strength` and `decay` decide what a token writes and forgets."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    gate: Linear
    convolution: Convolution
    strength: Linear
    decay: Linear
    decay_bias: Array
    log_rates: Array
    norm: Norm

    prepare = _prepare  # type: ignore[assignment]

    @classmethod
    def abstract(cls, placement: Placement, config: ModelConfig, index: int, inputs: int) -> Self:
        assert config.recurrence.delta is not None
        (key_heads, heads, key_dim, value_dim), width = config.recurrence.delta, config.hidden_size
        keys, values, group = key_heads * key_dim, heads * value_dim, heads // key_heads
        key, value, rate = (placement.linear(("heads", "width"), (n, width)) for n in (keys, values, heads))
        linears = key, key, value, placement.linear(("width", "heads"), (width, values)), value
        convolution, vector = Convolution.abstract(placement, config, 2 * keys + values), placement.array((heads,))
        held = config.recurrence.kernel_size - 1, 2 * key_dim + group * value_dim
        norm, spec = placement.norm(config, value_dim), StateSpec(key_heads, held, (group, key_dim, value_dim))
        return cls(*linears, convolution, rate, rate, vector, vector, norm.replace(offset=0.0), cache_spec=spec)

    def __call__(self, context: ForwardContext, x: Array, metadata: Any, index: Array) -> tuple[Array, Steps]:
        (rows, count, _), heads, (_, size, value_dim) = x.shape, self.cache_spec.heads, self.cache_spec.matrices

        def by_head(*parts: Array) -> Array:
            """What belongs to one key head lies together, and so in one shard."""
            return jnp.concatenate([part.reshape(*part.shape[:-1], heads, -1) for part in parts], -1)

        linears = self.query, self.key, self.value, self.gate, self.strength, self.decay
        *projected, gate, strengths, decays = context.project(x, *linears)
        inputs = by_head(*projected).astype(context.dtype)
        taps = by_head(*jnp.split(self.convolution.weight[:, 0].T, [heads * size, 2 * heads * size], 1))
        mixed = jax.nn.silu(metadata.convolved(context, inputs, taps, index))
        directions = mixed[..., : 2 * size].reshape(rows, count, heads, 2, size)
        directions *= lax.rsqrt(sum_of_squares(directions, context.backend) + _LEAST_SQUARE)
        decays = by_head(-jnp.exp(self.log_rates) * jax.nn.softplus(decays + self.decay_bias))
        tokens = delta_rule.Tokens(
            directions[:, :, :, :1] * size**-0.5,
            directions[:, :, :, 1:],
            mixed[..., 2 * size :].reshape(*decays.shape, value_dim),
            by_head(jax.nn.sigmoid(strengths))[..., None],
            decays[..., None],
        )
        results, updates = _delta_rule(context, tokens, metadata, index)
        results = normalized(results, self.norm.eps, context.backend) * self.norm.weight
        added = context.project(results.reshape(gate.shape) * jax.nn.silu(gate), self.output)[0]
        return added, Steps(inputs, directions[:, :, :, 1], updates.reshape(rows, count, heads, -1), decays)


def _delta_rule(context: ForwardContext, tokens: delta_rule.Tokens, metadata: Any, index: Array) -> list[Array]:
    def reference(tokens: delta_rule.Tokens, data: RecurrentMetadata, index: Array) -> list[Array]:
        first = data.pool and data.pool.read(index, data.lengths, context.mesh)[1]
        return delta_rule.in_blocks(tokens, data.batch.mask.any(2), data.lineage, data.block_segments, first)

    def on_shards(kernel: Callable) -> Callable:
        def run(matrices: Array, tokens: Any, batch: Any, table: Array, lengths: Array, index: Array) -> list[Array]:
            texts = texts_of(batch.segment_ids, batch.tokens.shape, len(lengths)), table[:, 0], lengths
            return kernel(matrices, texts, index, tokens, batch.mask)

        _, rows, heads = spec = metadata.pool.spec(context.mesh)
        own = sharding.P(rows, None, heads)
        split = sharding.per_shard(run, context.mesh, (spec, own, *[sharding.P(rows)] * 3, sharding.P()), own)
        return lambda tokens, x, index: split(x.pool.arrays[1], tokens, x.batch, x.pool.table, x.lengths, index)

    if isinstance(metadata, FlatMetadata):
        return by_section(lambda own, x: _delta_rule(context, x, own, index), metadata.sections, tokens)
    if metadata.pool is None:
        return reference(tokens, metadata, index)
    return delta_rule.DELTA_RULE.select(context.backend, context.mesh, reference, on_shards)(tokens, metadata, index)
