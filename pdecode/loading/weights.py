"""Turns a Hugging Face checkpoint's tensors into a model's arrays, one at a time."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from jax import Array

from pdecode.errors import CheckpointError
from pdecode.loading.families import UNUSED, Family, Source
from pdecode.loading.tensors import FLOAT_TYPES, Tensor
from pdecode.models import Config, quantized
from pdecode.models.blueprint import Storage, blueprint, named_arrays, unquantized_arrays, with_arrays
from pdecode.models.sharding import place
from pdecode.progress import track

_QUANTIZE_ROWS = 1024
_QUANTIZE_GROUPS = 2**13


def match_tensors(family: Family, config: Config, tensors: Mapping[str, Tensor]) -> tuple[Config, dict[str, Source]]:
    """Finds every array's source, and checks that the checkpoint holds exactly those, before any is read."""
    prefix = next((p for p in family.prefixes if family.source("embedding.weight", p).tensor in tensors), None)
    head = next((head for head in family.heads if f"{head}.weight" in tensors), None)
    if config.tied and head and prefix is not None:
        embedding = tensors[family.source("embedding.weight", prefix).tensor]
        if not np.array_equal(embedding.read(), tensors[f"{head}.weight"].read()):
            config = dataclasses.replace(config, tied=False)  # as transformers does: a head of its own wins

    family, sources, used = family.as_stored_in(tensors), {}, {f"{head}.weight"}
    for name, target in named_arrays(blueprint(config, Storage())).items():
        sources[name] = family.source(name, prefix, head, config.experts)
        for tensor, shape in sources[name].shapes(target.shape).items():
            check_tensor(tensors, tensor, shape)
            used.add(tensor)
    check_no_surplus(tensors, used)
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


def fill(plan: Any, read: Callable[[str], np.ndarray]) -> Any:
    """Sends each array from `read` straight to its shards. The largest go first, while memory is still empty."""
    targets = named_arrays(plan)
    arrays: dict[str, Array] = {}
    for name in track(sorted(unquantized_arrays(plan), key=lambda name: -targets[name].size), "Loading weights"):
        scale = name.removesuffix("weight") + "scale"
        for stored, array in zip((name, scale), _convert(read(name), targets[name], targets.get(scale))):
            arrays[stored] = place(array, targets[stored].sharding).block_until_ready()
    return with_arrays(plan, arrays)


def _convert(array: np.ndarray, target: Any, scale: Any) -> list[np.ndarray]:
    """The array as it is held, and its scales if it has any. It is quantised in parts, which stay small."""
    if scale is None:
        return [np.ascontiguousarray(array, target.dtype)]
    if scale.ndim == 1:
        parts = [quantized.by_rows(array[at : at + _QUANTIZE_ROWS]) for at in range(0, len(array), _QUANTIZE_ROWS)]
        return [np.concatenate(own) for own in zip(*parts)]
    groups = array.reshape(scale.size, -1)
    groups = np.pad(groups, [(0, -len(groups) % _QUANTIZE_GROUPS), (0, 0)])  # so that one program serves all
    kind = quantized.kind_of(target)
    parts = [quantized.by_groups(part, kind) for part in groups.reshape(-1, _QUANTIZE_GROUPS, groups.shape[1])]
    return [np.concatenate(own)[: scale.size].reshape(len(array), -1) for own in zip(*parts)]
