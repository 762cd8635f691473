"""Route, outline, expand, join. An answer asks the engine for each text, and goes on when it is told the result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from pdecode.errors import PdecodeError, PromptError, SettingError
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.sampling.noise import row_seed
from pdecode.skeleton.assembly import Assembly, opening
from pdecode.skeleton.outline import OPENING, outline_format, parse_outline
from pdecode.skeleton.settings import Skeleton, fill
from pdecode.text.detokeniser import special_spellings
from pdecode.text.prompts import Prompt, as_messages
from pdecode.text.query import Query, make_query
from pdecode.text.results import Event, Listener, Piece, Result

_TITLE_TOKENS = 20
_SPENT = ("forward_passes", "prefill_seconds", "decode_seconds", "compile_seconds")


class Answer:
    def __init__(
        self, lm: LanguageModel, prompt: Prompt, question: Query, examples: Any, check: Callable[[Query], None]
    ) -> None:
        """`question` asks for a normal answer. `examples` is the `PromptCache` for the fixed text of the prompts.

        `check` refuses a query that cannot fit the engine.
        """
        self._lm, self._question, self._examples, self._check = lm, question, examples, check
        self._skeleton: Skeleton = question.options.skeleton
        *self._history, last = _conversation(lm, prompt, question.options)
        self._text, self._failed = last["content"], False
        self._outline: Query | str = "the router chose a normal answer"  # or why there is none
        if self._skeleton.routes(self._text):
            try:
                self._outline = self._outline_query()
            except PromptError as error:
                self._outline = f"its prompt does not fit {_limit(error)}"

    def start(self, ask: Callable[[Query, Listener], None], notify: Listener) -> None:
        self._ask, self._notify = ask, notify
        if isinstance(self._outline, str):
            self._answer_normally(self._outline, None)
        else:
            ask(self._outline, self._on_outline)

    def _on_outline(self, outline: Event) -> None:
        if isinstance(outline, PdecodeError):
            self._notify(outline)
        elif isinstance(outline, Result) and outline.finish_reason == "cancelled":
            stats = dataclasses.replace(outline.stats, new_tokens=0)
            self._notify(Result("", [], "cancelled", self._question.seed, stats))
        elif isinstance(outline, Result):
            try:
                self._expand(outline)
            except PromptError as error:
                self._answer_normally(f"its prompts do not fit {_limit(error)}", outline)
            except PdecodeError as error:
                self._notify(error)

    def _expand(self, outline: Result) -> None:
        titles = parse_outline(OPENING + outline.text, self._skeleton.max_points)
        assembly = Assembly(self._lm, self._question, titles, outline)
        if len(assembly.titles) < 2:
            self._answer_normally("the outline, or max_new_tokens, left fewer than two usable points", outline)
            return
        for point, query in enumerate(self._point_queries(assembly)):
            self._ask(query, functools.partial(self._on_point, assembly, point))

    def _on_point(self, assembly: Assembly, point: int, event: Event) -> None:
        if self._failed:
            return
        if isinstance(event, PdecodeError):
            self._failed = True
            self._notify(event)
            return
        for piece in assembly.add(point, event):
            self._notify(piece)
        if assembly.finished:
            self._notify(assembly.result())

    def _answer_normally(self, reason: str, outline: Result | None) -> None:
        """The result says why, and bears the cost of an outline that was not used."""

        def noted(event: Event) -> Event:
            if isinstance(event, Piece | PdecodeError):
                return event
            costs = {name: getattr(event.stats, name) + getattr(outline.stats, name) for name in _SPENT if outline}
            notes = [*event.notes, f"No skeleton was used: {reason}."]
            return dataclasses.replace(event, stats=dataclasses.replace(event.stats, **costs), notes=notes)

        self._ask(self._question, lambda event: self._notify(noted(event)))

    def _query(self, turns: list[dict[str, str]], begun: str, **changes: Any) -> Query:
        """Earlier turns of the user's conversation stay in front. A thinking model is asked not to think."""
        options = self._question.options.replace(skeleton=None, system=None, thinking=False, **changes)
        query = make_query(self._lm, [*self._history, *turns, {"role": "assistant", "content": begun}], options)
        try:
            self._check(query)
        except SettingError as error:
            raise PromptError(str(error)) from error
        return query

    def _outline_query(self) -> Query:
        skeleton = self._skeleton
        return self._query(
            fill(skeleton.outline_prompt, question=self._text, points=skeleton.max_points),
            OPENING,
            seed=self._question.seed,
            max_new_tokens=_TITLE_TOKENS * skeleton.max_points,
            constraint=outline_format(skeleton.max_points) if skeleton.constrain_outline else None,
            close_in_time=False,
            stop=(),
            logprobs=False,
            top_logprobs=0,
            cache=self._examples,
        )

    def _point_queries(self, assembly: Assembly) -> list[Query]:
        skeleton, question = self._skeleton, self._question
        outline = "\n".join(f"{number}. {title}" for number, title in enumerate(assembly.titles, 1))
        shared = {"question": self._text, "points": skeleton.max_points, "outline": outline}
        specials = special_spellings(self._lm.tokenizer).values()  # which the joined text does not show
        special_stops = tuple(stop for stop in question.options.stop if any(text in stop for text in specials))
        queries = (
            self._query(
                fill(skeleton.point_prompt, **shared, number=number, point=title),
                opening(number, title),
                seed=row_seed(question.seed, number),
                max_new_tokens=min(assembly.point_limit, skeleton.point_tokens),
                stop=("\n", f". {number + 1}. ", *special_stops),  # with its line, or where it runs on into the next
                cache=self._examples if number == 1 else None,  # the others share the first one's pages
            )
            for number, title in enumerate(assembly.titles, 1)
        )
        return [dataclasses.replace(query, abreast=len(assembly.titles)) for query in queries]


def _limit(error: PromptError) -> str:
    return "the cache" if isinstance(error.__cause__, SettingError) else "the model's context"


def _conversation(lm: LanguageModel, prompt: Prompt, options: Options) -> list[dict[str, Any]]:
    if options.constraint is not None or options.tools:
        raise SettingError(
            "A skeleton cannot be combined with a constraint or tools: its points are written independently."
        )
    if not lm.model.config.causal:
        raise SettingError("A skeleton needs a causal model: under full attention its points cannot share a prefix.")
    if options.thinking:
        raise SettingError("A skeleton cannot be combined with thinking=True: a thought is sequential.")
    if options.min_new_tokens or options.prompt_logprobs:
        name = "min_new_tokens" if options.min_new_tokens else "prompt_logprobs"
        raise SettingError(f"A skeleton cannot be combined with {name}: it has prompts and limits of its own.")
    messages = as_messages(lm, prompt, options)
    if messages is None or messages[-1]["role"] != "user":
        raise PromptError("A skeleton needs a question that goes through a chat template, as the last message.")
    return messages
