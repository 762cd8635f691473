"""What a stored model's manifest says of it, and the model without its values that this gives back."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from pdecode.errors import CheckpointError
from pdecode.loading.families import read_config
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.stored.identity import Source
from pdecode.models import ModelConfig, PagedModel, Placement, Transformer, abstract_model, named_arrays, named_linears
from pdecode.models.adapter import Adaptation, adapter_arrays, with_additions
from pdecode.ops import Linear, quantization


def matrix_type(model: PagedModel) -> str:
    """Returns the narrowest type that holds all its matrices exactly, or else how they were quantised.

    Matrices that came quantised are left out.
    """
    kinds = {quantization.kind_of(matrix.weight) for matrix in _matrices(model)}
    return min(kinds & quantization.GROUPS.keys(), default="bfloat16" if kinds == {"bfloat16"} else "float32")


def has_groups(model: PagedModel) -> bool:
    return any(matrix.grouped for matrix in _matrices(model))


def _matrices(model: PagedModel) -> list[Linear]:
    given = quantization_configs(model)
    return [matrix for name, matrix in named_linears(model.without_draft()).items() if name not in given]


def is_quantised_by_us(model: PagedModel) -> bool:
    """Where pdecode quantises, it takes the embedding too. A checkpoint that came quantised has a wide one."""
    return isinstance(model, Transformer) and model.embedding.scale is not None


def quantization_configs(model: PagedModel) -> dict[str, quantization.QuantizationConfig]:
    """Returns the formats of the linear layers that came quantised."""
    matrices = named_linears(model.without_draft()) if not is_quantised_by_us(model) else {}
    return {name: form for name, matrix in matrices.items() if (form := matrix.quantization)}


def changed_settings(lm: LanguageModel) -> dict[str, Any]:
    """Returns where the model's configuration is no longer what its config.json says."""
    ours, theirs = (x.stored() for x in (lm.model.config, read_config(lm.config, lm.generation)))
    return {name: value for name, value in ours.items() if value != theirs[name]}


def describe(lm: LanguageModel) -> dict[str, Any]:
    """Returns the model's entries in a manifest. A model that would not load again as it is, is refused."""
    model, added = lm.model, adapter_arrays(lm.model)
    facts = {
        "weights": matrix_type(model),
        "grouped": has_groups(model),
        "tied": model.head is None,
        "settings": changed_settings(lm) | {"end_tokens": model.config.end_tokens},
        "added": {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in added.items()},
        "gated": model.gated,
    }
    if given := quantization_configs(model):
        facts["forms"] = given
    placement = Placement(weights=matrix_type(model), grouped=has_groups(model))
    plan = restored_plan(facts, read_config(lm.config, lm.generation), placement)
    held, planned = ({(n, x.shape, x.dtype == jnp.int8) for n, x in named_arrays(m).items()} for m in (model, plan))
    if held != planned:
        name = min(held ^ planned)[0]
        raise CheckpointError(f"This model cannot be stored: its array {name} is not as its configuration implies.")
    quantised = (_unquantised_identity(lm), lm.held_identity) if is_quantised_by_us(model) else ()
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
    return None if is_quantised_by_us(lm.model) and lm.source.identity is None else lm.identity


def restored_plan(facts: Mapping[str, Any], config: ModelConfig, placement: Placement) -> Transformer:
    plan = abstract_model(config.with_stored(facts.get("settings", {}) | {"tied": facts["tied"]}), placement)
    forms = {name: quantization.QuantizationConfig(*form) for name, form in facts.get("forms", {}).items()}
    plan = placement.with_quantization(plan, forms)
    if "added" in facts:
        return with_additions(plan, facts["added"]).replace(gated=facts["gated"])
    return Adaptation(**facts["adaptation"]).attach(plan) if facts["adaptation"] else plan  # format version 1
