"""`pdecode.Engine`: a thread that drives the core, and takes requests from any other."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from pdecode.checks import check_integer, check_type, plain
from pdecode.decoding.method import Method
from pdecode.engine.core import Core
from pdecode.engine.metrics import Admissions
from pdecode.engine.requests import Request
from pdecode.engine.samples import listed_prompts, samples_of
from pdecode.errors import DecodingError, PdecodeError, SettingError, failures_named
from pdecode.head import Head
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.options import Options, with_trait
from pdecode.reuse import DraftMemory
from pdecode.text.prompts import Prompt
from pdecode.text.query import Query

Task = Callable[[Core], None]

_MOST_ROWS = 2**16  # an engine sets up all its rows at once


class Engine:
    """Serves requests that come and go, with continuous batching, chunked prefill and prefix caching.

    Close it when you are done, or use it in a `with` block.

    Args:
        lm: What `load` returns. It must lie on one host.
        batch_size: The requests that are decoded at a time, up to 65,536. Others wait, by priority and then in order
            of arrival.
        cache_tokens: The size of the KV cache that they share, rounded up to whole pages. The default is 1,024 for each
            row on a CPU and 4,096 on an accelerator, and at least the model's context; but it takes no more than half
            of the memory that the weights leave, or a quarter of a host's.
        max_waiting: The most requests that may wait beyond the `batch_size`. By default there is no limit.
        method: As in `Options`, for all requests. The automatic one follows the load: it drafts widely for a lone
            request, and not at all once arithmetic is the limit.
        head: Likewise.
        memory: Likewise.

    Raises:
        SettingError: An argument is out of range, the cache does not fit in memory, or the model spans several hosts.
    """

    def __init__(
        self,
        lm: LanguageModel,
        batch_size: int = 8,
        *,
        cache_tokens: int | None = None,
        max_waiting: int | None = None,
        method: Method | None = None,
        head: Head | None = None,
        memory: DraftMemory | None = None,
    ) -> None:
        check_loaded(lm)
        check_integer("batch_size", batch_size, 1, _MOST_ROWS)
        if cache_tokens is not None:
            cache_tokens = check_integer("cache_tokens", cache_tokens, 1)
        if max_waiting is not None:
            max_waiting = check_integer("max_waiting", max_waiting, 0)
        if not lm.model.anchor.is_fully_addressable:
            raise SettingError(
                "An Engine needs a model on one host: several would each see requests arrive at other times. "
                "Use generate_batch or run_batch."
            )
        self._core = Core(lm, Options(method=method, head=head, memory=memory), batch_size, cache_tokens, True)
        self._admissions = Admissions(self._core.batch_size, max_waiting)
        self._inbox, self._lock = queue.SimpleQueue[Task | None](), threading.Lock()
        self._lm, self._updating = lm, threading.Lock()
        self._thread = threading.Thread(target=_serve, args=(self._core, self._inbox), name="pdecode", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, _stop, self._inbox, self._thread)  # also when Python exits

    @property
    def max_model_len(self) -> int:
        """The most tokens of a request, prompt and output together: the model's context, or what the cache holds."""
        return self._core.resources.longest_text

    def submit(self, prompt: Prompt, *, priority: int = 0, cache_salt: str | None = None, **options: Any) -> Request:
        """Starts a request, from any thread, and returns at once.

        Args:
            prompt: What `generate` takes.
            priority: A lower number gets a row sooner, and is preempted later. It takes no row from a running request.
            cache_salt: Requests share cached prefixes only if their salts are equal, and one with a salt teaches
                recycling's shared tables nothing. Give each tenant a secret one, so that times reveal no other's text.
            **options: The fields of `Options`, but for those that the engine has for all its requests.

        Raises:
            QueueFullError: As many requests are waiting as `max_waiting` allows.
            PdecodeError: The input is bad, the request could not fit even alone, or the engine is closed.
        """
        return self._submit([(prompt, Options.of(**options))], priority, cache_salt)[0]

    def submit_many(
        self,
        prompts: Sequence[Prompt],
        *,
        seeds: Sequence[int] | None = None,
        n: int = 1,
        priority: int = 0,
        cache_salt: str | None = None,
        **options: Any,
    ) -> list[Request]:
        """Starts requests together, with the seeds that `generate_batch` would give them. If one is refused, all are.

        Args:
            prompts: A list of what `generate` takes.
            seeds: As for `generate_batch`.
            n: The samples of each prompt, which is prefilled once for all.
            priority: As for `submit`.
            cache_salt: Likewise.
            **options: As for `generate_batch`, so some may be lists with an entry for each prompt.

        Returns:
            The requests in order, with a prompt's samples next to each other.

        Raises:
            PdecodeError: As for `submit`. The message names the row.
        """
        prompts = listed_prompts(prompts, "submit_many takes a list of prompts. For one prompt, call submit.")
        return self._submit(samples_of(self._lm, prompts, seeds, n, options)[1], priority, cache_salt)

    def metrics(self) -> dict[str, int | float]:
        """Returns the engine's figures at once, from any thread. All but the first four are totals since its start.

        | Key | Meaning |
        |---|---|
        | `running`, `waiting` | The requests that have a row, and the others that have not ended. |
        | `cache_usage` | The share of the KV cache that running requests hold, from 0 to 1. |
        | `cache_tokens` | The size of that cache. |
        | `finished`, `cancelled`, `failed`, `refused` | The requests by how they ended. The last met a full queue. |
        | `tokens` | The new tokens. |
        | `prompt_tokens`, `cached_tokens` | Those of the ended requests' prompts, and how many were not computed. |
        | `steps`, `passes` | The steps that were dispatched, and the model's passes in them. |
        | `preemptions` | How often a request gave up its pages for another. |
        | `waited_seconds` | The time for which the host had nothing to do but wait for the device. |
        """
        core, scheduler, requests = self._core, self._core.scheduler, self._admissions.open
        running = min(len(scheduler.running), requests) if scheduler else 0
        return {
            "running": running,
            "waiting": requests - running,
            "cache_usage": scheduler.usage() if scheduler else 0.0,
            "cache_tokens": core.resources.cache_tokens,
            **self._admissions.outcomes,
            **vars(core.counters),
        }

    def warm_up(self, context: int = 4096) -> None:
        """Makes room for a full batch, as far as `cache_tokens` and the memory allow, and compiles now.

        After it, these still compile: more than eight `stop_tokens`; more than 1,024 ids that are biased or banned;
        log-probabilities of an ending that closes in time; and under masked diffusion, a longer text.

        Args:
            context: The tokens of each request, prompt and output together. If the cache must grow for that, it is
                emptied, and running requests prefill their text again.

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

    def _submit(
        self, samples: Sequence[tuple[Prompt, Options]], priority: int, cache_salt: str | None
    ) -> list[Request]:
        priority = check_integer("priority", plain(priority), -(2**63), 2**63)
        check_type("cache_salt", cache_salt, str, "'tenant'")
        self._admissions.check(len(samples))  # before any work is spent on them
        orders = []
        for prompt, options in samples:
            try:
                self._check_shared(options)
                orders.append(self._core.accept(prompt, options))
            except PdecodeError as error:
                if len(samples) == 1:
                    raise
                raise type(error)(f"Row {len(orders)}: {error}") from None
        ticket: dict[str, Any] = {"priority": priority, "cache_salt": cache_salt}
        prompts = (order.tokens if isinstance(order, Query) else order.question.tokens for order in orders)
        requests = [Request(self._send, self._admissions.note, prompt, **ticket) for prompt in prompts]
        tickets = [request.ticket for request in requests]

        def start(core: Core) -> None:
            for order, ticket in zip(orders, tickets):
                core.start(order, ticket)

        self._require(start, len(orders))
        return requests

    def _check_shared(self, given: Options) -> None:
        for name in with_trait("shared"):
            value, own = getattr(given, name), getattr(self._core.options, name)
            equal = isinstance(value, Method) and value in (own, self._core.method)
            if value is not None and value is not own and not equal:
                raise SettingError(f"All requests of an engine share its {name}. Give it as Engine(lm, {name}=...).")

    def _send(self, task: Task) -> None:
        """Requests hold this method, which keeps an engine that was dropped alive until they have ended."""
        self._inbox.put(task)

    def _require(self, task: Task, requests: int = 0) -> None:
        with self._lock:
            if not self._stop.alive:
                raise SettingError("This engine is closed. Make a new one.")
            self._admissions.admit(requests)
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
