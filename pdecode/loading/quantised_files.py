"""Reads the matrices of quantised checkpoints into the forms of `pdecode.models.quantized`, with no rounding.

Each module is told by its tensors, since a checkpoint may leave any unquantised. Packing puts the first value in the
low bits, and an integer code q stands for (q - zero) * scale.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pdecode.errors import CheckpointError
from pdecode.loading.families import reading_config
from pdecode.loading.families.keys import Json, require
from pdecode.loading.tensors import Tensor, check_tensor
from pdecode.models import quantized
from pdecode.models.quantized import Form

_SCALE_TYPES = "float32", "float16", "bfloat16"
_WIDEST_GROUP = 128  # for a row with one scale, which a mesh could not cut
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its columns lies
_COMPRESSED_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"


class Codes(NamedTuple):
    """As in a `Matrix`, with a scale [..., out, 1] where a row has one."""

    weight: np.ndarray
    scale: np.ndarray
    zero: np.ndarray | None = None
    order: np.ndarray | None = None

    def dense(self) -> np.ndarray:
        weight = np.asarray(quantized.widened(*self[:3]))  # type: ignore[arg-type]
        return weight if self.order is None else weight[..., np.argsort(self.order)]


class Module(NamedTuple):
    form: Form
    read: Callable[[], Codes]


class Scheme(NamedTuple):
    settings: Json
    find: Callable[["_Place", Json], Module | None]
    usual: Form  # for planning, before any tensor is seen
    only_experts: bool = False
    activations: bool = False  # whether its makers also meant activations or the cache to be quantised
    reorders: bool = False  # whether each matrix has its columns in an order of its own

    def tensors_of(self, name: str) -> tuple[list[str], list[str]]:
        """Returns the names that a matrix's codes may have in place of its own, and those of its other tensors."""
        codes, others = _TENSORS[self.find]
        return [_beside(name, part) for part in codes], [_beside(name, part) for part in others]

    def module(self, tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...], used: set[str]) -> Module | None:
        """For the matrix [..., out, in] that an ordinary checkpoint calls `name`. None if it is not quantised."""
        return self.find(_Place(tensors, name, shape, used), self.settings) if len(shape) > 1 else None


