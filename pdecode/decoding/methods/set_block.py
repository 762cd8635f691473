"""Set block decoding (arXiv 2509.04185): masks after the text see each other, and the surest are revealed first."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.checks import check_choice, check_integer, check_number
from pdecode.decoding.method import MAX_WIDTH, Method, runnable_methods
from pdecode.decoding.methods import reveal
from pdecode.decoding.methods.blocks import Block, BlockMethod
from pdecode.decoding.methods.verified_blocks import VerifiedBlocks
from pdecode.decoding.state import State
from pdecode.errors import SettingError
from pdecode.models import Feed, Model


@dataclass(frozen=True)
class SetBlock(Method):
    block_size: int | None = None  # None: the model's own
    gamma: Any = 0.1  # the entropy, in nats, that one unverified pass may spend
    verify: bool = True  # check each block causally, so that the output is the autoregressive one
    branches: int | None = None  # verified only: the most blocks that a checking pass drafts; None suits the device
    threshold: Any = None  # unverified only, in place of gamma: the top probability at which a slot is revealed
    in_order: bool = False  # unverified only: reveal an unbroken run from the first mask, not the surest slots

    traced = ("gamma", "threshold")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size is not None:
            check_integer("block_size", self.block_size, 1, MAX_WIDTH // 2)
        check_number("gamma", self.gamma, 0)
        for name in ("verify", "in_order"):
            check_choice(name, getattr(self, name), (True, False))
        if self.branches is not None:
            check_integer("branches", self.branches, 0)
            if not self.verify:
                raise SettingError("branches applies to verified blocks only; leave it out or set verify=True.")
        if self.threshold is not None:
            check_number("threshold", self.threshold, 0, 1)
        if self.verify and (self.in_order or self.threshold is not None):
            name = "in_order" if self.in_order else "threshold"
            raise SettingError(f"{name} applies to unverified blocks only; leave it out or set verify=False.")

    def prepare(self, model: Model) -> Method:
        super().prepare(model)
        if model.config.recurrent_layers:
            raise SettingError(
                "SetBlock needs tokens that see each other both ways, which this model's recurrent layers cannot. "
                f"It can run: {', '.join(runnable_methods(model))}."
            )
        if model.config.block_size is None:
            raise SettingError(
                "This model was not trained for SetBlock. Train it with `pdecode train DATA --out FOLDER` and load it "
                f"with adapter=FOLDER. As it is, it can run: {', '.join(runnable_methods(model))}."
            )
        size = self.block_size or model.config.block_size
        if not self.verify:
            return UnverifiedBlocks(size, self.gamma if self.threshold is None else None, self.threshold, self.in_order)
        suited = max(model.device.free_width // size - 1, 0)
        branches = min(suited if self.branches is None else self.branches, size)
        check_integer("block_size * (branches + 1)", size * (branches + 1), 1, MAX_WIDTH)
        return VerifiedBlocks(size + (size * branches or 1), size)


@dataclass(frozen=True)
class UnverifiedBlocks(BlockMethod):
    block_size: int
    gamma: Any  # None where there is a threshold
    threshold: Any
    in_order: bool

    traced = ("gamma", "threshold")

    def choose(self, entropy: Array, top: Array, block: Block) -> Array:
        if self.threshold is None:
            rule = reveal.entropy_bounded_run if self.in_order else reveal.entropy_bounded
            return rule(entropy, block.masked, self.gamma)
        return (reveal.confident_run if self.in_order else reveal.confident)(top, block.masked, self.threshold)

    def predict(self, model: Model, state: State) -> tuple[State, Array]:
        """A block's first pass also feeds the block before it, causally, and caches it. Later passes feed k slots."""
        rows, cache, block, size = state.rows, state.cache, state.scratch, self.block_size
        offsets = jnp.arange(size, dtype=jnp.int32)
        uncached = jnp.where(rows.running, rows.lengths - cache.lengths, 0)
        everywhere = jnp.ones((len(uncached), size, size), bool)
        slots = Feed(block.tokens, rows.lengths[:, None] + offsets, everywhere, everywhere[:, 0], block.masked)
        before, running = rows.newest(), rows.running[:, None]

        def with_finished() -> tuple[Array, Any]:
            chain = Feed.chain(rows.read(cache.lengths, size), cache.lengths)
            real = everywhere & (offsets < uncached[:, None, None])
            mask = jnp.block([[chain.mask & real, ~everywhere], [real, everywhere]])
            chain = chain._replace(slots=~everywhere[:, 0], masked=~everywhere[:, 0])
            feed = jax.tree.map(lambda *pair: jnp.concatenate(pair, 1), chain, slots)
            hidden, fresh, _ = model.forward(cache, feed._replace(mask=mask, before=before).only(running))
            return hidden[:, size:], jax.tree.map(lambda x: x[:, :, :size], fresh)

        alone = slots._replace(before=before).only(running)
        hidden, fresh = lax.cond(uncached.any(), with_finished, lambda: model.forward(cache, alone)[:2])
        return state.replace(cache=model.commit(cache, fresh, uncached)), model.logits(hidden)
