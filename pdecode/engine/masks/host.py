"""The host's part in a pass under constraints or bans: it makes the masks, and may edit the draft."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pdecode.decoding.tree import Tree
from pdecode.engine.plans import Sequence
from pdecode.engine.request_state import RequestState
from pdecode.engine.runner import Runner
from pdecode.engine.step import Step
from pdecode.grammar import drafts
from pdecode.grammar.holes.review import BlockReview

_ROUNDS = 4  # in which a block's rejected slots may pick again


@dataclass(frozen=True)
class HostMasks:
    """Masks are made while the model runs, since only the verifier needs them.

    If it `edits`, the model waits for the host instead, which prunes the trees and adds forced text to them.
    """

    requests: Mapping[Sequence, RequestState]
    edits: bool

    def dispatch(self, runner: Runner, step: Step, catch_up: Callable[[], None]) -> None:
        draft, logits = runner.open_pass(step)
        if not isinstance(draft, Tree):
            return self.close_block(runner, step, draft, logits, catch_up)
        if slow := [step.slots[sequence] for sequence, request in self.requests.items() if request.is_slow]:
            draft = jax.tree.map(np.array, draft)
            draft.tokens[slow, 1:] = -1  # Each node would need a mask.
        seen = None if self.edits else runner.run_pass(step, draft)
        requests, tree = self._going_on(step, catch_up), jax.tree.map(np.array, draft)
        if self.requests and not step.slots:
            return
        if self.edits:
            tree = tree.widened(runner.forced_nodes(step.decoder, *tree.tokens.shape), np.pad)
        allowed = self._constrain_tree(runner, step, tree, requests)
        runner.close_pass(step, runner.run_pass(step, tree, allowed) if seen is None else seen, allowed)

    def warm_up(self, runner: Runner, step: Step) -> None:
        """Runs each of its programs on a step that has nothing to do."""
        self.dispatch(runner, step, lambda: None)
        draft, logits = runner.open_pass(step)
        if logits is not None:
            runner.propose_again(step, logits, runner.everything(*draft.tokens.shape))

    def close_block(self, runner: Runner, step: Step, proposal: Any, logits: Any, catch_up: Callable[[], None]) -> None:
        """Reviews a block's proposal, and commits what is left of it."""
        requests, proposal = self._going_on(step, catch_up), jax.tree.map(np.array, proposal)
        reviews: list[tuple[int, BlockReview, RequestState]] = []
        for sequence, request in requests.items():
            row, room = step.slots[sequence], sequence.end - len(sequence.tokens)
            if proposal.masked[row].any() and not proposal.chosen[row].any():  # a canvas that has not settled
                continue
            with request.failing_alone():
                if guide := request.guide:
                    review = BlockReview(guide, proposal.tokens[row], proposal.masked[row] | proposal.chosen[row], room)
                    surest = np.argsort(-proposal.confidence[row], kind="stable")
                    review.consider(proposal.tokens[row], surest[proposal.chosen[row, surest]].tolist())
                    reviews.append((row, review, request))
        _pick_again(runner, step, proposal, logits, reviews)
        for row, review, _ in reviews:
            proposal.tokens[row], proposal.masked[row] = review.tokens, review.masked
        runner.close_pass(step, proposal, None)

    def _going_on(self, step: Step, catch_up: Callable[[], None]) -> dict[Sequence, RequestState]:
        """Brings the requests up to date, and withdraws from the step those that have ended or reached their pause."""
        catch_up()
        for sequence, request in self.requests.items():
            if request.ended or len(sequence.tokens) >= step.batch.pauses[step.slots[sequence]]:
                step.withdraw(sequence)
        return {sequence: request for sequence, request in self.requests.items() if sequence in step.slots}

    def _constrain_tree(self, runner: Runner, step: Step, tree: Any, requests: Mapping[Sequence, Any]) -> np.ndarray:
        """Edits the host's copy of the trees, and returns the mask after each node."""
        slots = np.zeros(tree.tokens.shape, bool) if tree.blocks is None else tree.blocks > 0
        allowed = runner.everything(*tree.tokens.shape)
        for sequence, request in requests.items():
            row = step.slots[sequence]
            tokens, parents = tree.tokens[row], tree.parents[row]
            with request.failing_alone():
                if guide := request.guide:
                    room = (
                        runner.room(step, sequence) - len(sequence.tokens) if self.edits and not request.is_slow else 0
                    )
                    drafts.constrain_tree(guide.cursor, tokens, parents, slots[row], allowed[row], room)
                if request.bans:
                    request.bans.narrow(request.begun, tokens, parents, allowed[row])
            if request.error:
                step.withdraw(sequence)
        return allowed


def _pick_again(runner: Runner, step: Step, proposal: Any, logits: Any, reviews: list[Any]) -> None:
    """Lets the slots whose tokens were rejected pick again, among fewer."""
    allowed = None
    for _ in range(_ROUNDS):
        if not (retrying := [(row, review, own) for row, review, own in reviews if review.retry and not own.error]):
            break
        allowed = runner.everything(*proposal.masked.shape) if allowed is None else allowed
        for row, review, request in retrying:
            with request.failing_alone():
                review.narrow(allowed[row])
        again: Any = jax.device_get(runner.propose_again(step, logits, allowed))
        for row, review, request in retrying:
            with request.failing_alone():
                proposal.scores[row, review.retry] = again.scores[row, review.retry]
                proposal.finite[row] &= again.finite[row]
                review.consider(again.tokens[row], review.retry)
