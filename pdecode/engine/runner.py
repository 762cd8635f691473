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
from pdecode.decoding.device_masks import DeviceMasks
from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Drafter, Method
from pdecode.decoding.methods.blocks import OpenBlock, Proposal
from pdecode.decoding.prefill import Pieces
from pdecode.decoding.state import NO_TEMPLATE, Prompts, State, Status
from pdecode.decoding.widths import MOST_FORCED
from pdecode.engine import programs
from pdecode.engine.block_manager import NO_PAGE
from pdecode.engine.plans import AHEAD, KEPT_STATES, Chunks, Copy, Limits, Sequence
from pdecode.engine.programs import Report, Sizes
from pdecode.models import Cache
from pdecode.sampling import Logprobs, Sampler, Sampling
from pdecode.sampling.draw import Bias
from pdecode.sampling.noise import seed_words

_USUAL_BIASES = 1024  # of a row; more than so many compile the program that starts rows again
_SCORED_AT_ONCE = 64  # tokens of a chunk, whose logits exist at one time


class NewRequest(NamedTuple):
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


class StepOutput(NamedTuple):
    """What one call did for one row."""

    status: Status
    passes: int  # in all
    cached: int  # in all
    tokens: list[int]
    scores: np.ndarray
    commits: list[int]
    tally: np.ndarray
    behind: int = 0  # see `Method.behind`


class PrefillOutput(NamedTuple):
    outputs: dict[Sequence, StepOutput]
    scores: dict[Sequence, np.ndarray]  # of those of its `targets` that the chunk predicts


class Run(NamedTuple):
    outputs: dict[Sequence, StepOutput]
    opened: tuple[Any, Any] | None  # as from `open_pass`, if the last pass waits for the host