class _Place(NamedTuple):
    tensors: Mapping[str, Tensor]
    name: str
    shape: tuple[int, ...]
    used: set[str]

    def beside(self, part: str) -> str:
        return _beside(self.name, part)

    def take(self, name: str, shape: tuple[int, ...], *types: str) -> Tensor:
        check_tensor(self.tensors, name, shape, types)
        self.used.add(name)
        return self.tensors[name]

    def group(self, name: str, axis: int, declared: Iterable[Any]) -> int:
        """The size of the groups whose scales lie along an axis of a tensor: a declared one, or else an even share."""
        shape, width = self.tensors[name].shape if name in self.tensors else (), self.shape[-1]
        count = max(shape[axis], 1) if len(shape) > 1 else 1
        fitting = (size for size in declared if type(size) is int and size > 0 and -(-width // size) == count)
        return next(fitting, max(width // count, 1))


def _beside(name: str, part: str) -> str:
    """A part that begins with an underscore lengthens the name, and any other takes the place of `weight`."""
    return name + part if part.startswith("_") else name.removesuffix("weight") + part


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
            return Scheme(own, _fp8, Form("fp8", 0), activations=True)
        if method == "mxfp4":
            return Scheme(own, _mxfp4, Form("fp4", 32, "bfloat16"), only_experts=True)
        if method == "compressed-tensors":
            return _compressed_scheme(own)
        named = own.get("version" if method == "awq" else "checkpoint_format") or own.get("format")
        layout = str(named or ("gemm" if method == "awq" else "gptq")).lower()
        if (method, layout, bits) == ("awq", "gemm", 4):
            require(own, zero_point=True)
            return Scheme(own, _awq, _integers(4))
        if method == "gptq" and layout in ("gptq", "gptq_v2") and bits in (4, 8):
            require(own, is_marlin_format=False, pack_dtype="int32")
            reorders = bool(own.get("desc_act")) and own.get("group_size", 128) > 0 and not own.get("static_groups")
            return Scheme({**own, "offset": int(layout != "gptq_v2")}, _gptq, _integers(bits), reorders=reorders)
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
    return Scheme({}, _fp8, Form("fp8", 0), activations=True) if algorithms else None


def _check_block(block: Any) -> None:
    if block is not None and (len(block) != 2 or any(type(size) is not int or size < 1 for size in block)):
        raise CheckpointError(f"config.json needs two positive integers for the size of a block, not {block!r}.")


def _integers(bits: int) -> Form:
    return Form(f"int{bits}", _WIDEST_GROUP, "float16", zero=True)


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
    usual = _integers(4) if any(x.get("num_bits") == 4 for x in weights) else Form("int8", 0)
    return Scheme(sizes, _compressed, usual, activations=activations)


def _unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """uint8 from int32, along the last axis."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(*words.shape[:-1], -1)


def _signed(values: np.ndarray, bits: int) -> np.ndarray:
    return (values - np.uint8(2 ** (bits - 1))).view(np.int8)


def _held(values: np.ndarray, bits: int) -> np.ndarray:
    return _signed(values, 8) if bits == 8 else values[..., 0::2] | values[..., 1::2] << 4


def _module(form: Form, width: int, read: Callable[[], Codes]) -> Module:
    """Groups are made to divide the width, by repeating their scales."""
    if form.group >= width and form.kind.endswith("8") and not form.zero:
        return Module(form._replace(group=0, scale="float32"), read)
    size = math.gcd(width, form.group if form.group < width else _WIDEST_GROUP)
    columns = np.arange(0, width, size) // form.group

    def regrouped() -> Codes:
        codes = read()
        return codes._replace(scale=codes.scale[..., columns], zero=codes.zero[..., columns] if form.zero else None)  # type: ignore[index]

    return Module(form._replace(group=size), regrouped)


def _bytes(place: _Place, settings: Json, scale_name: str, zero_name: str = "") -> Module | None:
    """A byte for each weight, with a scale for the tensor, each row, each group or each block."""
    if scale_name not in place.tensors:
        return None
    (*experts, outs, width), found = place.shape, place.tensors[scale_name].shape
    weight = place.take(place.name, place.shape, "int8", "float8_e4m3fn")
    rows, group = settings.get("weight_block_size") or (outs, width)
    if bare := math.prod(found) == math.prod(experts):  # for each tensor, in whatever shape
        rows, group = outs, width
    elif bare := found == (*experts, outs):  # for each row
        rows, group = 1, width
    elif found[-2:-1] == (outs,):
        rows, group = 1, place.group(scale_name, -1, [*settings.get("group_sizes", ()), group])
    shape = (*experts, -(-outs // rows), -(-width // group))
    stored = found if bare else shape
    scale = place.take(scale_name, stored, *_SCALE_TYPES)
    zero = place.take(zero_name, stored, "int8") if zero_name in place.tensors and weight.dtype == "int8" else None

    def by_row(tensor: Tensor) -> np.ndarray:
        return tensor.read().reshape(shape)[..., np.arange(outs) // rows, :]

    form = Form("int8" if weight.dtype == "int8" else "fp8", group, scale.dtype, zero is not None)
    return _module(form, width, lambda: Codes(weight.read(), by_row(scale), by_row(zero) if zero else None))


def _fp8(place: _Place, settings: Json) -> Module | None:
    return _bytes(place, settings, f"{place.name}_scale_inv") or _bytes(place, settings, f"{place.name}_scale")


def _compressed(place: _Place, settings: Json) -> Module | None:
    name, zero_name = place.name, f"{place.name}_zero_point"
    if f"{name}_packed" not in place.tensors:
        return _bytes(place, settings, f"{name}_scale", zero_name)
    (*experts, outs, width), group = place.shape, place.group(f"{name}_scale", -1, settings["group_sizes"])
    bits = 4 if place.tensors[f"{name}_packed"].shape[-1:] == (-(-width // 8),) else 8
    words = place.take(f"{name}_packed", (*experts, outs, -(-width * bits // 32)), "int32")
    scale, zero = place.take(f"{name}_scale", (*experts, outs, -(-width // group)), *_SCALE_TYPES), None
    if zero_name in place.tensors:
        zero = place.take(zero_name, (*experts, -(-outs * bits // 32), scale.shape[-1]), "int32")
    place.used.add(f"{name}_shape")

    def read() -> Codes:
        zeros = _signed(_unpacked(zero.read().mT, bits)[..., :outs].mT, bits) if zero else None
        return Codes(_held(_unpacked(words.read(), bits)[..., :width], bits), scale.read(), zeros)

    return _module(Form(f"int{bits}", group, scale.dtype, zero is not None), width, read)


def _scales_and_zeros(place: _Place, settings: Json, bits: int) -> tuple[int, Tensor, Tensor]:
    (outs, width), name = place.shape[-2:], place.beside("scales")
    group = place.group(name, 0, [settings.get("group_size")])
    scale = place.take(name, (-(-width // group), outs), *_SCALE_TYPES)
    return group, scale, place.take(place.beside("qzeros"), (scale.shape[0], outs * bits // 32), "int32")


def _awq(place: _Place, settings: Json) -> Module | None:
    if place.beside("qweight") not in place.tensors:
        return None
    (outs, width), (group, scale, zero) = place.shape[-2:], _scales_and_zeros(place, settings, 4)
    words = place.take(place.beside("qweight"), (width, outs // 8), "int32")

    def by_output(tensor: Tensor) -> np.ndarray:
        return _unpacked(tensor.read(), 4).reshape(-1, 8)[:, _AWQ_PLACES].reshape(-1, outs).T

    def read() -> Codes:
        return Codes(_held(by_output(words), 4), scale.read().T, _signed(by_output(zero), 4))

    return _module(Form("int4", group, scale.dtype, zero=True), width, read)


def _gptq(place: _Place, settings: Json) -> Module | None:
    if (name := place.beside("qweight")) not in place.tensors:
        return None
    outs, width = place.shape[-2:]
    bits = 4 if place.tensors[name].shape[:1] == (width // 8,) else 8
    words, order = place.take(name, (width * bits // 32, outs), "int32"), None
    group, scale, zero = _scales_and_zeros(place, settings, bits)
    if (name := place.beside("bias")) in place.tensors and not place.tensors[name].read().any():
        place.used.add(name)  # AutoGPTQ may write one of zeros for a module that has none
    if (name := place.beside("g_idx")) in place.tensors:
        groups, even = place.take(name, (width,), "int32", "int64").read(), np.arange(width) // group
        order = None if np.array_equal(groups, even) else np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(np.sort(groups), even):
            raise CheckpointError(f"{name} makes groups of unequal sizes, which is not supported.")

    def read() -> Codes:
        values, stored, middle = _unpacked(words.read().T, bits), _unpacked(zero.read(), bits).T, 2 ** (bits - 1)
        # Symmetric codes have their zero in the middle. Some writers store it as one version does and name the other.
        symmetric = settings.get("sym", True) and any((stored == own).all() for own in (middle - 1, middle))
        zeros = np.full_like(stored, middle) if symmetric else stored + settings["offset"]
        weight = _held(values if order is None else values[:, order], bits)
        return Codes(weight, scale.read().T, _signed(zeros & (2**bits - 1), bits), order)

    return _module(Form(f"int{bits}", group, scale.dtype, zero=True, order=order is not None), width, read)


def _mxfp4(place: _Place, _: Json) -> Module | None:
    """A scale is a power of two, whose byte is the exponent of a bfloat16."""
    if f"{place.name}_blocks" not in place.tensors:
        return None
    groups = (*place.shape[:-1], place.shape[-1] // 32)
    blocks = place.take(f"{place.name}_blocks", (*groups, 16), "uint8")
    scale = place.take(f"{place.name}_scales", groups, "uint8")

    def read() -> Codes:
        scales = (scale.read().astype(np.uint16) << 7).view(jnp.bfloat16)
        return Codes(blocks.read().view(np.uint16).reshape(*groups[:-1], -1), scales)

    return Module(Form("fp4", 32, "bfloat16"), read)


# For each reader, the parts of a matrix: those that hold its codes, and the others.
_TENSORS: dict[Any, tuple[list[str], list[str]]] = {
    _fp8: ([], ["_scale", "_scale_inv"]),
    _compressed: (["_packed"], ["_scale", "_zero_point", "_shape"]),
    _awq: (["qweight"], ["qzeros", "scales"]),
    _gptq: (["qweight"], ["qzeros", "scales", "g_idx", "bias"]),
    _mxfp4: (["_blocks"], ["_scales"]),
}
