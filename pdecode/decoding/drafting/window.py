"""Lookahead's window: Jacobi trajectories that run ahead of the text, as a grid [B, trajectories, length].

A trajectory has its oldest token first. It hangs from the start of the one before it.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdecode.decoding.state import Rows
from pdecode.decoding.tree import Tree
from pdecode.sampling import noise


def random_prompt_tokens(rows: Rows, *shape: int) -> Array:
    """Returns [B, ...] of the prompts' tokens, drawn at random.

    They do not depend on the seed, so greedy runs repeat pass for pass.
    """
    draws = noise.hashed(jnp.zeros_like(rows.sampler.keys), rows.prompt_lengths, jnp.arange(np.prod(shape))[None])
    at = (draws >> 1).astype(jnp.int32) % jnp.maximum(rows.prompt_lengths, 1)[:, None]
    return jnp.take_along_axis(rows.text, at, 1, mode="clip").reshape(len(at), *shape)


def parents(trajectories: int, length: int, first: int) -> np.ndarray:
    """Returns the parents of a grid's nodes, which begin at node `first`. That one hangs from the root."""
    nodes = np.arange(trajectories * length, dtype=np.int32)
    return np.where(nodes == 0, 0, first + nodes - np.where(nodes % length == 0, length, 1))


def beside(tree: Tree, grid: Array) -> Tree:
    """Returns the tree with the grid's nodes after its own."""
    (batch, width), nodes = tree.tokens.shape, parents(grid.shape[1], grid.shape[2], tree.tokens.shape[1])
    tree = tree.widened(len(nodes))
    tokens = tree.tokens.at[:, width:].set(grid.reshape(batch, -1))
    return tree._replace(tokens=tokens, parents=tree.parents.at[:, width:].set(nodes))


def ngrams(grid: Array, favourites: Array) -> Array:
    """Returns each trajectory with one more token, given the model's favourite after each of the grid's nodes."""
    return jnp.concatenate([grid, favourites.reshape(grid.shape)[:, :, -1:].astype(grid.dtype)], 2)
