"""The host's part in a pass under constraints or bans: it edits the draft, and makes the masks that the step takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pdecode.decoding.tree import Tree
from pdecode.engine.plans import Sequence
from pdecode.engine.request_state import RequestState
from pdecode.engine.runner import Runner, StepOutput
from pdecode.grammar import drafts
from pdecode.grammar.holes.review import BlockReview

_ROUNDS = 4  # in which a block's rejected slots may pick again


def step(
    runner: Runner, sequences: Mapping[Sequence, RequestState], pauses: Mapping[Sequence, int], opened: Any = None
) -> dict[Sequence, StepOutput]:
    draft, logits = opened or runner.open_pass(sequences)
    if isinstance(draft, Tree):
        return runner.close_pass(sequences, draft, _edit_tree(runner, draft, sequences, pauses))
    _edit_block(runner, draft, logits, sequences)
    return runner.close_pass(sequences, draft, None)


def warm_up(runner: Runner) -> None:
    step(runner, {}, {})
    draft, logits = runner.open_pass(())
    if logits is not None:
        runner.propose_again(logits, runner.everything(*draft.tokens.shape))


def _edit_tree(
    runner: Runner, tree: Any, sequences: Mapping[Sequence, RequestState], pauses: Mapping[Sequence, int]
) -> np.ndarray:
    slots = np.zeros(tree.tokens.shape, bool) if tree.blocks is None else tree.blocks > 0
    allowed = runner.everything(*tree.tokens.shape)
    for sequence, request in sequences.items():
        row = sequence.row
        with request.failing_alone():
            if guide := request.guide:
                room = runner.room(pauses[sequence]) - len(sequence.tokens)
                drafts.constrain_tree(guide.cursor, tree.tokens[row], tree.parents[row], slots[row], allowed[row], room)
            if request.bans:
                request.bans.narrow(request.begun, tree.tokens[row], tree.parents[row], allowed[row])
        if request.error:
            tree.tokens[row, 1:] = -1  # its tree may be half edited, so it drafts nothing
    return allowed


def _edit_block(runner: Runner, proposal: Any, logits: Any, sequences: Mapping[Sequence, RequestState]) -> None:
    reviews: list[tuple[int, BlockReview, RequestState]] = []
    for sequence, request in sequences.items():
        row, room = sequence.row, sequence.end - len(sequence.tokens)
        if proposal.masked[row].any() and not proposal.chosen[row].any():  # a canvas that has not settled
            continue
        with request.failing_alone():
            if guide := request.guide:
                review = BlockReview(guide, proposal.tokens[row], proposal.masked[row] | proposal.chosen[row], room)
                surest = np.argsort(-proposal.confidence[row], kind="stable")
                review.consider(proposal.tokens[row], surest[proposal.chosen[row, surest]].tolist())
                reviews.append((row, review, request))

    allowed = None
    for _ in range(_ROUNDS):
        if not (retrying := [(row, review, own) for row, review, own in reviews if review.retry and not own.error]):
            break
        allowed = runner.everything(*proposal.masked.shape) if allowed is None else allowed
        for row, review, request in retrying:
            with request.failing_alone():
                review.narrow(allowed[row])
        again: Any = runner.propose_again(logits, allowed)
        for row, review, request in retrying:
            with request.failing_alone():
                proposal.scores[row, review.retry] = again.scores[row, review.retry]
                proposal.finite[row] &= again.finite[row]
                review.consider(again.tokens[row], review.retry)
    for row, review, _ in reviews:
        proposal.tokens[row], proposal.masked[row] = review.tokens, review.masked
