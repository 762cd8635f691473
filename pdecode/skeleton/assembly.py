"""Joins the points of one answer, in order, while they are expanded in any order."""

import dataclasses
from collections.abc import Iterator

from pdecode.loading.language_model import LanguageModel
from pdecode.text.prompts import encode_plain
from pdecode.text.query import Query
from pdecode.text.results import Piece, Point, Result, Stats
from pdecode.text.stops import Stops
from pdecode.text.transcript import Transcript

_SEPARATOR = "\n"


def opening(number: int, title: str) -> str:
    return f"{number}. {title}:"


class Assembly:
    def __init__(self, lm: LanguageModel, question: Query, titles: list[str], outline: Result) -> None:
        """Keeps as many titles as leave each point a token. The limit counts the headings too."""
        self.question, self.outline, self._lm = question, outline, lm
        headings = [_SEPARATOR * (number > 1) + opening(number, title) for number, title in enumerate(titles, 1)]
        self._headings = [encode_plain(lm, heading) for heading in headings]
        while self._headings and self.point_limit < 1:
            self._headings.pop()
        self.titles, self._dropped = titles[: len(self._headings)], len(titles) - len(self._headings)
        self._texts = headings[: len(self.titles)]
        self._results: dict[int, Result] = {}
        self._previewed: set[int] = set()
        self._stops, self._read, self._shown = Stops(question.options.stop), 0, 0  # characters, of the texts in order

    @property
    def point_limit(self) -> int:
        spare = self.question.options.max_new_tokens - sum(map(len, self._headings))
        return spare // len(self._headings)

    @property
    def finished(self) -> bool:
        return len(self._results) == len(self.titles)

    def add(self, point: int, event: Piece | Result) -> Iterator[Piece]:
        """Takes in an event of one point's expansion, and yields what a stream can show now."""
        if isinstance(event, Result):
            self._results[point] = event
        else:
            heading = "" if point in self._previewed else opening(point + 1, self.titles[point])
            self._previewed.add(point)
            self._texts[point] += event.text
            yield Piece(point=point, preview=heading + event.text)
        start, end = 0, self._shown + len(self._newly_visible())
        for index, text in enumerate(self._texts):
            if new := text[self._shown - start : max(end - start, 0)] if self._shown >= start else "":
                self._shown += len(new)
                yield Piece(new, point=index)
            start += len(text)

    def _newly_visible(self) -> str:
        waiting = next((point for point in range(len(self.titles)) if point not in self._results), len(self.titles))
        new = "".join(self._texts[: waiting + 1])[self._read :]
        self._read += len(new)
        return self._stops.add(new) + (self._stops.flush() if self.finished else "")

    def result(self) -> Result:
        expansions = [self._results[point] for point in range(len(self.titles))]
        tokens, logprobs, commits, points = list[int](), list[float](), list[int](), []
        tops: list[list[tuple[int, float]]] = []
        for title, heading, expansion in zip(self.titles, self._headings, expansions):
            body = self._body(expansion)
            own = next(
                (n for n, (a, b) in enumerate(zip(body, expansion.tokens)) if a != b),
                min(len(body), len(expansion.tokens)),
            )
            tokens += heading + body
            logprobs += [0.0] * len(heading) + (expansion.logprobs or [])[:own] + [0.0] * (len(body) - own)
            listed = (expansion.top_logprobs or [])[:own]
            tops += [[] for _ in heading] + listed + [[] for _ in body[len(listed) :]]
            passes = [self.outline.stats.forward_passes + 1 + commit for commit in expansion.commits[: len(body)]]
            commits += [0] * len(heading) + passes + [0] * (len(body) - len(passes))
            points.append(Point(title, f"{title}:{expansion.text}", expansion.tokens, expansion.finish_reason))

        whole = "".join(_SEPARATOR * (n > 1) + f"{n}. {point.text}" for n, point in enumerate(points, 1))
        transcript = Transcript(self._lm.tokenizer, dataclasses.replace(self.question, thought=None))
        transcript.read(tokens)
        transcript.finish()
        tokens, stops = transcript.tokens, Stops(self.question.options.stop)
        reasons = {point.finish_reason for point in points} | ({"length"} if self._dropped else set())
        reason = next((reason for reason in ("cancelled", "length") if reason in reasons), "stop")
        return Result(
            text=stops.add(whole) + stops.flush(),
            tokens=tokens,
            finish_reason="stop" if transcript.stopped else reason,
            seed=self.question.seed,
            stats=self._stats(expansions, len(tokens)),
            logprobs=logprobs[: len(tokens)] if self.question.options.scoring else None,
            top_logprobs=tops[: len(tokens)] if self.question.options.top_logprobs else None,
            points=points,
            notes=[
                *self.question.notes,
                *[f"max_new_tokens left no room for {self._dropped} more points."] * bool(self._dropped),
            ],
            commits=commits[: len(tokens)],
            spellings=transcript.spellings,
        )

    def _body(self, expansion: Result) -> list[int]:
        """The tokens that spell an expansion's text: without the end token, or the line break that ended it."""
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

        # The answer begins only after the outline, and the points run side by side.
        return dataclasses.replace(
            outline,
            forward_passes=outline.forward_passes + 1 + max(part.forward_passes for part in parts),
            new_tokens=new_tokens,
            method=parts[0].method,
            decode_seconds=outline.decode_seconds + max(part.decode_seconds for part in parts),
            prefill_seconds=outline.prefill_seconds + max(part.prefill_seconds for part in parts),
            compile_seconds=outline.compile_seconds + max(part.compile_seconds for part in parts),
            head_rows_share=mean("head_rows_share"),
            head_fallback_rate=mean("head_fallback_rate"),
        )
