"""Puts a trainer's arrays into a model, without a visit to the host."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdecode.errors import CheckpointError, SettingError
from pdecode.loading.checkpoint.weights import check_no_surplus
from pdecode.loading.families import family_of
from pdecode.loading.families.family import Family, Source
from pdecode.loading.families.keys import Json
from pdecode.models import (
    Model,
    PagedModel,
    Placement,
    Transformer,
    abstract_model,
    bytes_per_device,
    is_quantised,
    named_arrays,
)
from pdecode.models.adapter import adapter_arrays
from pdecode.models.custom import CustomModel
from pdecode.sharding import move

_MOST_COPIED = 1 / 8  # of a device's memory


def updated(model: PagedModel, hf: Json, given: Any) -> PagedModel:
    if model.has_own_head:
        if not isinstance(given, Model) or (own := CustomModel.of(given)).structure != vars(model)["structure"]:
            raise SettingError("A model of your own takes its new weights as a whole model of the same structure.")
        pairs = zip(model.arrays().items(), own.leaves)
        return model.with_arrays({name: jax.device_put(x.astype(old.dtype), old.sharding) for (name, old), x in pairs})
    if isinstance(given, Transformer):
        if any(getattr(given, name) != getattr(model, name) for name in ("config", "dtype", "mesh")):
            raise SettingError("That is a model of other settings, type or mesh. Use lm.replace(model=...).")
        return given.replace(draft=model.draft, own_pools=model.own_pools)
    if not isinstance(given, Mapping) or not given:
        raise SettingError(f"with_weights takes a mapping from names to arrays, not {given!r:.60}.")
    for name, array in given.items():
        if not isinstance(array, jax.Array | np.ndarray) or not jnp.issubdtype(array.dtype, jnp.floating):
            kind = getattr(array, "dtype", type(array).__name__)
            raise SettingError(f"{name} must be a JAX or NumPy array of floats, not {kind}.")
    old = named_arrays(model)
    new = {name: array for name, array in given.items() if name in old}
    if theirs := {name: array for name, array in given.items() if name not in old}:
        new |= _by_own_names(model, family_of(hf).as_stored_in(theirs), theirs)
    if is_quantised(model) and (base := sorted(new.keys() - adapter_arrays(model).keys())):
        raise CheckpointError(
            f"{base[0]} belongs to a quantised model, of which only a LoRA can be replaced. Load it with "
            "weights='auto' or 'float32'."
        )
    return model.with_arrays({name: _in_place_of(old[name], array, model.dtype) for name, array in new.items()})


def _by_own_names(model: Any, family: Family, tensors: Mapping[str, Any]) -> dict[str, Any]:
    config = model.config.replace(tied=model.head is None)
    sources = family.sources(abstract_model(config, Placement()))
    embedding, head = family.vocabulary_tensors
    if config.tied and head in tensors and not (embedding in tensors and _same(tensors[head], tensors[embedding])):
        raise CheckpointError(f"This model's head is tied, so {head} must be left out, or equal {embedding}.")
    check_no_surplus(tensors, {head, *(name for source in sources.values() for name in source.tensors)}, "The mapping")
    return {name: _array(source, tensors) for name, source in sources.items() if tensors.keys() & source.tensors}


def _same(one: Any, other: Any) -> bool:
    return one is other or bool(jax.device_get(jnp.array_equal(one, other)))


def _array(source: Source, tensors: Mapping[str, Any]) -> Any:
    for name in source.tensors:
        if name not in tensors:
            raise CheckpointError(f"The mapping lacks {name}. A layer's experts are replaced together.")
        if tensors[name].shape != source.stored_shape:
            raise CheckpointError(f"{name} has shape {tensors[name].shape}, but the model's has {source.stored_shape}.")
    parts = [tensors[name] if source.is_whole else source.of_stored(tensors[name]) for name in source.tensors]
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts)


def _in_place_of(old: jax.Array, new: Any, arithmetic: str) -> jax.Array:
    """A CPU may hold weights in bfloat16 and compute in float32. Wider ones then stay so: rounding would lose them."""
    new = new.astype(old.dtype if new.dtype == old.dtype or old.dtype == arithmetic == "bfloat16" else "float32")
    if old.committed or (isinstance(new, jax.Array) and new.sharding != old.sharding):
        return move(new, old.sharding)
    return jnp.asarray(new)


def trained_arrays(model: PagedModel) -> set[str]:
    """Returns the names of those that a trainer is likely to donate: a LoRA's, and float32 ones if copies would fit."""
    wide = {name: x for name, x in model.arrays().items() if x.dtype == jnp.float32}
    fits = bytes_per_device(wide) <= _MOST_COPIED * (model.device.memory or math.inf)
    return {*adapter_arrays(model), *(wide if fits else ())}
