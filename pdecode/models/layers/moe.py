"""A mixture of experts (MoE, arXiv 1701.06538): a feed-forward part of which each token chooses a few.

The experts' matrices are stacked along their rows, so they are quantised, stored and sharded like any other matrix.
A shard of the `model` axis then holds whole experts.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.linear import Gating
from pdecode import sharding
from pdecode.errors import SettingError
from pdecode.models.config import ModelConfig, MoEConfig
from pdecode.models.layers.mlp import MLP
from pdecode.models.placement import Placement
from pdecode.ops import Backend, ForwardContext, Norm, Residual, Stream, Weights, normalized
from pdecode.ops.matmul import matmul
from pdecode.ops.moe import MOE, moe
from pdecode.ops.totals import log_total, unfused


class Router(struct.PyTreeNode):
    weight: Array  # [experts, E] is float32, whatever the other weights are.
    bias: Array | None = None
    input_gains: Array | None = None  # [E]
    gains: Array | None = None  # [experts] multiplies the routing weights.

    def __call__(self, x: Array, backend: Backend) -> Array:
        x = x if self.input_gains is None else x * self.input_gains
        return matmul(x, [Weights(self.weight, bias=self.bias)], None, backend)[0]


class ExpertNorms(struct.PyTreeNode):
    """The norms by which Gemma 4 joins its shared expert and its routed ones."""

    dense_output: Norm
    input: Norm
    output: Norm


class MoE(struct.PyTreeNode):
    router: Router
    experts: MLP  # Its gate and up are [experts * inner, E], and its down is [experts * E, inner].
    config: MoEConfig = struct.field(pytree_node=False)
    shared_expert: MLP | None = None
    shared_expert_gate: Router | None = None  # [1, E]
    norms: ExpertNorms | None = None

    @staticmethod
    def abstract(placement: Placement, config: ModelConfig, shared_expert: MLP) -> "MoE":
        own, width, shards = config.moe, config.hidden_size, sharding.axis_size(placement.mesh, "model")
        if (count := own.num_experts) % shards:
            raise SettingError(f"The mesh's model axis, {shards}, must divide this model's {count} experts.")
        up = placement.linear(("experts", "width"), (count * own.intermediate_size, width), own.bias)
        down = placement.linear(("experts", "mlp"), (count * width, own.intermediate_size), own.bias)
        router = Router(placement.array((count, width)), placement.array((count,)) if own.bias else None)
        part = MoE(router, MLP(up, down, up, config.mlp.activation), own, shared_expert if own.shared_expert else None)
        if own.shared_expert == "normed":
            router = router.replace(input_gains=placement.array((width,)), gains=placement.array((count,)))
            return part.replace(router=router, norms=ExpertNorms(*[placement.norm(config)] * 3))
        return part.replace(shared_expert_gate=Router(placement.array((1, width))) if own.shared_expert else None)

    @property
    def routed(self) -> "MoE":
        """The router and the experts alone."""
        return MoE(self.router, self.experts, self.config)

    @property
    def _matrices(self) -> list[Weights]:
        return [x.weights for x in (self.experts.gate, self.experts.up, self.experts.down) if x is not None]

    def read_by(self, tokens: int, dtype: str, backend: Backend) -> float:
        """Returns how many experts a pass reads, if its tokens choose independently. A kernel reads none twice."""
        count, choices = self.config.num_experts, tokens * self.config.top_k
        kernels = (MOE.kernels[name] for name in backend.candidates if name in MOE.kernels)
        if any(kernel.supports(backend, dtype, choices, self._matrices, count=count) for kernel in kernels):
            return count * (1 - (1 - self.config.top_k / count) ** tokens)
        return min(choices, count)

    def __call__(self, context: ForwardContext, x: Array, routed_by: Array | None = None) -> tuple[Array, Array]:
        """Returns the routed experts' part [B, T, E] for the normed `x`, and their numbers. Padding chooses none."""
        logits = self.router(x if routed_by is None else routed_by, context.backend)
        best, ids = lax.top_k(logits, self.config.top_k)
        if context.routing is not None:  # Their weights still come from the router, which so keeps its gradient.
            ids = jnp.where(context.routing[..., :1] < 0, ids, context.routing)
            best = jnp.take_along_axis(logits, ids, -1)
        routing_weights = jnp.exp(best - log_total(best if self.config.renormalize else logits, context.backend))
        routing_weights = routing_weights if self.router.gains is None else routing_weights * self.router.gains[ids]
        ids = ids if context.token_mask is None else jnp.where(context.token_mask[..., None], ids, -1)
        gating = Gating.of(self.experts.activation, self.config.clamp)
        assert gating is not None
        return moe(context, x, ids, routing_weights, self._matrices, gating), ids

    def added(self, residual: Residual) -> tuple[Stream, Array]:
        """Returns the residual stream after it, and the experts [B, T, top_k] that each token went to."""
        residual, normed = residual.opened()
        addition, ids = self._with_shared_expert(residual.context, residual.stream.total, normed)
        return residual.plus(addition[None]), ids

    def _with_shared_expert(self, context: ForwardContext, x: Array, normed: Array) -> tuple[Array, Array]:
        shared: Any = self.shared_expert and self.shared_expert(context, normed)
        if (norms := self.norms) is not None:
            routed_by = normalized(x, norms.input.eps, context.backend) * x.shape[-1] ** -0.5
            routed, ids = self(context, context.normed(norms.input, x), routed_by)
            return norms.dense_output(shared, context.backend) + norms.output(routed, context.backend), ids
        routed, ids = self(context, normed)
        if self.shared_expert_gate is not None:
            routed += unfused(shared * jax.nn.sigmoid(self.shared_expert_gate(normed, context.backend)))
        return routed, ids


def read_by_a_token(tree: Any, size: Callable[[Any], float]) -> float:
    """Returns the `size` of some weights, without the experts that a token does not choose."""
    parts = [x for x in jax.tree.leaves(tree, lambda x: isinstance(x, MoE)) if isinstance(x, MoE)]
    return size(tree) - sum((1 - x.config.top_k / x.config.num_experts) * size(x.experts) for x in parts)
