"""DiffusionGemma's sampler. The text so far is cached, and a canvas of random tokens after it is denoised as a whole.

A pass samples every slot, keeps the surest, and makes the others random again. Nothing is final until the canvas has
settled; then its last prediction is committed, and read into the cache before the next canvas.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdecode.checks import check_integer, check_number
from pdecode.decoding.methods import reveal
from pdecode.decoding.methods.blocks import Block, BlockMethod
from pdecode.decoding.state import Rows, State
from pdecode.models import Cache, ForwardBatch, PagedModel
from pdecode.sampling import noise, ranking

_MIN_TEMPERATURE = 1e-4
_USUAL = {
    "steps": 48,
    "gamma": 0.1,
    "first_temperature": 0.8,
    "last_temperature": 0.4,
    "patience": 1,
    "settled_entropy": 0.005,
}


class Canvas(NamedTuple):
    tokens: Array  # [B, k] what the next pass is shown
    expected: Array  # [B, k, E] and what the last one expected there
    best: Array  # [B, k] the last pass's likeliest tokens
    repeats: Array  # [B] of those
    settled: Array  # [B]


@dataclass(frozen=True)
class CanvasDiffusion(BlockMethod):
    """Decodes DiffusionGemma. A setting that is None is that of `generation_config.json`, or else the usual one.

    Attributes:
        steps: The most passes before a canvas counts as settled, usually 48.
        gamma: The entropy, in nats, that the slots which a pass keeps may have, usually 0.1.
        first_temperature: Where the temperature starts, usually 0.8.
        last_temperature: What it falls towards, usually 0.4.
        patience: A canvas settles early when so many passes, usually 1, repeat the likeliest tokens.
        settled_entropy: Its mean entropy must then also be under this, usually 0.005.
        block_size: It is always the model's canvas.

    Raises:
        SettingError: A value is out of range, or the model has no canvas.
    """

    steps: int | None = None
    gamma: Any = None
    first_temperature: Any = None
    last_temperature: Any = None
    patience: int | None = None
    settled_entropy: Any = None
    block_size: int = dataclasses.field(default=0, repr=False)

    traced = ("gamma", "first_temperature", "last_temperature", "settled_entropy")
    autoregressive = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in (("steps", 1), ("patience", 0)):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least)
        for name in self.traced:
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0)

    def prepare(self, model: PagedModel) -> "CanvasDiffusion":
        super().prepare(model)
        if self.block_size:
            check_integer("block_size", self.block_size, model.config.canvas, model.config.canvas)
        given = {name: getattr(self, name) for name in _USUAL if getattr(self, name) is not None}
        usual: Any = _USUAL | dict(model.config.denoising) | given
        return dataclasses.replace(self, **usual, block_size=model.config.canvas)

    def new_scratch(self, model: PagedModel, rows: Rows) -> Block:
        block = super().new_scratch(model, rows)
        nothing = jnp.zeros((*block.tokens.shape, model.config.hidden_size), model.dtype)
        canvas = Canvas(self._random(rows, block.age), nothing, block.tokens - 1, block.age, block.age > 0)
        return block._replace(own=canvas)

    def choose(self, entropy: Array, top: Array, block: Block) -> Array:
        return block.masked & block.own.settled[:, None]

    def predict(self, model: PagedModel, state: State) -> tuple[State, Array]:
        """Slots that are no longer masked are those that a constraint has accepted. They stay on the canvas."""
        rows, block, size = state.rows, state.scratch, self.block_size
        uncached, running = jnp.where(rows.running, rows.lengths - state.cache.lengths, 0), rows.running[:, None]

        def read(cache: Cache) -> Any:
            chain = ForwardBatch.chain(rows.read(cache.lengths, size), cache.lengths)
            return model.forward(cache, chain.only(jnp.arange(size) < uncached[:, None])).new_kv

        nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(read, state.cache))
        cache = model.commit(state.cache, lax.cond(uncached.any(), read, lambda _: nothing, state.cache), uncached)
        batch = ForwardBatch.chain(jnp.where(block.masked, block.own.tokens, block.tokens), rows.lengths)
        batch = batch._replace(mask=jnp.ones_like(batch.mask), expected=block.own.expected.astype(jnp.float32))
        logits = model.logits(model.forward(cache, batch.only(running)).hidden)
        block = block._replace(own=self._denoised(model, rows, block, logits))
        return state.replace(cache=cache, rows=rows.replace(passes=rows.passes + (uncached > 0)), scratch=block), logits

    def _denoised(self, model: PagedModel, rows: Rows, block: Block, logits: Array) -> Canvas:
        assert self.steps is not None and self.patience is not None
        left = jnp.maximum(self.steps - block.age, 1)
        temperature = self.last_temperature + (self.first_temperature - self.last_temperature) * left / self.steps
        logits /= jnp.maximum(temperature, _MIN_TEMPERATURE)[:, None, None]
        luck = noise.gumbel(*self._places(rows, 2 * block.age + 2), jnp.arange(logits.shape[-1]))
        entropy, best = reveal.certainty(logits)[0], ranking.argmax(logits)
        kept = reveal.entropy_bounded(entropy, jnp.ones_like(block.masked), self.gamma)
        tokens = jnp.where(kept, ranking.argmax(logits + luck), self._random(rows, block.age + 1))
        repeats = jnp.where((best == block.own.best).all(1), block.own.repeats + 1, 0)
        sure = (repeats >= self.patience) & (entropy.mean(1) < self.settled_entropy)
        settled = block.own.settled | (left == 1) | sure
        return Canvas(tokens, model.blend(jax.nn.softmax(logits)).astype(model.dtype), best, repeats, settled)

    def _random(self, rows: Rows, step: Array) -> Array:
        hashes = noise.hashed(*self._places(rows, 2 * step + 1), jnp.zeros(1, jnp.int32))[..., 0]
        return (hashes % rows.vocab).astype(jnp.int32)

    def _places(self, rows: Rows, turn: Array) -> tuple[Array, Array]:
        """Returns the keys and the positions for one `turn` [B] of noise."""
        keys = rows.sampler.keys ^ noise.mix(turn.astype(jnp.uint32))[:, None]
        return keys[:, None], rows.produced[:, None] + jnp.arange(self.block_size)
