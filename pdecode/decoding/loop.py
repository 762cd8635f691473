"""The one driver loop, and the shapes that its programs are compiled for."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.launch import power_of_two, round_up
from pdecode import sharding
from pdecode.checks import check_type
from pdecode.decoding import widths
from pdecode.decoding.method import Drafter, Method
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.methods.blocks import BlockMethod
from pdecode.decoding.methods.choice import resolved
from pdecode.decoding.prefill import Chunk
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tuning import graphs_for
from pdecode.decoding.verifier import extend
from pdecode.errors import CheckpointError, SettingError
from pdecode.head import AutomaticHead, CertifiedHead, DenseHead, Head
from pdecode.models import Cache, CacheLayout, PagedModel

_SMALLEST_BUCKET = 128
_LARGEST_STEP = 2048
_CANVAS_STEP = 32


def bucket(tokens: int) -> int:
    """Powers of two, then multiples of 2,048. Attention's cost follows the tokens in use, so slack is only memory."""
    return min(max(power_of_two(tokens), _SMALLEST_BUCKET), round_up(tokens, _LARGEST_STEP))


class Shape(NamedTuple):
    text: int  # the most tokens of a prompt and its output
    outputs: int  # the most new tokens

    @staticmethod
    def fitting(method: Method, prompt: int, limit: int) -> "Shape":
        """Returns the bucket for prompts of up to `prompt` tokens."""
        if not method.causal:  # every place on a canvas is paid for in every pass, so its buckets are fine
            return Shape(round_up(prompt + limit, _CANVAS_STEP), round_up(limit, _CANVAS_STEP))
        return Shape(bucket(prompt + limit), bucket(prompt + limit))


