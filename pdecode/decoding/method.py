"""What a decoding method is, and the base of those that draft for the verifier."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from pdecode.checks import check_integer
from pdecode.decoding import branches, widths
from pdecode.decoding.drafting.guesses import Guesser
from pdecode.decoding.prefill import Chunk
from pdecode.decoding.state import Rows, State
from pdecode.decoding.tree import Pass, Tree, Verdict, run_tree
from pdecode.decoding.verifier import verify
from pdecode.errors import SettingError
from pdecode.head import Head
from pdecode.models import PagedModel
from pdecode.settings import Settings

MAX_WIDTH = 1024  # tokens of one row in one pass


def runnable_methods(model: PagedModel) -> list[str]:
    if not model.config.autoregressive:
        return ["CanvasDiffusion" if model.config.canvas else "MaskedDiffusion"]
    learned = {"Speculative": model.draft, "SetBlock": model.config.block_size}
    return ["Autoregressive", "Jacobi", "Lookahead", "Recycling", *(name for name, has in learned.items() if has)]


class Method(Settings):
    """A frozen dataclass of settings with pure functions. A step is `open_pass` and then `close_pass`.

    Weights of its own are a field that `traced` names. Between the two halves, a constraint may edit the draft.
    """

    causal: ClassVar[bool] = True  # whether prompts are prefilled into the cache
    autoregressive: ClassVar[bool] = True  # whether a prompt's last state gives the first token
    uses_draft: ClassVar[bool] = False  # otherwise it is given the model without
    keeps_scratch: ClassVar[bool] = False  # through a preemption, since it decides tokens and the text cannot tell it

    @property
    def target_layers(self) -> tuple[int, ...]:
        """The model's layers whose states it is shown, in each `Chunk` and `Verdict`."""
        return ()

    def layers_shown(self, model: PagedModel) -> tuple[int, ...]:
        """Returns the layers whose states a pass must give: those that the model's draft reads, or else its own."""
        return self.target_layers if model.draft is None else model.draft.target_layers

    @property
    def follows_prompts(self) -> bool:
        return type(self).follow_prompt is not Method.follow_prompt

    @property
    def uses_cache(self) -> bool:
        return True

    @property
    def pass_width(self) -> int:
        """The most tokens of a row that a pass gives logits for. Memory is foreseen by it."""
        return 1

    def prepare(self, model: PagedModel) -> "Method":
        """Returns the method as it runs on this model, with its defaults filled in, or raises an error that says why it
        cannot.
        """
        if (model.config.causal, model.config.autoregressive) != (self.causal, self.autoregressive):
            usable = ", ".join(runnable_methods(model))
            raise SettingError(f"This model cannot run {type(self).__name__}. It can run: {usable}.")
        for layer in self.target_layers:
            check_integer("Each of target_layers", layer, -model.config.num_layers, model.config.num_layers - 1)
        return self

    def new_memory(self, model: PagedModel) -> Any:
        """Returns the `State.memory` of a method that has seen nothing yet."""
        return ()

    def recalled(self, memory: Any) -> Any:
        """Returns the `State.memory` that goes on from an earlier call's, or from primed tables."""
        return memory

    def new_scratch(self, model: PagedModel, rows: Rows) -> Any:
        """Returns the `State.scratch` for rows whose prompt has been prefilled."""
        return ()

    def follow_prompt(self, model: PagedModel, head: Head, memory: Any, chunk: Chunk) -> Any:
        """Returns the memory after one chunk of the prompts. Tokens that were found in the cache are not shown."""
        return memory

    def longest_commit(self, state: State) -> int:
        """Returns the most tokens that a pass can add to a row."""
        raise self._unfinished()

    def behind(self, state: State) -> Array:
        """Returns [B], the cached tokens that the model's draft has yet to follow. No other text may share those."""
        return jnp.zeros_like(state.cache.lengths)

    def open_pass(self, model: PagedModel, state: State) -> tuple[State, Any]:
        """Returns the state, and a draft of what the pass may commit."""
        raise self._unfinished()

    def close_pass(self, model: PagedModel, head: Head, state: State, draft: Any, allowed: Array | None) -> State:
        """`allowed` [B, T, words] is a constraint's mask for each of the draft's places."""
        raise self._unfinished()

    def _unfinished(self) -> SettingError:
        return SettingError(f"{type(self).__name__} defines no step. Derive new methods from pdecode.Drafter.")


