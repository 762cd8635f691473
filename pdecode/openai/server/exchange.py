"""One request's life on its connection: reading it, following the engine, and sending the answer."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
from typing import Any

import anyio
import pydantic_core
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from pdecode.engine.requests import Request
from pdecode.errors import QueueFullError
from pdecode.openai.answer import Answer, Json
from pdecode.openai.constraints import has_a_constraint
from pdecode.openai.errors import Failure, StatusError
from pdecode.openai.server.metrics import Metrics
from pdecode.openai.server.service import Service
from pdecode.text.results import Piece, Result

UPLOAD_SECONDS = 60.0
_SLICE = 2**16  # bytes that are handed to the connection at a time, so that a slow reader holds up its sender
_THREADS = 4  # for each kind of preparation
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}
_LOG = logging.getLogger("pdecode.server")


def failure_of(error: Exception) -> Failure:
    """Logs where the server's own faults arose. Their messages are left out, since they may quote a prompt."""
    if (failure := Failure.of(error)).status == 500:
        cause = error.__cause__ or error
        _LOG.error(
            "A request failed with %s.\n%s", type(cause).__name__, "".join(traceback.format_tb(cause.__traceback__))
        )
    return failure


def refusal(error: Exception) -> Response:
    failure = failure_of(error)
    return JSONResponse(failure.body(), failure.status, _HEADERS_BY_STATUS.get(failure.status))


class Reception:
    """Counts the open requests, and lends them threads. Constraints have their own, since one may take long."""

    def __init__(self, service: Service, metrics: Metrics) -> None:
        self.service, self.metrics, self.open = service, metrics, 0
        self.plain, self.constrained = anyio.CapacityLimiter(_THREADS), anyio.CapacityLimiter(_THREADS)

    def admit(self) -> None:
        self.service.check_ready()
        if self.open >= self.service.capacity:
            raise QueueFullError(f"The server has {self.open} open requests, which is its limit. Try again later.")
        self.open += 1


class Exchange(Response):
    """A response that does all the work of its request, so that however it ends, the engine's part is cancelled."""

    def __init__(self, reception: Reception, url: str, caller: int) -> None:
        super().__init__()
        self._reception, self._url, self._caller = reception, url, caller
        self._requests: Sequence[Request] = ()
        self._arrival = time.perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            self._reception.admit()
        except (StatusError, QueueFullError) as error:
            return await refusal(error)(scope, receive, send)
        try:
            text = await self._upload(HttpRequest(scope, receive))
            await _until_the_client_leaves(self._answer(text), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await refusal(error)(scope, receive, send)
        finally:
            self._reception.open -= 1
            for request in self._requests:
                request.cancel()

    async def _upload(self, http: HttpRequest) -> bytes:
        most, text = self._reception.service.max_body_bytes, bytearray()
        too_large = StatusError(413, "body_too_large", f"The body has more than {most:,} bytes, which is the limit.")
        if int(http.headers.get("content-length", 0)) > most:
            raise too_large
        with anyio.move_on_after(UPLOAD_SECONDS):
            async for part in http.stream():
                text += part
                if len(text) > most:
                    raise too_large
            return bytes(text)
        raise StatusError(408, "upload_timeout", f"The body did not arrive within {UPLOAD_SECONDS:g} seconds.")

    async def _answer(self, text: bytes) -> None:
        reception, service = self._reception, self._reception.service
        body = await anyio.to_thread.run_sync(service.read, self._url, text, limiter=reception.plain)
        is_slow = has_a_constraint(body) or getattr(body, "tools", None) or body.bad_words
        threads = reception.constrained if is_slow else reception.plain
        answer, self._requests = await anyio.to_thread.run_sync(service.start, body, self._caller, limiter=threads)
        await (self._stream(answer) if body.stream else self._whole(answer))
        reception.metrics.latency.observe(time.perf_counter() - self._arrival)

    async def _whole(self, answer: Answer) -> None:
        results = [_uncancelled(await request) for request in self._requests]
        text = await anyio.to_thread.run_sync(lambda: pydantic_core.to_json(answer.whole(results)))
        await self._begin({"content-type": "application/json", "content-length": str(len(text))})
        await self._write(text, is_last=True)

    async def _stream(self, answer: Answer) -> None:
        await self._begin(_STREAM_HEADERS)
        await self._write(_as_events(answer, answer.opening()))
        try:
            async with contextlib.aclosing(_pieces(self._requests)) as pieces:
                is_first = True
                async for index, piece in pieces:
                    if piece.result is not None:
                        _uncancelled(piece.result)
                    if is_first:
                        self._reception.metrics.first_token.observe(time.perf_counter() - self._arrival)
                    await self._write(_as_events(answer, answer.events(index, piece)))
                    is_first = False
            ending = _as_events(answer, answer.closing([request.result() for request in self._requests]))
        except Exception as error:
            ending = _as_events(answer, [answer.failing(failure_of(error))])
        last = f"data: {answer.end_of_stream}\n\n".encode() if answer.end_of_stream else b""
        await self._write(ending + last, is_last=True)

    async def _begin(self, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def _write(self, text: bytes, is_last: bool = False) -> None:
        for start in range(0, len(text), _SLICE):
            more = not is_last or start + _SLICE < len(text)
            await self._send({"type": "http.response.body", "body": text[start : start + _SLICE], "more_body": more})


async def _until_the_client_leaves(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Once the body has been read, the only message left to receive is that the exchange is over."""

    async def watch() -> None:
        await receive()
        scope.cancel()

    with anyio.CancelScope() as scope:
        watcher = asyncio.create_task(watch())
        try:
            await work
        finally:
            watcher.cancel()


async def _pieces(requests: Sequence[Request]) -> AsyncGenerator[tuple[int, Piece], None]:
    """Yields the pieces of all outputs as they come, each with its output's index."""
    streams = [request.stream() for request in requests]
    if len(streams) == 1:
        async for piece in streams[0]:
            yield 0, piece
        return
    awaited = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
    try:
        while awaited:
            for task in (await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED))[0]:
                index, piece = awaited.pop(task), task.result()
                if piece.result is None:
                    awaited[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, piece
    finally:
        for task in awaited:
            task.cancel()


def _uncancelled(result: Result) -> Result:
    if result.finish_reason == "cancelled":
        raise StatusError(503, "shutting_down", "The server was shut down before the answer was whole.")
    return result


def _as_events(answer: Answer, events: Iterable[Json]) -> bytes:
    """Returns server-sent events."""
    return b"".join(
        b"%sdata: %s\n\n"
        % (f"event: {x['type']}\n".encode() if answer.has_named_events else b"", pydantic_core.to_json(x))
        for x in events
    )
