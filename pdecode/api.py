"""`generate`, `generate_batch`, `stream` and `encode`."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from pdecode.checks import check_choice, check_integer, check_samples, plain
from pdecode.engine.core import Core, Ticket
from pdecode.errors import PdecodeError, PromptError, SettingError
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.options import Options, with_trait
from pdecode.sampling.noise import resolve_seed, row_seed, seed_of, seed_words
from pdecode.text.chat.messages import is_messages
from pdecode.text.prompts import Prompt, encode_prompt
from pdecode.text.results import Event, Piece, Result

DEFAULT_BATCH_SIZE = 16
_PROMPT_OPTIONS = "raw", "system", "thinking", "reasoning_effort", "template_args", "tools", "date"

Job = tuple[Any, Prompt, Options]  # a tag that comes back with each event, a prompt, and its own options


def generate(lm: LanguageModel, prompt: Prompt, **options: Any) -> Result:
    """Answers one prompt.

    Args:
        lm: What `load` returns.
        prompt: A string, a list of chat messages or a list of token ids.
        **options: The fields of `Options`.

    Returns:
        The text, its tokens and how it ended.

    Raises:
        PromptError: The prompt is empty, malformed, or leaves no room in the model's context.
        SettingError: An option is unknown or out of range, or the request cannot fit in memory.
        ConstraintError: The constraint cannot be met.
        DecodingError: The logits were not finite, or the device failed.
    """
    shared = shared_options(lm, options)
    return results_of(answer(Core(lm, shared, 1), [(0, prompt, shared)]), [0])[0]


def stream(lm: LanguageModel, prompt: Prompt, **options: Any) -> Iterator[Piece]:
    """Answers one prompt, a piece at a time.

    Args:
        lm: What `load` returns.
        prompt: A string, a list of chat messages or a list of token ids.
        **options: The fields of `Options`.

    Returns:
        Pieces whose `text` joins to the result's. The last one carries the result.

    Raises:
        PdecodeError: As for `generate`. Bad input is refused at the call, before the first piece is asked for.
    """
    shared = shared_options(lm, options)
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
    n = check_samples(n, len(prompts))
    options |= {name: plain(options[name]) for name in with_trait("per_prompt").keys() & options.keys()}
    lists = {x: options.pop(x) for x in with_trait("per_prompt") if isinstance(options.get(x), list | tuple)}
    for name, values in lists.items():
        if len(values) != len(prompts):
            raise SettingError(f"{name} has {len(values)} entries for {len(prompts)} prompts.")
    if "infill" in lists and None in lists["infill"]:
        raise SettingError("infill needs a template for every prompt.")
    if seeds is not None and options.get("seed") is not None:
        raise SettingError("Give seed or seeds, not both.")
    if "max_new_tokens" in lists and "min_new_tokens" in options:  # it is checked against each prompt's own
        lists["min_new_tokens"] = [options.pop("min_new_tokens")] * len(prompts)
    shared, total = shared_options(lm, options), len(prompts) * n
    seeds = plain(seeds)  # a data frame's column is taken by position, whatever its index
    if seeds is not None and (not isinstance(seeds, Sequence) or len(seeds) not in (len(prompts), total)):
        raise SettingError(f"seeds must be a list with one seed for each of the {len(prompts)} prompts, or per result.")

    own = [shared.replace(**dict(zip(lists, values))) for values in zip(*lists.values())] or [shared] * len(prompts)

    def job(row: int) -> Job:
        if seeds is None:
            seed = row_seed(resolve_seed(shared.seed), row)
        else:
            seed = seeds[row] if len(seeds) == total else row_seed(resolve_seed(seeds[row // n]), row % n)
        return row, prompts[row // n], own[row // n].with_seed(resolve_seed(seed))

    return results_of(answer(Core(lm, shared, batch_size), [job(row) for row in range(total)]), range(total))


def encode(
    lm: LanguageModel, prompts: Sequence[Prompt], *, width: int | None = None, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Turns prompts into the arrays that `decode` takes, just as `generate` would read them.

    Args:
        lm: What `load` returns.
        prompts: A list of what `generate` takes.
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
        check_choice("An option of encode", name, _PROMPT_OPTIONS)
    given, rows = Options(**options), []
    for prompt in listed_prompts(prompts, "encode takes a list of prompts. Wrap a single one in a list."):
        try:
            rows.append(encode_prompt(lm, prompt, given))
        except PdecodeError as error:
            raise type(error)(f"Row {len(rows)}: {error}") from None
    lengths = np.array(list(map(len, rows)), np.int32)
    if width is not None:
        width = check_integer("width", width, 1)
        if (long := np.flatnonzero(lengths > width)).size:
            raise PromptError(f"Row {long[0]}: The prompt has {lengths[long[0]]} tokens, past the width of {width}.")
    tokens = np.zeros((len(rows), width or lengths.max(initial=0)), np.int32)
    for row, own in zip(tokens, rows):
        row[: len(own)] = own
    return tokens, lengths


def listed_prompts(prompts: Any, complaint: str) -> list[Prompt]:
    if isinstance(prompts, str | bytes | dict) or is_messages(prompts) or not hasattr(prompts, "__iter__"):
        raise PromptError(complaint)
    return list(prompts)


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
        except BaseException:
            core.fail(None)
            raise

    return events()


def shared_options(lm: LanguageModel, given: dict[str, Any]) -> Options:
    check_loaded(lm)
    options = Options.of(**given)
    seed = resolve_seed(options.seed)
    if options.seed is None and not lm.model.anchor.is_fully_addressable:
        seed = seed_of(multihost_utils.broadcast_one_to_all(seed_words(seed)))  # hosts must draw alike
    return options.with_seed(seed)


def results_of(events: Iterator[tuple[Any, Event]], rows: Sequence[int]) -> list[Result]:
    results = {}
    for row, event in events:
        if isinstance(event, PdecodeError):
            raise event if len(rows) == 1 else type(event)(f"Row {row}: {event}")
        if isinstance(event, Result):
            results[row] = event
    return [results[row] for row in rows]
