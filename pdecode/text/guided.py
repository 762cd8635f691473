"""One pass under constraints, which need the host between the parts of a step."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import checked_draft
from pdecode.decoding.methods.blocks import BlockMethod, Proposal
from pdecode.decoding.state import State
from pdecode.decoding.tree import Pass, Tree, run_tree
from pdecode.grammar import Guide, drafts
from pdecode.grammar.review import BlockReview
from pdecode.models import sharding
from pdecode.text.programs import Fixed, Report

_ROUNDS = 4  # in which a block's rejected slots may pick again

Guides = Sequence[Guide | None]


def _everything(decoder: Decoder, *shape: int) -> np.ndarray:
    return np.full((*shape, -(-decoder.model.config.vocab // 32)), 2**32 - 1, np.uint32)


def first_masks(guides: Guides, rows: int, decoder: Decoder) -> np.ndarray | None:
    if not any(guides):
        return None
    allowed = _everything(decoder, rows)
    for row, guide in enumerate(guides):
        if guide:
            allowed[row] = guide.cursor.mask()
    return allowed


def step(fixed: Fixed, state: State, guides: Guides) -> tuple[State, Report]:
    rows = {row: guide for row, guide in enumerate(guides) if guide}
    return (_block_step if isinstance(fixed.decoder.method, BlockMethod) else _tree_step)(fixed, state, rows)


def _tree_step(fixed: Fixed, state: State, guides: dict[int, Guide]) -> tuple[State, Report]:
    tree = jax.tree.map(np.array, _propose(fixed.decoder.method, state.replace(cache=None)))
    blocks = np.zeros_like(tree.tokens) if tree.blocks is None else tree.blocks
    nodes = {row: [node for node in np.flatnonzero(blocks[row] == 0).tolist() if node] for row in guides}
    for row, guide in guides.items():
        anchors = set(tree.parents[row, blocks[row] > 0].tolist())
        drafts.prune(guide.cursor, tree.tokens[row], tree.parents[row], nodes[row], anchors)
    seen = _run_tree(fixed, state, tree)  # returns at once: the masks are computed while the device runs
    allowed = _everything(fixed.decoder, *tree.tokens.shape)
    for row, guide in guides.items():
        drafts.fill_masks(guide.cursor, tree.tokens[row], tree.parents[row], nodes[row], allowed[row])
    return _verify(fixed.without_layers(), state, seen, allowed)


@jax.jit
def _propose(method: Any, state: State) -> Tree:
    return sharding.replicate(checked_draft(method, state), sharding.mesh_of(state.rows.text))


@jax.jit
def _run_tree(fixed: Fixed, state: State, tree: Tree) -> Pass:
    return run_tree(fixed.decoder.model, fixed.decoder.head, fixed.attach(state), tree)


@functools.partial(jax.jit, donate_argnums=1)
def _verify(fixed: Fixed, state: State, seen: Pass, allowed: Array) -> tuple[State, Report]:
    method: Any = fixed.decoder.method
    return fixed.finish(method.settle(fixed.decoder.model, fixed.decoder.head, state, seen, allowed))


def _block_step(fixed: Fixed, state: State, guides: dict[int, Guide]) -> tuple[State, Report]:
    state, logits, seen = _predict(fixed, state)
    proposal, was_masked, room = jax.tree.map(np.array, seen)
    masked, reviews = was_masked & ~proposal.chosen, {}
    for row, guide in guides.items():
        reviews[row] = BlockReview(guide, proposal.tokens[row], was_masked[row], int(room[row]))
        surest = np.argsort(-proposal.confidence[row], kind="stable")
        reviews[row].consider(proposal.tokens[row], surest[proposal.chosen[row, surest]].tolist())

    allowed = None
    for _ in range(_ROUNDS):
        if not (retrying := {row: review for row, review in reviews.items() if review.retry}):
            break
        allowed = _everything(fixed.decoder, *masked.shape) if allowed is None else allowed
        for row, review in retrying.items():
            review.narrow(allowed[row])
        again = jax.device_get(_pick_again(fixed.without_layers(), state, logits, allowed))
        for row, review in retrying.items():
            proposal.logprobs[row, review.retry] = again.logprobs[row, review.retry]
            proposal.finite[row] &= again.finite[row]
            review.consider(again.tokens[row], review.retry)
    for row, review in reviews.items():
        proposal.tokens[row], masked[row] = review.tokens, review.masked
    return _reveal(fixed.without_layers(), state, proposal, masked)


@functools.partial(jax.jit, donate_argnums=1)
def _predict(fixed: Fixed, state: State) -> tuple[State, Array, tuple[Proposal, Array, Array]]:
    method: Any = fixed.decoder.method
    state, logits = method.predict(fixed.decoder.model, fixed.attach(state))
    seen = (method.propose(state, logits), state.scratch.masked, state.rows.limits - state.rows.produced)
    return fixed.finish(state)[0], logits, fixed.to_host(seen)


@jax.jit
def _pick_again(fixed: Fixed, state: State, logits: Array, allowed: Array) -> Proposal:
    method: Any = fixed.decoder.method
    return fixed.to_host(method.propose(state, logits, allowed))


@functools.partial(jax.jit, donate_argnums=1)
def _reveal(fixed: Fixed, state: State, proposal: Proposal, masked: Array) -> tuple[State, Report]:
    method: Any = fixed.decoder.method
    return fixed.finish(method.settle(fixed.decoder.model, state, proposal, masked))