class Drafter(Method):
    """The base of the lossless methods, which propose a tree of guesses and observe the verdict.

    Derive a frozen dataclass from it, and define `propose`. Its methods are traced by JAX, so shapes must be fixed, and
    every array has a row for each request. These members are optional:

    | Member | Meaning |
    |---|---|
    | `observe(state, verdict)` | Learns from the pass. |
    | `pass_width` | The width of its trees, so that their logits are counted when memory is checked. |
    | `traced` | The names of the fields that are arrays, such as its own weights. |
    | `target_layers` | The model's layers whose states it is shown, as `verdict.states` and `chunk.states`. |
    | `new_memory(model)` | Returns state that all rows share. |
    | `follow_prompt(model, head, memory, chunk)` | Returns that state after a prefill chunk, less cached tokens. |
    | `new_scratch(model, rows)` | Returns state for each row. It is made anew when a request resumes. |
    """

    sees_forced: ClassVar[bool] = False  # whether `observe` can take a tree that a constraint has widened

    def propose(self, state: State) -> Tree:
        """Returns a tree of a fixed width whose node 0 is each row's newest token. This one holds nothing else."""
        return Tree.chain(state.rows.newest())

    def observe(self, state: State, verdict: Verdict) -> State:
        """Returns the state with its `scratch` or `memory` updated, after the accepted tokens have been committed."""
        return state

    @property
    def asks_the_model(self) -> bool:
        """Whether `open_pass` needs more of it than `without_layers` leaves."""
        return self.uses_draft

    def token_budgets(self, model: PagedModel, batch: int) -> tuple[int, ...]:
        """Returns the budgets at which `run_tree` compiles the pass."""
        return ()

    def forced_nodes(self, model: PagedModel, batch: int, width: int) -> int:
        """Returns how many extra nodes a constraint may add to a tree of this width, for tokens that it forces."""
        if branches.are_split(model, width) and not self.sees_forced:  # taking them out again would move the logits
            return 0
        return widths.affordable(model, batch, width)

    def guesser(self, state: State) -> Guesser | None:
        """Returns what guesses the tokens between two stretches of a constraint's forced text, if it can."""
        return None

    def longest_commit(self, state: State) -> int:
        return jax.eval_shape(self._checked_draft, state).tokens.shape[1]

    def open_pass(self, model: PagedModel, state: State) -> tuple[State, Tree]:
        return state, self._checked_draft(state)

    def close_pass(self, model: PagedModel, head: Head, state: State, draft: Tree, allowed: Array | None) -> State:
        seen = self.run_pass(model, head, state, draft, allowed is not None, allowed)
        return self.accept(model, head, state, seen, allowed)

    def run_pass(
        self, model: PagedModel, head: Head, state: State, draft: Tree, constrained: bool, allowed: Array | None
    ) -> Pass:
        """Runs the model, which is the first part of `close_pass`. A `constrained` draft may have been widened.

        Its masks are `allowed`, if they are known by now.
        """
        (batch, width), budgets = draft.tokens.shape, self.token_budgets(model, len(draft.tokens))
        if constrained and (own := self.longest_commit(state)) < width:
            budgets = widths.with_forced(model, batch, budgets, own, width)
        return run_tree(model, head, state, draft, self.layers_shown(model), budgets, allowed)

    def accept(self, model: PagedModel, head: Head, state: State, seen: Pass, allowed: Array | None) -> State:
        """Verifies the draft and learns from it, which is the rest of `close_pass`."""
        width = seen.tree.tokens.shape[1]
        own = width if allowed is None or self.sees_forced else self.longest_commit(state)
        state, verdict = verify(model, head, state, seen, allowed)
        with jax.named_scope("observe"):
            return self.observe(state, verdict if own == width else verdict.within(own, seen.lineage))

    def _checked_draft(self, state: State) -> Tree:
        with jax.named_scope("propose"):
            tree = self.propose(state)
        if not isinstance(tree, Tree):
            raise SettingError(f"{type(self).__name__}.propose must return a pdecode.Tree, not {type(tree).__name__}.")
        return tree.rooted(state.rows.newest())
