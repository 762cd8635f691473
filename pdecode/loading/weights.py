"""Turns a Hugging Face checkpoint's tensors into a model's arrays, one at a time."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from jax import Array

from pdecode.errors import CheckpointError
from pdecode.loading.families import UNUSED, Family, Source
from pdecode.loading.tensors import FLOAT_TYPES, Tensor
from pdecode.models import Config
from pdecode.models.blueprint import Storage, blueprint, named_arrays, with_arrays
from pdecode.models.matrix import quantize
from pdecode.models.sharding import place
from pdecode.progress import track

_QUANTIZE_ROWS = 1024


def match_tensors(family: Family, config: Config, tensors: Mapping[str, Tensor]) -> tuple[Config, dict[str, Source]]:
    """Finds every array's source, and checks that the checkpoint holds exactly those, before any is read."""
    prefix = next((p for p in family.prefixes if family.source("embedding.weight", p).tensor in tensors), None)
    head = next((head for head in family.heads if f"{head}.weight" in tensors), None)
    if config.tied and head and prefix is not None:
        embedding = tensors[family.source("embedding.weight", prefix).tensor]
        if not np.array_equal(embedding.read(), tensors[f"{head}.weight"].read()):
            config = dataclasses.replace(config, tied=False)  # as transformers does: a head of its own wins

    sources = {}
    for name, target in named_arrays(blueprint(config, Storage())).items():
        source = sources[name] = family.source(name, prefix, head)
        shape = (target.shape[0] * source.parts, *target.shape[1:])
        check_tensor(tensors, source.tensor, shape[::-1] if source.transposed else shape)
    check_no_surplus(tensors, {source.tensor for source in sources.values()} | {f"{head}.weight"})
    return config, sources


def check_tensor(tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> None:
    if name not in tensors:
        raise CheckpointError(f"The checkpoint lacks the tensor {name}.")
    if tensors[name].dtype not in FLOAT_TYPES:
        raise CheckpointError(f"{name} has type {tensors[name].dtype}: quantised checkpoints are not supported.")
    if tensors[name].shape != shape:
        raise CheckpointError(f"{name} has shape {tensors[name].shape}, but config.json implies {shape}.")


def check_no_surplus(tensors: Mapping[str, Tensor], used: Collection[str]) -> None:
    if surplus := sorted(name for name in tensors if name not in used and not UNUSED.search(name)):
        raise CheckpointError(f"The checkpoint has tensors that its config does not explain: {', '.join(surplus[:3])}.")


def read_source(source: Source, tensors: Mapping[str, Tensor]) -> np.ndarray:
    array = tensors[source.tensor].read()
    return np.split(array.T if source.transposed else array, source.parts)[source.part]


def fill(plan: Any, read: Callable[[str], np.ndarray]) -> Any:
    """Sends each array from `read` straight to its shards. The largest go first, while memory is still empty."""
    targets = named_arrays(plan)
    arrays: dict[str, Array] = {}
    names = sorted((name for name in targets if not name.endswith(".scale")), key=lambda name: -targets[name].size)
    for name in track(names, "Loading weights"):
        for stored, array in _convert(name, read(name), targets[name].dtype).items():
            arrays[stored] = place(array, targets[stored].sharding).block_until_ready()
    return with_arrays(plan, arrays)


def _convert(name: str, array: np.ndarray, dtype: Any) -> dict[str, np.ndarray]:
    if dtype != np.int8:
        return {name: np.ascontiguousarray(array, dtype)}
    codes, scales = np.empty(array.shape, np.int8), np.empty(len(array), np.float32)
    for start in range(0, len(array), _QUANTIZE_ROWS):
        rows = slice(start, start + _QUANTIZE_ROWS)
        codes[rows], scales[rows] = quantize(array[rows])
    return {name: codes, name.removesuffix("weight") + "scale": scales}
