"""The accelerators' back ends: the Pallas kernels under the names "tpu", "mosaic" and "triton", and "cudnn"."""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import Inputs, cudnn, mosaic, triton
from pallas_kernels.embedding import tpu as tpu_embedding
from pallas_kernels.head import mosaic as mosaic_head
from pallas_kernels.head import triton as triton_head
from pdecode.ops import linear, moe, sparse_head
from pdecode.ops.attention import ATTENTION, AttentionKernel, Plans, Scoring, with_sinks
from pdecode.ops.backend import Backend
from pdecode.ops.operation import Kernel
from pdecode.ops.quantization import Weights


def _tuning(name: str, backend: Backend) -> dict[str, Any]:
    return {"chip": backend.chip} if name == "mosaic" else {}


def _tuned(name: str, module: ModuleType, function: str) -> Callable:
    """Returns a module's kernel as `Kernel.run` takes it."""

    def run(backend: Backend, *operands: Any) -> Any:
        return getattr(module, function)(*operands, interpret=backend.interprets, **_tuning(name, backend))

    return run


def _offer_attention(name: str, lacks: Callable[..., str | None]) -> None:
    module = import_module(f"pallas_kernels.attention.{name}")

    def run(backend: Backend, inputs: Inputs, sinks: Array | None, plans: Plans, scoring: Scoring) -> Array:
        arguments = inputs, scoring.window, backend.interprets, plans.get(name), scoring.cap
        return with_sinks(functools.partial(module.attend, *arguments, **_tuning(name, backend)), sinks)

    def plan(backend: Backend, inputs: Inputs, window: int | None) -> Any:
        return module.plan(inputs, window, **_tuning(name, backend))

    ATTENTION.kernels[name] = AttentionKernel(run, lacks, plan)


def _offer_moe(name: str) -> None:
    module = import_module(f"pallas_kernels.ragged.{name}")

    def run(backend: Backend, *operands: Any, count: int) -> Array:
        return moe.in_tiles(moe.RAGGED_DOT.bound(name, backend), count, *operands)

    def supports(backend: Backend, dtype: str, choices: int, matrices: Sequence[Weights], count: int) -> bool:
        """While few choices can meet in one expert, it costs less to gather each token's own."""
        types = {matrix.grouped or matrix.values.dtype.name for matrix in matrices}
        fits = all(module.supports(x.values.shape[0] // count, x.values.shape[1]) for x in matrices)
        multiplies = name != "mosaic" or backend.chip.multiplies(dtype)
        return 2 * choices > count and types in ({dtype}, {"int8"}) and fits and multiplies

    moe.RAGGED_DOT.kernels[name] = Kernel(_tuned(name, module, "product"))
    moe.MOE.kernels[name] = Kernel(run, supports, optional=True)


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


_offer_attention("tpu", lambda *_: None)
_offer_moe("tpu")
_offer_head("tpu", lambda *_: True)
linear.EMBEDDING.kernels["tpu"] = Kernel(
    _tuned("tpu", tpu_embedding, "take_rows"),
    lambda _, weight, ids: weight.dtype == jnp.int8 and ids.size <= tpu_embedding.MAX_ROWS,
    optional=True,
)

_offer_attention("mosaic", lambda backend, head_dim, dtype, _: mosaic.lacks(head_dim, dtype, backend.chip))
_offer_moe("mosaic")
_offer_head("mosaic", _mosaic_takes_a_sketch, mosaic_head.supports_rows)

_offer_attention("triton", lambda backend, head_dim, *_: triton.lacks(head_dim))
_offer_moe("triton")
_offer_head("triton", lambda backend, x, codes, shard: triton_head.supports(*shard))

ATTENTION.kernels["cudnn"] = AttentionKernel(
    lambda _, inputs, sinks, plans, scoring: cudnn.attend(inputs, scoring.window), _cudnn_lacks, pays=cudnn.pays
)
