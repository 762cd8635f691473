"""The accelerators' back ends: our Pallas kernels, and those that come with JAX.

Ours have the names "tpu", "mosaic" and "triton". The others are "jax-tpu" and "cudnn".
"""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import Inputs, aligned, cudnn, mosaic, ragged_paged, tpu, triton
from pallas_kernels.embedding import tpu as tpu_embedding
from pallas_kernels.head import mosaic as mosaic_head
from pallas_kernels.head import triton as triton_head
from pallas_kernels.linear import Gating, megablox
from pallas_kernels.linear import mosaic as mosaic_linear
from pallas_kernels.linear import tpu as tpu_linear
from pallas_kernels.linear import triton as triton_linear
from pallas_kernels.norms import mosaic as mosaic_norms
from pdecode.devices import KERNEL_PLATFORMS
from pdecode.ops import linear, matmul, moe, sparse_head
from pdecode.ops.attention import ATTENTION, AttentionKernel, Plans, Scoring, with_sinks
from pdecode.ops.backend import Backend
from pdecode.ops.heads import HEADS, HeadSettings
from pdecode.ops.norm import Norm
from pdecode.ops.operation import Kernel
from pdecode.ops.quantization import Weights
from pdecode.ops.residual import ADD_AND_NORM, Stream

_FEW_ROWS = 256  # With more, a product is bound by arithmetic, at which XLA should be better.


def _tuning(name: str, backend: Backend) -> dict[str, Any]:
    return {"chip": backend.chip} if name == "mosaic" else {}


def _tuned(name: str, module: ModuleType, function: str) -> Callable:
    """Returns a module's kernel as `Kernel.run` takes it."""

    def run(backend: Backend, *operands: Any) -> Any:
        return getattr(module, function)(*operands, interpret=backend.interprets, **_tuning(name, backend))

    return run


def _offer_attention(name: str, lacks: Callable[..., str | None], takes: Callable = lambda *_: True) -> None:
    module = import_module(f"pallas_kernels.attention.{name}")

    def options(backend: Backend, scoring: Scoring) -> dict[str, Any]:
        block = mosaic.KEYS if name == "mosaic" else backend.device.page_size
        return _tuning(name, backend) | ({"block": block} if scoring.aligned else {})

    def plan(backend: Backend, inputs: Inputs, scoring: Scoring) -> Any:
        own = options(backend, scoring)
        layout = aligned.alignment(inputs, own["block"], scoring.aligned == "chains") if scoring.aligned else None
        inputs = inputs if layout is None else aligned.outline(inputs, layout, own["block"])
        return layout, module.plan(inputs, scoring.window, **own)

    def run(backend: Backend, inputs: Inputs, sinks: Array | None, plans: Plans, scoring: Scoring) -> Array:
        own, (layout, tiles) = options(backend, scoring), plans.get(name) or plan(backend, inputs, scoring)
        inputs = inputs if layout is None else aligned.aligned(inputs, layout, own["block"])
        arguments = inputs, scoring.window, backend.interprets, tiles, scoring.cap
        return with_sinks(functools.partial(module.attend, *arguments, **own), sinks)

    ATTENTION.kernels[name] = AttentionKernel(run, lacks, plan, takes)


def _offer_products(name: str, takes: Callable[[Backend, Any, Sequence[Weights], bool], bool]) -> None:
    """`takes` gets the back end, the arithmetic's type, the matrices of one call, and whether they are gated."""
    product = _tuned(name, import_module(f"pallas_kernels.linear.{name}"), "product")

    def run(backend: Backend, x: Array, matrices: Sequence[Weights], gating: Gating | None, splits: int) -> list[Array]:
        stacks = jax.tree.map(lambda y: y[None], matrices)
        if splits == 1:
            return product(backend, x, stacks, None, gating)
        return matmul.gated(product(backend, x, stacks, None, None, splits), gating, x.dtype)

    def supports(backend: Backend, x: Any, matrices: Sequence[Weights], gating: Gating | None, **_: Any) -> bool:
        return takes(backend, x.dtype, matrices, gating is not None)

    def favoured(backend: Backend, x: Any, matrices: Sequence[Weights], **_: Any) -> bool:
        """XLA's own products are good ones, where it need not widen the weights. Mosaic's also save launches."""
        better = name == "mosaic" or matmul.needs_widening(x, matrices[0], backend)
        return better and len(x) <= _FEW_ROWS and KERNEL_PLATFORMS[name] == backend.device.platform

    matmul.MATMUL.kernels[name] = Kernel(run, supports, True, favoured)
    _offer_moe(name, product, takes)


