"""`pdecode eval`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pdecode.cli import flags
from pdecode.cli.shared import model_options, takes
from pdecode.errors import DataError, SettingError, failures_named


@takes(model_options)
def evaluate(
    tasks: Annotated[list[str], Argument(help="Tasks of lm-evaluation-harness: names, or YAML files.")],
    include_path: Annotated[str | None, Option(help="A folder with tasks of your own.")] = None,
    num_fewshot: Annotated[int | None, Option(help="Examples before each question, in place of the task's.")] = None,
    limit: Annotated[int | None, Option(help="Only the first questions of each task.")] = None,
    chat: Annotated[bool, Option("--apply-chat-template", help="Put the questions through the chat template.")] = False,
    system: Annotated[str | None, Option(help="An instruction before each question.")] = None,
    batch_size: Annotated[int, Option(help="Requests worked on at once.")] = 32,
    max_length: Annotated[int | None, Option(help="Longer texts lose their beginning.  [default: the context]")] = None,
    method: flags.Method = "auto",
    output: Annotated[Path | None, Option(help="A file for the harness's whole record, with every sample.")] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Evaluate a model with lm-evaluation-harness, and print the scores."""
    with failures_named(SettingError, "pdecode eval needs the 'eval' extra"):
        from pdecode.integrations import evaluation
    from pdecode.integrations.lm_eval import PdecodeLM

    run, chosen = evaluation.Evaluation(tasks, include_path), flags.parse_method(method)
    if output is not None:
        with failures_named(DataError, f"{output} cannot be written"):
            output.parent.mkdir(parents=True, exist_ok=True)
            output.touch()
    model = PdecodeLM(flags.load_model(given), batch_size, max_length=max_length, method=chosen)
    settings = {"num_fewshot": num_fewshot, "limit": limit, "apply_chat_template": chat, "system_instruction": system}
    record = run(model, log_samples=output is not None, **settings)
    if output is not None:
        with failures_named(DataError, f"{output} cannot be written"):
            output.write_text(json.dumps(record, indent=2) + "\n")
    print(json.dumps(record["results"]) if as_json else evaluation.table(record))
