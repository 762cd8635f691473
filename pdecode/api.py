"""`generate`, `generate_batch`, `stream` and `encode`."""

import functools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdecode.checks import check_choice, check_integer
from pdecode.engine.core import Core
from pdecode.engine.samples import listed_prompts, samples_of, shared_options
from pdecode.engine.tickets import Ticket
from pdecode.errors import PdecodeError, PromptError, prefixed
from pdecode.loading.language_model import LanguageModel, Lineage, check_loaded
from pdecode.options import Options, with_trait
from pdecode.reuse import PromptCache
from pdecode.text.conversation import Conversation, with_its_tools
from pdecode.text.prompts import Prompt, encode_prompt
from pdecode.text.results import Event, Piece, Result

DEFAULT_BATCH_SIZE = 16
_CONVERSATIONS = weakref.WeakValueDictionary[Lineage, PromptCache]()  # Each lives as long as one that has used it.

Job = tuple[Any, Prompt, Options]  # a tag that comes back with each event, a prompt, and its own options


def generate(lm: LanguageModel, prompt: Prompt, **options: Any) -> Result:
    """Answers one prompt.

    Args:
        lm: What `load` returns.
        prompt: A string, a list of chat messages, a list of token ids, or a `Conversation`.
        **options: The fields of `Options`.

    Returns:
        The text, its tokens and how it ended.

    Raises:
        PromptError: The prompt is empty, malformed, or leaves no room in the model's context.
        SettingError: An option is unknown or out of range, or the request cannot fit in memory.
        ConstraintError: The constraint cannot be met.
        DecodingError: The logits were not finite, or the device failed.
    """
    shared = shared_options(lm, _for_conversations(lm, [prompt], options))
    return results_of(answer(Core(lm, shared, 1), [(0, prompt, shared)]), [0])[0]


def stream(lm: LanguageModel, prompt: Prompt, **options: Any) -> Iterator[Piece]:
    """Answers one prompt, a piece at a time.

    Args:
        lm: What `load` returns.
        prompt: A string, a list of chat messages, a list of token ids, or a `Conversation`.
        **options: The fields of `Options`.

    Returns:
        Pieces whose `text` joins to the result's. The last one carries the result.

    Raises:
        PdecodeError: As for `generate`. Bad input is refused at the call, before the first piece is asked for.
    """
    shared = shared_options(lm, _for_conversations(lm, [prompt], options))
    events = answer(Core(lm, shared, 1), [(0, prompt, shared)], streams=True)

    def pieces() -> Iterator[Piece]:
        for _, event in events:
            if isinstance(event, PdecodeError):
                raise event
            yield Piece(result=event) if isinstance(event, Result) else event

    return pieces()


def generate_batch(
    lm: LanguageModel,
    prompts: Sequence[Prompt],
    *,
    seeds: Sequence[int] | None = None,
    n: int = 1,
    batch_size: int = DEFAULT_BATCH_SIZE,
    **options: Any,
) -> list[Result]:
    """Answers many prompts, with continuous batching. What they have in common is prefilled and stored once.

    Args:
        lm: What `load` returns.
        prompts: A list of what `generate` takes.
        seeds: A seed for each prompt, or for each result. By default row 0 has `seed`, and the others derive theirs.
        n: The samples of each prompt. One call may ask for up to 1,000,000 results.
        batch_size: The most rows that are decoded at a time.
        **options: The fields of `Options`. `sampling`, `max_new_tokens`, `min_new_tokens`, `top_logprobs`, `constraint`
            and `infill` may be lists with an entry for each prompt.

    Returns:
        The results in order, with a prompt's samples next to each other.

    Raises:
        PdecodeError: As for `generate`. The message names the row.
    """
    advice = "generate_batch takes a list of prompts. For one prompt, call generate or wrap it in a list."
    prompts = listed_prompts(prompts, advice)
    shared, samples = samples_of(lm, prompts, seeds, n, _for_conversations(lm, prompts, options, batch_size))
    jobs = [(row, *sample) for row, sample in enumerate(samples)]
    return results_of(answer(Core(lm, shared, batch_size), jobs), range(len(jobs)))


