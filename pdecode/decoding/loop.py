"""The one driver loop, and the shapes that its programs are compiled for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.launch import power_of_two, round_up
from pdecode.checks import check_type
from pdecode.decoding.method import Method
from pdecode.decoding.methods.blocks import BlockMethod
from pdecode.decoding.methods.choice import choose_method
from pdecode.decoding.prefill import Chunk
from pdecode.decoding.state import Rows, State
from pdecode.decoding.verifier import extend
from pdecode.errors import CheckpointError, SettingError
from pdecode.head import CertifiedHead, DenseHead, GreedyHead, Head
from pdecode.models import Cache, Model, Paging, sharding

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
        """The bucket for prompts of up to `prompt` tokens."""
        if not method.causal:  # every place on a canvas is paid for in every pass, so its buckets are fine
            return Shape(round_up(prompt + limit, _CANVAS_STEP), round_up(limit, _CANVAS_STEP))
        return Shape(bucket(prompt + limit), bucket(prompt + limit))


class Decoder(struct.PyTreeNode):
    """The three parts that decoding reads and never changes."""

    model: Model
    head: Head
    method: Method

    @staticmethod
    def assemble(model: Model, method: Any, head: Any, batch: int) -> "Decoder":
        """Fills in the defaults, and refuses what cannot be combined."""
        check_type("method", method, Method, "pdecode.Lookahead()")
        if not isinstance(head, DenseHead | GreedyHead | None):
            check_type("head", head, CertifiedHead, "pdecode.certified_head(lm)")
        model = model.located()
        method = (choose_method(model, batch) if method is None else method).prepare(model)
        if isinstance(head, CertifiedHead):
            if isinstance(method, BlockMethod):
                raise SettingError(
                    "A certified head cannot serve unverified blocks or masked diffusion: "
                    "their reveal rules need the probability of every token."
                )
            if head.bound.shape != model.output.weight.shape:
                raise CheckpointError("This certified head was built for another model. Build a new one.")
        return Decoder(model if method.uses_draft else model.without_draft(), head or DenseHead(), method)

    @property
    def paging(self) -> Paging:
        paging = self.model.paging
        return paging if self.method.uses_cache else Paging(paging.page_size)

    def without_layers(self) -> "Decoder":
        return self.replace(model=self.model.without_layers())

    @property
    def target_layers(self) -> tuple[int, ...]:
        return self.method.target_layers if self.model.draft is None else self.model.draft.target_layers

    def empty_cache(self, pages: Sequence[int], shards: int) -> Cache:
        return self.model.empty_cache(pages if self.method.uses_cache else (), shards)

    def follow(self, memory: Any, chunk: Chunk) -> Any:
        return self.method.follow_prompt(self.model, self.head, memory, chunk)

    def enter(self, rows: Rows, hidden: Array, allowed: Array | None = None) -> tuple[Rows, Any]:
        """Starts rows whose prompts have been read and ended in `hidden` [B, E], and returns their scratch too.

        That commits a first token, and counts as one pass. A row that resumes, or a canvas, goes on as it is.
        """
        first = rows.running & (rows.produced == 0) & self.method.causal
        rows = rows.replace(passes=rows.passes + first)
        if self.method.autoregressive:
            estimates = self.head.scan(self.model, hidden[:, None], rows.sampler)[:, 0]
            rows, _ = extend(self.model, self.head, rows, hidden, estimates, allowed, first)
        return rows, self.method.new_scratch(self.model, rows)

    def step(self, state: State, draft: Any = None, allowed: Array | None = None) -> State:
        """One pass. A constraint passes in the `draft` that it has edited, and its masks."""
        state = self.sharded(state)
        if draft is None:
            state, draft = self.method.open_pass(self.model, state)
        return self.sharded(self.method.close_pass(self.model, self.head, state, draft, allowed))

    def run(self, state: State, passes: Array | int = 2**30, pauses: Array | None = None) -> State:
        """Steps on the device until every row has ended, or `passes` are spent.

        With `pauses` [B], it also returns as soon as a row that is running ends, or its text is that long.
        """
        running = state.rows.running

        def goes_on(carry: tuple[Array, State]) -> Array:
            rows = carry[1].rows
            calls = False if pauses is None else (running & (~rows.running | (rows.lengths >= pauses))).any()
            return (carry[0] < passes) & rows.running.any() & ~jnp.bool_(calls)

        return lax.while_loop(goes_on, lambda carry: (carry[0] + 1, self.step(carry[1])), (jnp.int32(0), state))[1]

    def sharded(self, state: State) -> State:
        mesh = self.model.mesh
        rows, scratch = sharding.constrain_rows((state.rows, state.scratch), mesh)
        return State(state.cache.sharded(mesh), rows, scratch, sharding.replicate(state.memory, mesh))
