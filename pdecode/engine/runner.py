"""Holds the device's state, and carries out the scheduler's plans on it. It touches no text."""

import itertools
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import jax
import numpy as np

from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Drafter, Method
from pdecode.decoding.methods.blocks import Draft, Proposal
from pdecode.decoding.prefill import Pieces
from pdecode.decoding.state import NO_TEMPLATE, Prompts, State, Status
from pdecode.engine import programs
from pdecode.engine.pages import NO_PAGE
from pdecode.engine.plans import AHEAD, KEPT_STATES, Chunks, Copy, Limits, Sequence
from pdecode.engine.programs import Report, Sizes
from pdecode.models import Cache
from pdecode.models.paging import STATE
from pdecode.sampling import Logprobs, Sampler, Sampling
from pdecode.sampling.noise import seed_words


class Entry(NamedTuple):
    """What a row needs, beside its text, to start or resume."""

    seed: int = 0
    sampling: Sampling = Sampling()
    logprobs: Logprobs = Logprobs.NONE
    stop_tokens: Items[int] = ()
    template: Items[int] = ()
    passes: int = 0
    allowed: np.ndarray | None = None  # a constraint's mask for the first token


class Gain(NamedTuple):
    """What one call did for one row."""

    status: Status
    passes: int  # in all
    cached: int  # in all
    tokens: list[int]
    logprobs: list[float]
    commits: list[int]
    tally: np.ndarray
    behind: int = 0  # see `Method.behind`


class Runner:
    def __init__(self, decoder: Decoder, sizes: Sizes, limits: Limits, memory: Any) -> None:
        self.decoder, self.sizes, self._limits = decoder, sizes, limits
        self._light, self._mesh = decoder.without_layers(), decoder.model.mesh
        self.state: State = programs.vacant(decoder, sizes, memory)
        self._columns = limits.paging.pages(sizes.shape.text)

    def read(self, chunks: Chunks, entries: Mapping[Sequence, Entry]) -> dict[Sequence, Gain]:
        """Reads the chunks, and starts the sequences that have `entries`."""
        limits, method, count = self._limits, self.decoder.method, self._limits.shards * self._limits.pieces
        pieces = {shard * limits.pieces + at: piece for shard, own in enumerate(chunks) for at, piece in enumerate(own)}
        sequences = {at: piece.sequence for at, piece in pieces.items()}
        text = _filled({at: s.tokens for at, s in sequences.items()}, (count, self.sizes.shape.text))
        hidden = None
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
        if pieces and not entries:
            jax.block_until_ready((hidden, self.state.memory))  # so that its time is charged to its own rows
            return {}
        return self._enter(text, hidden, {at: (s, entries[s]) for at, s in sequences.items() if s in entries})

    def run(self, pauses: Mapping[Sequence, int], passes: int) -> dict[Sequence, Gain]:
        at = _filled({sequence.row: pause for sequence, pause in pauses.items()}, (self.sizes.rows,))
        self.state, report = programs.run(self.decoder, self._state(pauses), passes, at, AHEAD + self._limits.reach)
        return _gains(report, {sequence.row: sequence for sequence in pauses})

    def open_pass(self, sequences: Iterable[Sequence]) -> tuple[Any, Any]:
        """A tree or a block's proposal, for the host to edit; and the block's logits."""
        active = _filled({sequence.row: True for sequence in sequences}, (self.sizes.rows,), dtype=bool)
        method = self.decoder.method
        decoder = self._light if isinstance(method, Drafter) and not method.asks_the_model else self.decoder
        self.state, draft, logits = programs.open_pass(decoder, self._state(sequences), active)
        return jax.tree.map(np.array, draft), logits

    def propose_again(self, logits: Any, allowed: np.ndarray) -> Proposal:
        return jax.device_get(programs.propose_again(self._light, self.state, logits, allowed))

    def close_pass(self, sequences: Iterable[Sequence], draft: Any, allowed: np.ndarray | None) -> dict[Sequence, Gain]:
        decoder, draft = (self._light, Draft(draft, None)) if isinstance(draft, Proposal) else (self.decoder, draft)
        self.state, report = programs.step(decoder, self.state, draft, allowed, self._limits.reach)
        return _gains(report, {sequence.row: sequence for sequence in sequences})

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

        settings = {name: column((getattr(e.sampling, name) for e in entries), np.float32) for name in Sampling.traced}
        keys, modes = column((seed_words(e.seed) for e in entries), np.uint32), column(e.logprobs for e in entries)
        prompts = Prompts(
            text=text,
            lengths=column(len(s.tokens) for s in sequences),
            limits=column(s.end - s.prompt_length for s in sequences),
            stop_tokens=lists("stop_tokens", sizes.stop_tokens, -1),
            sampler=Sampler(keys, modes, **settings),
            template=None if self.decoder.method.causal else lists("template", sizes.shape.outputs, NO_TEMPLATE),
            produced=column(len(s.tokens) - s.prompt_length for s in sequences),
            passes=column(entry.passes for entry in entries),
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
        tokens, logprobs, commits = (
            values[at, : report.counts[at]].tolist() for values in (report.tokens, report.logprobs, report.commits)
        )
        totals, tally = (int(report.passes[at]), int(report.cached[at])), np.array([x[at] for x in report.tally])
        return Gain(Status(report.status[at]), *totals, tokens, logprobs, commits, tally, int(report.behind[at]))

    return {sequence: gain(at) for at, sequence in sequences.items()}
