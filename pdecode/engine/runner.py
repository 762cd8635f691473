"""Holds the device's state, and carries out the scheduler's plans on it. It touches no text."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.launch import power_of_two, round_up
from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Drafter, Method
from pdecode.decoding.methods.blocks import Draft, Proposal
from pdecode.decoding.prefill import Pieces
from pdecode.decoding.state import NO_TEMPLATE, Prompts, State, Status
from pdecode.decoding.steering import Steering
from pdecode.decoding.widths import MOST_FORCED
from pdecode.engine import programs
from pdecode.engine.pages import NO_PAGE
from pdecode.engine.plans import AHEAD, KEPT_STATES, Chunks, Copy, Limits, Sequence
from pdecode.engine.programs import Report, Sizes
from pdecode.models import Cache
from pdecode.models.paging import STATE
from pdecode.sampling import Logprobs, Sampler, Sampling
from pdecode.sampling.draw import Bias
from pdecode.sampling.noise import seed_words

_USUAL_BIASES = 1024  # of a row; more than so many compile the program that starts rows again
_SCORED_AT_ONCE = 64  # tokens of a chunk, whose logits exist at one time


class Entry(NamedTuple):
    """What a row needs, beside its text, to start or resume."""

    seed: int = 0
    sampling: Sampling = Sampling()
    logprobs: Logprobs = Logprobs.NONE
    stop_tokens: Items[int] = ()
    template: Items[int] = ()
    passes: int = 0
    allowed: np.ndarray | None = None  # a constraint's mask for the first token
    top_logprobs: int = 0
    min_new_tokens: int = 0
    bias: Mapping[int, float] = {}


class Gain(NamedTuple):
    """What one call did for one row."""

    status: Status
    passes: int  # in all
    cached: int  # in all
    tokens: list[int]
    scores: np.ndarray
    commits: list[int]
    tally: np.ndarray
    behind: int = 0  # see `Method.behind`


class Reading(NamedTuple):
    gains: dict[Sequence, Gain]
    scores: dict[Sequence, np.ndarray]  # of those of its `targets` that the chunk predicts


class Run(NamedTuple):
    gains: dict[Sequence, Gain]
    opened: tuple[Any, Any] | None  # as from `open_pass`, if the last pass waits for the host


class Runner:
    def __init__(self, decoder: Decoder, sizes: Sizes, limits: Limits, memory: Any) -> None:
        self.sizes, self._limits, self._mesh = sizes, limits, decoder.model.mesh
        self.use(decoder)
        self._most = AHEAD + limits.reach + 1  # tokens that a row gains in a call; a forced end needs no page
        self.state: State = programs.vacant(decoder, sizes, memory, self._most)
        self._columns = limits.paging.pages(sizes.shape.text)

    def use(self, decoder: Decoder) -> None:
        """Later ones differ from the first only in their weights."""
        self.decoder, self._light = decoder, decoder.without_layers()
        if isinstance(decoder.method, Drafter):
            self._forced_nodes = functools.cache(functools.partial(decoder.method.forced_nodes, decoder.model))

    def read(self, chunks: Chunks, entries: Mapping[Sequence, Entry], lists: bool = False) -> Reading:
        """Reads the chunks, and starts the sequences that have `entries`. With `lists`, scores name the likeliest."""
        limits, method, count = self._limits, self.decoder.method, self._limits.shards * self._limits.pieces
        pieces = {shard * limits.pieces + at: piece for shard, own in enumerate(chunks) for at, piece in enumerate(own)}
        sequences = {at: piece.sequence for at, piece in pieces.items()}
        text = _filled({at: s.tokens for at, s in sequences.items()}, (count, self.sizes.shape.text))
        hidden, scores = None, {}
        if method.causal:
            if any(piece.copies for piece in pieces.values()):
                self.copy_pages([[copy for piece in chunk for copy in piece.copies] for chunk in chunks])
            lengths = _filled({at: len(s.tokens) for at, s in sequences.items()}, (count,))
            read = Pieces(text, lengths, _filled({at: piece.size for at, piece in pieces.items()}, (count,)))  # type: ignore[arg-type]
            shape, cache = (limits.shards, limits.chunk, limits.run), self._cache(sequences, count)
            cache, chunk, hidden = programs.read(self.decoder.model, cache, read, shape, self.decoder.target_layers)
            self.state = self.state.replace(cache=cache)
            if type(method).follow_prompt is not Method.follow_prompt:
                self.state = self.state.replace(memory=programs.follow(self._light, self.state.memory, chunk))
            scores = self._score(chunks, chunk.hidden, lists)
        if pieces and not entries:
            jax.block_until_ready((hidden, self.state.memory))  # so that its time is charged to its own rows
            return Reading({}, scores)
        new = {at: (s, entries[s]) for at, s in sequences.items() if s in entries}
        return Reading(self._enter(text, hidden, new), scores)

    def run(self, pauses: Mapping[Sequence, int], passes: int, steering: Steering | None = None) -> Run:
        at = _filled({sequence.row: pause for sequence, pause in pauses.items()}, (self.sizes.rows,))
        arguments, opened = (self.decoder, self._state(pauses), passes, at, steering, self._most), None
        if steering is None or isinstance(self.decoder.method, Drafter):
            self.state, report = programs.run(*arguments)
        else:
            self.state, report, (is_open, proposal), logits = programs.run_blocks(*arguments)
            opened = (jax.tree.map(np.array, proposal), logits) if is_open else None
        return Run(_gains(report, {sequence.row: sequence for sequence in pauses}), opened)

    def open_pass(self, sequences: Iterable[Sequence]) -> tuple[Any, Any]:
        """A tree or a block's proposal, for the host to edit; and the block's logits."""
        active = _filled({sequence.row: True for sequence in sequences}, (self.sizes.rows,), dtype=bool)
        method = self.decoder.method
        decoder = self._light if isinstance(method, Drafter) and not method.asks_the_model else self.decoder
        self.state, draft, logits = programs.open_pass(decoder, self._state(sequences), active)
        draft = jax.tree.map(np.array, draft)
        if isinstance(method, Drafter):
            draft = draft.widened(self._forced_nodes(*draft.tokens.shape), np.pad)
        return draft, logits

    def propose_again(self, logits: Any, allowed: np.ndarray) -> Proposal:
        return jax.device_get(programs.propose_again(self._light, self.state, logits, allowed))

    def close_pass(self, sequences: Iterable[Sequence], draft: Any, allowed: np.ndarray | None) -> dict[Sequence, Gain]:
        decoder, draft = (self._light, Draft(draft, None)) if isinstance(draft, Proposal) else (self.decoder, draft)
        self.state, report = programs.step(decoder, self.state, draft, allowed, self._limits.reach + MOST_FORCED)
        return _gains(report, {sequence.row: sequence for sequence in sequences})

    def room(self, pause: int) -> int:
        """The length to which a row with this pause has pages."""
        return pause + self._limits.reach - 1

    def everything(self, *shape: int) -> np.ndarray:
        """Masks that allow every token."""
        return np.full((*shape, -(-self.decoder.model.config.vocab // 32)), 2**32 - 1, np.uint32)

    def copy_pages(self, copies: Items[Items[Copy]]) -> None:
        """Those of each shard, in order."""
        pages = np.full((2, len(self.sizes.pages), len(copies), self._limits.pieces), NO_PAGE, np.int32)
        for shard, pool in itertools.product(range(len(copies)), range(len(self.sizes.pages))):
            for turn, copy in enumerate(copy for copy in copies[shard] if copy.pool == pool):
                pages[:, pool, shard, turn] = copy.source, copy.target
        self.state = self.state.replace(cache=programs.copy_pages(self._pages(), *pages, self._mesh))

    def take_pages(self, shard: int, pages: Items[Items[int]]) -> tuple[Any, ...]:
        """Copies of some pages of each pool, which `put_pages` of any runner for this model takes."""
        room = (KEPT_STATES if window == STATE else self._columns for window in self._limits.paging.windows)
        return programs.take_pages(self._pages(), self._on_shard(shard, pages, room), self._mesh)

    def put_pages(self, taken: Items[Any], shard: int, pages: Items[Items[int]]) -> None:
        at = self._on_shard(shard, pages, (arrays[0].shape[1] for arrays in taken))
        self.state = self.state.replace(cache=programs.put_pages(self._pages(), taken, at, self._mesh))

    def _score(self, chunks: Chunks, hidden: Any, lists: bool) -> dict[Sequence, np.ndarray]:
        """Only the places that are wanted meet the head, a few at a time. With no pieces, it only compiles."""
        places, targets, spans = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list), {}
        for shard, pieces in enumerate(chunks):
            start = 0
            for sequence, size, *_ in pieces:
                first = sequence.scoring - sequence.cached
                if own := sequence.targets[: max(size - first, 0)]:
                    spans[sequence] = shard, slice(len(places[shard]), len(places[shard]) + len(own))
                    places[shard] += range(start + first, start + first + len(own))
                    targets[shard] += own
                start += round_up(size, self._limits.run)
        if any(chunks) and not spans:
            return {}
        group = min(self._limits.chunk, _SCORED_AT_ONCE)
        shape = len(chunks), round_up(max(map(len, places.values()), default=1), group)
        groups = zip(
            *(np.split(x, shape[1] // group, 1) for x in (_filled(places, shape, -1), _filled(targets, shape)))
        )
        scores = np.concatenate(
            jax.device_get([programs.score(self._light.model, hidden, *x, lists) for x in groups]), 1
        )
        return {sequence: scores[span] for sequence, span in spans.items()}

    def _on_shard(self, shard: int, pages: Items[Items[int]], room: Iterable[int]) -> list[np.ndarray]:
        pools = itertools.zip_longest(pages, room, fillvalue=())
        return [_filled({shard: own}, (self._limits.shards, count), NO_PAGE) for own, count in pools]  # type: ignore

    def _cache(self, sequences: Mapping[int, Sequence], rows: int) -> Cache:
        """The pages, with these sequences as its rows. The host owns the tables, and sends them with every call."""
        tables = [
            _filled({at: s.pages[pool] for at, s in sequences.items()}, (rows, self._columns), NO_PAGE)
            for pool in range(len(self.sizes.pages))
        ]
        return self.state.cache.with_rows(tables, _filled({at: s.cached for at, s in sequences.items()}, (rows,)))

    def _pages(self) -> Cache:
        """With an empty row on each shard, so that programs which only move pages always see one shape."""
        return self._cache({}, self._limits.shards)

    def _state(self, sequences: Iterable[Sequence]) -> State:
        return self.state.replace(cache=self._cache({s.row: s for s in sequences}, self.sizes.rows))

    def _enter(self, text: np.ndarray, hidden: Any, new: Mapping[int, tuple[Sequence, Entry]]) -> dict[Sequence, Gain]:
        sizes, nobody = self.sizes, (Sequence([], 0, 0, row=self.sizes.rows), Entry())
        sequences, entries = zip(*(new.get(at, nobody) for at in range(len(text))))

        def column(values: Iterable[Any], dtype: Any = np.int32) -> Any:
            return np.array(list(values), dtype)

        def lists(name: str, width: int, fill: int) -> np.ndarray:
            return _filled({at: getattr(entry, name) for at, entry in enumerate(entries)}, (len(text), width), fill)

        sampler = Sampler(
            keys=column((seed_words(entry.seed) for entry in entries), np.uint32),
            biased=column((bool(entry.bias) for entry in entries), bool),
            **{
                name: column(getattr(e, name) for e in entries)
                for name in ("logprobs", "top_logprobs", "min_new_tokens")
            },
            **{name: column((getattr(e.sampling, name) for e in entries), np.float32) for name in Sampling.numbers},
            room=programs.listed(self.decoder.model),
        )
        biases = [entry.bias for entry in entries]
        prompts = Prompts(
            text=text,
            lengths=column(len(s.tokens) for s in sequences),
            limits=column(s.end - s.prompt_length for s in sequences),
            stop_tokens=lists("stop_tokens", sizes.stop_tokens, -1),
            sampler=sampler,
            template=None if self.decoder.method.causal else lists("template", sizes.shape.outputs, NO_TEMPLATE),
            produced=column(len(s.tokens) - s.prompt_length for s in sequences),
            passes=column(entry.passes for entry in entries),
            bias=Bias.of(biases, power_of_two(max(_USUAL_BIASES, *map(len, biases)))),
        )
        allowed = np.stack([self.everything() if entry.allowed is None else entry.allowed for entry in entries])
        into, places = (self.state.rows, self.state.scratch), column(s.row for s in sequences)
        (rows, scratch), report = programs.enter(self._light, into, prompts, hidden, allowed, places)
        self.state = self.state.replace(rows=rows, scratch=scratch)
        return _gains(report, {at: sequence for at, (sequence, _) in new.items()})


def _filled(rows: Mapping[int, Any], shape: tuple[int, ...], fill: int = 0, dtype: Any = np.int32) -> np.ndarray:
    """An array with the given values, or beginnings of rows."""
    array = np.full(shape, fill, dtype)
    for row, values in rows.items():
        array[(row, slice(len(values))) if len(shape) > 1 else row] = values
    return array


def _gains(report: Report, sequences: Mapping[int, Sequence]) -> dict[Sequence, Gain]:
    report = jax.device_get(report)

    def gain(at: int) -> Gain:
        tokens, scores, commits = (x[at, : report.counts[at]] for x in (report.tokens, report.scores, report.commits))
        totals, tally = (int(report.passes[at]), int(report.cached[at])), np.array([x[at] for x in report.tally])
        return Gain(
            Status(report.status[at]), *totals, tokens.tolist(), scores, commits.tolist(), tally, int(report.behind[at])
        )

    return {sequence: gain(at) for at, sequence in sequences.items()}
