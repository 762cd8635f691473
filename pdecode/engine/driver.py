"""An engine's thread. Between two steps it carries out what other threads have asked for, and it can stand still."""

import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import jax

from pdecode.engine.core import Core, Order
from pdecode.engine.tickets import Ticket
from pdecode.errors import DecodingError, PdecodeError, SettingError, failures_named

Task = Callable[["Driver"], None]


class Driver:
    """Other threads touch only its `inbox`, whose last task is None."""

    def __init__(self, core: Core) -> None:
        self.core, self.inbox = core, queue.SimpleQueue[Task | None]()
        self._is_paused = self._is_asleep = False
        self._held: dict[Ticket, Order] = {}  # They came during a pause.
        self._draining: list[Future[None]] = []  # Each waits for the requests from before the pause to end.

    def run(self) -> None:
        while all(self._carry_out(self.inbox.get()) for _ in range(self.inbox.qsize() or not self._steps)):
            if self._steps:
                self._carry_out(lambda driver: driver.core.step())
            if not self.core.busy:
                self._stop_draining()
        self._carry_out(Driver.resume)
        while self.core.busy:
            self._carry_out(lambda driver: driver.core.cancel())
        self.core.fail(None)

    def start(self, orders: Mapping[Ticket, Order]) -> None:
        if self._is_paused:
            return self._held.update(orders)
        for ticket, order in orders.items():
            self.core.start(order, ticket)

    def cancel(self, ticket: Ticket) -> None:
        if ticket in self._held:
            self.core.start(self._held.pop(ticket), ticket)
        self.core.cancel(ticket)

    def pause(self, drained: Future[None] | None) -> None:
        if drained is not None and self.core.busy:
            self._check_awake("pause(drain=True)")
        self._is_paused = True
        self._draining += [] if drained is None else [drained]
        self.core.settle()

    def resume(self) -> None:
        held, self._held, self._is_paused = self._held, {}, False
        self._stop_draining()
        self.start(held)

    def sleep(self) -> None:
        self._is_asleep = True
        self.core.sleep()

    def wake(self) -> None:
        self.core.resources.wake()
        self._is_asleep = False

    def warm_up(self, context: int) -> None:
        self._check_awake("warm_up")
        self.core.warm_up(context)

    @property
    def _steps(self) -> bool:
        return self.core.busy and not self._is_asleep and (not self._is_paused or bool(self._draining))

    def _check_awake(self, what: str) -> None:
        if self._is_asleep:
            raise SettingError(f"The engine is asleep. Call wake() before {what}.")

    def _stop_draining(self) -> None:
        while self._draining:
            self._draining.pop().set_result(None)

    def _carry_out(self, task: Task | None) -> bool:
        if task is not None:
            try:
                with failures_named(DecodingError, "Decoding failed"):
                    task(self)
            except PdecodeError as error:
                self.core.fail(DecodingError(_DONATED) if self._lacks_weights() else error)
        return task is not None

    def _lacks_weights(self) -> bool:
        return any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(self.core.lm.model))


_DONATED = (
    "Weights that the engine was made with have been donated or deleted. "
    "Give their arrays to update_weights first, which copies them."
)
