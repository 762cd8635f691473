"""The command line: parse, call the library, print. The library is imported only once a command runs."""

import os
import sys

import typer

from pdecode.cli import batch, bench, chat, convert, evaluate, generate, info, serve, train
from pdecode.errors import PdecodeError

app = typer.Typer(
    help="Exact parallel decoding of language models in JAX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS = generate.generate, chat.chat, serve.serve, batch.batch, convert.convert, train.train, bench.bench, info.info
for command in _COMMANDS:
    app.command()(command)
app.command("eval")(evaluate.evaluate)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would note that PyTorch is absent
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="pdecode")
    except PdecodeError as error:
        from pdecode.cli.display import note

        note(f"pdecode: {error}")
        sys.exit(2)
