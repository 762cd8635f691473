"""The one verifier: it takes the model's token at a node, and descends to the children that hold it.

So what a drafter proposes can change only the speed. Siblings may hold the same token; the longest path wins. The walk
has two forms with one result: a CPU picks tokens only along the path, and an accelerator picks at every node at once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode import sharding
from pdecode.decoding import branches
from pdecode.decoding.state import Rows, State, Status
from pdecode.decoding.tree import Pass, Tree, Verdict, path_to, unless_forced
from pdecode.head import Head, Tally
from pdecode.models import PagedModel, at_places
from pdecode.sampling import Draw, Pick
from pdecode.sampling.scores import no_scores


def verify(model: PagedModel, head: Head, state: State, seen: Pass, allowed: Array | None) -> tuple[State, Verdict]:
    """Commits the longest path that the model agrees with. `allowed` [B, T, words] is a constraint's mask per node."""
    before, width = state.rows, seen.tree.tokens.shape[1]
    split = branches.are_split(model, width)
    with jax.named_scope("verify"):
        walk = _walk_at_once if split or (before.wide and width > 1) else _walk_in_turn
        given = seen._replace(hidden=unless_forced(seen.hidden, seen.forced))
        rows, last = walk(model, head, before.count_pass(), given, allowed)
    counts = rows.lengths - before.lengths
    if split:
        new_kv, offsets = branches.along_path(model, seen.new_kv, path_to(last, seen.lineage), counts), None
    else:
        new_kv, offsets = seen.new_kv, jnp.where(at_places(seen.lineage, last), _depths(seen), width)
    cache = model.commit(state.cache, new_kv, counts, offsets)
    verdict = Verdict(seen.tree, seen.estimates, seen.hidden, last, before, seen.states, seen.forced)
    return state.replace(cache=cache, rows=rows), verdict


def extend(
    model: PagedModel, head: Head, rows: Rows, hidden: Array, estimates: Array, allowed: Array | None, live: Array
) -> tuple[Rows, Array]:
    """Commits the model's token after one node [B, ...] of each `live` row, and returns it."""
    pick, tally = head.pick(model, hidden, estimates, rows.draw(allowed), lambda _: live)
    rows = _count(rows.fail(live & ~pick.finite, Status.NON_FINITE), tally, live[:, None])
    return rows.commit(pick.token[:, None], 1 * live, pick.scores[:, None], rows.passes[:, None]), pick.token


def _walk_in_turn(model: PagedModel, head: Head, rows: Rows, seen: Pass, allowed: Array | None) -> tuple[Rows, Array]:
    batch, width = seen.tree.tokens.shape

    def descend(walk: tuple[Rows, Array, Array, Array]) -> tuple[Rows, Array, Array, Array]:
        rows, frontier, node, live = walk

        def at_the_node(by_node: Any) -> Any:
            return at_places(by_node, node) if width > 1 else jax.tree.map(lambda x: x[:, 0], by_node)

        def picked() -> tuple[Rows, Array]:
            hidden, estimates, mask = at_the_node((seen.hidden, seen.estimates, allowed))
            return extend(model, head, rows, hidden, estimates, mask, live)

        def given() -> tuple[Rows, Array]:
            scores = no_scores((batch, 1), rows.sampler.room)
            return rows.commit(forced[:, None], 1 * live, scores, rows.passes[:, None]), forced

        forced = at_the_node(seen.forced)
        rows, token = picked() if forced is None else lax.cond((live & (forced < 0)).any(), picked, given)
        frontier = _holds(seen.tree, token[:, None]) & jnp.take_along_axis(frontier, seen.tree.parents, 1, mode="clip")
        live &= rows.running & frontier.any(1)
        return rows, frontier, jnp.where(live, frontier.argmax(1).astype(jnp.int32), node), live

    walk = (rows, jnp.tile(jnp.arange(width) == 0, (batch, 1)), jnp.zeros(batch, jnp.int32), rows.running)
    rows, _, last, _ = descend(walk) if width == 1 else lax.while_loop(lambda walk: walk[3].any(), descend, walk)
    return rows, last


