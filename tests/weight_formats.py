"""A plain reading in NumPy of every format of weights."""

import jax
import numpy as np

from pallas_kernels import samples

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dense(matrix):
    """The weights in float64."""
    codes = np.asarray(matrix.values)
    if codes.dtype in (np.uint8, np.uint16):
        nibbles = np.dstack([codes.view(np.uint8) % 16, codes.view(np.uint8) // 16]).reshape(len(codes), -1)
        codes = nibbles - 8.0 if codes.dtype == np.uint8 else _FP4[nibbles]

    def by_column(factors):
        factors = np.float64(factors).reshape(len(codes), -1)
        return factors.repeat(codes.shape[1] // factors.shape[1], 1)

    values = np.float64(codes) - (0 if matrix.zero is None else by_column(matrix.zero))
    return values if matrix.scale is None else values * by_column(matrix.scale)


def outline(form, experts, outs, width, bias=True):
    """The shapes of a stack of matrices."""
    row = samples.matrix(0, 1, width, **samples.FORMATS[form], bias=bias)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((experts, outs, *x.shape[1:]), x.dtype), row)
