"""`pdecode.Engine`: a thread that drives the core, and takes requests from any other."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Self

from pdecode.checks import check_integer
from pdecode.decoding.method import Method
from pdecode.engine.core import Core
from pdecode.engine.requests import Request
from pdecode.engine.reuse import DraftMemory
from pdecode.errors import DecodingError, PdecodeError, SettingError, failures_named
from pdecode.head import Head
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.models import Transformer
from pdecode.options import Options, with_trait
from pdecode.text.prompts import Prompt

Task = Callable[[Core], None]

_MOST_ROWS = 2**16  # an engine sets up all its rows at once


class Engine:
    """Decodes up to `batch_size` requests at a time, which join and leave as they please.

    `cache_tokens` is the size of the cache that they share. By default it grows as they need. Close the engine when
    you are done, or use it in a `with` block.
    """

    def __init__(
        self,
        lm: LanguageModel,
        batch_size: int = 8,
        *,
        cache_tokens: int | None = None,
        method: Method | None = None,
        head: Head | None = None,
        memory: DraftMemory | None = None,
    ) -> None:
        check_loaded(lm)
        check_integer("batch_size", batch_size, 1, _MOST_ROWS)
        if cache_tokens is not None:
            cache_tokens = check_integer("cache_tokens", cache_tokens, 1)
        if not lm.model.embedding.weight.is_fully_addressable:
            raise SettingError(
                "An Engine needs a model on one host: several would each see requests arrive at other times. "
                "Use generate_batch or run_batch."
            )
        self._core = Core(lm, Options(method=method, head=head, memory=memory), batch_size, cache_tokens, True)
        self._inbox, self._lock = queue.SimpleQueue[Task | None](), threading.Lock()
        self._lm, self._updating = lm, threading.Lock()
        self._thread = threading.Thread(target=_serve, args=(self._core, self._inbox), name="pdecode", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, _stop, self._inbox, self._thread)  # also when Python exits

    def submit(self, prompt: Prompt, **options: Any) -> Request:
        """Takes the prompt and options of `generate`, and returns at once. Bad input is refused here."""
        given = Options.of(**options)
        for name in with_trait("shared"):
            value, own = getattr(given, name), getattr(self._core.options, name)
            equal = isinstance(value, Method) and value in (own, self._core.method)
            if value is not None and value is not own and not equal:
                raise SettingError(f"All requests of an engine share its {name}. Give it as Engine(lm, {name}=...).")
        order, request = self._core.accept(prompt, given), Request(self._send)
        self._require(functools.partial(Core.start, order=order, ticket=request.ticket))
        return request

    def warm_up(self, context: int = 4096) -> None:
        """Compiles now all that requests of up to `context` tokens, prompt and output together, would need later."""
        context = check_integer("context", context, 2)
        done = Future[None]()

        def task(core: Core) -> None:
            try:
                core.warm_up(context)
            except Exception as error:
                done.set_exception(error)
                if not isinstance(error, SettingError):  # which is raised before anything has changed
                    raise
            else:
                done.set_result(None)

        self._require(task)
        done.result()

    def update_weights(self, weights: Mapping[str, Any] | Transformer) -> None:
        """Takes what `lm.with_weights` takes, drops every cached prefix, and returns at once.

        Requests that are running go on with the new weights, and say so in their notes.
        """
        with self._updating:
            lm = self._lm.with_weights(weights)
            self._core.check_head(lm)
            self._require(functools.partial(Core.change_weights, lm=lm))
            self._lm = lm

    def close(self) -> None:
        """Cancels the requests that have not ended, and frees the cache."""
        with self._lock:
            self._stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, task: Task) -> None:
        """Requests hold this method, which keeps an engine that was dropped alive until they have ended."""
        self._inbox.put(task)

    def _require(self, task: Task) -> None:
        with self._lock:
            if not self._stop.alive:
                raise SettingError("This engine is closed. Make a new one.")
            self._send(task)


def _serve(core: Core, inbox: "queue.SimpleQueue[Task | None]") -> None:
    """Between two turns, it carries out the tasks that have come. None is the last."""
    while all(_carry_out(core, inbox.get()) for _ in range(inbox.qsize() or not core.busy)):
        if core.busy:
            _carry_out(core, Core.turn)
    while core.busy:
        _carry_out(core, Core.cancel)
    core.fail(None)


def _carry_out(core: Core, task: Task | None) -> bool:
    if task is not None:
        try:
            with failures_named(DecodingError, "Decoding failed"):
                task(core)
        except PdecodeError as error:
            core.fail(error)
    return task is not None


def _stop(inbox: "queue.SimpleQueue[Task | None]", thread: threading.Thread) -> None:
    inbox.put(None)
    if thread is not threading.current_thread():
        thread.join()
