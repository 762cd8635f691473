"""The head's products for Ampere and newer GPUs, through Triton."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.head.reference import input_planes, planes_product
from pallas_kernels.launch import Interpret, pad_to, triton_options

_VOCAB_BLOCK = 64
_INPUT_ROWS = 16


def supports(vocab: int, width: int) -> bool:
    """Triton's blocks are powers of two, and a product needs 16 columns of codes, which may be 32 of the input."""
    return vocab >= _VOCAB_BLOCK and width % 32 == 0


def sketch_product(x: Array, codes: Array, scales: Array, interpret: Interpret = False) -> Array:
    vocab, columns = codes.shape
    step = math.gcd(columns, 128)
    planes = input_planes(pad_to(x, 0, _INPUT_ROWS), codes)
    blocks = pl.cdiv(vocab, _VOCAB_BLOCK)

    def kernel(codes: Any, scales: Any, *refs: Any) -> None:
        *planes, out = refs
        # The last block starts early and overlaps its neighbour, so that it stays inside the codes.
        rows = pl.ds(jnp.minimum(pl.program_id(0) * _VOCAB_BLOCK, vocab - _VOCAB_BLOCK), _VOCAB_BLOCK)

        def add(index: Array, total: Array) -> Array:
            at = pl.ds(index * step, step)
            return total + planes_product([plane[:, at] for plane in planes], codes[rows, at])

        out[...] = lax.fori_loop(0, columns // step, add, jnp.zeros(out.shape, jnp.float32)) * scales[rows][None]

    products = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(planes[0]), blocks * _VOCAB_BLOCK), jnp.float32),
        grid=(blocks, len(planes[0]) // _INPUT_ROWS),
        in_specs=[
            pl.BlockSpec(codes.shape, lambda v, n: (0, 0)),
            pl.BlockSpec(scales.shape, lambda v, n: (0,)),
            *(pl.BlockSpec((_INPUT_ROWS, columns), lambda v, n: (n, 0)) for _ in planes),
        ],
        out_specs=pl.BlockSpec((_INPUT_ROWS, _VOCAB_BLOCK), lambda v, n: (n, v)),
        name="sketch_product",
        **triton_options(interpret),
    )(codes, scales, *planes)[: len(x)]
    whole, rest = divmod(vocab, _VOCAB_BLOCK)
    return jnp.concatenate([products[:, : whole * _VOCAB_BLOCK], products[:, -rest:]], 1) if rest else products


def chosen_rows(x: Array, weight: Array, ids: Array, counts: Array, interpret: Interpret = False) -> Array:
    """Runs one program for each id, which reads that row alone."""
    width = x.shape[1]
    step = math.gcd(width, 1024)

    def kernel(ids: Any, counts: Any, x: Any, weight: Any, out: Any) -> None:
        slot, row = pl.program_id(0), pl.program_id(1)

        def add(index: Array, total: Array) -> Array:
            at = pl.ds(index * step, step)
            return total + x[row, at].astype(jnp.float32) * weight[ids[row, slot], at].astype(jnp.float32)

        # Not `where`: Pallas gives a choice between two Python integers the type of its condition.
        steps = (slot < counts[row]).astype(jnp.int32) * (width // step)
        out[...] = lax.fori_loop(0, steps, add, jnp.zeros(step, jnp.float32)).sum(keepdims=True)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(ids.shape, jnp.float32),
        grid=ids.shape[::-1],
        out_specs=pl.BlockSpec((None, 1), lambda slot, row: (row, slot)),
        name="chosen_rows",
        **triton_options(interpret),
    )(ids, counts, x, weight)
