"""The checkpoints of a run in progress. They lie beside the output folder, and go when that is written."""

import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pdecode.convert import folders
from pdecode.errors import CheckpointError
from pdecode.models.blueprint import named_arrays, with_arrays
from pdecode.training.update import Progress


class Checkpoints:
    def __init__(self, out: Path, run: str) -> None:
        """`run` is a digest of the model, the data and the settings."""
        self._folder, self._run = out.with_name(out.name + ".resume"), run

    def _facts(self, folder: Path, kind: str) -> dict[str, Any]:
        with folders.reading(folder, kind) as manifest:
            if manifest["run"] != self._run:
                raise CheckpointError(
                    f"{self._folder} belongs to a run with another model, data or settings. "
                    "Repeat that run's command to resume it, or remove the folder."
                )
            return manifest

    def _steps(self) -> list[Path]:
        return sorted(self._folder.glob("step-*"))

    def restore(self, progress: Progress) -> tuple[Progress, list[dict[str, Any]]]:
        """The newest state and its history; or `progress` and none."""
        if not self._steps():
            return progress, []
        history = self._facts(self._steps()[-1], "training checkpoint")["history"]
        targets = {
            n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for n, x in named_arrays(progress).items()
        }
        return with_arrays(progress, folders.read_arrays(self._steps()[-1], targets)), history

    def save(self, progress: Progress, history: list[dict[str, Any]]) -> None:
        with folders.writing(self._folder / f"step-{history[-1]['step']:09}") as staging:
            folders.write(
                staging, "training checkpoint", {"run": self._run, "history": history}, named_arrays(progress)
            )
        for old in self._steps()[:-1]:
            self._remove(old)

    def answers(self) -> list[list[int]] | None:
        folder = self._folder / "answers"
        return self._facts(folder, "training answers")["answers"] if folder.exists() else None

    def save_answers(self, answers: list[list[int]]) -> None:
        with folders.writing(self._folder / "answers") as staging:
            facts = {"run": self._run, "answers": answers}
            folders.write(staging, "training answers", facts, {"lengths": np.array([*map(len, answers)])})

    def clear(self) -> None:
        for folder in [*self._steps(), self._folder / "answers"]:
            self._remove(folder)
        if self._folder.is_dir() and not any(self._folder.iterdir()):
            self._remove(self._folder)

    def _remove(self, folder: Path) -> None:
        if jax.process_index() == 0:
            shutil.rmtree(folder, ignore_errors=True)
