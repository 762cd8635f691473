"""The transformer into which every checkpoint is loaded. Families differ only in their `ModelConfig`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.launch import dot_transposed
from pdecode import sharding
from pdecode.errors import SettingError
from pdecode.models import block_inputs
from pdecode.models.base import PagedModel
from pdecode.models.batch import ForwardBatch, Output
from pdecode.models.cache import Cache, PoolSpec, RoutingSpec, stack_layers
from pdecode.models.layers.decoder import DecoderLayer, pools_of, run_layer, run_layer_twice
from pdecode.models.layers.inputs import Conditioning, LayerInputs
from pdecode.models.layers.moe import MoE, read_by_a_token
from pdecode.models.names import is_linear, named_linears
from pdecode.models.placement import total_bytes
from pdecode.ops import Linear, Norm, Stream, quantization
from pdecode.ops.linear import project
from pdecode.ops.matmul import summed
from pdecode.ops.residual import add_and_norm
from pdecode.ops.totals import unfused


class Transformer(PagedModel):
    """The weights of a loaded model, as an ordinary pytree. It is `lm.model`.

    Pass it through `jax.jit` and `jax.grad` like any other. Its attributes are not public: use `arrays`,
    `with_arrays` and `without_draft`.
    """

    embedding: Linear  # [V, E]
    layers: tuple[DecoderLayer, ...]
    final_norm: Norm
    head: Linear | None = None  # [V, E] is None where it is tied to the embedding.
    positions: Linear | None = None  # [max_model_len, E]
    mask_embedding: Array | None = None  # [E] lies outside the vocabulary, so that no token is disturbed.
    mask_offsets: Array | None = None  # [n, E] Anchored masks add the row for their distance from the known text.
    layer_inputs: LayerInputs | None = None
    conditioning: Conditioning | None = None
    classifier: Array | None = None  # [labels, E] scores a text's last state, in a model that generates nothing.

    has_own_head = False

    @property
    def anchor(self) -> Array:
        return self.embedding.weight

    @property
    def output(self) -> Linear:
        return self.embedding if self.head is None else self.head

    @property
    def active_weights(self) -> Any:
        return self.layers, self.output

    @property
    def skips_padding(self) -> bool:
        return self.backend.has_linear_kernel

    def without_layers(self) -> "Transformer":
        return self.replace(layers=())

    def with_routing(self) -> "Transformer":
        """Returns the model with a pool for its tokens' experts. That is the first, since drafts look from the end."""
        spec = RoutingSpec(self.config.num_moe_layers, self.config.moe.top_k)
        return self.replace(own_pools=(PoolSpec(spec, 1), *self.own_pools))

    def shortened(self) -> tuple["Transformer", float]:
        """It has two layers, or as many as hold every kind of mixer and of MLP."""
        kinds = [(layer.mixer.settings, type(layer.mlp)) for layer in self.layers]
        layers = self.layers[: max(1 + max(map(kinds.index, kinds)), 2)]
        pools = pools_of([layer for at, layer in enumerate(layers) if not self.config.shares_kv(at)])
        return self.replace(layers=layers, own_pools=pools), len(layers) / len(self.layers)

    @property
    def formats(self) -> str:
        linears = jax.tree.leaves(self.layers[-1], is_linear)
        own = {(quantization.describe(x.weights), x.fp8_inputs, x.lora is None) for x in linears if is_linear(x)}
        return f"{super().formats}, {sorted(own)}"

    @property
    def draft_cost(self) -> float:
        assert self.draft is not None

        def cost(layers: Sequence[DecoderLayer], head: Linear) -> float:
            weights = read_by_a_token((layers, head), total_bytes)
            return weights / sharding.axis_size(self.mesh, "model") + self.device.layer_cost * (len(layers) + 1)

        return cost(*self.draft.weights_read(self)) / cost(self.layers, self.output)

    def pass_cost(self, tokens: int) -> float:
        def cost(tokens: float, part: Any) -> float:
            kind = quantization.kind_of(next(iter(named_linears(part).values())).weight)
            return self.device.pass_cost(tokens, kind.replace("fp", "int"), self.dtype, self.backend.has_linear_kernel)

        dense = cost(tokens, self.layers[0].mixer)
        if not (moes := [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoE)]):
            return dense
        # A wider pass reads more experts, and has fewer tokens for each.
        routed, last = moes[0].routed, self.layers[-1]
        shared = total_bytes(last) - (total_bytes(last.mlp.routed) if isinstance(last.mlp, MoE) else 0)
        rest = shared * len(self.layers) + total_bytes(self.output)
        share = 1 / (1 + rest / (len(moes) * read_by_a_token(routed, total_bytes)))
        growth = routed.read_by(tokens, self.dtype, self.backend) / routed.config.top_k
        return (1 - share) * dense + share * growth * cost(tokens / growth, routed.experts)

    def forward(
        self, cache: Cache | None, batch: ForwardBatch, layers: Sequence[int] = (), remat: bool = False
    ) -> Output:
        context = block_inputs.gated(self.context(batch), batch) if self.gated else self.context(batch)
        places = block_inputs.places(batch, self.mask_offsets)
        x = self._embed(batch, places)
        if self.conditioning is not None and batch.expected is not None:
            x = self.conditioning(context, x, batch.expected)
            batch = batch._replace(positions=0 * places + places[:, :1])  # All of a canvas shares one window.
        inputs = None if self.layer_inputs is None else self.layer_inputs(context, batch, x)

        if cache is not None:
            context = context.replace(adapter_slots=cache.adapter_slots(batch.tokens.shape, batch.segment_ids))
        new_kv: dict[Any, list[Any]] = {pool.spec: [] for pool in self.own_pools}
        pools, lengths = ({}, None) if cache is None else (dict(zip(new_kv, cache.pools)), cache.lengths)
        mixers = {layer.mixer.settings: layer.mixer for layer in self.layers}
        metadata = {k: x.prepare(context, batch, places, pools.get(x.cache_spec), lengths) for k, x in mixers.items()}
        states, run = [stream := Stream(x)], run_layer_twice if remat else run_layer
        routing = list[Array]()
        for at, layer in enumerate(self.layers):
            made, own = new_kv[layer.mixer.cache_spec], metadata[layer.mixer.settings]
            shares = self.config.shares_kv(at)
            if batch.routing is not None:
                context = context.replace(
                    routing=batch.routing[:, :, len(routing)] if isinstance(layer.mlp, MoE) else None
                )
            own = own.replace(shared_kv=made[-1]) if shares else own
            stream, new, experts = run(context, layer, stream, own, jnp.int32(len(made) - shares))
            made += [] if shares else [new]
            routing += [] if experts is None else [experts]
            if layer.per_layer_input is not None and inputs is not None:
                stream = Stream(layer.per_layer_input.added(context, stream.total, inputs[:, :, at]))
            multiplier = layer.multiplier if batch.expected is None else layer.canvas_multiplier
            states.append(stream := stream if multiplier is None else Stream(unfused(stream.total * multiplier)))
        scale = self.config.logit_scale
        x, hidden = add_and_norm(context, stream, self.final_norm, self.dtype if scale == 1 else "float32")
        chosen = jnp.stack([states[at + (at >= 0)].total for at in layers], 2) if layers else x[:, :, None][:, :, :0]
        stacked = tuple(
            spec.entries(routing) if isinstance(spec, RoutingSpec) else stack_layers(own, x)
            for spec, own in new_kv.items()
        )
        return Output((hidden * scale).astype(self.dtype), stacked, chosen.astype(self.dtype))

    def logits(self, hidden: Array) -> Array:
        with jax.named_scope("head"):
            return self.by_token(self.cap(summed(project(hidden, [self.output], self.backend)[0])))

    def blend(self, probabilities: Array) -> Array:
        weight, scale = self.embedding.weight.astype(self.dtype), self.embedding.scale
        shares = (probabilities if scale is None else probabilities * scale).astype(self.dtype)
        return dot_transposed(shares, weight.T) * self.config.embedding_scale

    def _embed(self, batch: ForwardBatch, places: Array) -> Array:
        config, tokens = self.config, batch.tokens
        if batch.masked is not None and config.mask_token is not None:
            tokens = jnp.where(batch.masked, config.mask_token, tokens)
        look_up = functools.partial(self.embedding.rows, backend=self.backend)
        x = block_inputs.with_masks(look_up(tokens), batch, look_up, self.mask_embedding, self.mask_offsets)
        x = unfused(x * config.embedding_scale)
        if self.positions is not None:
            x += self.positions.rows(jnp.clip(places, 0, config.max_model_len - 1), self.backend)
        return sharding.constrain_rows(x, self.mesh)


def transformer_of(given: Any, purpose: str) -> Transformer:
    """Returns the model of what `pdecode.load` returned, for work that needs to know its layers."""
    if not isinstance(model := getattr(given, "model", given), Transformer):
        found = "a model of your own" if isinstance(model, PagedModel) else type(model).__name__
        raise SettingError(f"{purpose} needs what pdecode.load returns, or its `model`, not {found}.")
    return model
