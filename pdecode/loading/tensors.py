"""Reads a Hugging Face checkpoint's tensors one at a time, as NumPy arrays."""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from pdecode.errors import CheckpointError
from pdecode.loading.hub import read_json

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FLOAT_TYPES = frozenset(_DTYPES.values())


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


def list_tensors(folder: Path) -> dict[str, Tensor]:
    for single, reader in (("model.safetensors", _from_safetensors), ("pytorch_model.bin", _from_pickle)):
        index = folder / f"{single}.index.json"
        if (folder / single).exists():
            return reader(folder / single)
        if index.exists():
            files = read_json(index).get("weight_map")
            if not isinstance(files, dict):
                raise CheckpointError(f"{index} has no weight_map.")
            shards = [folder / Path(str(file)).name for file in dict.fromkeys(files.values())]
            if missing := [shard.name for shard in shards if not shard.exists()]:
                raise CheckpointError(f"{folder} lacks the shard {missing[0]}. Download the model again.")
            return {name: tensor for shard in shards for name, tensor in reader(shard).items()}
    raise CheckpointError(f"{folder} has no model.safetensors, pytorch_model.bin or index of shards.")


def _from_safetensors(path: Path) -> dict[str, Tensor]:
    def read(name: str) -> np.ndarray:
        with safe_open(path, "np") as file:  # reopened for each tensor: closing gives the mapped pages back
            return file.get_tensor(name)

    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
            return {
                name: Tensor(tuple(s.get_shape()), _DTYPES.get(s.get_dtype(), s.get_dtype()), partial(read, name))
                for name, s in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or truncated ({error}). Download it again.") from None


def _from_pickle(path: Path) -> dict[str, Tensor]:
    try:
        import torch
    except ImportError:
        raise CheckpointError(f"Reading {path} needs PyTorch. Install it, or use a safetensors checkpoint.") from None

    def read(tensor: Any) -> np.ndarray:
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(jnp.bfloat16)
        return tensor.detach().numpy()

    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"  # only this newer format can be mapped
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        return {
            name: Tensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), partial(read, tensor))
            for name, tensor in stored.items()
        }
    except (OSError, RuntimeError, EOFError, AttributeError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise CheckpointError(f"{path} is damaged, or holds more than tensors: {cause}") from None