def _offer_moe(name: str, product: Callable, takes: Callable[..., bool], in_order: bool = False) -> None:
    def run(backend: Backend, *operands: Any, count: int) -> Array:
        return moe.in_tiles(functools.partial(product, backend), in_order, count, *operands)

    def supports(backend: Backend, dtype: str, choices: int, matrices: Sequence[Weights], count: int) -> bool:
        def one(x: Any) -> Any:
            return jax.ShapeDtypeStruct((len(x) // count, *x.shape[1:]), x.dtype)

        gate, up, down = jax.tree.map(one, matrices)
        return takes(backend, dtype, [gate, up], True) and takes(backend, dtype, [down], False)

    def favoured(backend: Backend, dtype: str, choices: int, matrices: Sequence[Weights], count: int) -> bool:
        """While few choices can meet in one expert, XLA does well with each token's own, unless it has groups."""
        return 2 * choices > count or (matrices[0].grouped and KERNEL_PLATFORMS[name] == backend.device.platform)

    moe.MOE.kernels[name] = Kernel(run, supports, True, favoured)


def _add_and_norm(backend: Backend, stream: Stream, norm: Norm, dtype: str) -> tuple[Array, ...]:
    x, parts = jax.tree.map(lambda y: lax.collapse(y, -3, -1), stream)
    results = mosaic_norms.add_and_norm(x, parts, norm.weight, norm.eps, norm.offset, dtype, backend.interprets)
    return tuple(result.reshape(stream.base.shape) for result in results)


def _can_add_and_norm(backend: Backend, stream: Stream, norm: Norm, dtype: str) -> bool:
    return norm.bias is None and mosaic_norms.supports_width(len(norm.weight))


def _prepare_heads(backend: Backend, parts: Any, norms: Any, rotation: Any, settings: HeadSettings) -> list[Array]:
    weights, (eps, offset) = (
        norms[0] and [x.weight for x in norms],
        (norms[0].eps, norms[0].offset) if norms[0] else (0, 0),
    )
    by_token = rotation and (rotation.cos[:, :, 0], rotation.sin[:, :, 0], rotation.query_scale[:, :, 0, 0])
    numbers: Any = {"head_dim": settings.head_dim, "query_scale": settings.query_scale, "eps": eps, "offset": offset}
    return mosaic_norms.prepare_heads(
        parts, weights, by_token, **numbers, dtype=settings.dtype, interpret=backend.interprets
    )


def _can_prepare_heads(backend: Backend, parts: Any, norms: Any, rotation: Any, settings: HeadSettings) -> bool:
    whole_heads = rotation is None or 2 * rotation.cos.shape[-1] == settings.head_dim
    usual = not settings.joint_norm and settings.value_eps is None and all(x is None or x.bias is None for x in norms)
    return (
        whole_heads and usual and mosaic_norms.supports_heads(settings.head_dim, parts[0].shape[3] // parts[1].shape[3])
    )


def _offer_head(name: str, supports_sketch: Callable, supports_rows: Callable = lambda _: True) -> None:
    module = import_module(f"pallas_kernels.head.{name}")

    def takes_rows(backend: Backend, x: Array, weight: Array, shard: tuple[int, int]) -> bool:
        """The kernels take the weights as they are stored, whereas the dense head rounds them to the type of `x`."""
        return weight.dtype.itemsize <= x.dtype.itemsize and supports_rows(shard[1])

    sparse_head.SKETCH_PRODUCT.kernels[name] = Kernel(_tuned(name, module, "sketch_product"), supports_sketch)
    sparse_head.CHOSEN_ROWS.kernels[name] = Kernel(_tuned(name, module, "chosen_rows"), takes_rows)
    if hasattr(module, "sketch_bounds"):
        sparse_head.SKETCH_BOUNDS.kernels[name] = Kernel(_tuned(name, module, "sketch_bounds"), supports_sketch, True)


def _mosaic_takes_a_sketch(backend: Backend, x: Array, codes: Array, shard: tuple[int, int]) -> bool:
    return mosaic_head.supports_sketch(codes.shape[1], x.dtype, backend.chip)


def _cudnn_lacks(backend: Backend, head_dim: int, dtype: Any, scoring: Scoring) -> str | None:
    return "attention without sinks or a soft cap" if scoring.sinks or scoring.cap else cudnn.lacks(head_dim, dtype)


def _tpu_takes(backend: Backend, inputs: Inputs) -> bool:
    padded = backend.interprets or inputs.store is None or inputs.store.keys.shape[4] % tpu.LANES == 0
    return padded and tpu.scalar_bytes(inputs) <= backend.device.scalar_memory


_offer_attention("tpu", lambda *_: None, _tpu_takes)
_offer_products("tpu", lambda _, *given: tpu_linear.supports(*given))
_offer_head("tpu", lambda *_: True)
linear.EMBEDDING.kernels["tpu"] = Kernel(
    _tuned("tpu", tpu_embedding, "take_rows"),
    lambda _, weight, ids: weight.dtype == jnp.int8 and ids.size <= tpu_embedding.MAX_ROWS,
    optional=True,
)

ATTENTION.kernels["jax-tpu"] = AttentionKernel(
    lambda _, inputs, sinks, plans, scoring: ragged_paged.attend(inputs, scoring.window, cap=scoring.cap),
    lambda backend, head_dim, dtype, scoring: "attention without sinks" if scoring.sinks else None,
    takes=lambda _, inputs: ragged_paged.supports(inputs.keys.shape[2], inputs.keys.dtype),
    gathers=True,
)
_offer_moe("jax-tpu", _tuned("jax-tpu", megablox, "product"), lambda _, *given: megablox.supports(*given[:2]), True)

_offer_attention("mosaic", lambda backend, head_dim, dtype, _: mosaic.lacks(head_dim, dtype, backend.chip))
_offer_products("mosaic", lambda backend, dtype, matrices, _: mosaic_linear.supports(dtype, matrices, backend.chip))
ADD_AND_NORM.kernels["mosaic"] = Kernel(_add_and_norm, _can_add_and_norm, optional=True)
HEADS.kernels["mosaic"] = Kernel(_prepare_heads, _can_prepare_heads, optional=True)
_offer_head("mosaic", _mosaic_takes_a_sketch, mosaic_head.supports_rows)

_offer_attention("triton", lambda backend, head_dim, *_: triton.lacks(head_dim))
_offer_products("triton", lambda _, dtype, matrices, gated: triton_linear.supports(dtype, matrices))
_offer_head("triton", lambda backend, x, codes, shard: triton_head.supports(*shard))

ATTENTION.kernels["cudnn"] = AttentionKernel(
    lambda _, inputs, sinks, plans, scoring: cudnn.attend(inputs, scoring.window), _cudnn_lacks, gathers=True
)
