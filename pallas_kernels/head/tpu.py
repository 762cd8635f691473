"""The head's products for TPUs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.head.reference import input_planes, planes_product
from pallas_kernels.launch import Interpret, pad_to, round_up

_BLOCK_WEIGHTS = 2**19  # widened to float32, a block takes 2 MiB
_INPUT_ROWS = 64
_SCALAR_IDS = 2**16  # a quarter of scalar memory


def sketch_product(x: Array, codes: Array, scales: Array, interpret: Interpret = False) -> Array:
    vocab, columns = codes.shape
    height = min(round_up(len(x), 16), _INPUT_ROWS)
    block = min(max(_BLOCK_WEIGHTS // x.shape[1] // 128, 1) * 128, round_up(vocab, 128))
    planes = input_planes(pad_to(x, 0, height), codes)

    def kernel(codes: Any, scales: Any, *refs: Any) -> None:
        *planes, out = refs
        out[...] = planes_product([plane[...] for plane in planes], codes[...]) * scales[...]

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(planes[0]), vocab), jnp.float32),
        grid=(pl.cdiv(vocab, block), len(planes[0]) // height),
        in_specs=[
            pl.BlockSpec((block, columns), lambda v, n: (v, 0)),
            pl.BlockSpec((1, block), lambda v, n: (0, v)),
            *(pl.BlockSpec((height, columns), lambda v, n: (n, 0)) for _ in planes),
        ],
        out_specs=pl.BlockSpec((height, block), lambda v, n: (n, v)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=interpret,
        name="sketch_product",
    )(codes, scales[None], *planes)[: len(x)]


def chosen_rows(x: Array, weight: Array, ids: Array, counts: Array, interpret: Interpret = False) -> Array:
    """Fetches, for each id, the smallest slab of rows that the memory layout allows: 8 of float32, 16 of bfloat16."""
    batch, slots = ids.shape
    if batch > 1 and ids.size > _SCALAR_IDS:
        size = max(_SCALAR_IDS // slots, 1)
        groups = [pad_to(array, 0, size).reshape(-1, size, *array.shape[1:]) for array in (x, ids, counts)]
        products = lax.map(lambda group: chosen_rows(group[0], weight, group[1], group[2], interpret), groups)
        return products.reshape(-1, slots)[:batch]
    width = x.shape[1]
    slab = 32 // weight.dtype.itemsize

    def slab_of(row: Array, slot: Array, ids: Any, counts: Any) -> tuple:
        last = jnp.maximum(counts[row] - 1, 0)  # past the count the index repeats, so nothing more is fetched
        return lax.div(ids[row * slots + jnp.minimum(slot, last)], slab), 0

    def kernel(ids: Any, counts: Any, x: Any, rows: Any, out: Any) -> None:
        row, slot = pl.program_id(0), pl.program_id(1)

        @pl.when(slot == 0)
        def _() -> None:
            out[...] = jnp.zeros_like(out)

        @pl.when(slot < counts[row])
        def _() -> None:
            wanted = lax.broadcasted_iota(jnp.int32, rows.shape, 0) == lax.rem(ids[row * slots + slot], slab)
            products = jnp.where(wanted, rows[...].astype(jnp.float32) * x[...], 0)
            product = products.sum(0, keepdims=True).sum(1, keepdims=True)
            out[...] = jnp.where(lax.broadcasted_iota(jnp.int32, out.shape, 1) == slot, product, out[...])

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((batch, 1, slots), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(batch, jnp.maximum(counts.max(), 1)),  # most of the slots are usually empty
            in_specs=[pl.BlockSpec((None, 1, width), lambda b, *_: (b, 0, 0)), pl.BlockSpec((slab, width), slab_of)],
            out_specs=pl.BlockSpec((None, 1, slots), lambda b, *_: (b, 0, 0)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="chosen_rows",
    )(ids.ravel(), counts, x.astype(jnp.float32)[:, None], weight)[:, 0]
