"""The C++ kernels for CPUs, under the name "native"."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.linear import Gating
from pdecode.native import calls
from pdecode.ops import attention, delta_rule, fused, linear, lora, matmul, moe, scatter, sparse_head, topk, totals
from pdecode.ops.backend import Backend
from pdecode.ops.operation import Kernel, Operation
from pdecode.ops.quantization import Weights
from pdecode.ops.residual import Residual, Stream

_LEAST_GROUP = 32  # The columns that share a scale must be a multiple of this.


def _offer(operation: Operation, run: Callable, supports: Callable = Kernel.supports, optional: bool = False) -> None:
    """These kernels need no tuning, so neither function gets the `Backend`."""
    operation.kernels["native"] = Kernel(
        lambda _, *args, **settings: run(*args, **settings),
        lambda _, *args, **settings: supports(*args, **settings),
        optional,
    )


def _readable(matrices: Sequence[Weights], dtype: Any) -> bool:
    """Returns whether the kernels can read them all, and widening them to the arithmetic's type would round nothing."""
    types = "bfloat16", "int8", jnp.dtype(dtype).name
    by_groups = [matrix.grouped or matrix.values.dtype == jnp.float8_e4m3fn for matrix in matrices]
    pairs = zip(matrices, by_groups)
    return all(x.group % _LEAST_GROUP == 0 if grouped else x.values.dtype.name in types for x, grouped in pairs)


def _matmul(x: Array, matrices: Sequence[Weights], gating: Gating | None, splits: int) -> list[Array]:
    """The kernel skips a row of zeros, and so would leave out its bias."""
    products = calls.matmul(x, [matrix._replace(bias=None) for matrix in matrices])
    return matmul.gated(
        [(y if w.bias is None else y + w.bias)[None] for y, w in zip(products, matrices)], gating, x.dtype
    )


def _loras(residual: Residual, linears: Sequence[linear.Linear]) -> list[calls.Lora]:
    if residual.context.adapter_slots is not None:
        return [_as_lora(x.bank) for x in linears if x.bank is not None]
    own = (x.lora for x in linears if residual.context.uses_lora and x.lora is not None)
    return [calls.Lora(x.down, x.scaled_up) for x in own]


def _as_lora(bank: lora.LoraBank) -> calls.Lora:
    return calls.Lora(bank.down, bank.up, bank.ranks)


def _banked_lora(x: Array, banks: Sequence[lora.LoraBank], slots: Array) -> list[Array]:
    return calls.banked_lora(x, [*map(_as_lora, banks)], slots)


def _can_fuse(residual: Residual, linears: Sequence[linear.Linear]) -> bool:
    """Returns whether one call can run half a layer with these linear layers, of which the last gives its result."""
    context, norm, loras = residual.context, residual.norm, _loras(residual, linears)
    if context.mesh is not None or context.token_mask is None:
        return False
    if norm is None or norm.bias is not None or residual.output_norm is not None:
        return False
    alike = len({x.weights.kind for x in linears[:-1]}) == 1 and len(loras) in (0, len(linears))
    matrices = [x.weights for x in linears] + [Weights(x) for own in loras for x in (own.down, own.up)]
    return alike and _readable(matrices, context.dtype) and all(x.order is None and not x.fp8_inputs for x in linears)


def _half(residual: Any, linears: Sequence[linear.Linear]) -> tuple[calls.Stream, list[Weights]]:
    context, norm = residual.context, residual.norm
    adapted = context.token_mask if context.lora_mask is None else context.lora_mask
    adapted = adapted if context.adapter_slots is None else context.adapter_slots
    numbers, loras = (norm.eps, norm.offset, residual.scale), _loras(residual, linears)
    stream = calls.Stream(
        residual.stream.total, context.token_mask, norm.weight, *numbers, context.dtype, adapted, loras
    )
    return stream, [x.weights for x in linears]


def _fused_attention(residual: Residual, linears: Any, norms: Any, *rest: Any, **settings: Any) -> list[Any]:
    settings["fp8_cache"] = residual.context.fp8_cache
    x, *new_kv = calls.mix(*_half(residual, linears), [norm and norm.weight for norm in norms], *rest, **settings)
    return [Stream(x), *new_kv]


def _can_fuse_attention(residual: Residual, linears: Any, *rest: Any, **_: Any) -> bool:
    return rest[-1].keys.shape[3] % 8 == 0 and _can_fuse(residual, linears)


def _fused_mlp(residual: Residual, linears: Any, activation: str) -> Stream:
    return Stream(calls.feed_forward(*_half(residual, linears)))


def _can_fuse_mlp(residual: Residual, linears: Any, activation: str) -> bool:
    return activation == "silu" and _can_fuse(residual, linears)


def _can_run_experts(dtype: Any, _: Any, matrices: Sequence[Weights], count: int) -> bool:
    return _readable(matrices, dtype) and matrices[0].kind == matrices[1].kind


def _sketch_product(x: Array, codes: Array, scales: Array) -> Array:
    step = sparse_head.rounding_step(x)
    return calls.sketch_product(jnp.round(x / step), step, codes, scales)


def _can_choose_rows(x: Array, weight: Array, *_: Any, **__: Any) -> bool:
    return weight.dtype.itemsize <= x.dtype.itemsize and weight.dtype != jnp.float16


def _attention_lacks(backend: Backend, head_dim: int, dtype: Any, scoring: attention.Scoring) -> str | None:
    return None if head_dim % 8 == 0 else "heads of 8, 16, 24, ..."


_offer(matmul.MATMUL, _matmul, lambda x, matrices, **_: _readable(matrices, x.dtype))
# XLA's CPU back end would widen a whole bfloat16 matrix before it gathered its rows.
_offer(linear.EMBEDDING, calls.take_rows, lambda weight, _: weight.dtype == jnp.bfloat16, optional=True)
# To write a few rows of a narrow cache, it would widen the whole and narrow it again.
_offer(scatter.SET_ROWS, calls.set_rows, lambda stored: stored.dtype.itemsize < 4, optional=True)
_offer(topk.TOP_K, lambda values, wanted, k: calls.top_k(values, k, wanted))
_offer(totals.TOTAL, calls.totals)
_offer(delta_rule.DELTA_RULE, calls.delta_rule, optional=True)
_offer(delta_rule.DELTA_COMMIT, calls.delta_commit, optional=True)
_offer(sparse_head.SKETCH_PRODUCT, _sketch_product)
_offer(sparse_head.CONTENDERS, calls.contenders, _can_choose_rows, optional=True)
_offer(sparse_head.CHOSEN_ROWS, calls.chosen_rows, _can_choose_rows)
_offer(lora.BANKED_LORA, _banked_lora, lambda x, banks, _: banks[0].up.dtype == jnp.float32, optional=True)
_offer(moe.MOE, lambda *operands, count: calls.experts(*operands), _can_run_experts)
_offer(fused.FUSED_MLP, _fused_mlp, _can_fuse_mlp, optional=True)
_offer(fused.FUSED_ATTENTION, _fused_attention, _can_fuse_attention, optional=True)
attention.ATTENTION.kernels["native"] = attention.AttentionKernel(
    lambda _, inputs, sinks, plans, scoring: calls.attention(inputs, scoring.window, sinks, scoring.cap),
    _attention_lacks,
)
