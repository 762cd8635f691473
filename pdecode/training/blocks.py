"""What set block training trains, and what it leaves behind: an adapter, or a whole model."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pdecode import sharding
from pdecode.checks import check_integer
from pdecode.errors import SettingError
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.save import write_adapter, write_model
from pdecode.models import Transformer, is_quantised, named_arrays, with_arrays
from pdecode.models.adapter import Adaptation, adapter_arrays, has_lora
from pdecode.training.block_objective import Batch, Noiser, losses
from pdecode.training.data import Example
from pdecode.training.settings import Training
from pdecode.training.update import Arrays, Record

_LORA_GAIN = 2.0  # alpha / rank, folded into the size of `down`
_OFFSET_SIZE = 0.4  # relative to the tokens' embeddings: distinct from the start, yet small beside an anchor


class BlockCourse:
    """An `update.Course`."""

    figures = "next_token", "masked"

    def __init__(self, lm: LanguageModel, examples: Sequence[Example], settings: Training) -> None:
        self._lm, self._settings = lm, settings
        self.batch = Noiser(examples, settings, lm.model.config.end_tokens, lm.tokenizer).batch
        self.learning_rate = 1e-3 if settings.rank else 2e-5

    @staticmethod
    def check(model: Transformer, settings: Training) -> None:
        if model.config.recurrence.layers:
            raise SettingError(
                "Set blocks need tokens that see each other both ways, which this model's recurrent layers cannot. "
                "Train a drafter instead."
            )
        if has_lora(model):
            _check_continued(Adaptation.of(model), settings)
        if is_quantised(model) and not settings.rank:
            raise SettingError("Quantised weights cannot be trained. Use a LoRA, or load the full weights.")
        if settings.mask_token is not None:
            check_integer("mask_token", settings.mask_token, 0, model.config.vocab_size - 1)

    def start(self) -> tuple[Transformer, Arrays]:
        return split_model(self._lm.model, self._settings)

    def optimiser(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        return optax.adam(schedule, b2=0.98)

    @staticmethod
    def loss(model: Transformer, batch: Batch, remat: bool) -> tuple[Array, Array]:
        parts = losses(model, batch, remat)
        return parts.sum(), parts[:2]

    def finished(self, trained: Arrays, history: list[Record]) -> Transformer:
        """LoRAs are kept in bfloat16, which halves what is stored and what each pass reads."""
        own = self._settings
        plan = Adaptation(own.block_size, own.rank, bool(own.gated), anchored=own.anchored).attach(self._lm.model)
        return with_arrays(plan, {n: x.astype(jnp.bfloat16) if ".lora." in n else x for n, x in trained.items()})

    def write(self, lm: LanguageModel, staging: Path, **facts: Any) -> None:
        (write_adapter if self._settings.rank else write_model)(lm, staging, **facts)


def _check_continued(own: Adaptation | None, settings: Training) -> None:
    if own is None:
        raise SettingError("This model has a LoRA that was not trained for set blocks. Train from the base model.")
    built = {"rank": own.rank, "gated": own.gated, "anchored": own.anchored}
    if needed := [f"{name}={value}" for name, value in built.items() if getattr(settings, name) not in (None, value)]:
        raise SettingError(
            f"This model already has an adapter. To train it further, set {' and '.join(needed)}. "
            "Otherwise train from the base model."
        )
    if settings.mask_token is not None:
        raise SettingError("This model's adapter already has a mask. Leave out mask_token to train it further.")


def split_model(model: Transformer, settings: Training) -> tuple[Transformer, Arrays]:
    """Returns the frozen model, with an empty array in place of each trained one, and those arrays' first values."""
    adaptation = Adaptation(settings.block_size, settings.rank, bool(settings.gated), anchored=settings.anchored)
    plan = adaptation.attach(model)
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
    if has_lora(model):
        trained |= {name: jnp.array(x, jnp.float32) for name, x in adapter_arrays(model).items()}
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