def encode(
    lm: LanguageModel, prompts: Sequence[Prompt], *, width: int | None = None, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Turns prompts into the arrays that `decode` takes, just as `generate` would read them.

    Args:
        lm: What `load` returns.
        prompts: A list of what `generate` takes. A `Conversation` gives its `tokens`.
        width: The length to pad to, which by default is the longest prompt's. A fixed one saves a jitted function from
            compiling for each batch.
        **options: `raw`, `system`, `thinking`, `reasoning_effort`, `template_args`, `tools` and `date`.

    Returns:
        The tokens [B, n], padded on the right, and their lengths [B].

    Raises:
        PromptError: A prompt cannot be read, or is longer than `width`.
        SettingError: An option is not one of those.
    """
    check_loaded(lm)
    for name in options:
        check_choice("An option of encode", name, ["raw", *with_trait("chat")])
    given, rows = Options(**options), list[list[int]]()
    for prompt in listed_prompts(prompts, "encode takes a list of prompts. Wrap a single one in a list."):
        with prefixed(f"Row {len(rows)}:"):
            rows.append(prompt.tokens if isinstance(prompt, Conversation) else encode_prompt(lm, prompt, given))
    lengths = np.array(list(map(len, rows)), np.int32)
    if width is not None:
        width = check_integer("width", width, 1)
        if (long := np.flatnonzero(lengths > width)).size:
            raise PromptError(f"Row {long[0]}: The prompt has {lengths[long[0]]} tokens, past the width of {width}.")
    tokens = np.zeros((len(rows), width or lengths.max(initial=0)), np.int32)
    for row, own in zip(tokens, rows):
        row[: len(own)] = own
    return tokens, lengths


def _for_conversations(
    lm: LanguageModel, prompts: Sequence[Prompt], options: dict[str, Any], batch_size: int = 1
) -> dict[str, Any]:
    """Adds a cache, so that a turn computes only its new tokens. All of a model's conversations share the last few."""
    check_loaded(lm)
    talks = [prompt for prompt in prompts if isinstance(prompt, Conversation)]
    if talks and "cache" not in options and lm.model.config.causal:
        cache = _CONVERSATIONS.setdefault(lm.lineage, PromptCache())
        cache.entries = max(cache.entries, min(len(talks), check_integer("batch_size", batch_size, 1)))
        options = options | {"cache": cache}
        for talk in talks:
            talk.cache = cache
    return with_its_tools(talks, options)


def answer(core: Core, jobs: Sequence[Job], streams: bool = False) -> Iterator[tuple[Any, Event]]:
    """Yields the jobs' events, while the caller's own thread drives the core.

    Jobs that cannot start come first, as errors; but for a stream they are raised at once.
    """
    told, orders = deque[tuple[Any, Event]](), []
    for tag, prompt, options in jobs:
        try:
            orders.append((tag, core.accept(prompt, options)))
        except PdecodeError as error:
            if streams:
                raise
            told.append((tag, error))

    def tell(tag: Any, event: Event) -> None:
        if streams or not isinstance(event, Piece):
            told.append((tag, event))

    def events() -> Iterator[tuple[Any, Event]]:
        size = core.batch_size if core.options.skeleton else len(orders)  # so that early questions end early
        try:
            while told or core.busy or orders:
                if told:
                    yield told.popleft()
                elif core.busy:
                    core.step()
                else:
                    for tag, order in orders[:size]:
                        core.start(order, Ticket(functools.partial(tell, tag), streams))
                    del orders[:size]
            core.resources.extras.wait()
        except BaseException:
            core.fail(None)
            raise

    return events()


def results_of(events: Iterator[tuple[Any, Event]], rows: Sequence[int]) -> list[Result]:
    results = {}
    for row, event in events:
        if isinstance(event, PdecodeError):
            raise event if len(rows) == 1 else type(event)(f"Row {row}: {event}")
        if isinstance(event, Result):
            results[row] = event
    return [results[row] for row in rows]
