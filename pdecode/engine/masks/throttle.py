"""Keeps a request whose masks are slow to make from stalling the others of an engine."""

import time
from collections.abc import Mapping

from pdecode.engine.plans import Sequence
from pdecode.engine.request_state import RequestState
from pdecode.engine.step import Step

SLOW_SECONDS = 0.05  # of the host's work for one request in one step. Usual masks take a hundredth of that.
_REST_PER_SECOND = 4  # so that the slow ones together get a fifth of the time, while others want it


def rest_the_slow(step: Step, requests: Mapping[Sequence, RequestState]) -> None:
    """Withdraws the slow requests that have had their share. They also lose their drafts, but never a token."""
    now, constrained = time.monotonic(), {x: requests[x] for x in step.slots if requests[x].constrained}
    for request in constrained.values():
        request.is_slow |= request.host_seconds > SLOW_SECONDS
    slow = {sequence: request for sequence, request in constrained.items() if request.is_slow}
    others_wait = len(slow) < len(step.slots) or bool(step.plan.budget)
    for sequence, request in slow.items():
        request.rests_until = max(request.rests_until, now + _REST_PER_SECOND * len(slow) * request.host_seconds)
        if others_wait and now < request.rests_until:
            step.withdraw(sequence)
    for request in constrained.values():
        request.host_seconds = 0.0
