"""Route, outline, expand, join. An answer asks the engine for each text, and goes on when it is told the result."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from pdecode.errors import DecodingError, PdecodeError, PromptError, SettingError, failures_named
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.sampling.noise import row_seed
from pdecode.skeleton import model_router
from pdecode.skeleton.assembly import Assembly, opening
from pdecode.skeleton.outline import FEWEST, OPENING, outline_format, parse_outline
from pdecode.skeleton.settings import Skeleton, fill
from pdecode.text.chat.messages import Message
from pdecode.text.prompts import Prompt, as_messages, encode_plain
from pdecode.text.query import Query, make_query
from pdecode.text.results import Event, Listener, Piece, Result, Stats
from pdecode.tokenizer import frozen

_TITLE_TOKENS = 20
_POINT_ROOM = 64  # tokens of the limit for each point that is asked for; with less, sentences are cut off
_NOT_ROUTED = "the router chose a normal answer"
_UNSEEN: dict[str, Any] = {"close_in_time": False, "stop": (), "logprobs": False, "top_logprobs": 0}
_SPENT = ("forward_passes", "prefill_seconds", "decode_seconds", "compile_seconds")


class Answer:
    def __init__(
        self, lm: LanguageModel, prompt: Prompt, question: Query, examples: Any, check: Callable[[Query], None]
    ) -> None:
        """`question` asks for a normal answer. `examples` is the `PromptCache` for the fixed text of the prompts.

        `check` refuses a query that cannot fit the engine.
        """
        self._lm, self.question, self._examples, self._check = lm, question, examples, check
        self._skeleton: Skeleton = question.options.skeleton
        *self._history, last = _conversation(lm, prompt, question.options)
        self._text, self._failed = last.text, False
        self._most = min(self._skeleton.max_points, max(question.options.max_new_tokens // _POINT_ROOM, FEWEST))
        self._outline: Query | str = _NOT_ROUTED  # or why there is none
        self._routing, self._spent = None, list[Stats]()  # on texts that are no part of the answer
        if self._skeleton.routes(self._text):
            try:
                self._outline = self._outline_query()
                self._routing = self._routing_query() if self._skeleton.router == "model" else None
            except PromptError as error:
                self._outline = f"its prompt does not fit {_limit(error)}"

    def start(self, ask: Callable[[Query, Listener], None], notify: Listener) -> None:
        self._submit, self._tell = ask, notify
        if isinstance(self._outline, str):
            self._answer_normally(self._outline)
        elif self._routing is None:
            self._ask_for(self._outline, self._on_outline)
        else:
            self._ask_for(self._routing, self._on_kind)

    def _ask(self, query: Query, listen: Listener) -> None:
        """The engine has let go of a text by the time that it is heard, so a fault here must end the answer itself."""

        def guarded(event: Event) -> None:
            try:
                with failures_named(DecodingError, "The skeleton failed"):
                    if isinstance(event, PdecodeError):
                        raise event
                    if not self._failed:
                        listen(event)
            except PdecodeError as error:
                if not self._failed:
                    self._failed = True
                    self._tell(error)

        self._submit(query, guarded)

    def _notify(self, event: Event) -> None:
        if isinstance(event, Result):
            costs: Any = {name: sum(getattr(stats, name) for stats in (event.stats, *self._spent)) for name in _SPENT}
            event = dataclasses.replace(event, stats=dataclasses.replace(event.stats, **costs))
        self._tell(event)

    def _ask_for(self, query: Query, go_on: Callable[[Result], None]) -> None:
        """Requests a text that the answer must wait for."""

        def listen(event: Event) -> None:
            if isinstance(event, Result) and event.finish_reason == "cancelled":
                self._notify(self._nothing(dataclasses.replace(event.stats, new_tokens=0)))
            elif isinstance(event, Result):
                go_on(event)

        self._ask(query, listen)

    def _nothing(self, stats: Stats) -> Result:
        prompt, seed = self.question.tokens, self.question.seed
        return Result(text="", tokens=[], prompt_ids=prompt, finish_reason="cancelled", seed=seed, stats=stats)

    def _on_kind(self, kind: Result) -> None:
        self._spent.append(kind.stats)
        if model_router.is_suited(kind.text) and isinstance(self._outline, Query):
            self._ask_for(self._outline, self._on_outline)
        else:
            self._answer_normally(_NOT_ROUTED)

    def _on_outline(self, outline: Result) -> None:
        whole_lines = outline.text.rpartition("\n")[0] if outline.finish_reason == "length" else outline.text
        plan = parse_outline(OPENING + whole_lines, self._skeleton.max_points)
        assembly = Assembly(self._lm, self.question, plan, outline)
        reason = "the outline, or max_new_tokens, left fewer than two usable points" if len(assembly.plan) < 2 else None
        try:
            self._alone = [] if reason else [self._point_query(assembly, at) for at in range(len(assembly.plan))]
        except PromptError as error:
            reason = f"its prompts do not fit {_limit(error)}"
        if reason:
            self._spent.append(outline.stats)
            return self._answer_normally(reason)
        self._expand(assembly, 0)

    def _expand(self, assembly: Assembly, wave: int) -> None:
        for point in assembly.waves[wave]:
            query = self._alone[point]
            if earlier := assembly.lines_before(point):
                try:
                    query = self._point_query(assembly, point, earlier)
                except PromptError as error:
                    assembly.detach(point, f"they do not fit {_limit(error)}")
            self._ask(query, functools.partial(self._on_point, assembly, wave, point))

    def _on_point(self, assembly: Assembly, wave: int, point: int, event: Any) -> None:
        events, later = [(point, event)], [x for own in assembly.waves[wave + 1 :] for x in own]
        if isinstance(event, Result) and event.finish_reason == "cancelled":
            events += [(x, self._nothing(Stats(0, 0, 0))) for x in later if not assembly.has([x])]
        for piece in (piece for pair in events for piece in assembly.add(*pair)):
            self._notify(piece)
        if assembly.finished:
            result = assembly.result()
            scores: Any = {"logprobs": result.logprobs or [], "top_logprobs": result.top_logprobs or []}
            self._notify(Piece(tokens=result.tokens, weight_versions=result.weight_versions, **scores))
            self._notify(result)
        elif assembly.has(assembly.waves[wave]):
            self._expand(assembly, wave + 1)

    def _answer_normally(self, reason: str) -> None:
        def noted(event: Event) -> Event:
            if not isinstance(event, Result):
                return event
            return dataclasses.replace(event, notes=[*event.notes, f"No skeleton was used: {reason}."])

        self._ask(self.question, lambda event: self._notify(noted(event)))

    def _query(self, turns: Sequence[Message | dict[str, str]], begun: str, **changes: Any) -> Query:
        """A thinking model is asked not to think."""
        options = self.question.options.replace(skeleton=None, system=None, thinking=False, **changes)
        query = make_query(self._lm, [*turns, {"role": "assistant", "content": begun}], options)
        try:
            self._check(query)
        except SettingError as error:
            raise PromptError(str(error)) from error
        return query

    def _outline_query(self) -> Query:
        skeleton = self._skeleton
        return self._query(
            [*self._history, *fill(skeleton.outline_prompt, question=self._text, points=self._most)],
            OPENING,
            seed=self.question.seed,
            max_new_tokens=_TITLE_TOKENS * self._most,
            constraint=outline_format(self._most) if skeleton.constrain_outline else None,
            cache=self._examples,
            **_UNSEEN,
        )

    def _routing_query(self) -> Query:
        """It is greedy and unbiased, whatever the answer is, and its one token comes from the prompt's own pass."""
        changes = {"sampling": None, "banned": (), "stop_tokens": None, "constraint": model_router.kinds()}
        turns = model_router.messages(self._text)
        return self._query(turns, model_router.OPENING, max_new_tokens=1, cache=self._examples, **changes, **_UNSEEN)

    def _point_query(self, assembly: Assembly, point: int, earlier: str = "") -> Query:
        """The `earlier` points stand before it, as the start of its own answer."""
        skeleton, question, number, title = self._skeleton, self.question, point + 1, assembly.plan[point].title
        outline = "\n".join(f"{n}. {heading.title}" for n, heading in enumerate(assembly.plan, 1))
        shared = {"question": self._text, "points": self._most, "outline": outline}
        specials = frozen(self._lm.tokenizer).special.values()  # which the joined text does not show
        special_stops = tuple(stop for stop in question.options.stop if any(text in stop for text in specials))
        query = self._query(
            [*self._history, *fill(skeleton.point_prompt, **shared, number=number, point=title)],
            earlier + opening(number, title),
            seed=row_seed(question.seed, number),
            max_new_tokens=min(assembly.point_limit, skeleton.point_tokens),
            stop_tokens=self._point_ends,
            min_new_tokens=1,  # so that none of those comes first, and leaves the point empty
            stop=("\n", f". {number + 1}. ", *special_stops),  # with its line, or where it runs on into the next
            cache=self._examples if number == 1 else None,  # the others share the first one's pages
        )
        return dataclasses.replace(query, abreast=max(map(len, assembly.waves)))

    @functools.cached_property
    def _point_ends(self) -> tuple[int, ...]:
        """The end tokens, and those that open a new line, a paragraph or an indented list."""
        tokens = (
            token for text in ("\n", "\n\n", "\n  ", "\n   ", " \n", " \n\n") for token in encode_plain(self._lm, text)
        )
        breaks = (token for token in tokens if self._lm.tokenizer.decode([token]).lstrip(" ").startswith("\n"))
        return tuple(dict.fromkeys((*self.question.stop_tokens, *breaks)))


def _limit(error: PromptError) -> str:
    return "the cache" if isinstance(error.__cause__, SettingError) else "the model's context"


def _conversation(lm: LanguageModel, prompt: Prompt, options: Options) -> list[Message]:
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
    if messages is None or messages[-1].role != "user":
        raise PromptError("A skeleton needs a question that goes through a chat template, as the last message.")
    return messages
