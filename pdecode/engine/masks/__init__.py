"""Structured outputs in a step. Tables on the device and masks from the host stand behind one interface."""

from collections.abc import Callable, Mapping
from typing import Protocol

from pdecode.engine.masks.device import DeviceTables, TableBuilder
from pdecode.engine.masks.host import HostMasks
from pdecode.engine.masks.throttle import rest_the_slow
from pdecode.engine.plans import Sequence
from pdecode.engine.request_state import RequestState
from pdecode.engine.runner import Runner
from pdecode.engine.step import Step


class Masks(Protocol):
    """Keeps the rows that decode in a step within their constraints and bans."""

    def dispatch(self, runner: Runner, step: Step, catch_up: Callable[[], None]) -> None:
        """Dispatches the rest of the step.

        `catch_up` waits for all that has been dispatched so far, and gives the requests its tokens. The later it is
        called, the more the device has to do meanwhile.
        """


class StructuredOutputs:
    """Chooses each step's masks: tables where the rows have them, and otherwise the host's."""

    def __init__(self, open_ended: bool) -> None:
        self._open_ended, self._builder = open_ended, TableBuilder(in_background=open_ended)

    def masks_for(self, runner: Runner, step: Step, requests: Mapping[Sequence, RequestState]) -> Masks | None:
        """Returns None if no row that decodes in the step has a constraint or a banned string."""
        if self._open_ended:
            rest_the_slow(step, requests)
        constrained = {sequence: requests[sequence] for sequence in step.slots if requests[sequence].constrained}
        if not constrained:
            return None
        tables = None if runner.is_mixed(step.plan) else DeviceTables.of(runner, constrained, self._builder)
        return tables or self._on_the_host(runner, step, constrained)

    def warm_up(self, runner: Runner, step: Step) -> None:
        """Compiles the programs of both kinds, on a step that has nothing to do."""
        self._on_the_host(runner, step, {}).warm_up(runner, step)
        if not runner.is_mixed(step.plan) and (tables := DeviceTables.of(runner, {}, self._builder)):
            tables.dispatch(runner, step, lambda: None)

    def _on_the_host(self, runner: Runner, step: Step, constrained: Mapping[Sequence, RequestState]) -> HostMasks:
        """The model waits for the host's edits only where no other request would wait with it."""
        alone = step.rows == 1 if self._open_ended else len(constrained) == len(step.slots)
        return HostMasks(constrained, edits=alone and not runner.is_mixed(step.plan))
