"""Grows one row's tree: the `width` nodes whose paths are likeliest to be accepted."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.decoding.drafting.guesses import SUFFIX, Hints, best_matches, guesses
from pdecode.decoding.drafting.successors import Successors
from pdecode.decoding.state import Rows
from pdecode.decoding.tree import Tree

_ROUNDS = 5
_EVEN_WIDTH, _EVEN_TEXT = 128, 1024  # where a CPU runs the two forms about equally fast, by scripts/bench/wide.py


class Nodes(NamedTuple):
    suffixes: Array  # [width, SUFFIX] the tokens up to each node, its own last
    parents: Array  # [width]
    depths: Array  # [width]
    slots: Array  # [width] which of its parent's guesses each is
    reached: Array  # [width] the chance that its path is accepted

    @staticmethod
    def root(recent: Array) -> "Nodes":
        return Nodes(recent, jnp.int32(0), jnp.int32(0), jnp.int32(-1), jnp.float32(1))

    @staticmethod
    def chain(recent: Array, tokens: Array) -> "Nodes":
        """Returns the root and then `tokens`, whose slots and chances are not known yet."""
        places = jnp.arange(len(tokens) + 1, dtype=jnp.int32)
        suffixes = jnp.append(recent, tokens)[places[:, None] + jnp.arange(SUFFIX)]
        return Nodes(suffixes, jnp.maximum(places - 1, 0), places, places, jnp.ones(len(places)))

    def as_tree(self) -> Tree:
        return Tree(self.suffixes[:, -1], self.parents, confidences=self.reached)

    def children(self, tokens: Array, chances: Array, edges: Array) -> "Nodes":
        """Returns the nodes for some `edges`, which count through the guesses [width, n] of all these nodes."""
        parents, slots = jnp.divmod(edges, tokens.shape[1])
        suffixes = jnp.concatenate([self.suffixes[parents, 1:], tokens[parents, slots, None]], -1)
        return Nodes(suffixes, parents, self.depths[parents] + 1, slots, chances[parents, slots])

    def best(self, tokens: Array, chances: Array) -> tuple["Nodes", Array]:
        """Returns as many nodes again, the likeliest of these nodes' guesses, and each one's parent
        among these nodes.
        """
        places = jnp.arange(len(tokens), dtype=jnp.int32)
        edges = lax.top_k(jnp.append(jnp.inf, chances), len(places))[1] - 1  # the root stays first, as edge -1
        new = self.children(tokens, chances, edges)
        # A parent is no less likely than its child, so it is in the new tree too, at an earlier place.
        parent_edges = (self.parents * tokens.shape[1] + self.slots)[new.parents]
        parents = jnp.where((parent_edges[:, None] == edges) & (places < places[:, None]), places, 0).max(1)
        tree = new._replace(parents=parents), Nodes.root(self.suffixes[0])
        nodes = jax.tree.map(lambda x, root: jnp.where(places == 0, jnp.asarray(root)[..., None], x.T).T, *tree)
        return nodes, jnp.maximum(new.parents, 0)


def _guess(row: Rows, tables: Successors, hints: Hints | None, node: Nodes) -> tuple[Array, Array]:
    """Returns the tokens [n] that may follow one node, and the chance that the path to each is accepted."""
    tokens, chances = guesses(row, tables, node.suffixes, node.depths, hints)
    return tokens, node.reached * chances


def cheaper_form(rows: Rows, width: int) -> Callable[..., Tree]:
    """Chooses how to grow the tree.

    The serial form searches the whole tree for each node, and the wide one searches the text more often.
    """
    large = (width / _EVEN_WIDTH) ** 2 >= max(rows.text.shape[1] / _EVEN_TEXT, 1)
    return level_by_level if rows.wide or large else node_by_node


def node_by_node(
    row: Rows, recent: Array, tables: Successors, width: int, hints: Hints | None = None, prices: Array | None = None
) -> Tree:
    """Grows the tree best first, which is the least work, in steps that each wait for the last.

    It stops at a node under its `prices`.
    """

    def pays(grown: tuple[Array, tuple[Nodes, Array, Array]]) -> Array:
        index, (_, _, chances) = grown
        return (index < width) & (True if prices is None else chances.max() >= prices.at[index].get(mode="clip"))

    def add_best(grown: tuple[Array, tuple[Nodes, Array, Array]]) -> tuple[Array, tuple[Nodes, Array, Array]]:
        index, (nodes, tokens, chances) = grown
        new = nodes.children(tokens, chances, chances.argmax().astype(jnp.int32))
        tree = nodes, tokens, chances.at[new.parents, new.slots].set(-1)
        added = new, *_guess(row, tables, hints, new)
        return index + 1, jax.tree.map(lambda all_nodes, x: all_nodes.at[index].set(x), tree, added)

    root = Nodes.root(recent)
    first = (root, *_guess(row, tables, hints, root))
    tree = jax.tree.map(lambda x: jnp.full((width, *x.shape), -1, x.dtype).at[0].set(x), first)
    return lax.while_loop(pays, add_best, (jnp.int32(1), tree))[1][0].as_tree()


def level_by_level(
    row: Rows,
    recent: Array,
    tables: Successors,
    width: int,
    hints: Hints | None = None,
    prices: Array | None = None,
    rounds: int = _ROUNDS,
) -> Tree:
    """Grows the tree in rounds.

    Each round replaces the tree by the best of all its nodes' guesses, among which are its own nodes.

    That adds a level, and `width` rounds give the best-first tree. A few do as well, since deep paths are nearly always
    copies: the tree starts as a chain that copies what followed the text's longest match. `prices` would save no work.
    """
    guess_all, places = jax.vmap(lambda node: _guess(row, tables, hints, node)), jnp.arange(width)
    copied = copy_of_longest_match(row, recent, width)
    if hints is not None and hints.drafts is not None:  # a block's draft goes first
        drafted = hints.drafts[:, 0].at[places].get(mode="clip")
        copied = jnp.where(drafted >= 0, drafted, copied)
    chain = Nodes.chain(recent, copied[:-1])
    tokens, chances = guess_all(chain)
    goes_on = tokens == copied[:, None]
    reached = jnp.where(places < places[:, None], jnp.where(goes_on, chances, 0).max(1), 1).prod(1)
    nodes = chain._replace(slots=jnp.append(-1, goes_on.argmax(1)[:-1])).best(tokens, reached[:, None] * chances)[0]
    nodes = lax.fori_loop(1, min(rounds, width - 1), lambda _, nodes: nodes.best(*guess_all(nodes))[0], nodes)
    return nodes.as_tree()


def copy_of_longest_match(row: Rows, recent: Array, count: int) -> Array:
    """Returns the `count` tokens that followed the longest match.

    A copy that reaches the end of the text goes round.
    """
    start = best_matches(row, recent)[0].position + 1
    return row.text[start + jnp.arange(count) % jnp.maximum(row.lengths - start, 1)]
