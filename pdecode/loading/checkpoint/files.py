"""The small files of a checkpoint: its configuration, and the index that says which files hold its weights."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from pdecode.errors import CheckpointError

Files = tuple[str, str]  # that may hold the weights, best first
MODEL_FILES = "model.safetensors", "pytorch_model.bin"
ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"

# Where a quantiser puts its settings if it leaves config.json as it was, and the method that each file implies.
_QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())  # bytes, so that a byte-order mark or UTF-16 is recognised
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return content


def read_model_config(folder: Path) -> dict[str, Any]:
    """Returns config.json, with a `quantization_config` also where the quantiser wrote that to a file of its own."""
    config = read_json(folder / "config.json")
    parts = config, config.get("text_config")
    if not any(isinstance(part, dict) and part.get("quantization_config") for part in parts):
        for name, method in _QUANTIZATION_FILES.items():
            if settings := read_json(folder / name, required=False):
                return config | {"quantization_config": {"quant_method": method, **settings}}
    return config


def read_index(folder: Path, single: str) -> dict[str, str] | None:
    """Returns the file of each tensor, or None if there is no index for the weights that would be in `single`."""
    if not (index := folder / f"{single}.index.json").exists():
        return None
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise CheckpointError(f"{index} has no weight_map.")
    inside = {file: _inside_the_folder(file) for file in set(map(str, places.values()))}
    return {name: inside[str(file)] for name, file in places.items()}


def indexed_tensors(folder: Path) -> list[str] | None:
    """Returns the names of a model's tensors, if an index lists them."""
    return next((list(index) for single in MODEL_FILES if (index := read_index(folder, single))), None)


def _inside_the_folder(file: str) -> str:
    """Some indexes hold the path under which a shard was written. None may lead out of the checkpoint's folder."""
    path = PurePosixPath(file)
    return path.name if path.is_absolute() or ".." in path.parts else str(path)
