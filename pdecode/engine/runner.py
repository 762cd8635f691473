"""Holds the device's state, and dispatches the scheduler's plans on it. It touches no text.

A step that only decodes is one program, which loops on the device. One that has prompts, or masks from the host, is a
single pass in three parts: `open_pass` drafts, `run_pass` runs the model, and `close_pass` commits.
"""

import functools
from collections.abc import Mapping
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.launch import power_of_two
from pdecode import sharding
from pdecode.decoding import widths
from pdecode.decoding.device_masks import DeviceMasks
from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Drafter
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.methods.blocks import Proposal
from pdecode.decoding.prefill import Chunk
from pdecode.decoding.state import State
from pdecode.decoding.tree import Pass, Tree
from pdecode.engine import inputs, programs
from pdecode.engine.block_manager import NO_PAGE
from pdecode.engine.plans import KEPT_STATES, Copy, Limits, Plan, Sequence
from pdecode.engine.programs import Sizes
from pdecode.engine.step import NewRequest, Step
from pdecode.models import PagedModel
from pdecode.models.bank import Banks, BankSize, Loras, empty_banks, with_banks, with_slot

_PAGES_AT_ONCE = 4  # A `PromptCache` holds pages in groups of so many, so that a text's length decides no program.


class Decoders(NamedTuple):
    """What a runner chooses among, so that its programs and its speculation follow the load. All work on one state.

    Attributes:
        widest: Its method gives that state its form, and starts the rows.
        by_rows: One for each number of a shard's rows that a step is compiled for, in rising order.
        beside_prefill: The one for all rows in a pass that they share with prompts, which leave no arithmetic spare.
    """

    widest: Decoder
    by_rows: dict[int, Decoder]
    beside_prefill: Decoder

    def with_model(self, model: PagedModel) -> "Decoders":
        return jax.tree.map(lambda x: x.replace(model=model), self, is_leaf=lambda x: isinstance(x, Decoder))


