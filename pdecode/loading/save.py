"""Writes models: as pdecode's Orbax folders, or back to Hugging Face's format."""

import dataclasses
import functools
import itertools
import json
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from pdecode.checks import check_choice
from pdecode.errors import CheckpointError
from pdecode.loading.checkpoint.hub import code_files
from pdecode.loading.drafters.writing import drafter_config, write_drafter
from pdecode.loading.families import family_of, text_part
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.loading.peft_writing import check_has_a_lora, write_peft
from pdecode.loading.storage import Location, folder_at
from pdecode.loading.stored import folders
from pdecode.loading.stored.description import (
    changed_settings,
    describe,
    describe_base,
    matrix_type,
    quantization_configs,
)
from pdecode.models import Placement, abstract_model, named_arrays, named_linears, transformer_of
from pdecode.models.adapter import Adaptation, adapter_arrays, has_lora
from pdecode.ops import gathered

FORMATS = "orbax", "hf", "peft", "drafter"
_SHARD_BYTES = 2 * 10**9


def save(lm: LanguageModel, folder: Location, *, to: str = "orbax", overwrite: bool = False) -> None:
    """Stores a model with its configuration, its tokenizer and its LoRAs; or its LoRA alone, or its draft alone.

    Args:
        lm: What `load` or `with_weights` returns.
        folder: A path, or an fsspec URL.
        to: "orbax" restores on any mesh. "hf" writes what transformers loads: a LoRA is merged, quantised weights are
            widened to float32, and the masks' embeddings and all of a multimodal model that is not text are left out.
            Both leave a draft out, with a warning. "peft" writes the LoRA for PEFT, and "drafter" the draft for vLLM
            and SGLang.
        overwrite: Replaces a local folder, and only if it is one of pdecode's own format.

    Raises:
        CheckpointError: The folder exists or cannot be written, or the model has a change that cannot be stored. With
            "hf", that includes a gated adapter, and a model that needs its own code where the checkpoint has none.
        SettingError: The model is your own.
    """
    check_loaded(lm)
    transformer_of(lm, "save")
    check_choice("to", to, FORMATS)
    write = _writer(lm, to)
    with folder_at(folder).writing(overwrite) as staging:
        write(staging)


def _writer(lm: LanguageModel, to: str) -> Callable[[Path], None]:
    """Returns what fills a folder, after all the checks that need none."""
    if to == "drafter":
        return functools.partial(write_drafter, lm.model, drafter_config(lm.model))
    if lm.model.draft is not None:
        if to != "peft":
            warnings.warn("The draft is not stored with the model. Name it again with load(draft=...).", stacklevel=3)
        lm = lm.replace(model=lm.model.without_draft())
    if to == "peft":
        check_has_a_lora(lm)
    if to == "hf":
        _check_exportable(lm)
    return functools.partial({"orbax": write_model, "hf": _write_hugging_face, "peft": write_peft}[to], lm)


def _check_exportable(lm: LanguageModel) -> None:
    if lm.model.gated:
        raise CheckpointError("A gated adapter cannot be merged: it leaves the causal model as the base model is.")
    if changed := sorted(changed_settings(lm).keys() - {"end_tokens", "tied", "block_size", "vocab"}):
        raise CheckpointError(f"The model's {changed[0]} is not what its config.json says. Use to='orbax'.")
    describe(lm)


def _copy_code(lm: LanguageModel, staging: Path) -> None:
    """transformers runs some families only with the code that came with the checkpoint."""
    files, classes = code_files(lm.name), [x for x in (lm.config.get("auto_map") or {}).values() if isinstance(x, str)]
    needed = {f"{name.partition('.')[0]}.py" for name in classes if "--" not in name}  # those name another repository
    if not classes or needed - {file.name for file in files}:
        raise CheckpointError(
            f"transformers needs the code of a {lm.config['model_type']} model, and {lm.name} lacks it. Use to='orbax'."
        )
    for file in files if jax.process_index() == 0 else ():
        shutil.copyfile(file, staging / file.name)


def write_model(lm: LanguageModel, staging: Path, **facts: Any) -> None:
    facts = describe(lm) | facts
    _write_description(lm, dict(lm.config), staging)
    folders.write(staging, "model", facts, named_arrays(lm.model))


def write_adapter(lm: LanguageModel, staging: Path, **facts: Any) -> None:
    adaptation = Adaptation.of(lm.model)
    assert adaptation is not None
    facts = {"base": describe_base(lm), "adaptation": dataclasses.asdict(adaptation), **facts}
    folders.write(staging, "adapter", facts, adapter_arrays(lm.model))


def _write_description(lm: LanguageModel, config: dict[str, Any], staging: Path) -> None:
    if jax.process_index() == 0:
        generation = {**lm.generation, "eos_token_id": list(lm.model.config.end_tokens) or None}
        for name, content in (("config.json", config), ("generation_config.json", generation)):
            (staging / name).write_text(json.dumps(content, indent=2) + "\n")
        if lm.tokenizer is not None:
            lm.tokenizer.save_pretrained(staging)


def _write_hugging_face(lm: LanguageModel, staging: Path) -> None:
    if (family := family_of(lm.config)).own_code:
        _copy_code(lm, staging)
    config = {key: x for key, x in text_part(lm.config).items() if key not in ("torch_dtype", "quantization_config")}
    if labels := lm.model.config.num_labels:
        name = (family.architecture or lm.config["architectures"][0]).replace("CausalLM", "SequenceClassification")
        config |= {"architectures": [name], "num_labels": labels}
    elif family.architecture:
        config |= {"architectures": [family.architecture]}
    config |= {"vocab_size": lm.model.config.vocab_size} if "vocab" in changed_settings(lm) else {}
    # Rounding would change merged or dequantised weights.
    narrow = matrix_type(lm.model) == "bfloat16" and not has_lora(lm.model) and not quantization_configs(lm.model)
    dtype = "bfloat16" if narrow else "float32"
    _write_description(lm, {**config, "dtype": dtype, "tie_word_embeddings": lm.model.head is None}, staging)

    shards: list[list[str]] = []
    for shard in _in_shards(_hugging_face_tensors(lm, dtype)):
        shards.append(list(shard))
        if jax.process_index() == 0:
            save_file(shard, staging / f"model-{len(shards):05}.safetensors", {"format": "pt"})
    if jax.process_index() == 0 and len(shards) == 1:
        (staging / "model-00001.safetensors").rename(staging / "model.safetensors")
    elif jax.process_index() == 0:
        files = {name: f"model-{number:05}.safetensors" for number, names in enumerate(shards, 1) for name in names}
        (staging / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _hugging_face_tensors(lm: LanguageModel, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    nodes = named_arrays(lm.model) | {f"{name}.weight": matrix for name, matrix in named_linears(lm.model).items()}
    config = lm.model.config.replace(tied=lm.model.head is None)
    sources = family_of(lm.config).sources(abstract_model(config, Placement()))
    for _, group in itertools.groupby(sources, lambda name: sources[name].tensors):
        parts = {name: np.asarray(gathered(nodes[name])).astype(dtype, copy=False) for name in group}
        yield from sources[next(iter(parts))].written(list(parts.values())).items()


def _in_shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, array in tensors:
        if shard and sum(x.nbytes for x in shard.values()) + array.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = array
    yield shard
