"""What training a drafter trains: its design for a given target, its first values, and what is kept of it."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pdecode import sharding
from pdecode.loading.drafters.reading import write_trained
from pdecode.loading.families.ropes import has_usual_keys
from pdecode.loading.language_model import LanguageModel
from pdecode.models import Placement, Transformer, named_arrays, with_arrays
from pdecode.models.config import AttentionConfig, MLPConfig, ModelConfig, Rope
from pdecode.models.drafts.plans import Design, with_the_targets_head
from pdecode.training import draft_objective
from pdecode.training.data import Example
from pdecode.training.settings import Training
from pdecode.training.update import Arrays, Record

_LAYERS_PER_BLOCK_LAYER, _MOST_BLOCK_LAYERS = 7, 5
_FEWEST_LAYERS = 3  # A model of so few cannot spare its last state.


class DrafterCourse:
    """An `update.Course`."""

    figures = "loss", "agreement", "accepted_length"
    learning_rate = 0.01
    loss = staticmethod(draft_objective.loss)

    def __init__(self, lm: LanguageModel, examples: Sequence[Example], settings: Training, portable: bool) -> None:
        self._model, self._seed, self._design = lm.model, settings.seed, _design(lm.model.config, settings, portable)
        self.batch = draft_objective.Anchorer(examples, settings).batch
        answers = np.fromiter(itertools.chain.from_iterable(example.answer or () for example in examples), int)
        # Among tokens that are equally common, a tokenizer's earlier ones are the likelier in other text.
        order = np.argsort(-np.bincount(answers, minlength=lm.model.config.vocab_size), kind="stable")
        self._vocabulary = np.sort(order[: self._design.vocab]).astype(np.int32)

    def start(self) -> tuple[Transformer, Arrays]:
        model, rng = self._model, np.random.default_rng(self._seed)
        plan = self._design.plan(model.config, Placement.of(model, "float32"))

        def first(name: str, shape: tuple[int, ...]) -> Any:
            if name == "final_norm.weight":  # so that the target's head gives logits of its usual size
                return (np.asarray(model.final_norm.weight) + model.config.norm.offset) * model.config.logit_scale
            if name == "mask_embedding":
                return rng.normal(0, 0.1, shape)
            return rng.normal(0, 1 / math.sqrt(shape[1]), shape) if len(shape) == 2 else np.ones(shape)

        trained = {
            f"draft.{name}": sharding.place(first(name, x.shape).astype(np.float32), x.sharding)
            for name, x in named_arrays(plan.replace(vocabulary=None)).items()
        }
        trained = {name: jax.device_put(x, x.sharding) for name, x in trained.items()}  # committed, as a step's are
        return self._attached(plan, dict.fromkeys(trained, np.zeros(0, np.float32))), trained

    def optimiser(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        """Returns Muon for the matrices, which start from random values; Adam for the rest."""
        return optax.contrib.muon(schedule)

    def finished(self, trained: Arrays, history: list[Record]) -> Transformer:
        """The matrices are kept in bfloat16, which halves what is stored and what each pass reads."""
        figures = history[-1]["validation"] or history[-1]["training"]
        plan = self._design.plan(self._model.config, Placement.of(self._model, "bfloat16"))
        narrow = {name: x.astype(jnp.bfloat16) if x.ndim == 2 else x for name, x in trained.items()}
        return self._attached(plan.replace(agreement=round(figures["agreement"], 2)), narrow)

    def write(self, lm: LanguageModel, staging: Path, **facts: Any) -> None:
        write_trained(lm, self._design, staging, **facts)

    def _attached(self, plan: Any, arrays: dict[str, Any]) -> Transformer:
        if plan.vocabulary is not None:
            plan = plan.replace(vocabulary=sharding.place(self._vocabulary, plan.vocabulary.sharding))
        return with_arrays(self._model.replace(draft=with_the_targets_head(plan, self._model)), arrays)


def _design(target: ModelConfig, settings: Training, portable: bool) -> Design:
    """Its layers have the target's sizes. It reads states from the first layers to the last.

    A `portable` one leaves out the very last, since other engines take a state where the next layer reads it. Its mask
    is the vocabulary's last token, and an EAGLE-3's layer is Llama's.
    """
    assert settings.drafter is not None
    eagle = settings.drafter == "eagle3"
    usual = min(-(-target.num_layers // _LAYERS_PER_BLOCK_LAYER), _MOST_BLOCK_LAYERS)
    layers = 1 if eagle else settings.draft_layers or usual
    own, rope = target.attention, target.ropes[-1] or Rope(1e4)
    if portable and not (has_usual_keys(rope) and rope.share == 1):
        rope = Rope(rope.theta)
    normed = not (portable and eagle)
    attention = AttentionConfig(own.num_heads, own.num_kv_heads, own.head_dim, own.head_dim**-0.5, qk_norm=normed)
    sizes, windows = (target.vocab_size, target.hidden_size, target.max_model_len), (settings.draft_window,) * layers
    config = ModelConfig(*sizes, windows, (rope,) * layers, attention, MLPConfig(target.mlp.intermediate_size))
    config = config.replace(mask_token=target.vocab_size - 1) if portable and not eagle else config
    last = target.num_layers - 1 - (portable and target.num_layers > _FEWEST_LAYERS)
    states = tuple(sorted(set(np.linspace(min(1, last), last, 3 if eagle else 5).round().astype(int).tolist())))
    vocab = min(settings.draft_vocab, target.vocab_size)
    return Design(settings.drafter, config, states, vocab, settings.block_size, portable)
