"""Route, outline, expand, join."""

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.errors import PdecodeError, PromptError, SettingError
from pdecode.loading.language_model import LanguageModel
from pdecode.sampling.noise import row_seed
from pdecode.skeleton.assembly import Assembly, opening
from pdecode.skeleton.outline import OPENING, ForcedNumbers, outline_format, parse_outline
from pdecode.skeleton.settings import Skeleton, fill
from pdecode.text.clock import Lap, timed
from pdecode.text.detokeniser import special_spellings
from pdecode.text.engine import Engine, Setup, with_times
from pdecode.text.options import Options
from pdecode.text.prompts import Prompt, as_messages
from pdecode.text.requests import Request, make_request
from pdecode.text.results import Result
from pdecode.text.reuse import PromptCache
from pdecode.text.schedule import Scheduler, shared_length
from pdecode.text.slot import Event

Question = tuple[Request, list[dict[str, Any]]]  # the request for a normal answer, and its conversation

_TITLE_TOKENS = 20
_EXAMPLES = weakref.WeakKeyDictionary[LanguageModel, PromptCache]()  # the prompts' fixed text, kept between calls


def check_skeleton(lm: LanguageModel, prompt: Prompt, options: Options) -> list[dict[str, Any]]:
    """The conversation, if a skeleton can answer it."""
    if options.constraint is not None:
        raise SettingError("A skeleton cannot be combined with a constraint: its points are written independently.")
    if not lm.model.config.causal:
        raise SettingError("A skeleton needs a causal model: under full attention its points cannot share a prefix.")
    if options.thinking:
        raise SettingError("A skeleton cannot be combined with thinking=True: a thought is sequential.")
    messages = as_messages(lm, prompt, options)
    if messages is None or messages[-1]["role"] != "user":
        raise PromptError("A skeleton needs a question that goes through a chat template, as the last message.")
    return messages


def run_skeletons(scheduler: Scheduler, questions: Sequence[Question]) -> Iterator[tuple[Any, Event]]:
    for start in range(0, len(questions), scheduler.batch_size):
        yield from _answer(scheduler, questions[start : start + scheduler.batch_size])


def _answer(scheduler: Scheduler, questions: Sequence[Question]) -> Iterator[tuple[Any, Event]]:
    lm = scheduler.lm
    examples = scheduler.options.cache or _EXAMPLES.setdefault(lm, PromptCache())
    normal: dict[int, tuple[str, Result | None]] = {}  # by question: why it has no skeleton, and its outline
    outlines, assemblies, points = [], {}, []
    for index, question in enumerate(questions):
        try:
            if question[0].options.skeleton.routes(question[1][-1]["content"]):
                outlines.append(_outline_request(lm, question, index))
            else:
                normal[index] = ("the router chose a normal answer", None)
        except PromptError:
            normal[index] = ("its prompt does not fit the model's context", None)

    for index, outline in _outliner(scheduler, outlines, examples).run(outlines):
        request = questions[index][0]
        if not isinstance(outline, Result):
            yield request.tag, outline
            continue
        titles = parse_outline(OPENING + outline.text, request.options.skeleton.max_points)
        assembly = Assembly(lm, request, titles, outline)
        try:
            if len(assembly.titles) < 2:
                normal[index] = ("the outline, or max_new_tokens, left fewer than two usable points", outline)
                continue
            points.append(_point_requests(lm, questions[index], assembly, index))
            assemblies[index] = assembly
        except PromptError:
            normal[index] = ("its prompts do not fit the model's context", outline)

    for (index, point), event in _expand(scheduler, points, examples):
        if (ongoing := assemblies.get(index)) is None:
            continue
        if isinstance(event, PdecodeError):
            yield assemblies.pop(index).question.tag, event
            continue
        yield from ((ongoing.question.tag, piece) for piece in ongoing.add(point, event) if scheduler.streams)
        if ongoing.finished:
            yield ongoing.question.tag, ongoing.result()

    for index, event in scheduler.run([dataclasses.replace(questions[index][0], tag=index) for index in normal]):
        yield questions[index][0].tag, _noted(event, *normal[index]) if isinstance(event, Result) else event


