"""The checkpoints of a run in progress. They lie beside the output folder, and go when that is written."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from pdecode.errors import CheckpointError
from pdecode.loading import folders
from pdecode.loading.places import Folder, folder_at
from pdecode.models.matrix import named_arrays, with_arrays
from pdecode.training.update import Progress

_KINDS = {"answers": "training answers", "step": "training checkpoint"}


class Checkpoints:
    def __init__(self, out: Folder) -> None:
        self._folder = folder_at(f"{out}.resume")
        self.run = ""  # a digest of the model, the data and the settings, once they are known
        self.first_version = folders.FORMAT_VERSION  # the format version under which the run was begun
        for name in self._names()[-1:]:
            with folders.reading(self._at(name).fetch(weights=False), _kind(name)) as manifest:
                self.first_version = manifest.get("begun in version", manifest["version"])

    def _at(self, name: str) -> Folder:
        return folder_at(f"{self._folder}/{name}")

    def _names(self, start: str | tuple[str, ...] = ("answers", "step-")) -> list[str]:
        return [name for name in self._folder.names() if name.startswith(start)]

    def _read(self, name: str) -> tuple[Path, dict[str, Any]]:
        folders.verify(folder := self._at(name).fetch(), _kind(name))
        with folders.reading(folder, _kind(name)) as manifest:
            if manifest["run"] != self.run:
                raise CheckpointError(
                    f"{self._folder} belongs to a run with another model, data or settings. "
                    "Repeat that run's command to resume it, or remove the folder."
                )
            return folder, manifest

    def _write(self, name: str, facts: dict[str, Any], arrays: dict[str, Any]) -> None:
        with self._at(name).writing() as staging:
            folders.write(
                staging, _kind(name), {"run": self.run, "begun in version": self.first_version, **facts}, arrays
            )

    def restore(self, progress: Progress) -> tuple[Progress, list[dict[str, Any]]]:
        """The newest state and its history; or `progress` and none."""
        if not (steps := self._names("step-")):
            return progress, []
        folder, manifest = self._read(steps[-1])
        targets = {
            n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for n, x in named_arrays(progress).items()
        }
        return with_arrays(progress, folders.read_arrays(folder, targets)), manifest["history"]

    def save(self, progress: Progress, history: list[dict[str, Any]]) -> None:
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
