"""`pdecode.Engine`: a thread that drives the core, and takes requests from any other."""

import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from pdecode.checks import check_choice, check_integer, check_type, plain
from pdecode.decoding.method import Method
from pdecode.engine.adapters import Adapters
from pdecode.engine.core import Core, Order
from pdecode.engine.driver import Driver, Task
from pdecode.engine.metrics import Admissions
from pdecode.engine.requests import Request
from pdecode.engine.samples import listed_prompts, samples_of
from pdecode.errors import SettingError, prefixed
from pdecode.head import Head
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.loading.updates import trained_arrays
from pdecode.models.bank import check_can_have_banks
from pdecode.options import Options, with_trait
from pdecode.reuse import DraftMemory
from pdecode.text.conversation import with_its_tools
from pdecode.text.prompts import Prompt
from pdecode.text.query import Query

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
        max_loras: The adapters that can be in use at a time, by default up to 8. Requests for further ones wait.
        max_lora_rank: The highest rank of an adapter. If you give either, the room is reserved, and `add_adapter` never
            compiles. Otherwise the first adapter compiles, and so does a later one of a higher rank above 16.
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
        max_loras: int | None = None,
        max_lora_rank: int | None = None,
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
        trained = trained_arrays(lm.model)
        lm = lm.with_copies(lambda name, _: name in trained)
        shared = Options(method=method, head=head, memory=memory)
        adapters = Adapters(lm, batch_size, max_loras, max_lora_rank)
        self._core = Core(lm, shared, batch_size, cache_tokens, open_ended=True, adapters=adapters)
        self._admissions, driver = Admissions(self._core.batch_size, max_waiting), Driver(self._core)
        self._inbox, self._lock = driver.inbox, threading.Lock()
        self._lm, self._version, self._updating = lm, 0, threading.Lock()
        self._thread = threading.Thread(target=driver.run, name="pdecode", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, _stop, self._inbox, self._thread)  # also when Python exits

    @property
    def max_model_len(self) -> int:
        """The most tokens of a request, prompt and output together: the model's context, or what the cache holds."""
        return self._core.resources.longest_text

    @property
    def adapters(self) -> list[str]:
        """The names of the adapters that requests may ask for."""
        return self._core.adapters.names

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
        return self._submit([(prompt, Options.of(**with_its_tools([prompt], options)))], priority, cache_salt)[0]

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
            **options: As for `generate_batch`, so some may be lists with an entry for each prompt. So may `adapter`.

        Returns:
            The requests in order, with a prompt's samples next to each other.

        Raises:
            PdecodeError: As for `submit`. The message names the row.
        """
        prompts = listed_prompts(prompts, "submit_many takes a list of prompts. For one prompt, call submit.")
        _, samples = samples_of(self._lm, prompts, seeds, n, with_its_tools(prompts, options))
        return self._submit(samples, priority, cache_salt)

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
        self._wait_for(functools.partial(Driver.warm_up, context=check_integer("context", context, 2)))

    def update_weights(self, weights: Any) -> int:
        """Replaces weights and drops every cached prefix. It returns once it has copies, so you may donate yours.

        Running requests prefill their text again and go on with the new weights, as their `weight_versions` show.

        Args:
            weights: What `LanguageModel.with_weights` takes.

        Returns:
            The new version: 1 for the first update, then 2, and so on.

        Raises:
            PdecodeError: As for `with_weights`, or the engine's certified head was built for the old weights.
        """
        with self._updating:
            own, version = set(map(id, self._lm.model.arrays().values())), self._version + 1
            own -= set(map(id, weights.values())) if isinstance(weights, Mapping) else set()
            lm = self._lm.with_weights(weights).with_copies(lambda _, array: id(array) not in own)
            self._core.check_head(lm)
            if self._core.adapters.size:
                check_can_have_banks(lm.model)
            self._require(lambda driver: driver.core.change_weights(lm, version))
            self._lm, self._version = lm, version
        return version

    def add_adapter(self, name: str, adapter: Any) -> None:
        """Lets requests ask for a LoRA with `adapter=name`. Rows with different adapters share a batch.

        A name that is in use gets the new arrays. Requests that have started keep the old ones.

        Args:
            name: What requests call it.
            adapter: A PEFT folder, a model with a LoRA, or what its `arrays("lora")` returns. It is copied.

        Raises:
            CheckpointError: It does not fit the model, or changes more than the layers' linear modules.
            SettingError: Its rank is too high, or the model is a diffusion model or has a LoRA of its own.
        """
        self._core.adapters.add(self._lm, name, adapter)

    def remove_adapter(self, name: str) -> None:
        """Refuses further requests for an adapter. Those that have been submitted end with it.

        Raises:
            SettingError: There is none of that name.
        """
        self._core.adapters.remove(name)

    def pause(self, *, drain: bool = False) -> None:
        """Stops decoding until `resume`, and returns when the device is idle. Requests keep their text and their cache.

        Args:
            drain: First lets all requests end that have been submitted. So if you then update the weights, no result
                has tokens of two versions.
        """
        check_choice("drain", drain, (True, False))
        drained = Future[None]() if drain else None
        self._wait_for(functools.partial(Driver.pause, drained=drained))
        if drained:
            drained.result()

    def resume(self) -> None:
        """Ends a pause. The requests that were submitted during it start now."""
        self._wait_for(Driver.resume)

    def sleep(self) -> None:
        """Stops decoding and frees the KV cache for a trainer. The weights stay, and can be updated.

        Requests wait until `wake`. Those that were running then prefill their text again.
        """
        self._wait_for(Driver.sleep)

    def wake(self) -> None:
        """Allocates the cache again, which compiles nothing, and goes on unless the engine is paused too."""
        self._wait_for(Driver.wake)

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
        orders: list[Order] = []
        for prompt, options in samples:
            with prefixed(f"Row {len(orders)}:") if len(samples) > 1 else contextlib.nullcontext():
                self._check_shared(options)
                orders.append(self._core.accept(prompt, options))
        ticket: dict[str, Any] = {"priority": priority, "cache_salt": cache_salt}
        prompts = (order.tokens if isinstance(order, Query) else order.question.tokens for order in orders)
        requests = [Request(self._send, self._admissions.note, prompt, **ticket) for prompt in prompts]
        for request, (_, options) in zip(requests, samples):
            request.ticket.adapter = None if options.adapter is None else self._core.adapters.named(options.adapter)
        by_ticket = {request.ticket: order for request, order in zip(requests, orders)}
        self._require(functools.partial(Driver.start, orders=by_ticket), len(orders))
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

    def _wait_for(self, task: Task) -> None:
        """Has the engine's thread carry out a task, and raises what that raises."""
        done = Future[None]()

        def reporting(driver: Driver) -> None:
            try:
                task(driver)
            except Exception as error:
                done.set_exception(error)
                if not isinstance(error, SettingError):  # which is raised before anything has changed
                    raise
            else:
                done.set_result(None)

        self._require(reporting)
        done.result()


def _stop(inbox: "queue.SimpleQueue[Task | None]", thread: threading.Thread) -> None:
    inbox.put(None)
    if thread is not threading.current_thread():
        thread.join()
