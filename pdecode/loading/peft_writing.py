"""Writes a model's LoRA as a folder that PEFT, vLLM and SGLang load."""

import json
import statistics
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from pdecode.errors import CheckpointError
from pdecode.loading.checkpoint.files import ADAPTER_FILES
from pdecode.loading.families import family_of, text_part
from pdecode.loading.families.family import Source
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.peft import CONFIG
from pdecode.models import Placement, abstract_model, named_linears
from pdecode.models.adapter import has_lora
from pdecode.ops import Linear, full_shape, gathered


def check_has_a_lora(lm: LanguageModel) -> None:
    if not has_lora(lm.model):
        raise CheckpointError(f"{lm.name} has no LoRA to write. Add one with add_lora, or use to='hf'.")
    if lm.model.gated:
        raise CheckpointError("PEFT has no gated adapters, which act only on a block's slots. Use to='orbax'.")
    if lm.sample_hash != lm.source.sample_hash:
        warnings.warn(f"The base weights are no longer those of {lm.name}, and only the LoRA is written.", stacklevel=4)


def write_peft(lm: LanguageModel, staging: Path) -> None:
    linears, family = named_linears(lm.model), family_of(lm.config)
    sources = family.sources(abstract_model(lm.model.config.replace(tied=lm.model.head is None), Placement()))
    by_module = defaultdict[str, list[str]](list)  # A fused module, such as `qkv_proj`, holds several linear layers.
    for name, source in sources.items():
        if name.removesuffix(".weight") in linears:
            by_module[source.tensors[0].removesuffix(".weight")].append(name)

    scalings = {1.0 if x.lora.scaling is None else x.lora.scaling.item() for x in linears.values() if x.lora}
    scaling = scalings.pop() if len(scalings) == 1 and min(scalings) > 0 else None  # Any others go into the weights.
    is_wrapped, matrices = text_part(lm.config) is not lm.config, {}
    for module, names in by_module.items():
        parts = [linears[name.removesuffix(".weight")] for name in names]
        if any(linear.lora for linear in parts):
            in_place = module.replace("model.", "model.language_model.", 1) if is_wrapped else module
            matrices[in_place] = _joined(parts, sources[names[0]], scaled=scaling is None)
    if jax.process_index() == 0:
        settings = _settings({module: len(down) for module, (down, _) in matrices.items()}, scaling or 1.0, by_module)
        settings["base_model_name_or_path"] = lm.name
        settings["task_type"] = "SEQ_CLS" if lm.model.config.num_labels else "CAUSAL_LM"
        settings["fan_in_fan_out"] = any(
            sources[names[0]].transposed for x, names in by_module.items() if x in matrices
        )
        (staging / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
        halves = ((module, half, x) for module, pair in matrices.items() for half, x in zip("AB", pair))
        tensors = {f"base_model.model.{module}.lora_{half}.weight": x for module, half, x in halves}
        save_file(tensors, staging / ADAPTER_FILES[0], {"format": "pt"})


def _joined(parts: Sequence[Linear], source: Source, scaled: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns one module's A and B. Its linear layers' ranks stand side by side, and each reaches its own rows."""
    down = np.concatenate([np.asarray(gathered(x.lora.down), np.float32) for x in parts if x.lora])
    ups, start = [np.zeros((full_shape(x.weight)[0], len(down)), np.float32) for x in parts], 0
    for up, lora in zip(ups, (x.lora for x in parts)):
        if lora is not None:
            up[:, start : (start := start + len(lora.down))] = gathered(lora.scaled_up if scaled else lora.up)
    [up] = source._replace(shape=(source.shape[0], len(down)), transposed=False).written(ups).values()
    return down, up


def _settings(ranks: dict[str, int], scaling: float, modules: Collection[str]) -> dict[str, Any]:
    """Modules go by the last part of their names, as is usual, unless those would take in any that have no LoRA."""

    def alpha(rank: int) -> float:
        return int(value) if (value := float(f"{scaling * rank:.7g}")).is_integer() else value

    kinds, usual = {module.rpartition(".")[2] for module in ranks}, statistics.mode(ranks.values())
    are_exact = {module for module in modules if module.rpartition(".")[2] in kinds} == ranks.keys()
    others = {module: rank for module, rank in ranks.items() if rank != usual}
    return {
        "peft_type": "LORA",
        "r": usual,
        "lora_alpha": alpha(usual),
        "target_modules": sorted(kinds if are_exact else ranks),
        "rank_pattern": others,
        "alpha_pattern": {module: alpha(rank) for module, rank in others.items()},
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
