"""The checkpoints of a run in progress. They lie beside the output folder, and go when that is written."""

import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pdecode.errors import CheckpointError
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.storage import Folder, folder_at
from pdecode.loading.stored import folders
from pdecode.models import named_arrays, with_arrays
from pdecode.models.adapter import has_lora
from pdecode.training.data import Example
from pdecode.training.settings import Training
from pdecode.training.update import TrainState

_KINDS = {"answers": "training answers", "step": "training checkpoint"}
# A run's digest lists its settings in this order: the first always, and the others where they are set.
_ALWAYS_LISTED = (
    "steps batch_size accumulate learning_rate warmup rank gated block_size block_sizes all_masked copies mask_token "
    "max_length answer_tokens validation remat save_every seed"
).split()
_LISTED_WHERE_SET = "anchored drafter draft_vocab draft_layers draft_window anchors hedged".split()


class Checkpoints:
    def __init__(self, out: Folder) -> None:
        self._folder = folder_at(f"{out}.resume")
        self._run = ""  # see `identify`
        self.first_version = folders.FORMAT_VERSION  # the format version under which the run was begun
        for name in self._names()[-1:]:
            with folders.reading(self._at(name).fetch(weights=False), _kind(name)) as manifest:
                self.first_version = manifest.get("begun in version", manifest["version"])

    def identify(self, lm: LanguageModel, settings: Training, examples: list[Example]) -> None:
        """Takes a digest of all that decides the result. Checkpoints that have another are refused from now on."""
        values = vars(settings) | {"remat": False, "save_every": 1}
        names = dict.fromkeys([*_ALWAYS_LISTED, *_LISTED_WHERE_SET, *sorted(values)])
        listed = (name for name in names if name in _ALWAYS_LISTED or values[name] != getattr(Training, name))
        chosen = ", ".join(f"{name}={values[name]!r}" for name in listed)
        start = lm.identity if self.first_version > 2 else lm.sample_hash
        start += lm.adapter_identity if has_lora(lm.model) else ""
        self._run = hashlib.sha256(f"({start!r}, Training({chosen}), {examples!r})".encode()).hexdigest()

    def _at(self, name: str) -> Folder:
        return folder_at(f"{self._folder}/{name}")

    def _names(self, start: str | tuple[str, ...] = ("answers", "step-")) -> list[str]:
        return [name for name in self._folder.names() if name.startswith(start)]

    def _read(self, name: str) -> tuple[Path, dict[str, Any]]:
        folders.verify(folder := self._at(name).fetch(), _kind(name))
        with folders.reading(folder, _kind(name)) as manifest:
            if manifest["run"] != self._run:
                raise CheckpointError(
                    f"{self._folder} belongs to a run with another model, data or settings. "
                    "Repeat that run's command to resume it, or remove the folder."
                )
            return folder, manifest

    def _write(self, name: str, facts: dict[str, Any], arrays: dict[str, Any]) -> None:
        with self._at(name).writing() as staging:
            manifest = {"run": self._run, "begun in version": self.first_version, **facts}
            folders.write(staging, _kind(name), manifest, arrays)

    def restore(self, progress: TrainState) -> tuple[TrainState, list[dict[str, Any]]]:
        """Returns the newest state and its history; or `progress` and none."""
        if not (steps := self._names("step-")):
            return progress, []
        folder, manifest = self._read(steps[-1])
        planned = named_arrays(progress)
        targets = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in planned.items()}
        return with_arrays(progress, folders.read_arrays(folder, targets)), manifest["history"]

    def save(self, progress: TrainState, history: list[dict[str, Any]]) -> None:
        self._write(f"step-{history[-1]['step']:09}", {"history": history}, named_arrays(progress))
        for old in self._names("step-")[:-1]:
            self._at(old).remove()

    def answers(self) -> list[list[int]] | None:
        return self._read("answers")[1]["answers"] if self._names("answers") else None

    def save_answers(self, answers: list[list[int]]) -> None:
        self._write("answers", {"answers": answers}, {"lengths": np.array([*map(len, answers)])})

    def clear(self) -> None:
        for name in self._names():
            self._at(name).remove()
        if not self._folder.names():
            self._folder.remove()


def _kind(name: str) -> str:
    return _KINDS[name.partition("-")[0]]
