"""What `Engine.submit` returns: a request that threads and coroutines can wait for, follow or cancel."""

import asyncio
import functools
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Self

from pdecode.engine.core import Core, Ticket
from pdecode.text.results import Event, Piece, Result


def _promise() -> Future[Any]:
    """Returns a future that a cancelled coroutine cannot take down with it."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()
    return future


class _Log:
    """The engine's thread writes it, and any number of others read it."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.outcome, self.changed = _promise(), _promise()

    def add(self, event: Event) -> None:
        if isinstance(event, Piece):
            self.pieces.append(event)
        elif isinstance(event, Result):
            self.outcome.set_result(event)
        else:
            self.outcome.set_exception(event)
        changed, self.changed = self.changed, _promise()
        changed.set_result(None)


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
        """Returns the next piece, what to wait for, or None at the end.

        It reads the log in the reverse of writing order.
        """
        changed, ended = self._log.changed, self._log.outcome.done()
        if self._closed:
            return None
        if self._read < len(self._log.pieces):
            self._read += 1
            return self._log.pieces[self._read - 1]
        self._closed = ended
        return Piece(result=self._log.outcome.result()) if ended else changed


class Request:
    """What `Engine.submit` returns. A coroutine may `await` it for its result, or follow it with `async for`.

    Cancelling that coroutine cancels the request. If you leave a stream, reach a timeout or press Ctrl-C, you only stop
    waiting, and the request goes on.
    """

    def __init__(self, send: Callable[[Callable[[Core], None]], None]) -> None:
        self._send, self._log = send, _Log()
        self.ticket = Ticket(self._log.add)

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
            self._send(functools.partial(Core.cancel, ticket=self.ticket))

    def __await__(self) -> Generator[Any, None, Result]:
        try:
            return (yield from asyncio.wrap_future(self._log.outcome).__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise

    def __aiter__(self) -> Stream:
        return self.stream()
