"""How many passes the device runs by itself in one step, during which it sees no new request and no Ctrl-C."""

from collections.abc import Iterable

from pdecode.engine.request_state import RequestState
from pdecode.engine.step import Step

_MOST_IN_A_CALL, _MOST_WITH_STOPS, _MOST_IN_AN_ENGINE = 256, 8, 16


class Pace:
    """An engine goes by the clock. A call does not, since its hosts must agree and its runs should repeat."""

    def __init__(self, open_ended: bool) -> None:
        self._open_ended = open_ended
        self._pass_seconds: dict[int, float] = {}  # by batch size

    def passes(self, step: Step, requests: Iterable[RequestState]) -> int:
        """Returns the passes for a step in which these requests decode."""
        if step.plan.budget:
            return 1
        if self._open_ended:
            seconds = step.decoder.model.device.step_seconds
            return min(max(int(seconds / self._pass_seconds.get(step.rows, seconds)), 1), _MOST_IN_AN_ENGINE)
        requests = list(requests)
        if any(request.streams() for request in requests):
            return 1
        # A row goes on past its stop string until the host has seen it. So it wastes about one pass of the batch.
        has_stops = any(request.query.options.stop for request in requests)
        return min(max(len(requests) // 2, 1), _MOST_WITH_STOPS) if has_stops else _MOST_IN_A_CALL

    def observe(self, step: Step) -> None:
        """Learns from a step that has been collected."""
        if step.passes_run and step.seconds and not step.plan.budget:
            self._pass_seconds[step.rows] = step.seconds / step.passes_run
