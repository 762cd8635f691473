"""What `Engine.submit` returns: a request that threads and coroutines can wait for, follow or cancel."""

import asyncio
import functools
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Self

from pdecode.engine.driver import Driver, Task
from pdecode.engine.tickets import Ticket
from pdecode.errors import PdecodeError
from pdecode.text.results import Event, Listener, Piece, Result


def _promise() -> Future[Any]:
    """Returns a future that a cancelled coroutine cannot take down with it."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()
    return future


class _Log:
    """The engine's thread writes it, and any number of others read it."""

    def __init__(self, on_event: Listener) -> None:
        self.pieces: list[Piece] = []
        self.outcome, self._on_event, self._lock = _promise(), on_event, threading.Lock()
        self._changed: Future[None] | None = None  # It is made only when somebody waits.

    def add(self, event: Event) -> None:
        self._on_event(event)
        if isinstance(event, Piece):
            self.pieces.append(event)
        elif isinstance(event, Result):
            self.outcome.set_result(event)
        else:
            self.outcome.set_exception(event)
        with self._lock:
            changed, self._changed = self._changed, None
        if changed is not None:
            changed.set_result(None)

    def after(self, count: int) -> Piece | Future[None]:
        """Returns the piece that follows so many, or what to wait for. The last one carries the result."""
        with self._lock:
            ended = self.outcome.done()  # which is written after the pieces, and so is read before them
            if count < len(self.pieces):
                return self.pieces[count]
            if not ended:
                self._changed = self._changed or _promise()
                return self._changed
        return Piece(result=self.outcome.result())


class Stream:
    """A request's pieces from the first on, for `for` or `async for`. Leaving it does not cancel the request."""

    def __init__(self, log: _Log) -> None:
        self._log, self._read, self._closed = log, 0, False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        while isinstance(step := self._step(), Future):
            step.result()
        if step is None:
            raise StopIteration
        return step

    async def __anext__(self) -> Piece:
        while isinstance(step := self._step(), Future):
            await asyncio.wrap_future(step)
        if step is None:
            raise StopAsyncIteration
        return step

    def close(self) -> None:
        self._closed = True

    def _step(self) -> Piece | Future[None] | None:
        """Returns the next piece, what to wait for, or None at the end."""
        if self._closed:
            return None
        try:
            step = self._log.after(self._read)
        except PdecodeError:
            self.close()
            raise
        if isinstance(step, Piece):
            self._read += 1
            self._closed |= step.result is not None
        return step


class Request:
    """What `Engine.submit` returns. A coroutine may `await` it for its result, or follow it with `async for`.

    Cancelling that coroutine cancels the request. If you leave a stream, reach a timeout or press Ctrl-C, you only stop
    waiting, and the request goes on.

    Attributes:
        prompt_ids: The ids of its prompt, as the model reads it.
    """

    def __init__(self, send: Callable[[Task], None], on_event: Listener, prompt_ids: list[int], **ticket: Any) -> None:
        self.prompt_ids, self._send, self._log = prompt_ids, send, _Log(on_event)
        self.ticket = Ticket(self._log.add, **ticket)

    @property
    def done(self) -> bool:
        """Whether it has ended."""
        return self._log.outcome.done()

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the request to end, and returns its result.

        Args:
            timeout: The most seconds to wait.

        Raises:
            TimeoutError: It has not ended by then.
            PdecodeError: The request failed.
        """
        return self._log.outcome.result(timeout)

    def stream(self) -> Stream:
        """Returns its pieces, from the first on. The last one carries the result."""
        self.ticket.streams = True
        return Stream(self._log)

    def cancel(self) -> None:
        """Ends it within a few passes, with the text so far and the `finish_reason` "cancelled"."""
        if not self.done:
            self._send(functools.partial(Driver.cancel, ticket=self.ticket))

    def __await__(self) -> Generator[Any, None, Result]:
        try:
            return (yield from asyncio.wrap_future(self._log.outcome).__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise

    def __aiter__(self) -> Stream:
        return self.stream()
