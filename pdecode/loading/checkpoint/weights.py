"""Turns a Hugging Face checkpoint's tensors into a model's arrays, one at a time."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from jax import Array

from pdecode.errors import CheckpointError
from pdecode.loading.checkpoint.tensors import Tensor, check_tensor
from pdecode.loading.families.family import Family, Source
from pdecode.loading.quantization.readers import Codes, Module
from pdecode.loading.quantization.schemes import Scheme
from pdecode.models import ModelConfig, Placement, abstract_model, unquantized_arrays
from pdecode.models.names import named_arrays, named_linears, with_arrays
from pdecode.models.placement import READ_BY_ROWS
from pdecode.ops import quantization
from pdecode.progress import track
from pdecode.sharding import place

REORDERED_EXPERTS = "Experts that GPTQ has reordered (desc_act) are not supported."

_QUANTIZE_ROWS = 1024
_QUANTIZE_GROUPS = 2**13
_FUSED_EXPERTS, _FUSED_NAME = re.compile(r"\.experts\.(gate_up|down)_proj\w*$"), "experts.down_proj"
_UNUSED = re.compile(
    r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$"  # buffers that old versions of transformers saved
    r"|(^|\.)(vision_tower|vision_embedder|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."
    r"|^mtp\.|^model\.encoder\.language_model\."  # a drafter, and copies of tied weights
    r"|\.(input|activation|output|[qkv])_(scale|zero_point)$"  # for quantised activations
)


class Checkpoint:
    """Finds and checks the tensors for every array of a `plan`, before any is read."""

    def __init__(self, family: Family, plan: Any, tensors: Mapping[str, Tensor], scheme: Scheme | None = None) -> None:
        self._tensors, self._sources, self._modules = tensors, family.sources(plan), dict[str, list[Module]]()
        self.used, matrices = set[str](), named_linears(plan)
        for name, source in self._sources.items():
            found = [scheme and scheme.module(tensors, tensor, source.shape, self.used) for tensor in source.tensors]
            if any(found):
                self._modules[name] = _alike(source, found, self.used)
                continue
            for tensor in source.tensors:
                check_tensor(tensors, tensor, source.stored_shape)
                self.used.add(tensor)
        narrow = (name for name, matrix in matrices.items() if matrix.axes[0] not in READ_BY_ROWS)
        self.quantization = {name: own[0].form for name in narrow if (own := self._modules.get(f"{name}.weight"))}
        whole = [f"{name}.weight" for name in matrices if name not in self.quantization]
        types = {name in self._modules or tensors[x].dtype for name in whole for x in self._sources[name].tensors}
        self.matrix_type = "bfloat16" if types == {"bfloat16"} else "float32"  # of those that are not quantised

    def read(self, name: str) -> np.ndarray | Codes:
        source = self._sources[name]
        if name not in self._modules:
            return _joined([source.of_stored(self._tensors[tensor].read()) for tensor in source.tensors])
        parts = [module.read() for module in self._modules[name]]
        if name.removesuffix(".weight") not in self.quantization:
            return _joined([source.own(part.dense()) for part in parts])
        rows = [None if own[0] is None else _joined([*map(source.own, own)]) for own in list(zip(*parts))[:3]]
        return Codes(*rows, parts[0].order)  # type: ignore


def _alike(source: Source, found: list[Any], used: Collection[str]) -> list[Module]:
    if not all(found) or len({module.form for module in found}) > 1:
        raise CheckpointError(f"{source.tensors[0]} and its fellow experts are not all quantised alike.")
    if found[0].form.order and len(found) > 1:
        raise CheckpointError(REORDERED_EXPERTS)
    if source.transposed and source.tensors[0] in used:
        raise CheckpointError(f"{source.tensors[0]} is stored [in, out], and its scales' layout is not supported.")
    return found


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def match_model(
    family: Family, config: ModelConfig, tensors: Mapping[str, Tensor], scheme: Scheme | None
) -> tuple[ModelConfig, Checkpoint]:
    """Refuses a checkpoint that holds anything but the model."""
    family = family.as_stored_in(tensors)
    tensors = {new: tensors[old] for new, old in _with_the_embedding(family, config, tensors).items()}
    tensors = _with_outputs_first(family, config, tensors)
    embedding, head = family.vocabulary_tensors
    if config.tied and embedding in tensors and any(name.startswith(f"{family.heads[0]}.") for name in tensors):
        same = head in tensors and np.array_equal(tensors[embedding].read(), tensors[head].read())
        config = config.replace(tied=same)  # as transformers does: a head of its own wins
    checkpoint = Checkpoint(family, abstract_model(config, Placement()), tensors, scheme)
    check_no_surplus(_without_shared_kv(family, config, tensors), {*checkpoint.used, head})
    return config, checkpoint


def check_names(family: Family, config: ModelConfig, names: Collection[str], scheme: Scheme | None) -> None:
    """Refuses what `match_model` would, as far as the names of the tensors show it."""
    family = family.as_stored_in(names)
    names = _with_the_embedding(family, config, names)
    sources = family.sources(abstract_model(config, Placement()))
    needed = [tensor for source in sources.values() for tensor in source.tensors]
    explained = set[str]()
    for tensor in (*needed, head := family.vocabulary_tensors[1]):
        codes, others = scheme.tensors_of(tensor) if scheme else ([], [])
        if not any(name in names for name in (tensor, *codes)) and not (tensor == head and config.tied):
            raise CheckpointError(f"The checkpoint lacks the tensor {tensor}.")
        explained.update((tensor, *codes, *others))
    check_no_surplus(_without_shared_kv(family, config, names), explained)


def _with_the_embedding(family: Family, config: ModelConfig, names: Collection[str]) -> dict[str, str]:
    """Returns each tensor's usual name, with its stored one. A tied matrix may be stored as the head alone."""
    embedding, head = (tensor.removesuffix("weight") for tensor in family.vocabulary_tensors)
    if not config.tied or any(name.startswith(embedding) for name in names):
        return {name: name for name in names}
    return {embedding + name.removeprefix(head) if name.startswith(head) else name: name for name in names}


