"""Joins the points of one answer, in order, while they are expanded in any order."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from pdecode.loading.language_model import LanguageModel
from pdecode.models.cache.layout import common_length
from pdecode.skeleton.outline import Heading
from pdecode.skeleton.sentences import unrepeated, whole_sentences
from pdecode.text.prompts import encode_plain
from pdecode.text.query import Query
from pdecode.text.results import Piece, Point, Result, Stats
from pdecode.text.stops import Stops
from pdecode.text.transcript import Transcript

_SEPARATOR = "\n"


def opening(number: int, title: str) -> str:
    return f"{number}. {title}:"


def _line_start(number: int, title: str) -> str:
    return _SEPARATOR * (number > 1) + opening(number, title)


def _waves(plan: list[Heading]) -> list[list[int]]:
    """Returns the points that can be expanded together, each in the first wave after all that it depends on."""
    levels: list[int] = []
    for heading in plan:
        levels.append(max((levels[number - 1] + 1 for number in heading.after), default=0))
    return [[point for point, own in enumerate(levels) if own == level] for level in sorted(set(levels))]


class Assembly:
    def __init__(self, lm: LanguageModel, question: Query, plan: list[Heading], outline: Result) -> None:
        """Keeps as many headings as leave each point a token. The limit counts them too."""
        self.question, self.outline, self._lm = question, outline, lm
        sizes = [len(encode_plain(lm, _line_start(n, heading.title))) for n, heading in enumerate(plan, 1)]
        while sizes and sum(sizes) + len(sizes) > question.options.max_new_tokens:
            sizes.pop()
        self.point_limit = (question.options.max_new_tokens - sum(sizes)) // max(len(sizes), 1)
        self.plan, self._dropped = plan[: len(sizes)], len(plan) - len(sizes)
        self.waves = _waves(self.plan)
        self._notes = list(question.notes)
        self._written: dict[int, str] = {}
        self._results: dict[int, Result] = {}
        self._kept: list[str] = []  # of the points that are finished, with all before them
        self._stops, self._read, self._shown = Stops(question.options.stop), 0, 0  # characters, of the texts in order

    def has(self, points: Iterable[int]) -> bool:
        return all(point in self._results for point in points)

    @property
    def finished(self) -> bool:
        return len(self._results) == len(self.plan)

    def lines_before(self, point: int) -> str:
        """Returns the points that it depends on, as they were written."""
        after = self.plan[point].after
        return "".join(opening(n, self.plan[n - 1].title) + self._results[n - 1].text + _SEPARATOR for n in after)

    def detach(self, point: int, reason: str) -> None:
        """It is written without the points that it depends on."""
        self.plan[point] = Heading(title := self.plan[point].title)
        self._notes.append(f"The point {title!r} did not see the points that it depends on: {reason}.")

    def add(self, point: int, event: Piece | Result) -> Iterator[Piece]:
        """Takes in an event of one point's expansion, and yields what a stream can show now."""
        if isinstance(event, Result):
            broken_off = event.finish_reason == "length"
            self._written[point] = whole_sentences(event.text, finished=True) if broken_off else event.text
            self._results[point] = dataclasses.replace(event, text=self._written[point])
        elif event.text:
            heading = "" if point in self._written else opening(point + 1, self.plan[point].title)
            self._written[point] = self._written.get(point, "") + event.text
            yield Piece(point=point, preview=heading + event.text)
        texts = self._texts_in_order()
        new, self._read = "".join(texts)[self._read :], sum(map(len, texts))
        start, end = 0, self._shown + len(self._stops.add(new) + (self._stops.flush() if self.finished else ""))
        for index, text in enumerate(texts):
            if new := text[self._shown - start : max(end - start, 0)] if self._shown >= start else "":
                self._shown += len(new)
                yield Piece(new, point=index)
            start += len(text)

    def _texts_in_order(self) -> list[str]:
        """Returns the points' texts, as far as the first that is not finished."""
        while (point := len(self._kept)) in self._results:
            self._kept.append(unrepeated(self._written[point], " ".join(self._kept), finished=True))
        begun = unrepeated(self._written.get(point, ""), " ".join(self._kept), finished=False)
        texts, numbers = [*self._kept, begun], self._numbers()
        if begun or (not point and point < len(self.plan)):
            numbers[point] = len(numbers) + 1
        return [
            _line_start(numbers[at], self.plan[at].title) + x if at in numbers else "" for at, x in enumerate(texts)
        ]

    def _numbers(self) -> dict[int, int]:
        """Returns the number that each finished point has in the answer.

        One that did nothing but repeat is left out.
        """
        staying = [point for point, kept in enumerate(self._kept) if kept or not self._written[point]]
        return {point: number for number, point in enumerate(staying, 1)}

    def result(self) -> Result:
        expansions, numbers = [self._results[point] for point in range(len(self.plan))], self._numbers()
        slowest = [1 + max(expansions[point].stats.forward_passes for point in wave) for wave in self.waves]
        waited = {point: sum(slowest[:at]) for at, wave in enumerate(self.waves) for point in wave}
        tokens, logprobs, commits, points = list[int](), list[float](), list[int](), []
        tops, versions = list[list[tuple[int, float]]](), list[int]()
        for at, number in numbers.items():
            (title, after), expansion = self.plan[at], dataclasses.replace(expansions[at], text=self._kept[at])
            heading, body = encode_plain(self._lm, _line_start(number, title)), self._body(expansion)
            own = common_length(body, expansion.tokens)
            tokens += heading + body
            logprobs += [0.0] * len(heading) + (expansion.logprobs or [])[:own] + [0.0] * (len(body) - own)
            made = [*self.outline.weight_versions[-1:], *expansion.weight_versions]  # The heading is the outline's.
            versions += [made[0]] * len(heading) + made[1 : own + 1] + [made[-1]] * (len(body) - own)
            listed = (expansion.top_logprobs or [])[:own]
            tops += [[] for _ in heading] + listed + [[] for _ in body[len(listed) :]]
            passes = [self.outline.stats.forward_passes + waited[at] + 1 + n for n in expansion.commits[: len(body)]]
            commits += [0] * len(heading) + passes + [0] * (len(body) - len(passes))
            after = tuple(numbers[n - 1] for n in after if n - 1 in numbers)
            points.append(Point(title, f"{title}:{expansion.text}", expansion.tokens, expansion.finish_reason, after))

        whole = "".join(_SEPARATOR * (n > 1) + f"{n}. {point.text}" for n, point in enumerate(points, 1))
        transcript = Transcript(dataclasses.replace(self.question, thought=None))
        transcript.read(tokens)
        transcript.finish()
        tokens, stops = transcript.tokens, Stops(self.question.options.stop)
        reasons = {expansion.finish_reason for expansion in expansions} | ({"length"} if self._dropped else set())
        reason = next((reason for reason in ("cancelled", "length") if reason in reasons), "stop")
        cut = [at for at, expansion in enumerate(expansions) if expansion.text != self._kept[at]]
        return Result(
            text=stops.add(whole) + stops.flush(),
            tokens=tokens,
            prompt_ids=self.question.tokens,
            finish_reason="stop" if transcript.stopped else reason,
            stop_string=transcript.stop_string,
            seed=self.question.seed,
            stats=self._stats(expansions, len(tokens)),
            logprobs=logprobs[: len(tokens)] if self.question.options.scoring else None,
            top_logprobs=tops[: len(tokens)] if self.question.options.top_logprobs else None,
            weight_versions=versions[: len(tokens)],
            points=points,
            notes=[
                *self._notes,
                *[f"The point {self.plan[at].title!r} was cut where it repeated an earlier one." for at in cut],
                *[f"max_new_tokens left no room for {self._dropped} more points."] * bool(self._dropped),
            ],
            commits=commits[: len(tokens)],
            spellings=transcript.spellings,
        )

    def _body(self, expansion: Result) -> list[int]:
        """Returns the tokens that spell an expansion's text: without the end token, or the line break that ended it."""
        count, length = 0, 0
        while length < len(expansion.text) and length + len(expansion.spellings[count]) <= len(expansion.text):
            count, length = count + 1, length + len(expansion.spellings[count])
        rest = encode_plain(self._lm, expansion.text[length:])
        return (expansion.tokens[:count] + rest)[: len(expansion.tokens)]

    def _stats(self, expansions: list[Result], new_tokens: int) -> Stats:
        outline, parts = self.outline.stats, [expansion.stats for expansion in expansions]

        def mean(name: str) -> float | None:
            known = [(getattr(s, name), s.new_tokens) for s in (outline, *parts) if getattr(s, name) is not None]
            return sum(value * n for value, n in known) / sum(n for _, n in known) if known else None

        def total(name: str) -> Any:
            return getattr(outline, name) + sum(max(getattr(parts[at], name) for at in wave) for wave in self.waves)

        # The answer begins only after the outline, and the points of a wave run side by side.
        return dataclasses.replace(
            outline,
            forward_passes=total("forward_passes") + len(self.waves),
            new_tokens=new_tokens,
            method=parts[0].method,
            decode_seconds=total("decode_seconds"),
            prefill_seconds=total("prefill_seconds"),
            compile_seconds=total("compile_seconds"),
            head_rows_share=mean("head_rows_share"),
            head_fallback_rate=mean("head_fallback_rate"),
        )