def _walk_at_once(model: PagedModel, head: Head, rows: Rows, seen: Pass, allowed: Array | None) -> tuple[Rows, Array]:
    tree, depths = seen.tree, _depths(seen)
    batch, width = tree.tokens.shape
    nodes = jnp.arange(width)
    drafts = seen.lineage & (nodes > 0)  # [B, T, T] those on the way to each node

    def deepest(tokens: Array) -> Array:
        """Returns [B], the last accepted node, given the model's token after every node."""
        right = _holds(tree, jnp.take_along_axis(tokens.reshape(batch, width), tree.parents, 1, mode="clip"))
        accepted = seen.lineage[:, :, 0] & ~(drafts & ~right[:, None]).any(-1) & rows.running[:, None]
        return jnp.where(accepted, depths, 0).argmax(1).astype(jnp.int32)

    def used(tokens: Array) -> Array:
        return (at_places(seen.lineage, deepest(tokens)) & rows.running[:, None]).ravel()

    earlier = jnp.where(drafts, tree.tokens[:, None], model.config.vocab_size)
    if branches.are_split(model, width):
        wanted = (tree.tokens >= 0) & rows.running[:, None]  # a device cannot tell which of its nodes are reached
        depths, allowed, earlier, wanted = sharding.constrain_rows((depths, allowed, earlier, wanted), model.mesh)
        pick, tally = sharding.on_own_nodes(
            lambda own, draw, whole: _picks(whole[0], whole[1], draw, own[0], lambda _: own[1].ravel()),
            model.mesh,
            ((seen.hidden, seen.estimates, depths, allowed, earlier), wanted),
            rows.draw(),
            (model.without_layers(), head),
        )
    else:
        pick, tally = _picks(model, head, rows.draw(), (seen.hidden, seen.estimates, depths, allowed, earlier), used)
    last = deepest(pick.token)

    pick, tally = at_places((pick, tally), path_to(last, seen.lineage))
    length = at_places(seen.lineage, last).sum(1)
    sound = jnp.minimum(jnp.where(pick.finite, width, nodes).min(1), length)
    after = rows.commit(pick.token, sound, pick.scores, rows.passes[:, None])
    after = _count(after, tally, nodes < (after.lengths - rows.lengths)[:, None])
    return after.fail(sound < length, Status.NON_FINITE), last


def _picks(model: PagedModel, head: Head, draw: Draw, by_node: tuple[Any, ...], used: Callable) -> tuple[Pick, Tally]:
    """Returns [B, T, ...], the model's token after each node."""
    hidden, estimates, depths, allowed, earlier = by_node
    hidden, estimates = (lax.collapse(x, 0, 2) for x in (hidden, estimates))
    picked = head.pick(model, hidden, estimates, draw.ahead(depths, allowed, earlier), used)
    return jax.tree.map(lambda x: x.reshape(*depths.shape, *x.shape[1:]), picked)


def _holds(tree: Tree, tokens: Array) -> Array:
    """[B, T] whether each node is a draft of the token given for it."""
    holds = (jnp.arange(tree.tokens.shape[1]) > 0) & (tree.tokens == tokens)
    return holds if tree.blocks is None else holds & (tree.blocks == 0)


def _count(rows: Rows, tally: Tally, counted: Array) -> Rows:
    """Adds what the head did at the nodes that are `counted` [B, n]."""
    totals = (total + jnp.where(counted, x.reshape(counted.shape), 0).sum(1) for total, x in zip(rows.tally, tally))
    return rows.replace(tally=Tally(*totals))


def _depths(seen: Pass) -> Array:
    return seen.lineage.sum(-1, dtype=jnp.int32) - 1
