"""The head's products for Hopper and newer GPUs, through Mosaic GPU.

Tensor cores take their left operand from registers, so that is where the codes go: they are widened on the way from
shared memory, and the product is made with a row for each token.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.head.reference import input_planes, interval
from pallas_kernels.launch import Interpret, pad_to, round_up
from pallas_kernels.mosaic import H100, Chip

_TOKENS = 2 * mosaic.ROWS  # of the vocabulary, in a program
_MOST_INPUTS = 64  # likewise
_STAGES = 4
_MOST_COLUMNS = 4096  # of a chosen row, at a time


def supports_sketch(columns: int, dtype: Any, chip: Chip) -> bool:
    """`columns` are those of the codes."""
    return columns % 32 == 0 and chip.multiplies(dtype)


def supports_rows(width: int) -> bool:
    return width % 64 == 0


def _planes(codes: Array, packed: bool, dtype: Any) -> list[Array]:
    """Computes `reference.code_planes` with what is fast for bytes: masks, and the conversion of int8."""
    if not packed:
        return [codes.astype(dtype)]
    return [((codes & 15) ^ 8).astype(dtype) - 8, (codes & -16).astype(dtype) * (1 / 16)]


def _products(x: Array, codes: Array, scales: Array, margins: tuple, interpret: Interpret, chip: Chip) -> list[Array]:
    """Returns the centres or, with `margins`, the two bounds."""
    (vocab, columns), packed = codes.shape, codes.dtype == jnp.uint8
    if not supports_sketch(columns, x.dtype, chip):
        raise ValueError("The Mosaic kernel needs bfloat16, and codes with a multiple of 32 columns.")
    inputs, step = min(round_up(len(x), mosaic.TILE_ROWS), _MOST_INPUTS), math.gcd(columns, 64 if packed else 128)
    planes, shape = input_planes(pad_to(x, 0, inputs), codes), (_TOKENS, inputs)
    by_token = [pad_to(each, 0, _TOKENS) for each in (scales, *margins[1:])]
    by_input = list(pad_to(margins[0], 0, inputs).T) if margins else []

    def kernel(at: list[Array], operands: tuple, outs: list, held: Any, held_planes: list, barriers: list) -> None:
        codes, planes, by_token, by_input = operands
        tokens, rows = pl.ds(at[0] * _TOKENS, _TOKENS), pl.ds(at[1] * inputs, inputs)

        def start(index: Array, stage: Array, arrived: Any) -> None:
            mosaic.fetch(codes.at[tokens, pl.ds(index * step, step)], held.at[stage], arrived)
            for plane, target in zip(planes, held_planes):
                mosaic.fetch(plane.at[rows, pl.ds(index * step, step)], target.at[stage], arrived)

        def use(_: Array, stage: Array, total: Array) -> Array:
            narrow = mosaic.read_operand(held.at[stage], x.dtype, chip).astype(jnp.int8)
            for left, right in zip(_planes(narrow, packed, x.dtype), held_planes):
                total = mosaic.multiply_add(total, left, right.at[stage], chip, transposed=True)
            mosaic.publish()  # the codes were read by plain loads, which the next copy must not overtake
            return total

        total = mosaic.pipeline(columns // step, start, use, mosaic.matrix(jnp.zeros(shape, jnp.float32)), barriers)
        scale, *errors = (mosaic.across(mosaic.read(ref.at[tokens], mosaic.column), shape) for ref in by_token)
        factors = [mosaic.across(mosaic.read(ref.at[rows], mosaic.row), shape, 1) for ref in by_input]
        for out, values in zip(outs, interval(total * scale, factors, *errors) if margins else [total * scale]):
            out[tokens, rows] = values

    scratch = [
        mosaic.tiled((_STAGES, _TOKENS, step), codes.dtype, math.gcd(vocab, mosaic.TILE_ROWS)),
        [mosaic.tiled((_STAGES, inputs, step), x.dtype) for _ in planes],
        mosaic.pipeline_barriers(_STAGES, 1 + len(planes)),
    ]
    out = jax.ShapeDtypeStruct((len(by_token[0]), len(planes[0])), jnp.float32)
    name, outs = ("sketch_bounds", [out, out]) if margins else ("sketch_product", [out])
    grid = out.shape[0] // _TOKENS, out.shape[1] // inputs
    [results] = mosaic.launch(kernel, name, [outs], grid, scratch, 1, interpret)((codes, planes, by_token, by_input))
    return [result[:vocab, : len(x)].T for result in results]


def sketch_product(x: Array, codes: Array, scales: Array, interpret: Interpret = False, chip: Chip = H100) -> Array:
    return _products(x, codes, scales, (), interpret, chip)[0]


def sketch_bounds(
    x: Array, codes: Array, scales: Array, *margins: Array, interpret: Interpret = False, chip: Chip = H100
) -> tuple[Array, Array]:
    low, high = _products(x, codes, scales, margins, interpret, chip)
    return low, high


def chosen_rows(
    x: Array, weight: Array, ids: Array, counts: Array, interpret: Interpret = False, chip: Chip = H100
) -> Array:
    """The slots of a row are dealt out to enough programs to fill the card, and those past its count cost nothing."""
    (batch, slots), width = ids.shape, x.shape[1]
    hands = max(min(8 * chip.cores // batch, slots), 1)

    def kernel(at: list[Array], x: Any, weight: Any, ids: Any, counts: Any, out: Any) -> None:
        row, hand = at

        @pl.loop(jnp.int32(0), lax.div(counts[row] - hand + hands - 1, jnp.int32(hands)))
        def _(turn: Array) -> None:
            slot, sums = hand + turn * hands, []
            for start in range(0, width, _MOST_COLUMNS):
                part = pl.ds(start, min(width - start, _MOST_COLUMNS))
                a, b = (mosaic.read(ref, mosaic.vector) for ref in (x.at[row, part], weight.at[ids[row, slot], part]))
                sums.append((a.astype(jnp.float32) * b.astype(jnp.float32)).sum())
            out[row, slot] = functools.reduce(jnp.add, sums)

    out = jax.ShapeDtypeStruct(ids.shape, jnp.float32)
    products = mosaic.launch(kernel, "chosen_rows", out, (batch, hands), interpret=interpret)(x, weight, ids, counts)
    return jnp.where(jnp.arange(slots) < counts[:, None], products, 0)