def _with_outputs_first(family: Family, config: ModelConfig, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Qwen3-VL publishes its fused experts as [experts, in, out], and transformers saves them the other way round."""
    shapes = {name.rpartition(".")[2]: x.shape[1:] for name, x in tensors.items() if _FUSED_EXPERTS.search(name)}
    hidden, inner = config.hidden_size, config.moe.intermediate_size
    inputs_first = (hidden, 2 * inner), (inner, hidden)
    if (shapes.get("gate_up_proj"), shapes.get("down_proj")) != inputs_first or re.search(
        family.transposed, _FUSED_NAME
    ):
        return tensors

    def transposed(tensor: Tensor) -> Tensor:
        experts, inputs, outputs = tensor.shape
        return Tensor((experts, outputs, inputs), tensor.dtype, lambda: tensor.read().mT)

    return {key: transposed(x) if _FUSED_EXPERTS.search(key) and len(x.shape) == 3 else x for key, x in tensors.items()}


def _without_shared_kv(family: Family, config: ModelConfig, names: Collection[str]) -> list[str]:
    """Published checkpoints keep the matrices of layers that use another layer's keys and values."""
    sharing, parts = filter(config.shares_kv, range(config.num_layers)), ("key", "value", "key_norm")
    unused = tuple(family.tensor(f"layers.{layer}.{part}.")[0] for layer in sharing for part in parts)
    return [name for name in names if not name.startswith(unused)]


def check_no_surplus(tensors: Collection[str], used: Collection[str], what: str = "The checkpoint") -> None:
    if surplus := sorted(name for name in tensors if name not in used and not _UNUSED.search(name)):
        raise CheckpointError(f"{what} has tensors that the config does not explain: {', '.join(surplus[:3])}.")


def fill(plan: Any, read: Callable[[str], Any]) -> Any:
    """Sends each array from `read` straight to its shards. The largest go first, while memory is still empty."""
    targets = named_arrays(plan)
    arrays: dict[str, Array] = {}
    for name in track(sorted(unquantized_arrays(plan), key=lambda name: -targets[name].size), "Loading weights"):
        names = [name, *(name.removesuffix("weight") + part for part in Codes._fields[1:])]
        for own, array in zip(names, _convert(read(name), targets[name], targets.get(names[1]))):
            if array is not None:
                array = np.ascontiguousarray(array, targets[own].dtype).reshape(targets[own].shape)
                arrays[own] = place(array, targets[own].sharding).block_until_ready()
    return with_arrays(plan, arrays)


def _convert(array: Any, target: Any, scale: Any) -> list[Any]:
    """Returns the array as it is held, and its scales if it has any. It is quantised in parts, which stay small."""
    if scale is None:
        return [array]
    if isinstance(array, Codes):
        return list(array)
    if scale.ndim == 1:
        parts = [quantization.by_rows(array[at : at + _QUANTIZE_ROWS]) for at in range(0, len(array), _QUANTIZE_ROWS)]
        return [np.concatenate(own) for own in zip(*parts)]
    groups = array.reshape(scale.size, -1)
    groups = np.pad(groups, [(0, -len(groups) % _QUANTIZE_GROUPS), (0, 0)])  # so that one program serves all
    kind = quantization.kind_of(target)
    parts = [quantization.by_groups(part, kind) for part in groups.reshape(-1, _QUANTIZE_GROUPS, groups.shape[1])]
    return [np.concatenate(own)[: scale.size].reshape(len(array), -1) for own in zip(*parts)]
