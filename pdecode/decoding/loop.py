"""The one driver loop, and the shapes that its programs are compiled for."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.launch import power_of_two, round_up
from pdecode.checks import check_type
from pdecode.decoding.method import Method
from pdecode.decoding.methods.blocks import BlockMethod
from pdecode.decoding.methods.choice import choose_method
from pdecode.decoding.state import Prompts, Rows, State
from pdecode.errors import CheckpointError, SettingError
from pdecode.head import CertifiedHead, DenseHead, Head
from pdecode.models import Cache, Transformer, sharding

_SMALLEST_BUCKET = 128
_LARGEST_STEP = 2048
_CANVAS_STEP = 32


def bucket(tokens: int) -> int:
    """Powers of two, then multiples of 2,048. Attention's cost follows the slots in use, so slack is only memory."""
    return min(max(power_of_two(tokens), _SMALLEST_BUCKET), round_up(tokens, _LARGEST_STEP))


class Shape(NamedTuple):
    text: int  # slots for the prompt and the output
    outputs: int  # the most new tokens
    cache: int

    @staticmethod
    def fitting(method: Method, prompt: int, limit: int, shared: int = 0) -> "Shape":
        """The bucket for prompts of up to `prompt` tokens, of which `shared` lie in a prefix."""
        if not method.causal:  # every slot of a canvas is paid for in every pass, so its buckets are fine
            text = round_up(prompt + limit, _CANVAS_STEP)
            return Shape(text, round_up(limit, _CANVAS_STEP), method.cache_capacity(round_up(text, _SMALLEST_BUCKET)))
        text = bucket(prompt + limit)
        return Shape(text, text, bucket(prompt + limit - shared))


class Decoder(struct.PyTreeNode):
    """The three parts that decoding reads and never changes."""

    model: Transformer
    head: Head
    method: Method

    @staticmethod
    def assemble(model: Transformer, method: Any, head: Any, batch: int) -> "Decoder":
        """Fills in the defaults, and refuses what cannot be combined."""
        check_type("method", method, Method, "pdecode.Lookahead()")
        if not isinstance(head, DenseHead | None):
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
        return Decoder(model, DenseHead() if head is None else head, method)

    def begin(self, prompts: Prompts, cache: Cache, memory: Any, outputs: int, allowed: Array | None = None) -> State:
        """Starts rows whose `cache` may already hold the beginning of their prompts."""
        state = State(cache, Rows.start(self.model, prompts, outputs), memory=memory)
        return self.sharded(self.method.begin(self.model, self.head, self.sharded(state), allowed))

    def step(self, state: State) -> State:
        return self.sharded(self.method.step(self.model, self.head, self.sharded(state)))

    def run(self, state: State, passes: Array | int = 2**30, until_any_ends: Array | bool = False) -> State:
        """Steps on the device until every row has ended, or one has, or `passes` are spent."""
        running = state.rows.running.sum()
        enough = jnp.where(until_any_ends, jnp.maximum(running, 1), 1)

        def goes_on(carry: tuple[Array, State]) -> Array:
            return (carry[0] < passes) & (carry[1].rows.running.sum() >= enough)

        return lax.while_loop(goes_on, lambda carry: (carry[0] + 1, self.step(carry[1])), (jnp.int32(0), state))[1]

    def sharded(self, state: State) -> State:
        mesh = self.model.mesh
        rows, scratch = sharding.constrain_rows((state.rows, state.scratch), mesh)
        return State(state.cache.sharded(mesh), rows, scratch, sharding.replicate(state.memory, mesh))
