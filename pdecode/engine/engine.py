"""`pdecode.Engine`: a thread that drives the core, and takes requests from any other."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from pdecode.checks import check_integer
from pdecode.decoding.method import Method
from pdecode.engine.core import Core
from pdecode.engine.requests import Request
from pdecode.errors import DecodingError, PdecodeError, SettingError, failures_named
from pdecode.head import Head
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.options import Options, with_trait
from pdecode.reuse import DraftMemory
from pdecode.text.prompts import Prompt

Task = Callable[[Core], None]

_MOST_ROWS = 2**16  # an engine sets up all its rows at once


class Engine:
    """Serves requests that come and go, with continuous batching, chunked prefill and prefix caching.

    Close it when you are done, or use it in a `with` block.

    Args:
        lm: What `load` returns. It must lie on one host.
        batch_size: The requests that are decoded at a time, up to 65,536. Others wait, in order of arrival.
        cache_tokens: The size of the KV cache that they share, rounded up to whole pages. By default it grows as
            needed.
        method: As in `Options`, for all requests. The automatic one is chosen for a full batch.
        head: Likewise.
        memory: Likewise.

    Raises:
        SettingError: An argument is out of range, or the model spans several hosts.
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
        if not lm.model.anchor.is_fully_addressable:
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
        """Starts a request, from any thread, and returns at once.

        Args:
            prompt: What `generate` takes.
            **options: The fields of `Options`, but for those that the engine has for all its requests.

        Raises:
            PdecodeError: The input is bad, the request could not fit even alone, or the engine is closed.
        """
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
        """Makes room for a full batch, as far as `cache_tokens` and the memory allow, and compiles now.

        After it, these still compile: a longer text; eight or more `stop_tokens`; more than 1,024 ids that are biased
        or banned; a `PromptCache` from an engine of another size; and log-probabilities of an ending that closes in
        time.

        Args:
            context: The tokens of each request, prompt and output together.

        Raises:
            SettingError: Not even one such request fits.
        """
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

    def update_weights(self, weights: Any) -> None:
        """Replaces weights, drops every cached prefix, and returns at once.

        Running requests prefill their text again, go on with the new weights, and say so in their notes.

        Args:
            weights: What `LanguageModel.with_weights` takes.

        Raises:
            PdecodeError: As for `with_weights`, or the engine's certified head was built for the old weights.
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
    """Runs the engine's thread.

    Between two steps it carries out the tasks that have come, of which None is the last.
    """
    while all(_carry_out(core, inbox.get()) for _ in range(inbox.qsize() or not core.busy)):
        if core.busy:
            _carry_out(core, Core.step)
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
