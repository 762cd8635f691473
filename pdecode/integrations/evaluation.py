"""One run of lm-evaluation-harness, for the command line."""

import json
import os
from collections.abc import Sequence
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable, make_table

from pdecode.errors import DataError, SettingError, failures_named
from pdecode.integrations.lm_eval import PdecodeLM


class Evaluation:
    def __init__(self, tasks: Sequence[str], folder: str | None) -> None:
        """Finds the tasks before a model is loaded. The harness's own are many, and are listed only where needed."""
        if folder is not None and not os.path.isdir(folder):
            raise SettingError(f"The folder of tasks, {folder}, does not exist.")
        self._tasks = [name.strip() for task in tasks for name in task.split(",") if name.strip()]
        names = {name for name in self._tasks if not (name.endswith((".yaml", ".yml")) and os.path.isfile(name))}
        with failures_named(DataError, "The tasks cannot be read"):
            self._manager = TaskManager(include_path=folder, include_defaults=False)
            if not names <= set(self._manager.all_tasks):
                self._manager = TaskManager(include_path=folder)
        if unknown := sorted(names - set(self._manager.all_tasks)):
            raise SettingError(f"There is no task {unknown[0]!r}. `lm-eval ls tasks` lists them.")

    def __call__(self, model: PdecodeLM, **settings: Any) -> dict[str, Any]:
        """Returns the harness's record, as plain data."""
        with failures_named(DataError, "The evaluation failed"):
            record = simple_evaluate(model, tasks=self._tasks, task_manager=self._manager, **settings)
        return json.loads(json.dumps(record, default=handle_non_serializable))


def table(record: dict[str, Any]) -> str:
    return "\n".join(make_table(record, part) for part in ("results", "groups") if record.get(part))
