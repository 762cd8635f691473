"""The ragged product in plain JAX. It writes out each tile's matrix, and so serves only for checking."""

import jax
from jax import Array

from pallas_kernels.launch import dot_transposed


def product(x: Array, weight: Array, groups: Array) -> Array:
    tiles = x.reshape(len(groups), -1, x.shape[1])
    return jax.vmap(dot_transposed)(tiles, weight[groups].astype(x.dtype)).reshape(len(x), -1)
