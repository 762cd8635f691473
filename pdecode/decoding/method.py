"""What a decoding method is, and the base of those that draft for the verifier."""

from typing import Any, ClassVar

import jax
from jax import Array

from pdecode.decoding.prefill import prefill
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tree import Pass, Tree, Verdict, run_tree
from pdecode.decoding.verifier import extend, verify
from pdecode.errors import SettingError
from pdecode.head import Head
from pdecode.models import Config, Transformer
from pdecode.settings import Settings

MAX_WIDTH = 1024  # tokens of one row in one pass


def runnable_methods(config: Config) -> list[str]:
    if not config.causal:
        return ["MaskedDiffusion"]
    return ["Autoregressive", "Jacobi", "Lookahead", "Recycling", *(["SetBlock"] if config.block_size else [])]


class Method(Settings):
    """A frozen dataclass of settings with a pure `begin` and `step`."""

    causal: ClassVar[bool] = True  # the kind of model that it runs

    def prepare(self, model: Transformer) -> "Method":
        """The method as it runs on this model, with defaults filled in; or an error that says why it cannot."""
        if model.config.causal != self.causal:
            usable = ", ".join(runnable_methods(model.config))
            raise SettingError(f"This model cannot run {type(self).__name__}. It can run: {usable}.")
        return self

    def cache_capacity(self, tokens: int) -> int:
        return tokens

    def new_memory(self, model: Transformer) -> Any:
        """The `State.memory` of a method that has seen nothing yet."""
        return ()

    def new_scratch(self, model: Transformer, rows: Rows) -> Any:
        """The `State.scratch` for rows whose prompt has been read."""
        return ()

    def read_prompt(
        self, model: Transformer, head: Head, rows: Rows, memory: Any, chunk: tuple[Array, Array, Array]
    ) -> Any:
        """The memory after one chunk of the prompts: its first positions [B], its sizes [B] and hidden [B, T, E]."""
        return memory

    def begin(self, model: Transformer, head: Head, state: State, allowed: Array | None = None) -> State:
        """Reads the prompts, and commits the token that follows them. That counts as one pass."""

        def read(memory: Any, starts: Array, counts: Array, hidden: Array) -> Any:
            return self.read_prompt(model, head, state.rows, memory, (starts, counts, hidden))

        cache, hidden, memory = prefill(model, state.cache, state.rows, read, state.memory)
        estimates = head.scan(model, hidden[:, None])[:, 0]
        rows, _ = extend(model, head, state.rows.count_pass(), hidden, estimates, allowed, state.rows.running)
        return State(cache, rows, self.new_scratch(model, rows), memory)

    def step(self, model: Transformer, head: Head, state: State) -> State:
        """One pass of the model."""
        raise SettingError(f"{type(self).__name__} defines no step. Derive new methods from pdecode.Drafter.")


class Drafter(Method):
    """A lossless method: it proposes a tree and observes the verdict."""

    def propose(self, state: State) -> Tree:
        """A tree of a fixed width whose node 0 is each row's newest token. This one holds nothing else."""
        return Tree.chain(state.rows.newest())

    def observe(self, state: State, verdict: Verdict) -> State:
        """Updates `state.scratch` or `state.memory` after the accepted tokens have been committed."""
        return state

    def step(self, model: Transformer, head: Head, state: State) -> State:
        return self.settle(model, head, state, run_tree(model, head, state, checked_draft(self, state)))

    def settle(self, model: Transformer, head: Head, state: State, seen: Pass, allowed: Array | None = None) -> State:
        state, verdict = verify(model, head, state, seen, allowed)
        with jax.named_scope("observe"):
            return self.observe(state, verdict)


def checked_draft(drafter: Drafter, state: State) -> Tree:
    with jax.named_scope("propose"):
        if not isinstance(tree := drafter.propose(state), Tree):
            raise SettingError(
                f"{type(drafter).__name__}.propose must return a pdecode.Tree, not {type(tree).__name__}."
            )
        return tree.rooted(state.rows.newest())
