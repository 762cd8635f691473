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
from pdecode.models import ForwardBatch, PagedModel


@dataclass(frozen=True)
class SetBlock(Method):
    """Set block decoding (arXiv 2509.04185), for a model that was trained to fill a block of masks in any order.

    Attributes:
        block_size: The slots in a block. The default is the one given in training.
        gamma: Unverified only. A pass reveals the most slots, by rising entropy, with `sum(H) - max(H) <= gamma` nats.
            Higher is faster and less accurate.
        verify: Whether a block is only a draft, so that the output is the model's autoregressive one.
        branches: Verified only. With 0, the default on CPUs, a pass is `block_size + 1` wide, and either drafts or
            checks. Otherwise it is `block_size * (branches + 1)` wide, and drafts up to that many blocks while it
            checks, as in TiDAR (arXiv 2511.08923).
        threshold: Unverified only, in place of `gamma`. A pass reveals each slot whose top probability reaches this,
            and always the best one (arXiv 2505.22618).
        in_order: Unverified only. A pass reveals an unbroken run from the first mask, and always that mask. With
            `gamma` it is the longest run with `sum(H) - H(first) <= gamma`, and with `threshold` it ends before the
            first slot that falls short. This is not in the paper, and is much more accurate after a short training.

    Raises:
        SettingError: A value is out of range, or the model has no mask or has recurrent layers.
    """

    block_size: int | None = None
    gamma: Any = 0.1
    verify: bool = True
    branches: int | None = None
    threshold: Any = None
    in_order: bool = False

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

    def prepare(self, model: PagedModel) -> Method:
        super().prepare(model)
        if model.config.recurrence.layers:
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

    def predict(self, model: PagedModel, state: State) -> tuple[State, Array]:
        """A block's first pass also feeds the block before it, causally, and caches it. Later passes feed k slots."""
        rows, cache, block, size = state.rows, state.cache, state.scratch, self.block_size
        offsets = jnp.arange(size, dtype=jnp.int32)
        uncached = jnp.where(rows.running, rows.lengths - cache.lengths, 0)
        everywhere = jnp.ones((len(uncached), size, size), bool)
        slots = ForwardBatch(block.tokens, rows.lengths[:, None] + offsets, everywhere, everywhere[:, 0], block.masked)
        before, running = rows.newest(), rows.running[:, None]

        def with_finished() -> tuple[Array, Any]:
            chain = ForwardBatch.chain(rows.read(cache.lengths, size), cache.lengths)
            real = everywhere & (offsets < uncached[:, None, None])
            mask = jnp.block([[chain.mask & real, ~everywhere], [real, everywhere]])
            chain = chain._replace(slots=~everywhere[:, 0], masked=~everywhere[:, 0])
            batch = jax.tree.map(lambda *pair: jnp.concatenate(pair, 1), chain, slots)
            hidden, new_kv, _ = model.forward(cache, batch._replace(mask=mask, before=before).only(running))
            return hidden[:, size:], jax.tree.map(lambda x: x[:, :, :size], new_kv)

        alone = slots._replace(before=before).only(running)
        hidden, new_kv = lax.cond(uncached.any(), with_finished, lambda: model.forward(cache, alone)[:2])
        return state.replace(cache=model.commit(cache, new_kv, uncached)), model.logits(hidden)
