"""Reads the matrices of quantised checkpoints into the forms of `pdecode.ops.quantization`, with no rounding.

Each module is told by its tensors, since a checkpoint may leave any unquantised. Packing puts the first value in the
low bits, and an integer code q stands for (q - zero) * scale.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pdecode.errors import CheckpointError
from pdecode.loading.checkpoint.tensors import Tensor, check_tensor
from pdecode.loading.families.keys import Json
from pdecode.ops import QuantizationConfig, quantization

_SCALE_TYPES = "float32", "float16", "bfloat16"
WIDEST_GROUP = 128  # for a row with one scale, which a mesh could not cut
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its columns lies


class Codes(NamedTuple):
    """A quantised matrix on the host, as a `Linear` holds it. The scale is [..., out, 1] where a row has one."""

    weight: np.ndarray
    scale: np.ndarray
    zero: np.ndarray | None = None
    order: np.ndarray | None = None

    def dense(self) -> np.ndarray:
        weight = np.asarray(quantization.dequantize(*self[:3]))  # type: ignore[arg-type]
        return weight if self.order is None else weight[..., np.argsort(self.order)]


class Module(NamedTuple):
    form: QuantizationConfig
    read: Callable[[], Codes]


class StoredMatrix(NamedTuple):
    """A matrix among a checkpoint's tensors. `used` gathers the names of those that have been taken."""

    tensors: Mapping[str, Tensor]
    name: str
    shape: tuple[int, ...]
    used: set[str]

    def beside(self, part: str) -> str:
        return name_beside(self.name, part)

    def take(self, name: str, shape: tuple[int, ...], *types: str) -> Tensor:
        check_tensor(self.tensors, name, shape, types)
        self.used.add(name)
        return self.tensors[name]

    def group(self, name: str, axis: int, declared: Iterable[Any]) -> int:
        """Returns the size of the groups whose scales lie along an axis of a tensor: a declared one, or else an even
        share.
        """
        shape, width = self.tensors[name].shape if name in self.tensors else (), self.shape[-1]
        count = max(shape[axis], 1) if len(shape) > 1 else 1
        fitting = (size for size in declared if type(size) is int and size > 0 and -(-width // size) == count)
        return next(fitting, max(width // count, 1))


def name_beside(name: str, part: str) -> str:
    """A part that begins with an underscore lengthens the name, and any other takes the place of `weight`."""
    return name + part if part.startswith("_") else name.removesuffix("weight") + part


def _unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """Returns uint8 from int32, along the last axis."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(*words.shape[:-1], -1)


def _signed(values: np.ndarray, bits: int) -> np.ndarray:
    return (values - np.uint8(2 ** (bits - 1))).view(np.int8)


def _held(values: np.ndarray, bits: int) -> np.ndarray:
    return _signed(values, 8) if bits == 8 else values[..., 0::2] | values[..., 1::2] << 4


def _module(form: QuantizationConfig, width: int, read: Callable[[], Codes]) -> Module:
    """Groups are made to divide the width, by repeating their scales."""
    if form.group >= width and form.kind.endswith("8") and not form.zero:
        return Module(form._replace(group=0, scale="float32"), read)
    size = math.gcd(width, form.group if form.group < width else WIDEST_GROUP)
    columns = np.arange(0, width, size) // form.group

    def regrouped() -> Codes:
        codes = read()
        return codes._replace(scale=codes.scale[..., columns], zero=codes.zero[..., columns] if form.zero else None)  # type: ignore[index]

    return Module(form._replace(group=size), regrouped)


def _bytes(matrix: StoredMatrix, settings: Json, scale_name: str, zero_name: str = "") -> Module | None:
    """Reads a byte for each weight, with a scale for the tensor, each row, each group or each block."""
    if scale_name not in matrix.tensors:
        return None
    (*experts, outs, width), found = matrix.shape, matrix.tensors[scale_name].shape
    weight = matrix.take(matrix.name, matrix.shape, "int8", "float8_e4m3fn")
    rows, group = settings.get("weight_block_size") or (outs, width)
    if bare := math.prod(found) == math.prod(experts):  # for each tensor, in whatever shape
        rows, group = outs, width
    elif bare := found == (*experts, outs):  # for each row
        rows, group = 1, width
    elif found[-2:-1] == (outs,):
        rows, group = 1, matrix.group(scale_name, -1, [*settings.get("group_sizes", ()), group])
    shape = (*experts, -(-outs // rows), -(-width // group))
    stored = found if bare else shape
    scale = matrix.take(scale_name, stored, *_SCALE_TYPES)
    zero = matrix.take(zero_name, stored, "int8") if zero_name in matrix.tensors and weight.dtype == "int8" else None

    def by_row(tensor: Tensor) -> np.ndarray:
        return tensor.read().reshape(shape)[..., np.arange(outs) // rows, :]

    form = QuantizationConfig("int8" if weight.dtype == "int8" else "fp8", group, scale.dtype, zero is not None)
    return _module(form, width, lambda: Codes(weight.read(), by_row(scale), by_row(zero) if zero else None))


def read_fp8(matrix: StoredMatrix, settings: Json) -> Module | None:
    return _bytes(matrix, settings, f"{matrix.name}_scale_inv") or _bytes(matrix, settings, f"{matrix.name}_scale")


def read_compressed(matrix: StoredMatrix, settings: Json) -> Module | None:
    name, zero_name = matrix.name, f"{matrix.name}_zero_point"
    if f"{name}_packed" not in matrix.tensors:
        return _bytes(matrix, settings, f"{name}_scale", zero_name)
    (*experts, outs, width), group = matrix.shape, matrix.group(f"{name}_scale", -1, settings["group_sizes"])
    bits = 4 if matrix.tensors[f"{name}_packed"].shape[-1:] == (-(-width // 8),) else 8
    words = matrix.take(f"{name}_packed", (*experts, outs, -(-width * bits // 32)), "int32")
    scale, zero = matrix.take(f"{name}_scale", (*experts, outs, -(-width // group)), *_SCALE_TYPES), None
    if zero_name in matrix.tensors:
        zero = matrix.take(zero_name, (*experts, -(-outs * bits // 32), scale.shape[-1]), "int32")
    matrix.used.add(f"{name}_shape")

    def read() -> Codes:
        zeros = _signed(_unpacked(zero.read().mT, bits)[..., :outs].mT, bits) if zero else None
        return Codes(_held(_unpacked(words.read(), bits)[..., :width], bits), scale.read(), zeros)

    return _module(QuantizationConfig(f"int{bits}", group, scale.dtype, zero is not None), width, read)


def _scales_and_zeros(matrix: StoredMatrix, settings: Json, bits: int) -> tuple[int, Tensor, Tensor]:
    (outs, width), name = matrix.shape[-2:], matrix.beside("scales")
    group = matrix.group(name, 0, [settings.get("group_size")])
    scale = matrix.take(name, (-(-width // group), outs), *_SCALE_TYPES)
    return group, scale, matrix.take(matrix.beside("qzeros"), (scale.shape[0], outs * bits // 32), "int32")


def read_awq(matrix: StoredMatrix, settings: Json) -> Module | None:
    if matrix.beside("qweight") not in matrix.tensors:
        return None
    (outs, width), (group, scale, zero) = matrix.shape[-2:], _scales_and_zeros(matrix, settings, 4)
    words = matrix.take(matrix.beside("qweight"), (width, outs // 8), "int32")

    def by_output(tensor: Tensor) -> np.ndarray:
        return _unpacked(tensor.read(), 4).reshape(-1, 8)[:, _AWQ_PLACES].reshape(-1, outs).T

    def read() -> Codes:
        return Codes(_held(by_output(words), 4), scale.read().T, _signed(by_output(zero), 4))

    return _module(QuantizationConfig("int4", group, scale.dtype, zero=True), width, read)


def read_gptq(matrix: StoredMatrix, settings: Json) -> Module | None:
    if (name := matrix.beside("qweight")) not in matrix.tensors:
        return None
    outs, width = matrix.shape[-2:]
    bits = 4 if matrix.tensors[name].shape[:1] == (width // 8,) else 8
    words, order = matrix.take(name, (width * bits // 32, outs), "int32"), None
    group, scale, zero = _scales_and_zeros(matrix, settings, bits)
    if (name := matrix.beside("bias")) in matrix.tensors and not matrix.tensors[name].read().any():
        matrix.used.add(name)  # AutoGPTQ may write one of zeros for a module that has none
    if (name := matrix.beside("g_idx")) in matrix.tensors:
        groups, even = matrix.take(name, (width,), "int32", "int64").read(), np.arange(width) // group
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

    form = QuantizationConfig(f"int{bits}", group, scale.dtype, zero=True, order=order is not None)
    return _module(form, width, read)


def read_mxfp4(matrix: StoredMatrix, _: Json) -> Module | None:
    """A scale is a power of two, whose byte is the exponent of a bfloat16."""
    if f"{matrix.name}_blocks" not in matrix.tensors:
        return None
    groups = (*matrix.shape[:-1], matrix.shape[-1] // 32)
    blocks = matrix.take(f"{matrix.name}_blocks", (*groups, 16), "uint8")
    scale = matrix.take(f"{matrix.name}_scales", groups, "uint8")

    def read() -> Codes:
        scales = (scale.read().astype(np.uint16) << 7).view(jnp.bfloat16)
        return Codes(blocks.read().view(np.uint16).reshape(*groups[:-1], -1), scales)

    return Module(QuantizationConfig("fp4", 32, "bfloat16"), read)


# For each reader, the parts of a matrix: those that hold its codes, and the others.
TENSOR_PARTS: dict[Any, tuple[list[str], list[str]]] = {
    read_fp8: ([], ["_scale", "_scale_inv"]),
    read_compressed: (["_packed"], ["_scale", "_zero_point", "_shape"]),
    read_awq: (["qweight"], ["qzeros", "scales"]),
    read_gptq: (["qweight"], ["qzeros", "scales", "g_idx", "bias"]),
    read_mxfp4: (["_blocks"], ["_scales"]),
}
