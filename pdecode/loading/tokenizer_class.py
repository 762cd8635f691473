"""Finds the class that transformers' AutoTokenizer takes for a folder, without importing PyTorch.

AutoTokenizer imports it if it is installed, which takes seconds, and the tokenizers' own classes do not. So another
process is asked once, with PyTorch hidden, and its answer is kept.
"""

import contextlib
import importlib.util
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import xxhash

from pdecode import disk_cache

AUTOMATIC = "AutoTokenizer"
_DECISIVE_FILES = "config.json", "tokenizer_config.json", "tokenizer.json"
_OTHER_FILES = "vocab.json", "merges.txt", "tokenizer.model", "tekken.json"
_QUESTION = """
import sys
sys.modules["torch"] = None
import transformers
kind = type(transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False))
assert kind is getattr(transformers, kind.__name__)
print(kind.__name__)
"""
_SECONDS = 60


def class_for(folder: Path) -> str:
    """Returns the name of a class of transformers. It is AutoTokenizer where asking saves nothing, or fails."""
    if "transformers.models.auto.tokenization_auto" in sys.modules or "torch" in sys.modules:
        return AUTOMATIC
    if importlib.util.find_spec("torch") is None or not (folder / "tokenizer.json").exists():
        return AUTOMATIC
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        if (stored := disk_cache.read(path := _path(folder))) is not None:
            return stored["name"].tobytes().decode()
        # -P keeps the working folder off the path, since it may hold code that came with a model.
        command = [sys.executable, "-P", "-c", _QUESTION, str(folder)]
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_SECONDS)
        disk_cache.write(path, {"name": np.frombuffer(name := answer.stdout.split()[-1], np.uint8)})
        return name.decode()
    return AUTOMATIC


def import_class_for(folder: Path) -> None:
    """Does ahead of time what takes longest in loading the folder's tokenizer."""
    if (name := class_for(folder)) != AUTOMATIC:
        getattr(importlib.import_module("transformers"), name, None)


def _path(folder: Path) -> Path:
    """transformers knows some models by their hub names, which a relative path may spell."""
    contents = [
        xxhash.xxh3_128_digest(x.read_bytes()) if x.exists() else None for x in map(folder.joinpath, _DECISIVE_FILES)
    ]
    present = (
        [(folder / name).exists() for name in _OTHER_FILES],
        importlib.util.find_spec("mistral_common") is not None,
    )
    return disk_cache.path_of(
        "tokenizer", metadata.version("transformers"), contents, present, folder.is_absolute() or str(folder)
    )