def _outliner(scheduler: Scheduler, outlines: list[Request], examples: PromptCache) -> Scheduler:
    options = scheduler.options.replace(cache=examples, memory=scheduler.memory)
    # For one row, a pass of three tokens costs about as much as a pass of one.
    if len(outlines) == 1 and outlines[0].options.constraint and isinstance(options.method, Autoregressive):
        options = options.replace(method=ForcedNumbers())
    return dataclasses.replace(scheduler, options=options, streams=False)


def _request(lm: LanguageModel, question: Question, turns: list[dict[str, str]], tag: Any, **changes: Any) -> Request:
    """Earlier turns of the user's conversation stay in front. A thinking model is asked not to think."""
    options = question[0].options.replace(skeleton=None, system=None, thinking=False, **changes)
    return make_request(lm, [*question[1][:-1], *turns], options, tag)


def _outline_request(lm: LanguageModel, question: Question, index: int) -> Request:
    skeleton: Skeleton = question[0].options.skeleton
    turns = fill(skeleton.outline_prompt, question=question[1][-1]["content"], points=skeleton.max_points)
    return _request(
        lm,
        question,
        [*turns, {"role": "assistant", "content": OPENING}],
        index,
        seed=question[0].seed,
        max_new_tokens=_TITLE_TOKENS * skeleton.max_points,
        constraint=outline_format(skeleton.max_points) if skeleton.constrain_outline else None,
        close_in_time=False,
        stop=(),
        logprobs=False,
    )


def _point_requests(lm: LanguageModel, question: Question, assembly: Assembly, index: int) -> list[Request]:
    skeleton: Skeleton = question[0].options.skeleton
    outline = "\n".join(f"{number}. {title}" for number, title in enumerate(assembly.titles, 1))
    shared = {"question": question[1][-1]["content"], "points": skeleton.max_points, "outline": outline}
    specials = special_spellings(lm.tokenizer).values()  # which the joined text does not show
    special_stops = tuple(stop for stop in question[0].options.stop if any(text in stop for text in specials))
    requests = []
    for number, title in enumerate(assembly.titles, 1):
        turns = fill(skeleton.point_prompt, **shared, number=number, point=title)
        turns.append({"role": "assistant", "content": opening(number, title)})
        limit = min(assembly.point_limit, skeleton.point_tokens)
        # A point ends with its line, or where it runs on into the next.
        stop = ("\n", f". {number + 1}. ", *special_stops)
        seed = row_seed(question[0].seed, number)
        requests.append(_request(lm, question, turns, (index, number - 1), seed=seed, max_new_tokens=limit, stop=stop))
    return requests


def _expand(scheduler: Scheduler, points: list[list[Request]], examples: PromptCache) -> Iterator[tuple[Any, Event]]:
    """Stores what each question's points share once, and decodes all the points against it."""
    if not points:
        return
    shared = [shared_length(own) for own in points]
    with timed() as lap:
        texts = [dataclasses.replace(own[0], tokens=own[0].tokens[:length]) for own, length in zip(points, shared)]
        prefix = scheduler.read_prefix(texts, examples)
    requests = [
        dataclasses.replace(request, prefix_text=text, prefix_length=length)
        for text, (own, length) in enumerate(zip(points, shared))
        for request in own
    ]
    slots = scheduler.slots_for(min(len(requests), max(scheduler.batch_size, *map(len, points))))
    setup = Setup(slots, scheduler.memory, together=len(requests) <= slots, streams=scheduler.streams, prefix=prefix)
    for tag, event in Engine(scheduler.lm, scheduler.decoder(slots), requests, setup).run():
        yield tag, with_times(event, lap, Lap()) if isinstance(event, Result) else event


def _noted(result: Result, reason: str, outline: Result | None) -> Result:
    """A normal answer that says why it is one, and bears the cost of an outline that was not used."""
    if outline is not None:
        spent = outline.stats
        result = with_times(result, Lap(spent.prefill_seconds, spent.compile_seconds), Lap(spent.decode_seconds))
        stats = dataclasses.replace(result.stats, forward_passes=result.stats.forward_passes + spent.forward_passes)
        result = dataclasses.replace(result, stats=stats)
    return dataclasses.replace(result, notes=[*result.notes, f"No skeleton was used: {reason}."])
