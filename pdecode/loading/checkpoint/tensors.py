"""Reads a Hugging Face checkpoint's tensors one at a time, as NumPy arrays."""

import functools
import json
import math
import pickle
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from pdecode.errors import CheckpointError
from pdecode.loading.checkpoint.files import MODEL_FILES, Files, read_index

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FLOAT_TYPES = frozenset(_DTYPES.values())
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64"}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


def list_tensors(folder: Path, files: Files = MODEL_FILES) -> dict[str, Tensor]:
    """An index decides, unless its shards are gone and the single file is there."""
    for single, reader in zip(files, (_from_safetensors, _from_pickle)):
        places = read_index(folder, single) or {}
        shards = dict.fromkeys(places.values())
        missing = [shard for shard in shards if not (folder / shard).exists()]
        if shards and not missing:
            found = ((shard, *item) for shard in shards for item in reader(folder / shard).items())
            return {name: tensor for shard, name, tensor in found if places.get(name, shard) == shard}
        if (folder / single).exists():
            return reader(folder / single)
        if missing:
            raise CheckpointError(f"{folder} lacks the shard {missing[0]}, which its index names.")
    raise CheckpointError(f"{folder} has no {', '.join(files)} or index of shards.")


def _from_safetensors(path: Path) -> dict[str, Tensor]:
    def read(name: str) -> np.ndarray:
        with safe_open(path, "np") as file:  # reopened for each tensor: closing gives the mapped pages back
            if (part := file.get_slice(name)).get_dtype() != "F8_E4M3":
                return file.get_tensor(name)
            # safetensors has no NumPy type for these, but it has checked the header.
            shape = part.get_shape()
            return np.fromfile(path, jnp.float8_e4m3fn, math.prod(shape), offset=starts()[name]).reshape(shape)

    def described(name: str, part: Any) -> Tensor:
        dtype = part.get_dtype()
        return Tensor(tuple(part.get_shape()), _DTYPES.get(dtype, dtype), functools.partial(read, name))

    @functools.cache
    def starts() -> dict[str, int]:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {name: file.tell() + x["data_offsets"][0] for name, x in header.items() if name != "__metadata__"}

    try:
        with safe_open(path, "np") as file:
            return {name: described(name, file.get_slice(name)) for name in file.keys()}  # noqa: SIM118 (no dict)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or truncated ({error}). Download it again.") from None


def _from_pickle(path: Path) -> dict[str, Tensor]:
    try:
        import torch
    except ImportError:
        raise CheckpointError(f"Reading {path} needs PyTorch. Install it, or use a safetensors checkpoint.") from None

    def type_of(tensor: Any) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def read(tensor: Any) -> np.ndarray:
        if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn):
            bits = torch.int16 if tensor.dtype == torch.bfloat16 else torch.int8
            return tensor.detach().view(bits).numpy().view(jnp.dtype(type_of(tensor)))
        return tensor.detach().numpy()

    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"  # only this newer format can be mapped
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        return {name: Tensor(tuple(x.shape), type_of(x), functools.partial(read, x)) for name, x in stored.items()}
    except (OSError, RuntimeError, EOFError, AttributeError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise CheckpointError(f"{path} is damaged, or holds more than tensors: {cause}") from None


def check_tensor(
    tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...], types: Collection[str] = FLOAT_TYPES
) -> None:
    if name not in tensors:
        raise CheckpointError(f"The checkpoint lacks the tensor {name}.")
    if (dtype := tensors[name].dtype) not in types:
        raise CheckpointError(f"{name} has type {dtype}, and config.json does not say it is quantised so.")
    if tensors[name].shape != shape:
        raise CheckpointError(f"{name} has shape {tensors[name].shape}, but config.json implies {shape}.")
