"""Judges a checkpoint from its configuration and its index, before any of its weights are fetched."""

from pathlib import Path
from typing import Any, NamedTuple

from pdecode.errors import CheckpointError, SettingError
from pdecode.loading.checkpoint.files import indexed_tensors, read_json, read_model_config
from pdecode.loading.checkpoint.hub import find_folder
from pdecode.loading.checkpoint.weights import REORDERED_EXPERTS, check_names
from pdecode.loading.drafters import bundled, formats
from pdecode.loading.families import family_of, read_config, text_part
from pdecode.loading.placement import check_room, for_checkpoint
from pdecode.loading.quantization.schemes import scheme_of
from pdecode.loading.storage import Location
from pdecode.loading.stored import folders
from pdecode.models import ModelConfig, Placement, Transformer, abstract_model, named_linears
from pdecode.ops import GROUPS


class Judged(NamedTuple):
    """A model against which nothing speaks so far."""

    name: Location
    folder: Path  # which holds its small files
    hf: dict[str, Any]  # its config.json
    generation: dict[str, Any]
    plan: Transformer  # as far as the config tells


def judge_model(name: Location, placement: Placement, long_context: bool = False) -> Judged:
    """Raises `CheckpointError` or `SettingError` for a model that cannot be read, or cannot fit."""
    folder = find_folder(name, weights=False)
    if (kind := folders.kind_of(folder)) in ("adapter", "drafter"):
        raise CheckpointError(f"{folder} holds a pdecode {kind}, where a whole model is needed.")
    hf, generation = read_model_config(folder), read_json(folder / "generation_config.json", required=False)
    if formats.reader_of(hf) or bundled.is_assistant(hf):
        raise CheckpointError(f"{name} is a drafter, not a model. Load its target, with this as the draft.")
    config = read_config(hf, generation)
    if long_context and not config.long_context:
        raise SettingError("long_context is for models with LongRoPE, such as Phi-3. Others have their whole context.")
    plan = expected_plan(hf, config.lengthened() if long_context else config, placement)
    if names := _tensors_to_come(folder):
        check_names(family_of(hf), config, names, scheme_of(hf))
    check_room(plan)
    return Judged(name, folder, hf, generation, plan)


def judge_draft(name: Location, target: Judged, placement: Placement) -> None:
    """Raises for a draft that cannot be read, or that was made for another target."""
    if not target.plan.config.autoregressive:
        raise SettingError("A diffusion model cannot take a draft: it has no left-to-right tokens to verify.")
    if name == bundled.NATIVE:
        bundled.check_has_a_head(target.hf, _tensors_to_come(target.folder))
    elif folders.kind_of(folder := find_folder(name, weights=False)) != "drafter":
        if make_plan := formats.reader_of(hf := read_model_config(folder)):
            formats.planned(formats.Published(hf, {}, target.plan, placement), make_plan)
        elif bundled.is_assistant(hf):
            bundled.assistant_plan(hf, target.plan.config, placement)
        else:
            judge_model(name, placement)


def expected_plan(hf: dict[str, Any], config: ModelConfig, placement: Placement) -> Transformer:
    """Returns the model without its values, as far as the config tells."""
    declared = (part.get(key) for part in (hf, text_part(hf)) for key in ("dtype", "torch_dtype"))
    plan = abstract_model(config, placement := for_checkpoint(placement, str(next(filter(None, declared), None))))
    if (scheme := scheme_of(hf)) is None:
        return plan
    if placement.weights in GROUPS or placement.wide:
        raise SettingError(f"This checkpoint is already quantised. Leave out weights={placement.weights!r}.")
    if config.moe.num_experts and scheme.reorders:
        raise CheckpointError(REORDERED_EXPERTS)
    part = ".experts." if scheme.only_experts else "layers."
    return placement.with_quantization(plan, {name: scheme.usual for name in named_linears(plan) if part in name})


def _tensors_to_come(folder: Path) -> list[str] | None:
    """Returns the names in the index, unless there are weights at hand. Those are judged by their own headers."""
    return None if (folder / "model.safetensors").exists() else indexed_tensors(folder)
