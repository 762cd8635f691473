"""The trained arrays, and one step of the optimiser on them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pdecode.models import Transformer, sharding
from pdecode.models.adapter import adapter_arrays
from pdecode.models.blueprint import named_arrays, with_arrays
from pdecode.training.objective import Batch, losses
from pdecode.training.settings import Training

Arrays = dict[str, Array]

_LORA_GAIN = 2.0  # alpha / rank, folded into the size of `down`
_OFFSET_SIZE = 0.4  # relative to the tokens' embeddings: distinct from the start, yet small beside an anchor


class Progress(NamedTuple):
    trained: Arrays  # float32
    optimiser: Any


def split_model(model: Transformer, settings: Training) -> tuple[Transformer, Arrays]:
    """The frozen model, with an empty array in place of each trained one, and those arrays' first values."""
    plan = settings.adaptation().attach(model)
    rng = np.random.default_rng(settings.seed)
    trained = {}
    for name, target in adapter_arrays(plan).items():
        spread: Any = _LORA_GAIN / math.sqrt(3 * target.shape[-1]) if name.endswith("down") else 0
        if name == "mask_offsets":  # the first starts at zero, so that its mask starts as a copy of the anchor
            spread = _OFFSET_SIZE * float(_embedding_spread(model)) * (np.arange(target.shape[0]) > 0)[:, None]
        trained[name] = sharding.place(rng.normal(0, spread, target.shape).astype(np.float32), target.sharding)
    trained["mask_embedding"] = _first_mask(model, settings.mask_token)
    if settings.anchored and model.mask_offsets is not None:
        trained["mask_offsets"] = jnp.copy(model.mask_offsets)
    if not settings.rank:
        weights = named_arrays(model.replace(mask_offsets=None))
        trained = {name: jnp.array(x, jnp.float32) for name, x in weights.items()} | trained
    trained = {name: jax.device_put(x, x.sharding) for name, x in trained.items()}  # committed, as a step's are
    frozen = with_arrays(plan, dict.fromkeys(trained, np.zeros(0, np.float32)))
    if model.dtype == "float32":  # gradients take XLA's products, which would widen narrow weights at every step
        frozen = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x, frozen)
    return frozen, trained


@functools.partial(jax.jit, static_argnums=1)
def _first_mask(model: Transformer, token: int | None) -> Array:
    token = model.config.mask_token if token is None else token
    if token is None and model.mask_embedding is not None:
        return jnp.copy(model.mask_embedding)
    rows = model.embedding.dense()
    return sharding.replicate(rows.mean(0) if token is None else rows[token], model.mesh)


@jax.jit
def _embedding_spread(model: Transformer) -> Array:
    return jnp.sqrt(model.embedding.dense().var(0).mean())


def make_optimiser(settings: Training) -> optax.GradientTransformation:
    peak = settings.learning_rate or (1e-3 if settings.rank else 2e-5)
    warmup = min(round(settings.warmup * settings.steps), settings.steps - 1)
    schedule = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, settings.steps, peak / 50)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.98))


def make_step(settings: Training) -> Callable[[Transformer, Progress, Batch], tuple[Progress, Array]]:
    """The step takes `accumulate * batch_size` rows, and returns their two losses."""
    optimiser = make_optimiser(settings)

    def step(frozen: Transformer, progress: Progress, batch: Batch) -> tuple[Progress, Array]:
        def total(trained: Arrays, part: Batch) -> tuple[Array, Array]:
            both = losses(with_arrays(frozen, trained), part, settings.remat)
            return both.sum(), both

        def add(sums: Any, part: Batch) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, jax.grad(total, has_aux=True)(progress.trained, part)), None

        parts = jax.tree.map(lambda x: x.reshape(settings.accumulate, -1, *x.shape[1:]), batch)
        zeros = (jax.tree.map(jnp.zeros_like, progress.trained), jnp.zeros(2))
        (gradients, both), _ = jax.lax.scan(add, zeros, parts)
        updates, state = optimiser.update(gradients, progress.optimiser)
        return Progress(optax.apply_updates(progress.trained, updates), state), both  # type: ignore[arg-type]

    return jax.jit(step, donate_argnums=1)


@jax.jit
def evaluate(frozen: Transformer, trained: Arrays, batch: Batch) -> Array:
    return losses(with_arrays(frozen, trained), batch)
