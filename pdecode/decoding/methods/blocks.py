"""The base of the methods that fill a block of masks in any order, over several passes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdecode.decoding.method import Method
from pdecode.decoding.methods import reveal
from pdecode.decoding.state import Rows, State, Status
from pdecode.head import Head
from pdecode.models import PagedModel
from pdecode.sampling.scores import no_scores


class Block(NamedTuple):
    """The slots that follow a row's text. Masks are tracked here, never by token id."""

    tokens: Array  # [B, k]
    masked: Array  # [B, k]
    scores: Array  # [B, k, 1 + 2n]
    commits: Array  # [B, k]
    age: Array  # [B] passes spent on it
    own: Any = ()  # what else the method keeps until the block is whole


class Proposal(NamedTuple):
    tokens: Array  # [B, k] a choice for every masked slot; the revealed slots' own tokens elsewhere
    scores: Array  # [B, k, 1 + 2n]
    chosen: Array  # [B, k] the slots that the rule would reveal
    masked: Array  # [B, k] the slots that stay masked
    confidence: Array  # [B, k]
    finite: Array  # [B]


class Reading(NamedTuple):
    tokens: Array  # [B, n], as are the rest
    scores: Array  # with a last axis
    finite: Array
    entropy: Array
    top: Array  # the probability of the likeliest token


class OpenBlock(NamedTuple):
    proposal: Proposal
    logits: Any  # [B, k, V] from which a constraint can ask for another proposal


class BlockMethod(Method):
    block_size: int

    @property
    def pass_width(self) -> int:
        return self.block_size

    def predict(self, model: PagedModel, state: State) -> tuple[State, Array]:
        """Runs one pass, and returns the state with its cache brought up to date, and the masked slots' logits [B, k,
        V].
        """
        raise TypeError(f"{type(self).__name__} must define predict.")

    def choose(self, entropy: Array, top: Array, block: Block) -> Array:
        """Returns [B, k], the slots to reveal."""
        raise TypeError(f"{type(self).__name__} must define choose.")

    def new_scratch(self, model: PagedModel, rows: Rows) -> Block:
        shape = (len(rows.text), self.block_size)
        zeros = jnp.zeros(shape, jnp.int32)
        return Block(zeros, jnp.ones(shape, bool), no_scores(shape, rows.sampler.room), zeros, zeros[:, 0])

    def longest_commit(self, state: State) -> int:
        return self.block_size

    def open_pass(self, model: PagedModel, state: State) -> tuple[State, OpenBlock]:
        state, logits = self.predict(model, state)
        return state, OpenBlock(self.propose(state, logits), logits)

    def propose(self, state: State, logits: Array, allowed: Array | None = None) -> Proposal:
        """Each slot draws with the noise of its own position. `allowed` [B, k, words] narrows the choice."""
        block, (tokens, scores, finite, entropy, top) = state.scratch, self.read(state, logits, allowed)
        tokens = jnp.where(block.masked, tokens, block.tokens)
        chosen = self.choose(entropy, top, block)
        return Proposal(tokens, scores, chosen, block.masked & ~chosen, top, (finite | ~block.masked).all(1))

    def read(self, state: State, logits: Array, allowed: Array | None, first: Array | int = 0) -> Reading:
        """Returns what the `logits` [B, n, V] say of so many slots from the `first`."""
        rows, (batch, size, vocab) = state.rows, logits.shape
        draw = rows.draw().ahead(jnp.broadcast_to(first + jnp.arange(size), (batch, size)), allowed)
        tokens, scores, finite = (x.reshape(batch, size, *x.shape[1:]) for x in draw.pick(logits.reshape(-1, vocab)))
        for banned in rows.banned.T:
            logits = jnp.where(jnp.arange(vocab) == banned[:, None, None], -jnp.inf, logits)
        return Reading(tokens, scores, finite, *reveal.certainty(logits))

    def close_pass(self, model: PagedModel, head: Head, state: State, draft: OpenBlock, allowed: Array | None) -> State:
        """A block is committed once it is whole, or whole up to the output's end. A constraint has had its say."""
        rows, block = self.revealed(state, draft.proposal)
        unbroken = jnp.cumsum(block.masked, 1) == 0
        known = unbroken.sum(1)
        ends = (unbroken & rows.is_stop(block.tokens)).any(1)
        whole = ends | (known >= jnp.minimum(self.block_size, rows.limits - rows.produced))
        rows = rows.commit(block.tokens, jnp.where(whole, known, 0), block.scores, block.commits)
        block = jax.tree.map(lambda new, old: jnp.where(whole, new.T, old.T).T, self.new_scratch(model, rows), block)
        return state.replace(rows=rows, scratch=block)

    def revealed(self, state: State, proposal: Proposal) -> tuple[Rows, Block]:
        """Returns the rows with the pass counted, and the block with the slots that it has revealed."""
        rows, block = state.rows.count_pass().fail(~proposal.finite, Status.NON_FINITE), state.scratch
        scores = jnp.where(block.masked[..., None], proposal.scores, block.scores)
        commits = jnp.where(block.masked, rows.passes[:, None], block.commits)
        return rows, Block(proposal.tokens, proposal.masked, scores, commits, block.age + 1, block.own)
