"""What the trainer needs to know of the thing that it trains, and one step of the optimiser."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pdecode.loading.language_model import LanguageModel
from pdecode.models import Transformer, with_arrays
from pdecode.training.data import Example
from pdecode.training.settings import Training

Arrays = dict[str, Array]
Record = dict[str, Any]


class Course(Protocol):
    """Set blocks, or a drafter."""

    @property
    def figures(self) -> tuple[str, ...]: ...
    @property
    def learning_rate(self) -> float:
        """The default peak."""

    @property
    def batch(self) -> Callable[[Sequence[Example], np.random.Generator], Any]:
        """Lays out examples. The weights of their tokens add up to 1, so that the parts of a batch can be summed."""

    def start(self) -> tuple[Transformer, Arrays]:
        """Returns the frozen model, with an empty array in place of each trained one, and those arrays'
        first values.
        """

    def optimiser(self, schedule: optax.Schedule) -> optax.GradientTransformation: ...

    def loss(self, model: Transformer, batch: Any, remat: bool) -> tuple[Array, Array]:
        """Returns what is minimised, and the `figures`."""

    def finished(self, trained: Arrays, history: list[Record]) -> Transformer: ...
    def write(self, lm: LanguageModel, staging: Path, **facts: Any) -> None: ...


class TrainState(NamedTuple):
    trained: Arrays  # float32
    optimiser: Any


def make_optimiser(course: Course, settings: Training) -> optax.GradientTransformation:
    peak = settings.learning_rate or course.learning_rate
    warmup = min(round(settings.warmup * settings.steps), settings.steps - 1)
    schedule = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, settings.steps, peak / 50)
    return optax.chain(optax.clip_by_global_norm(1.0), course.optimiser(schedule))


def make_step(course: Course, settings: Training) -> Callable[[Transformer, TrainState, Any], tuple[TrainState, Array]]:
    """The step takes `accumulate * batch_size` rows, and returns their figures."""
    optimiser = make_optimiser(course, settings)

    def step(frozen: Transformer, progress: TrainState, batch: Any) -> tuple[TrainState, Array]:
        def total(trained: Arrays, part: Any) -> tuple[Array, Array]:
            return course.loss(with_arrays(frozen, trained).replace(training=True), part, settings.remat)

        def add(sums: Any, part: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, jax.grad(total, has_aux=True)(progress.trained, part)), None

        parts = jax.tree.map(lambda x: x.reshape(settings.accumulate, -1, *x.shape[1:]), batch)
        zeros = (jax.tree.map(jnp.zeros_like, progress.trained), jnp.zeros(len(course.figures)))
        (gradients, figures), _ = jax.lax.scan(add, zeros, parts)
        updates, state = optimiser.update(gradients, progress.optimiser, progress.trained)
        return TrainState(optax.apply_updates(progress.trained, updates), state), figures  # type: ignore[arg-type]

    return jax.jit(step, donate_argnums=1)


def make_evaluation(course: Course) -> Callable[[Transformer, Arrays, Any], Array]:
    return jax.jit(lambda frozen, trained, batch: course.loss(with_arrays(frozen, trained), batch, False)[1])