_interned = functools.lru_cache(maxsize=64)(lambda layout: layout)  # so that comparing two is mostly instant


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Decoder:
    """The three parts that decoding reads and never changes.

    It is flattened once. Walking a model's hundreds of parts would add half a millisecond to every call.
    """

    model: PagedModel
    head: Head
    method: Method

    @functools.cached_property
    def _flat(self) -> tuple[list[Any], Any]:
        leaves, layout = jax.tree.flatten((self.model, self.head, self.method))
        return leaves, _interned(layout)

    @functools.cached_property
    def graphs(self) -> str:
        """How its loops use CUDA graphs."""
        return graphs_for(self.model)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self._flat

    @classmethod
    def tree_unflatten(cls, layout: Any, leaves: Any) -> "Decoder":
        return cls(*jax.tree.unflatten(layout, leaves))

    def replace(self, **changes: Any) -> "Decoder":
        return dataclasses.replace(self, **changes)

    @staticmethod
    def assemble(model: PagedModel, method: Any, head: Any, batch: int) -> "Decoder":
        """Fills in the defaults, and refuses what cannot be combined."""
        check_type("method", method, Method, "pdecode.Lookahead()")
        if not isinstance(head, DenseHead | AutomaticHead | None):
            check_type("head", head, CertifiedHead, "pdecode.certified_head(lm)")
        model.check_has_a_head("Decoding")
        model = model.located()
        method = resolved(method, model, batch)
        if isinstance(head, CertifiedHead):
            if isinstance(method, BlockMethod):
                raise SettingError(
                    "A certified head cannot serve unverified blocks or masked diffusion: "
                    "their reveal rules need the probability of every token."
                )
            if head.bound.shape != model.output.weight.shape:
                raise CheckpointError("This certified head was built for another model. Build a new one.")
            # A drafter ranks by the int8 sketch, which then serves the proof.
            if not isinstance(method, Autoregressive):
                head = head.replace(coarse=None)
        return Decoder(model if method.uses_draft else model.without_draft(), head or DenseHead(), method)

    @property
    def cache_layout(self) -> CacheLayout:
        cache_layout = self.model.cache_layout
        return cache_layout if self.method.uses_cache else CacheLayout(cache_layout.page_size)

    def without_layers(self) -> "Decoder":
        return self.replace(model=self.model.without_layers())

    def empty_cache(self, pages: Sequence[int], shards: int) -> Cache:
        return self.model.empty_cache(pages if self.method.uses_cache else (), shards)

    def follow(self, memory: Any, chunk: Chunk) -> Any:
        return self.method.follow_prompt(self.model, self.head, memory, chunk)

    def enter(self, rows: Rows, hidden: Array, allowed: Array | None = None) -> tuple[Rows, Any]:
        """Starts rows whose prompts have been prefilled and ended in `hidden` [B, E], and returns their scratch too.

        That commits a first token, and counts as one pass. A row that resumes, or a canvas, goes on as it is.
        """
        first = rows.running & (rows.produced == 0) & self.method.causal
        rows = rows.replace(passes=rows.passes + first)
        if self.method.autoregressive:
            # One token is not worth the time that the automatic head takes to compile.
            head = DenseHead() if isinstance(self.head, AutomaticHead) else self.head
            estimates = head.scan(self.model, hidden[:, None], rows.sampler)[:, 0]
            rows, _ = extend(self.model, head, rows, hidden, estimates, allowed, first)
        return rows, self.method.new_scratch(self.model, rows)

    def step(self, state: State, draft: Any = None, allowed: Array | None = None) -> State:
        """Runs one pass. A constraint on the host passes in the `draft` that it has edited, and its masks."""
        state = self.sharded(state)
        if state.device_masks is not None:
            return self.sharded(self._constrained_step(state))
        if draft is None:
            state, draft = self.method.open_pass(self.model, state)
        return self.sharded(self.method.close_pass(self.model, self.head, state, draft, allowed))

    def _constrained_step(self, before: State) -> State:
        assert isinstance(self.method, Drafter)
        state, draft = self.method.open_pass(self.model, before)
        draft = draft.widened(self.method.forced_nodes(self.model, *draft.tokens.shape))
        with jax.named_scope("constrain"):
            # An accelerator's tree is wide enough as it is, and would pay for each guess in launches.
            priced = (widths.FORCED_PRICE, self.method.guesser(state)) if self.model.skips_padding else ()
            draft, states = state.device_masks.apply(state.rows, draft, *priced)
            allowed = state.device_masks.allowed(states, self.model.config.vocab_size)
        state = self.method.close_pass(self.model, self.head, state, draft, allowed)
        masks, rows = before.device_masks.after(before.rows, state.rows)
        return state.replace(rows=rows, device_masks=masks)

    def run(self, state: State, passes: Array | int = 2**30, pauses: Array | None = None) -> State:
        """Steps on the device until every row has ended, or `passes` are spent.

        With `pauses` [B], it also returns after the pass in which a row ends or its text becomes that long. A row
        whose pause is 0 is passed over. If another has ended already, the host is about to replace it, and so the
        loop returns after one pass.
        """
        goes_on = _going_on(passes, pauses)
        return lax.while_loop(goes_on, lambda carry: (carry[0] + 1, self.step(carry[1])), (jnp.int32(0), state))[1]

    def run_blocks(self, state: State, passes: Array | int, pauses: Array) -> tuple[State, Any, Array]:
        """Does what `run` does, for blocks under device masks.

        It stops inside a pass that the host must review, and gives its draft.
        """
        goes_on = _going_on(passes, pauses)

        def step(carry: tuple[Array, State, Any, Array]) -> tuple[Array, State, Any, Array]:
            opened, draft = self.method.open_pass(self.model, self.sharded(carry[1]))
            proposal, plain = opened.device_masks.reviewed(opened.rows, draft.proposal)
            closed = self.method.close_pass(self.model, self.head, opened, draft._replace(proposal=proposal), None)
            masks, rows = opened.device_masks.after(opened.rows, closed.rows)
            if_plain = rows, closed.scratch, masks.states
            ways = if_plain, (opened.rows, opened.scratch, opened.device_masks.states)
            rows, scratch, states = lax.cond(plain, lambda: ways[0], lambda: ways[1])
            after = opened.replace(rows=rows, scratch=scratch, device_masks=masks._replace(states=states))
            return carry[0] + 1, self.sharded(after), draft, ~plain

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: self.method.open_pass(self.model, state)[1]))
        return lax.while_loop(lambda x: goes_on(x) & ~x[3], step, (jnp.int32(0), state, blank, jnp.bool_(False)))[1:]

    def sharded(self, state: State) -> State:
        mesh = self.model.mesh
        rows, scratch = sharding.constrain_rows((state.rows, state.scratch), mesh)
        memory, masks = sharding.replicate((state.memory, state.device_masks), mesh)
        return State(state.cache.sharded(mesh), rows, scratch, memory, masks)


def _going_on(passes: Array | int, pauses: Array | None) -> Callable[[tuple[Any, ...]], Array]:
    """Returns the condition of a loop that carries its count of passes, and then the state."""

    def goes_on(carry: tuple[Any, ...]) -> Array:
        rows = carry[1].rows
        calls = False if pauses is None else ((pauses > 0) & (~rows.running | (rows.lengths >= pauses))).any()
        return (carry[0] < passes) & rows.running.any() & ~((carry[0] > 0) & calls)

    return goes_on
