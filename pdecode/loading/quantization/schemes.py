"""Tells from a checkpoint's configuration how it was quantised, and refuses the schemes that cannot be read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pdecode.errors import CheckpointError
from pdecode.loading.checkpoint.tensors import Tensor
from pdecode.loading.families import reading_config
from pdecode.loading.families.keys import Json, require
from pdecode.loading.quantization import readers
from pdecode.loading.quantization.readers import Module
from pdecode.ops import QuantizationConfig

_COMPRESSED_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"


class Scheme(NamedTuple):
    settings: Json
    find: Callable[[readers.StoredMatrix, Json], Module | None]
    usual: QuantizationConfig  # for planning, before any tensor is seen
    only_experts: bool = False
    activations: bool = False  # whether its makers also meant activations or the cache to be quantised
    reorders: bool = False  # whether each matrix has its columns in an order of its own

    def tensors_of(self, name: str) -> tuple[list[str], list[str]]:
        """Returns the names that a matrix's codes may have in place of its own, and those of its other tensors."""
        codes, others = readers.TENSOR_PARTS[self.find]
        return [readers.name_beside(name, part) for part in codes], [readers.name_beside(name, part) for part in others]

    def module(self, tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...], used: set[str]) -> Module | None:
        """Finds the matrix [..., out, in] that an ordinary checkpoint calls `name`.

        Returns None if it is not quantised.
        """
        return self.find(readers.StoredMatrix(tensors, name, shape, used), self.settings) if len(shape) > 1 else None


def scheme_of(hf: Json) -> Scheme | None:
    """Refuses what cannot be read, from the config alone."""
    with reading_config():
        parts = hf, hf.get("text_config") or {}
        if hf.get("quantization"):
            raise CheckpointError("This checkpoint is quantised by MLX, which is not supported. Load the original.")
        if not (own := next(filter(None, (part.get("quantization_config") for part in parts)), None)):
            return None
        method, bits = own.get("quant_method"), own.get("bits", 4)
        if method == "modelopt" or "quant_algo" in own or (own.get("producer") or {}).get("name") == "modelopt":
            return _modelopt_scheme(own)
        if method == "fp8":
            require(own, fmt="e4m3")
            _check_block(own.get("weight_block_size"))
            return Scheme(own, readers.read_fp8, QuantizationConfig("fp8", 0), activations=True)
        if method == "mxfp4":
            return Scheme(own, readers.read_mxfp4, QuantizationConfig("fp4", 32, "bfloat16"), only_experts=True)
        if method == "compressed-tensors":
            return _compressed_scheme(own)
        named = own.get("version" if method == "awq" else "checkpoint_format") or own.get("format")
        layout = str(named or ("gemm" if method == "awq" else "gptq")).lower()
        if (method, layout, bits) == ("awq", "gemm", 4):
            require(own, zero_point=True)
            return Scheme(own, readers.read_awq, _integers(4))
        if method == "gptq" and layout in ("gptq", "gptq_v2") and bits in (4, 8):
            require(own, is_marlin_format=False, pack_dtype="int32")
            reorders = bool(own.get("desc_act")) and own.get("group_size", 128) > 0 and not own.get("static_groups")
            settings = {**own, "offset": int(layout != "gptq_v2")}
            return Scheme(settings, readers.read_gptq, _integers(bits), reorders=reorders)
    what = f"{method!r} with {bits} bits in the layout {layout!r}" if method in ("awq", "gptq") else repr(method)
    raise CheckpointError(
        f"This checkpoint is quantised by {what}, which is not supported. These are: fp8, mxfp4, compressed-tensors, "
        "ModelOpt's FP8, 4-bit AWQ (gemm), and 4-bit and 8-bit GPTQ."
    )


def _modelopt_scheme(own: Json) -> Scheme | None:
    """Its own file nests the settings. A checkpoint of which only the cache was quantised has ordinary weights."""
    settings = own.get("quantization") or own
    layers = (settings.get("quantized_layers") or {}).values()
    algorithms = {layer.get("quant_algo") for layer in layers} or {settings.get("quant_algo")} - {None}
    if others := sorted(map(str, algorithms - {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"})):
        raise CheckpointError(f"This checkpoint is quantised by ModelOpt to {others[0]}. Only its FP8 is supported.")
    return Scheme({}, readers.read_fp8, QuantizationConfig("fp8", 0), activations=True) if algorithms else None


def _check_block(block: Any) -> None:
    if block is not None and (len(block) != 2 or any(type(size) is not int or size < 1 for size in block)):
        raise CheckpointError(f"config.json needs two positive integers for the size of a block, not {block!r}.")


def _integers(bits: int) -> QuantizationConfig:
    return QuantizationConfig(f"int{bits}", readers.WIDEST_GROUP, "float16", zero=True)


def _compressed_scheme(own: Json) -> Scheme:
    groups = list((own.get("config_groups") or {}).values())
    require({"transform_config": own.get("transform_config") or None}, transform_config=None)
    require({"sparsity_config": (own.get("sparsity_config") or {}).get("format")}, sparsity_config="dense")
    for group in groups or [{}]:
        layout, weights = group.get("format") or own.get("format"), group.get("weights") or {}
        kind = weights.get("type", "int"), weights.get("num_bits", 8)
        if layout not in _COMPRESSED_FORMATS or kind not in (("int", 4), ("int", 8), ("float", 8)):
            raise CheckpointError(f"compressed-tensors' format {layout!r}, of {kind[0]}{kind[1]}, is not supported.")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise CheckpointError("compressed-tensors with actorder 'group' is not supported.")
    weights = [group.get("weights") or {} for group in groups]
    blocks = {tuple(x["block_structure"]) for x in weights if x.get("strategy") == "block"}
    if len(blocks) > 1:
        raise CheckpointError("compressed-tensors with more than one block_structure is not supported.")
    _check_block(next(iter(blocks), None))
    activations = bool(own.get("kv_cache_scheme")) or any(group.get("input_activations") for group in groups)
    sizes = {"weight_block_size": next(iter(blocks), None), "group_sizes": [x.get("group_size") for x in weights]}
    usual = _integers(4) if any(x.get("num_bits") == 4 for x in weights) else QuantizationConfig("int8", 0)
    return Scheme(sizes, readers.read_compressed, usual, activations=activations)
