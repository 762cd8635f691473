"""Writes models: as pdecode's Orbax folders, or back to Hugging Face's format."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from pdecode.checks import check_choice
from pdecode.convert import folders
from pdecode.convert.families import Source, family_of
from pdecode.convert.folders import Location
from pdecode.convert.language_model import LanguageModel
from pdecode.errors import CheckpointError
from pdecode.models import Matrix, sharding
from pdecode.models.adapter import Adaptation, adapter_arrays
from pdecode.models.blueprint import named_arrays
from pdecode.models.matrix import is_matrix

_SHARD_BYTES = 2 * 10**9


def save(lm: LanguageModel, folder: Location, *, to: str = "orbax", overwrite: bool = False) -> None:
    """Stores a model with its config and tokenizer. `overwrite` replaces a folder only if pdecode wrote it.

    `to="hf"` writes what transformers loads: a LoRA is merged, and the masks' embeddings are left out.
    """
    check_choice("to", to, ("orbax", "hf"))
    if to == "hf" and lm.model.gated:
        raise CheckpointError("A gated adapter cannot be merged: it leaves the causal model as the base model is.")
    with folders.writing(folder, overwrite) as staging:
        if to == "hf":
            _write_hugging_face(lm, staging)
        else:
            write_model(lm, staging)


def write_model(lm: LanguageModel, staging: Path, **facts: Any) -> None:
    adaptation = Adaptation.of(lm.model)
    facts = {
        "weights": lm.model.embedding.weight.dtype.name,
        "tied": lm.model.head is None,
        "identity": lm.identity,
        "adaptation": adaptation and dataclasses.asdict(adaptation),
        **facts,
    }
    folders.write(staging, "model", facts, named_arrays(lm.model))
    _write_description(lm, dict(lm.config), staging)


def write_adapter(lm: LanguageModel, staging: Path, **facts: Any) -> None:
    adaptation = Adaptation.of(lm.model)
    assert adaptation is not None
    facts = {"base": {"name": lm.name, "identity": lm.identity}, "adaptation": dataclasses.asdict(adaptation), **facts}
    folders.write(staging, "adapter", facts, adapter_arrays(lm.model))


def _write_description(lm: LanguageModel, config: dict[str, Any], staging: Path) -> None:
    if jax.process_index() == 0:
        generation = {**lm.generation, "eos_token_id": list(lm.model.config.end_tokens) or None}
        for name, content in (("config.json", config), ("generation_config.json", generation)):
            (staging / name).write_text(json.dumps(content, indent=2) + "\n")
        if lm.tokenizer is not None:
            lm.tokenizer.save_pretrained(staging)


def _write_hugging_face(lm: LanguageModel, staging: Path) -> None:
    config = {key: value for key, value in lm.config.items() if key != "torch_dtype"}
    if config["model_type"] == "gemma3":  # only the text part was loaded
        config = {**config["text_config"], "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    exact = lm.model.embedding.scale is None and lm.model.layers[0].query.lora is None
    dtype = lm.model.embedding.weight.dtype.name if exact else "float32"  # rounding merged weights would change them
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
    family, pieces = family_of(lm.config), dict[str, list[np.ndarray]]()
    causal = lm.model.replace(mask_embedding=None, mask_offsets=None)
    for path, node in jax.tree.leaves_with_path(causal, is_leaf=is_matrix):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        arrays = {f"{name}.weight": node, f"{name}.bias": node.bias} if is_matrix(node) else {name: node}
        for ours, array in arrays.items():
            if array is not None:
                source: Source = family.source(ours)
                pieces.setdefault(source.tensor, []).append(np.asarray(_gathered(array)).astype(dtype))
                if len(pieces[source.tensor]) == source.parts:
                    whole = np.concatenate(pieces.pop(source.tensor))
                    yield source.tensor, np.ascontiguousarray(whole.T if source.transposed else whole)


@jax.jit
def _gathered(node: Matrix | jax.Array) -> jax.Array:
    array = node.dense() if isinstance(node, Matrix) else node
    return sharding.replicate(array, sharding.mesh_of(array))


def _in_shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, array in tensors:
        if shard and sum(x.nbytes for x in shard.values()) + array.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = array
    yield shard
