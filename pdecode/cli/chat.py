"""`pdecode chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import pdecode
from pdecode.cli import flags
from pdecode.cli.shared import conversation_options, method_options, model_options, sampling_options, takes

_HELP = (
    "End a line with \\ to go on in the next. /reset starts anew, Ctrl-C stops an answer, and Ctrl-D or /exit leaves."
)


@takes(model_options, method_options, conversation_options, sampling_options)
def chat(**given: Any) -> None:
    """Talk with a model. Each turn computes only its new tokens.

    Answers stream to standard output. Thoughts and speeds go to standard error.
    """
    from pdecode.cli.display import note
    from pdecode.cli.turns import Turns

    lm, options = flags.prepare(given)
    with Turns(lm, options) as turns:
        if sys.stdin.isatty():
            note(_HELP)
        for line in _lines():
            match line.strip():
                case "/exit" | "/quit":
                    return
                case "/reset":
                    turns.reset()
                case "/help":
                    note(_HELP)
                case text if text:
                    try:
                        turns.answer(line)
                    except pdecode.PdecodeError as error:
                        note(f"pdecode: {error}")
                    except KeyboardInterrupt:
                        note("")


def _lines() -> Iterator[str]:
    """Yields what the user types. Ctrl-C drops what has been typed so far."""
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` its editing and history)
    begun = ""
    while True:
        try:
            line = input(("... " if begun else ">>> ") * interactive)
        except KeyboardInterrupt:
            begun = ""
            print(file=sys.stderr)
            continue
        except EOFError:
            print("\n" * interactive, end="", file=sys.stderr)
            yield begun
            return
        if line.endswith("\\"):
            begun += line[:-1] + "\n"
        else:
            yield begun + line
            begun = ""
