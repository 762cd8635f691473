"""Chooses each pass's width: a draft stays if it is likelier to be accepted than its place in the pass costs.

The CPU kernels skip padding, so there a pass holds just the drafts that pay. Elsewhere it is compiled for a few token
budgets, and the best budget goes to the likeliest drafts of all rows.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdecode import sharding
from pdecode.decoding import branches
from pdecode.decoding.tree import Tree
from pdecode.decoding.tuning import pass_cost
from pdecode.models import PagedModel

_WORTH_COMPILING = 1.1  # a narrower pass, beside one that costs so many plain ones
_FREE_SLOWDOWN = 1.03
_MOST_COMPILED = 3
MOST_FORCED, _FORCED_SLOWDOWN = 16, 1.5
_NEIGHBOURLY_SLOWDOWN = 1.05  # what one row's forced text may cost rows that have no constraint
FORCED_PRICE = 0.5  # On a CPU, a node that a constraint adds must be accepted this often to pay for its arithmetic.
_FORCED_IN_ALL, _FEWEST_FORCED = 32, 3


def slowdown(model: PagedModel, batch: int, width: float) -> float:
    """Returns the time of a pass with so many tokens in each row, over that of a plain one."""
    rows = _rows_per_shard(model, batch)
    return _cost(model, rows, width) / pass_cost(model, rows)


def token_budgets(model: PagedModel, batch: int, width: int, always: int = 0) -> tuple[int, ...]:
    """Returns the tokens of a shard for which a pass is compiled, in rising order. A row `always` has so many more.

    The last gives every row the whole `width`, and the first costs next to nothing over a plain pass.
    """
    widths = [width]
    while not model.skips_padding and slowdown(model, batch, widths[0]) > _WORTH_COMPILING:
        if len(widths) < _MOST_COMPILED - 1 and slowdown(model, batch, width // 2) > _WORTH_COMPILING:
            widths.insert(0, width // 2)
        else:
            widths.insert(0, max(w for w in range(1, widths[0]) if slowdown(model, batch, w) <= _FREE_SLOWDOWN))
    return tuple(_rows_per_shard(model, batch) * (own + always) for own in widths)


def with_forced(model: PagedModel, batch: int, budgets: tuple[int, ...], own: int, width: int) -> tuple[int, ...]:
    """Returns the budgets for trees of a drafter's `own` width that were widened. One row's forced text comes cheap."""
    rows = _rows_per_shard(model, batch)
    return () if model.skips_padding else (*budgets[:-1], rows * own + (width - own) * (rows > 1), rows * width)


def spare_tokens(model: PagedModel, batch: int) -> int:
    """Returns the forced tokens that a row may add to a pass without holding up the others."""
    rows = _rows_per_shard(model, batch)
    most = _NEIGHBOURLY_SLOWDOWN * pass_cost(model, rows)
    return max(n for n in range(MOST_FORCED + 1) if pass_cost(model, rows + n) <= most)


def affordable(model: PagedModel, batch: int, width: int) -> int:
    """Returns the nodes to add for forced text. All rows pay for one's, so they must not slow a pass much."""
    if model.skips_padding:  # an empty node still has a row of logits to clear
        return min(max(_FORCED_IN_ALL // _rows_per_shard(model, batch), _FEWEST_FORCED), MOST_FORCED)
    most = _FORCED_SLOWDOWN * slowdown(model, batch, width)
    return max(n for n in range(MOST_FORCED + 1) if slowdown(model, batch, width + n) <= most)


def prices(model: PagedModel, running: Array, width: int, rate: float) -> Array:
    """Returns [width], the tokens that each place must bring, where a plain pass's time usually brings
    `rate` of them.
    """
    most = _rows_per_shard(model, len(running))
    counts = range(1, most + 1) if model.skips_padding else [most]
    costs = np.array([[_cost(model, rows, tokens) for tokens in range(1, width + 1)] for rows in counts])
    table = jnp.asarray(rate * np.diff(costs, prepend=costs[:, :1]) / costs[:, :1], jnp.float32)
    return table[0] if len(table) == 1 else table[jnp.maximum(running.sum() * most // len(running) - 1, 0)]


def narrowed(model: PagedModel, tree: Tree, running: Array, prices: Array) -> Tree:
    """Returns the tree without the drafts that do not pay. The nodes must stand in the order of their confidences."""
    assert tree.confidences is not None
    (batch, width), places = tree.tokens.shape, jnp.arange(len(prices))
    if model.skips_padding:
        kept = places < jnp.where(tree.confidences < prices, places, width).min(1, keepdims=True)
    else:
        rows, budgets = _rows_per_shard(model, batch), np.array(token_budgets(model, batch, width))
        worth = jnp.where(running[:, None], jnp.where(places == 0, 2, jnp.maximum(tree.confidences, 0)), -1)
        ranks = _ranks(worth.reshape(sharding.row_shards(model.mesh, batch), -1)).reshape(batch, width)
        gains = jnp.where(ranks < budgets[:, None, None], jnp.maximum(worth, 0), 0).sum((1, 2))
        costs = running.sum() * jnp.cumsum(prices)[budgets // rows - 1]
        kept = ranks < jnp.asarray(budgets)[(gains - costs).argmax()]
    return tree._replace(tokens=jnp.where(kept, tree.tokens, -1), confidences=jnp.where(kept, tree.confidences, 0))


def _ranks(values: Array) -> Array:
    """Returns how many of its row's values come before each, from the highest down. Of equal ones the first leads."""
    own, others = values[:, :, None], values[:, None]
    return ((others > own) | ((others == own) & jnp.tri(values.shape[1], k=-1, dtype=bool))).sum(2)


def _cost(model: PagedModel, rows: int, width: float) -> float:
    return pass_cost(model, round(rows * min(width, branches.widths_on_a_device(model, math.ceil(width))[0])))


def _rows_per_shard(model: PagedModel, batch: int) -> int:
    return batch // sharding.row_shards(model.mesh, batch)