class Runner:
    def __init__(self, decoders: Decoders, sizes: Sizes, limits: Limits, memory: Any, bank: BankSize | None) -> None:
        self.sizes, self.limits, self.bank_size, self._mesh = sizes, limits, bank, decoders.widest.model.mesh
        self._given, self._first_memory = decoders, memory
        self._banks: Banks | None = None
        self.state = self._allocate()
        # Blocks run the model while they draft, and a tree that is split over devices has no place for prompts.
        plain_trees = isinstance(decoders.widest.method, Drafter) and sharding.tree_shards(self._mesh) == 1
        self._mixes = bool(limits.beside_decoding) and plain_trees

    def sleep(self) -> None:
        """Frees the cache's pages and the adapters' slots, once the programs in flight are done with them."""
        jax.block_until_ready(self.state)
        self.state, self._banks = self.state.replace(cache=None), None
        self.use(self._given)

    def wake(self) -> None:
        if self.state.cache is None:
            self.state = self.state.replace(cache=self._allocate().cache)

    def load_adapters(self, slots: Items[Loras | None]) -> None:
        """Fills the slots that do not yet hold what they should."""
        stale = {at: loras for at, loras in enumerate(slots) if loras is not None and self._loaded.get(at) is not loras}
        if stale and self._banks:
            for at, loras in stale.items():
                self._banks, self._loaded[at] = with_slot(self._given.widest.model, self._banks, at, loras), loras
            self.use(self._given)

    def _allocate(self) -> State:
        if self.bank_size:  # Filling a slot with nothing compiles what an adapter will need.
            model = self._given.widest.model
            self._banks = with_slot(model, empty_banks(model, self.bank_size), 0, {})
        self._loaded: dict[int, Loras] = {}
        self.use(self._given)
        return programs.vacant(self.decoders.widest, self.sizes, self._first_memory, self.limits.reach)

    def use(self, decoders: Decoders) -> None:
        """Switches to decoders that differ from the first only in their weights."""
        self._given, self._light = decoders, functools.cache(Decoder.without_layers)
        self.decoders = decoders.with_model(with_banks(decoders.widest.model, self._banks)) if self._banks else decoders
        self.forced_nodes = functools.cache(lambda decoder, *shape: decoder.method.forced_nodes(decoder.model, *shape))
        self.spare_tokens = functools.cache(functools.partial(widths.spare_tokens, decoders.widest.model))

    def begin(
        self, plan: Plan, requests: Mapping[Sequence, NewRequest], lists: bool = False, rows: int | None = None
    ) -> Step:
        """Sends a plan's changes to the device, and returns its step. Prompts that share no pass are prefilled now.

        Args:
            plan: What the scheduler has planned.
            requests: The settings of the sequences whose prefill ends in it.
            lists: Whether the prompts' scores name the likeliest tokens.
            rows: The batch size for each shard. By default it is the smallest that holds the rows that decode.
        """
        limits, decoders, mixed = self.limits, self.decoders, self.is_mixed(plan)
        self._make_room_for(list(requests.values()))
        for changes in inputs.changes_of(plan):
            self._write(changes)
        if any(plan.copies):
            self._copy_pages(plan.copies)
        sizes = [limits.rows // limits.shards] if mixed else [rows] if rows else decoders.by_rows
        batch, slots = inputs.batch_of(plan, limits, sizes)
        decoder = decoders.beside_prefill if mixed else decoders.by_rows[len(batch.pauses) // limits.shards]
        step = Step(plan, requests, lists, decoder, batch, slots)
        if plan.budget and not mixed:
            self._prefill(step)
        return step

    def dispatch(self, step: Step) -> None:
        """Dispatches the rest of a step in which no row is constrained."""
        if self.is_mixed(step.plan):
            seen = self.run_pass(step, self.open_pass(step)[0])
            if step.slots:
                self.close_pass(step, seen, None)
        elif step.slots:
            self.run(step)

    def is_mixed(self, plan: Plan) -> bool:
        """Returns whether its prompts share a pass with its rows that decode."""
        return bool(plan.budget) and self._mixes

    def run(self, step: Step, *masks: DeviceMasks | np.ndarray) -> None:
        """Loops on the device. `masks` are as for `programs.run`."""
        self.state, report = programs.run(step.decoder, self.state, step.batch, step.passes, *masks)
        step.expect(report, step.slots)

    def prepare_run(self) -> None:
        """Has the loop compiled or loaded in another thread, while this one sees to the prefill."""
        [(rows, decoder)] = self.decoders.by_rows.items()
        batch, _ = inputs.batch_of(Plan.empty(self.limits.shards), self.limits, [rows])
        programs.run.prepare(decoder, self.state, batch, 1)

    def run_blocks(self, step: Step, *masks: DeviceMasks | np.ndarray) -> tuple[Proposal, Any] | None:
        """Loops, and waits for that. If it has stopped inside a pass, returns what `open_pass` would for that pass."""
        results = programs.run_blocks(step.decoder, self.state, step.batch, step.passes, *masks)
        self.state, report, (is_open, pauses, proposal), logits = results
        step.expect(report, step.slots)
        step.batch = step.batch._replace(pauses=np.asarray(pauses))
        return (proposal, logits) if is_open else None

    def open_pass(self, step: Step) -> tuple[Any, Any]:
        """Returns a tree or a block's proposal, and the block's logits."""
        if isinstance(method := step.decoder.method, Autoregressive):  # `run_pass` fills in the root.
            return Tree(*np.zeros((2, step.rows, 1), np.int32)), None
        decoder = (
            self._light(step.decoder) if isinstance(method, Drafter) and not method.asks_the_model else step.decoder
        )
        self.state, draft, logits = programs.open_pass(decoder, self.state, step.batch)
        return draft, logits

    def run_pass(self, step: Step, tree: Tree, allowed: np.ndarray | None = None) -> Pass:
        """Runs the model on a tree, and on the prompts of a mixed step."""
        if not self.is_mixed(step.plan):
            return programs.run_pass(step.decoder, self.state, step.batch, tree, allowed)
        chunk = inputs.chunk_of(step.plan, self.limits)
        self.state, seen, *prefilled = programs.run_pass_beside_prefill(
            step.decoder, self.state, step.batch, tree, *chunk
        )
        self._after_prefill(step, *prefilled)
        return seen

    def propose_again(self, step: Step, logits: Any, allowed: np.ndarray) -> Proposal:
        return programs.propose_again(self._light(step.decoder), self.state, step.batch, logits, allowed)

    def close_pass(self, step: Step, seen: Pass | Proposal, allowed: np.ndarray | None) -> None:
        self.state, report = programs.close_pass(self._light(step.decoder), self.state, step.batch, seen, allowed)
        step.expect(report, step.slots)

    def idle_steps(self, scores: bool = False) -> list[Step]:
        """Returns a step with nothing to do for each batch size and each token budget, to compile their programs.

        With `scores`, those include the one that scores prompts.
        """
        plans = [Plan.empty(self.limits.shards) for _ in self.limits.budgets]
        for plan, budget in zip(plans, self.limits.budgets):
            plan.budget = budget
        decoding = [self.begin(Plan.empty(self.limits.shards), {}, rows=rows) for rows in self.decoders.by_rows]
        return decoding + [self.begin(plan, {}, scores) for plan in plans]

    def warm_up(self) -> None:
        """Compiles every program that requests without constraints need, whatever their number and their lengths."""
        for step in self.idle_steps():
            if self.is_mixed(step.plan):
                self.close_pass(step, self.run_pass(step, self.open_pass(step)[0]), None)
            elif not step.plan.budget:
                self.run(step)
        self._write(inputs.no_changes())
        if self.limits.causal:
            self._copy_pages([[] for _ in range(self.limits.shards)])

    def room(self, step: Step, sequence: Sequence) -> int:
        """Returns the length to which a row that decodes has pages."""
        return step.plan.pauses[sequence] + self.limits.reach - 1

    def everything(self, *shape: int) -> np.ndarray:
        """Returns masks that allow every token."""
        return np.full((*shape, -(-self.state.rows.vocab // 32)), 2**32 - 1, np.uint32)

    def take_pages(self, shard: int, pages: Items[Items[int]]) -> tuple[list[Any], ...]:
        """Returns copies of some pages of each pool, which `put_pages` of any runner for this model takes."""
        return tuple(
            [programs.take_pages(pool, at, self._mesh) for at in self._groups(index, shard, pages[index])]
            for index, pool in enumerate(self.state.cache.pools)
        )

    def read_routing(self, shard: int, pages: Items[int]) -> np.ndarray:
        """Returns the experts [tokens, layers, top_k] in some pages of a model's first pool, which holds them."""
        spec: Any = self.decoders.widest.model.routing_spec
        taken = [programs.take_pages(self.state.cache.pools[0], at, self._mesh) for at in self._groups(0, shard, pages)]
        return np.concatenate([spec.in_pages(keys[0], values[0]) for keys, values in jax.device_get(taken)])

    def put_pages(self, taken: Items[Items[Any]], shard: int, pages: Items[Items[int]]) -> None:
        pools = list(self.state.cache.pools)
        for index, groups in enumerate(taken):
            for group, at in zip(groups, self._groups(index, shard, pages[index])):
                pools[index] = programs.put_pages(pools[index], group, at, self._mesh)
        self.state = self.state.replace(cache=self.state.cache.replace(pools=tuple(pools)))

    def _groups(self, pool: int, shard: int, pages: Items[int]) -> list[np.ndarray]:
        size = KEPT_STATES if self.limits.cache_layout.pools[pool].recurrent else _PAGES_AT_ONCE
        groups = (pages[at : at + size] for at in range(0, len(pages), size))
        return [inputs.filled({shard: group}, (self.limits.shards, size), NO_PAGE) for group in groups]

    def _make_room_for(self, requests: list[NewRequest]) -> None:
        """Lengthens the rows' lists of stop tokens and biases, in the rare case that a request has more."""
        rows = self.state.rows
        stop_tokens = power_of_two(max((len(x.stop_tokens) for x in requests), default=0)) - rows.stop_tokens.shape[1]
        biases = power_of_two(max((len(x.bias) for x in requests), default=0)) - rows.bias.ids.shape[1]
        if stop_tokens > 0 or biases > 0:
            rows = programs.with_longer_lists(rows, max(stop_tokens, 0), max(biases, 0), self._mesh)
            self.state = self.state.replace(rows=rows)

    def _write(self, changes: np.ndarray) -> None:
        cache, rows = self.state.cache, self.state.rows
        arrays = [rows.text, cache.lengths, cache.adapters, *(pool.table for pool in cache.pools)]
        text, lengths, adapters, *tables = programs.write(arrays, changes, self._mesh)
        self.state = self.state.replace(cache=cache.with_rows(tables, lengths, adapters), rows=rows.replace(text=text))

    def _copy_pages(self, copies: list[list[Copy]]) -> None:
        cache = programs.copy_pages(self.state.cache, *inputs.copies_of(copies, self.limits), self._mesh)
        self.state = self.state.replace(cache=cache)

    def _prefill(self, step: Step) -> None:
        if not self.limits.causal:
            return self._enter(step, None)
        model, state = self.decoders.widest.model, self.state
        chunk = inputs.chunk_of(step.plan, self.limits)
        layers = self.decoders.widest.method.layers_shown(model)
        cache, *prefilled = programs.prefill(model, state.cache, state.rows.text, *chunk, layers)
        self.state = state.replace(cache=cache)
        self._after_prefill(step, *prefilled)

    def _after_prefill(self, step: Step, chunk: Chunk, last: Any) -> None:
        """A step with no prompts only compiles, and so runs every part."""
        plan, light, state = step.plan, self._light(self.decoders.widest), self.state
        step.prefilled, idle = (last,), not any(plan.chunks)
        if light.method.follows_prompts:
            self.state = state.replace(memory=programs.follow(light, state.memory, chunk, state.rows.text))
        if any(chunk.targets for chunk in plan.prefills) or (idle and step.lists):
            groups, spans = inputs.scored_places(plan, self.limits)
            step.scores = [programs.score(light.model, chunk.hidden, *group, step.lists) for group in groups], spans
        if any(plan.snapshots):
            self._copy_pages(plan.snapshots)
        if step.requests or idle:
            self._enter(step, last)

    def _enter(self, step: Step, hidden: Any) -> None:
        limits, state = self.limits, self.state
        own, count = limits.rows // limits.shards, limits.shards * limits.pieces
        entering = inputs.entering(step.plan, limits, step.requests)
        new = {at: (sequence, step.requests[sequence]) for sequence, at in entering.items()}
        allowed = self.everything(count)
        for at, (_, request) in new.items():
            if request.allowed is not None:
                allowed[at] = request.allowed
        rows_in_shard = {at: sequence.row % own for sequence, at in entering.items()}
        places = inputs.filled(rows_in_shard, (count,), own).reshape(limits.shards, -1)
        prompts, light = inputs.prompts_of(new, count, state.rows), self._light(self.decoders.widest)
        if light.method.keeps_scratch:
            prompts = prompts._replace(scratch=inputs.scratch_of(new, count, state.scratch))
        (rows, scratch), report = programs.enter(light, (state.rows, state.scratch), prompts, hidden, allowed, places)
        self.state = state.replace(rows=rows, scratch=scratch)
        step.expect(report, entering, decodes=False)