class Runner:
    def __init__(self, decoder: Decoder, sizes: Sizes, limits: Limits, memory: Any) -> None:
        self.sizes, self._limits, self._mesh = sizes, limits, decoder.model.mesh
        self.use(decoder)
        self._most = AHEAD + limits.reach + 1  # tokens that a row gains in a call; a forced end needs no page
        self.state: State = programs.vacant(decoder, sizes, memory, self._most)
        self._columns = limits.cache_layout.pages(sizes.shape.text)

    def use(self, decoder: Decoder) -> None:
        """Switches to a decoder that differs from the first only in its weights."""
        self.decoder, self._light = decoder, decoder.without_layers()
        if isinstance(decoder.method, Drafter):
            self._forced_nodes = functools.cache(functools.partial(decoder.method.forced_nodes, decoder.model))

    def prefill(self, chunks: Chunks, requests: Mapping[Sequence, NewRequest], lists: bool = False) -> PrefillOutput:
        """Prefills the chunks, and starts the new `requests`. With `lists`, scores name the likeliest tokens."""
        limits, method, count = self._limits, self.decoder.method, self._limits.shards * self._limits.pieces
        pieces = {shard * limits.pieces + at: piece for shard, own in enumerate(chunks) for at, piece in enumerate(own)}
        sequences = {at: piece.sequence for at, piece in pieces.items()}
        text = _filled({at: s.tokens for at, s in sequences.items()}, (count, self.sizes.shape.text))
        hidden, scores = None, {}
        if method.causal:
            if any(piece.copies for piece in pieces.values()):
                self.copy_pages([[copy for piece in chunk for copy in piece.copies] for chunk in chunks])
            lengths = _filled({at: len(s.tokens) for at, s in sequences.items()}, (count,))
            packed = Pieces(text, lengths, _filled({at: piece.size for at, piece in pieces.items()}, (count,)))  # type: ignore[arg-type]
            shape, cache = (limits.shards, limits.chunk, limits.run), self._cache(sequences, count)
            model, layers = self.decoder.model, self.decoder.target_layers
            cache, chunk, hidden = programs.prefill(model, cache, packed, shape, layers)
            self.state = self.state.replace(cache=cache)
            if type(method).follow_prompt is not Method.follow_prompt:
                self.state = self.state.replace(memory=programs.follow(self._light, self.state.memory, chunk))
            scores = self._score(chunks, chunk.hidden, lists)
        if pieces and not requests:
            jax.block_until_ready((hidden, self.state.memory))  # so that its time is charged to its own rows
            return PrefillOutput({}, scores)
        new = {at: (s, requests[s]) for at, s in sequences.items() if s in requests}
        return PrefillOutput(self._enter(text, hidden, new), scores)

    def run(self, pauses: Mapping[Sequence, int], passes: int, device_masks: DeviceMasks | None = None) -> Run:
        at = _filled({sequence.row: pause for sequence, pause in pauses.items()}, (self.sizes.rows,))
        arguments, opened = (self.decoder, self._state(pauses), passes, at, device_masks, self._most), None
        if device_masks is None or isinstance(self.decoder.method, Drafter):
            self.state, report = programs.run(*arguments)
        else:
            self.state, report, (is_open, proposal), logits = programs.run_blocks(*arguments)
            opened = (jax.tree.map(np.array, proposal), logits) if is_open else None
        return Run(_outputs(report, {sequence.row: sequence for sequence in pauses}), opened)

    def open_pass(self, sequences: Iterable[Sequence]) -> tuple[Any, Any]:
        """Returns a tree or a block's proposal, for the host to edit, and the block's logits."""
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

    def close_pass(
        self, sequences: Iterable[Sequence], draft: Any, allowed: np.ndarray | None
    ) -> dict[Sequence, StepOutput]:
        decoder, draft = (self._light, OpenBlock(draft, None)) if isinstance(draft, Proposal) else (self.decoder, draft)
        self.state, report = programs.step(decoder, self.state, draft, allowed, self._limits.reach + MOST_FORCED)
        return _outputs(report, {sequence.row: sequence for sequence in sequences})

    def room(self, pause: int) -> int:
        """Returns the length to which a row with this pause has pages."""
        return pause + self._limits.reach - 1

    def everything(self, *shape: int) -> np.ndarray:
        """Masks that allow every token."""
        return np.full((*shape, -(-self.decoder.model.config.vocab_size // 32)), 2**32 - 1, np.uint32)

    def copy_pages(self, copies: Items[Items[Copy]]) -> None:
        """Copies pages within each shard, in order."""
        pages = np.full((2, len(self.sizes.pages), len(copies), self._limits.pieces), NO_PAGE, np.int32)
        for shard, pool in itertools.product(range(len(copies)), range(len(self.sizes.pages))):
            for at, copy in enumerate(copy for copy in copies[shard] if copy.pool == pool):
                pages[:, pool, shard, at] = copy.source, copy.target
        self.state = self.state.replace(cache=programs.copy_pages(self._pages(), *pages, self._mesh))

    def take_pages(self, shard: int, pages: Items[Items[int]]) -> tuple[Any, ...]:
        """Copies of some pages of each pool, which `put_pages` of any runner for this model takes."""
        room = (KEPT_STATES if x.recurrent else self._columns for x in self._limits.cache_layout.pools)
        return programs.take_pages(self._pages(), self._on_shard(shard, pages, room), self._mesh)

    def put_pages(self, taken: Items[Any], shard: int, pages: Items[Items[int]]) -> None:
        at = self._on_shard(shard, pages, (arrays[0].shape[1] for arrays in taken))
        self.state = self.state.replace(cache=programs.put_pages(self._pages(), taken, at, self._mesh))

    def _score(self, chunks: Chunks, hidden: Any, lists: bool) -> dict[Sequence, np.ndarray]:
        """Scores the prompts' tokens.

        Only the places that are wanted meet the head, a few at a time. With no pieces, it only compiles.
        """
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
        columns = _filled(places, shape, -1), _filled(targets, shape)
        groups = zip(*(np.split(x, shape[1] // group, 1) for x in columns))
        scored = [programs.score(self._light.model, hidden, *x, lists) for x in groups]
        scores = np.concatenate(jax.device_get(scored), 1)
        return {sequence: scores[span] for sequence, span in spans.items()}

    def _on_shard(self, shard: int, pages: Items[Items[int]], room: Iterable[int]) -> list[np.ndarray]:
        pools = itertools.zip_longest(pages, room, fillvalue=())
        return [_filled({shard: own}, (self._limits.shards, count), NO_PAGE) for own, count in pools]  # type: ignore

    def _cache(self, sequences: Mapping[int, Sequence], rows: int) -> Cache:
        """Returns the pages as a cache whose rows are these sequences.

        The host owns the tables, and sends them with every call.
        """
        by_pool = ({at: s.pages[pool] for at, s in sequences.items()} for pool in range(len(self.sizes.pages)))
        tables = [_filled(pages, (rows, self._columns), NO_PAGE) for pages in by_pool]
        return self.state.cache.with_rows(tables, _filled({at: s.cached for at, s in sequences.items()}, (rows,)))

    def _pages(self) -> Cache:
        """Returns the cache with an empty row on each shard, so that programs which only move pages always see one
        shape.
        """
        return self._cache({}, self._limits.shards)

    def _state(self, sequences: Iterable[Sequence]) -> State:
        return self.state.replace(cache=self._cache({s.row: s for s in sequences}, self.sizes.rows))

    def _enter(
        self, text: np.ndarray, hidden: Any, new: Mapping[int, tuple[Sequence, NewRequest]]
    ) -> dict[Sequence, StepOutput]:
        sizes, nobody = self.sizes, (Sequence([], 0, 0, row=self.sizes.rows), NewRequest())
        sequences, requests = zip(*(new.get(at, nobody) for at in range(len(text))))

        def column(values: Iterable[Any], dtype: Any = np.int32) -> Any:
            return np.array(list(values), dtype)

        def lists(name: str, width: int, fill: int) -> np.ndarray:
            return _filled({at: getattr(x, name) for at, x in enumerate(requests)}, (len(text), width), fill)

        whole_numbers = "logprobs", "top_logprobs", "min_new_tokens"
        sampler = Sampler(
            keys=column((seed_words(request.seed) for request in requests), np.uint32),
            biased=column((bool(request.bias) for request in requests), bool),
            **{name: column(getattr(x, name) for x in requests) for name in whole_numbers},
            **{name: column((getattr(x.sampling, name) for x in requests), np.float32) for name in Sampling.numbers},
            room=programs.listed(self.decoder.model),
        )
        biases = [request.bias for request in requests]
        prompts = Prompts(
            text=text,
            lengths=column(len(s.tokens) for s in sequences),
            limits=column(s.end - s.prompt_length for s in sequences),
            stop_tokens=lists("stop_tokens", sizes.stop_tokens, -1),
            sampler=sampler,
            template=None if self.decoder.method.causal else lists("template", sizes.shape.outputs, NO_TEMPLATE),
            produced=column(len(s.tokens) - s.prompt_length for s in sequences),
            passes=column(request.passes for request in requests),
            bias=Bias.of(biases, power_of_two(max(_USUAL_BIASES, *map(len, biases)))),
        )
        allowed = np.stack([self.everything() if request.allowed is None else request.allowed for request in requests])
        into, places = (self.state.rows, self.state.scratch), column(s.row for s in sequences)
        (rows, scratch), report = programs.enter(self._light, into, prompts, hidden, allowed, places)
        self.state = self.state.replace(rows=rows, scratch=scratch)
        return _outputs(report, {at: sequence for at, (sequence, _) in new.items()})


def _filled(rows: Mapping[int, Any], shape: tuple[int, ...], fill: int = 0, dtype: Any = np.int32) -> np.ndarray:
    """Returns an array with the given values, or beginnings of rows."""
    array = np.full(shape, fill, dtype)
    for row, values in rows.items():
        array[(row, slice(len(values))) if len(shape) > 1 else row] = values
    return array


def _outputs(report: Report, sequences: Mapping[int, Sequence]) -> dict[Sequence, StepOutput]:
    report = jax.device_get(report)

    def output(at: int) -> StepOutput:
        tokens, scores, commits = (x[at, : report.counts[at]] for x in (report.tokens, report.scores, report.commits))
        totals, tally = (int(report.passes[at]), int(report.cached[at])), np.array([x[at] for x in report.tally])
        status, behind = Status(report.status[at]), int(report.behind[at])
        return StepOutput(status, *totals, tokens.tolist(), scores, commits.tolist(), tally, behind)

    return {sequence: output(at) for at, sequence in sequences.items()}
