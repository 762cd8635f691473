"""A loaded model with its tokenizer."""

import copy
import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from pdecode.checks import check_choice
from pdecode.errors import SettingError
from pdecode.head import CertifiedHead
from pdecode.head.index import fingerprint
from pdecode.loading.families import is_multimodal
from pdecode.loading.quantization.schemes import scheme_of
from pdecode.loading.stored.identity import Source, base_arrays, identity_of, sample_hash_of
from pdecode.loading.tokenizer import on_the_tokenizers_library, with_its_end_token
from pdecode.loading.updates import updated
from pdecode.models import PagedModel, bytes_per_device, is_quantised, model_of, named_arrays, with_arrays
from pdecode.models.adapter import adapter_arrays
from pdecode.models.custom import with_automatic_axes
from pdecode.models.placement import has_fp8_inputs
from pdecode.models.spelling import Spelling


@dataclass(eq=False)
class Lineage:
    """What a model shares with those that `with_weights` makes of it."""

    head: CertifiedHead | None = None  # the automatic one, for the first weights
    has_real_head: bool = False  # and not a blank one, which only keeps the programs the same
    has_been_called: bool = False


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """A model with its tokenizer. `load` returns one, and `LanguageModel(model, tokenizer)` wraps a model of your own.

    Attributes:
        model: The weights, as an ordinary pytree. Given a `Model`, it holds that model's arrays as they are now.
        tokenizer: A tokenizer of transformers, or None. Without one, prompts are token ids.
        name: What it was loaded from.
        config: The checkpoint's config.json.
        generation: The checkpoint's generation_config.json.

    Raises:
        SettingError: The model is neither one that pdecode loaded nor a `Model`.
    """

    model: Any = field(repr=False)
    tokenizer: Any = field(default=None, repr=False)
    name: str = "model"
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    generation: Mapping[str, Any] = field(default_factory=dict, repr=False)
    source: Source = field(default=Source(""), repr=False)
    lineage: Lineage = field(default_factory=Lineage, init=False, repr=False)
    updated: bool = field(default=False, init=False, repr=False)  # Whether it came from `with_weights`.

    def __post_init__(self) -> None:
        model, tokenizer, source = model_of(self.model), on_the_tokenizers_library(self.tokenizer), self.source
        if model.has_own_head and model is not self.model:
            model = with_automatic_axes(model).replace(config=with_its_end_token(model.config, tokenizer))
            source = source if source.sample_hash else Source(sample_hash_of(base_arrays(model)))
        if tokenizer is not model.spelling.tokenizer:
            model = model.replace(spelling=Spelling(tokenizer))
        vars(self).update(model=model, tokenizer=tokenizer, source=source)

    def replace(self, **changes: Any) -> "LanguageModel":
        """Returns a copy with some attributes changed, such as `model=` for weights that you trained."""
        for name in changes:
            check_choice("What is replaced", name, [part.name for part in dataclasses.fields(self) if part.init])
        return dataclasses.replace(self, **changes)

    def with_weights(self, weights: Any) -> "LanguageModel":
        """Returns a copy with some or all of its arrays replaced.

        They stay on the devices, and take the type and the sharding of those that they replace, so that nothing is
        compiled again.

        Args:
            weights: A mapping from Hugging Face's names, or the model's own, to arrays. Or a whole model that you
                have trained, which is the only form for a `Model` of your own.

        Raises:
            SettingError: A value is no array of floats, or the model has other settings.
            CheckpointError: A name or a shape does not fit, or the array belongs to a quantised base.
        """
        lm = self.replace(model=updated(self.model, self.config, weights))
        vars(lm).update(lineage=self.lineage, updated=True)
        return lm

    def with_copies(self, wanted: Callable[[str, jax.Array], bool]) -> "LanguageModel":
        """Returns the same model, but with its own copies of the arrays that are `wanted` by their name and value."""
        arrays = {name: x for name, x in self.model.arrays().items() if wanted(name, x)}
        lm, copies = copy.copy(self), jax.block_until_ready(jax.device_put(arrays, may_alias=False))
        vars(lm).update(model=with_arrays(self.model, copies), weights_key=self.weights_key)
        vars(lm).pop("pinned", None)
        return lm

    @functools.cached_property
    def weights_key(self) -> object:
        """Is the same object for models with the same arrays, and for their copies. It keeps none of them alive."""
        return weakref.ref(self.model)

    @property
    def notes(self) -> list[str]:
        """Where the model is less than its checkpoint. `load` also gives them as warnings."""
        config, scheme = self.model.config, scheme_of(self.config)
        notes = [f"{self.name} is multimodal, and only its text model is loaded."] * is_multimodal(self.config)
        if scheme and scheme.activations and not has_fp8_inputs(self.model):
            notes.append(f"Only the weights of {self.name} are kept quantised; activations keep their precision.")
        if config.max_model_len < config.long_context:
            notes.append(
                f"The context of {self.name} ends at {config.max_model_len} tokens, after which it encodes all "
                f"positions anew. With long_context=True it does so from the start, and has {config.long_context}."
            )
        return notes

    @functools.cached_property
    def held_identity(self) -> str:
        """A hash of every base weight as the model holds it, which is after any quantising."""
        return identity_of(self.model)

    @property
    def identity(self) -> str:
        """A hash of every base weight, whatever the type, quantisation or mesh. It is worked out on first use."""
        if self.source.identity and self.held_identity == self.source.quantised_identity:
            return self.source.identity
        return self.held_identity

    @functools.cached_property
    def sample_hash(self) -> str:
        """A hash of a few base weights, which stands for the identity in what format versions 1 and 2 stored."""
        return self.source.sample_hash if is_quantised(self.model) else sample_hash_of(base_arrays(self.model))

    @property
    def adapter_identity(self) -> str:
        """Tells this model's LoRAs and masks from another's."""
        arrays = jax.tree.leaves(adapter_arrays(self.model))
        return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()[:32]

    @functools.cached_property
    def pinned(self) -> PagedModel:
        """The model, with every array committed to its device. JAX would compile again where only that differs."""
        loose = {name: x for name, x in named_arrays(self.model).items() if not getattr(x, "committed", True)}
        home = self.model.anchor.sharding
        return with_arrays(self.model, jax.device_put(loose, home)) if self.model.mesh is None else self.model

    @functools.cached_property
    def weight_bytes(self) -> int:
        """On each device."""
        return bytes_per_device(self.model)

    @functools.cached_property
    def head_fingerprint(self) -> np.ndarray:
        return np.asarray(fingerprint(self.model))


def check_loaded(lm: Any) -> None:
    if not isinstance(lm, LanguageModel):
        raise SettingError(f"The first argument must be what pdecode.load returns, not {type(lm).__name__}.")
