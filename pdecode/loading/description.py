"""What a stored model's manifest says of it, and the model without its values that this gives back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from pdecode.errors import CheckpointError
from pdecode.loading.families import read_config
from pdecode.loading.identity import Source
from pdecode.loading.language_model import LanguageModel
from pdecode.models import Config, Matrix, Rope, Transformer, quantized
from pdecode.models.adapter import Adaptation, adapter_arrays, with_additions
from pdecode.models.blueprint import Storage, blueprint
from pdecode.models.matrix import named_arrays, named_matrices


def matrix_type(model: Transformer) -> str:
    """The narrowest that holds all its matrices exactly, or else how they were quantised. `forms` are left out."""
    kinds = {quantized.kind_of(matrix.weight) for matrix in _matrices(model)}
    return min(kinds & quantized.GROUPS.keys(), default="bfloat16" if kinds == {"bfloat16"} else "float32")


def has_groups(model: Transformer) -> bool:
    return any(matrix.grouped for matrix in _matrices(model))


def _matrices(model: Transformer) -> list[Matrix]:
    given = forms(model)
    return [matrix for name, matrix in named_matrices(model.without_draft()).items() if name not in given]


def forms(model: Transformer) -> dict[str, quantized.Form]:
    """Of the matrices that came quantised. Where pdecode quantises, it takes the embedding too."""
    matrices = named_matrices(model.without_draft()) if model.embedding.scale is None else {}
    return {name: form for name, matrix in matrices.items() if (form := matrix.form)}


def changed_settings(lm: LanguageModel) -> dict[str, Any]:
    """Where the model's configuration is no longer what its config.json says."""
    ours, theirs = (dataclasses.asdict(x) for x in (lm.model.config, read_config(lm.config, lm.generation)))
    return {name: value for name, value in ours.items() if value != theirs[name]}


def describe(lm: LanguageModel) -> dict[str, Any]:
    """A model that would not come back as it is, is refused."""
    model, added = lm.model, adapter_arrays(lm.model)
    facts = {
        "weights": matrix_type(model),
        "grouped": has_groups(model),
        "tied": model.head is None,
        "settings": changed_settings(lm) | {"end_tokens": model.config.end_tokens},
        "added": {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in added.items()},
        "gated": model.gated,
    }
    if given := forms(model):
        facts["forms"] = given
    storage = Storage(weights=matrix_type(model), grouped=has_groups(model))
    plan = restored_plan(facts, read_config(lm.config, lm.generation), storage)
    held, planned = ({(n, x.shape, x.dtype == jnp.int8) for n, x in named_arrays(m).items()} for m in (model, plan))
    if held != planned:
        name = min(held ^ planned)[0]
        raise CheckpointError(f"This model cannot be stored: its array {name} is not as its configuration implies.")
    quantised = (_unquantised_identity(lm), lm.held_identity) if model.embedding.scale is not None else ()
    return facts | {"source": Source(lm.sample_hash, *quantised)._asdict()}


def restored_source(manifest: Mapping[str, Any]) -> Source:
    """Returns what a stored model's manifest says of its weights. Up to format version 2, that is the sample hash."""
    return Source(**manifest["source"]) if manifest["version"] > 2 else Source(manifest["identity"])


def describe_base(lm: LanguageModel) -> dict[str, Any]:
    """Returns what an adapter's or a drafter's manifest says of the model that it was trained for."""
    return {"name": lm.name, "identity": _unquantised_identity(lm), "sample_hash": lm.sample_hash}


def is_base_of(lm: LanguageModel, manifest: Mapping[str, Any]) -> bool:
    """Returns whether an adapter or a drafter was trained for this model, as it was just loaded.

    Every weight counts if both sides know their identity, and otherwise the sample hashes decide.
    """
    base = manifest["base"]
    if manifest["version"] <= 2:
        return base["identity"] == lm.source.sample_hash
    if base["identity"] and (own := _unquantised_identity(lm)):
        return base["identity"] == own
    return base["sample_hash"] == lm.source.sample_hash


def _unquantised_identity(lm: LanguageModel) -> str | None:
    """Returns None for a model that format version 1 or 2 stored quantised, whose full weights were never hashed."""
    return None if lm.model.embedding.scale is not None and lm.source.identity is None else lm.identity


def restored_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of a `Config`, from their form in JSON."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    settings = {name: frozen(value) for name, value in stored.items()}
    if "ropes" in settings:
        settings["ropes"] = tuple(rope and Rope(**restored_settings(rope)) for rope in settings["ropes"])
    return settings


def restored_plan(facts: Mapping[str, Any], config: Config, storage: Storage) -> Transformer:
    settings = restored_settings(facts.get("settings", {}))
    plan = blueprint(dataclasses.replace(config, **settings | {"tied": facts["tied"]}), storage)
    plan = storage.with_forms(plan, {name: quantized.Form(*form) for name, form in facts.get("forms", {}).items()})
    if "added" in facts:
        return with_additions(plan, facts["added"]).replace(gated=facts["gated"])
    return Adaptation(**facts["adaptation"]).attach(plan) if facts["adaptation"] else plan  # format version 1
