"""`pdecode generate`."""

import json
import sys
from typing import Annotated, Any

from typer import Argument, Exit, Option

import pdecode
from pdecode.cli import flags
from pdecode.cli.shared import ALL_OPTIONS, NOT_ALL_ANSWERED, takes


@takes(*ALL_OPTIONS)
def generate(
    prompt: Annotated[str, Argument(help="The prompt, or - to read it from standard input.")],
    as_json: flags.Json = False,
    trace: Annotated[bool, Option("--trace", help="Colour the text by the pass that committed it.")] = False,
    **given: Any,
) -> None:
    """Answer one prompt. The text streams to standard output, and statistics go to standard error.

    It exits with 3 if a constraint or a tool call was not met.
    """
    from pdecode.cli import display
    from pdecode.files.text import read_text

    if as_json and trace:
        raise pdecode.SettingError("Give --json or --trace, not both.")
    prompt = read_text("Standard input", sys.stdin.buffer) if prompt == "-" else prompt
    if not prompt:
        raise pdecode.PromptError("The prompt is empty.")
    lm, options = flags.prepare(given)
    if as_json:
        print(json.dumps((result := pdecode.generate(lm, prompt, **options)).to_dict()))
    elif trace:
        display.show_trace(result := pdecode.generate(lm, prompt, **options))
    else:
        result = display.show_stream(pdecode.stream(lm, prompt, **options))
    if not as_json:
        display.show_stats(result)
    if result.valid is False:
        raise Exit(NOT_ALL_ANSWERED)
