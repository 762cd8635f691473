"""`pdecode batch`."""

import math
from typing import Annotated, Any

from typer import Argument, Exit, Option

import pdecode
from pdecode.cli import flags
from pdecode.cli.shared import decoding_options, model_options, takes

SOME_ROWS_FAILED = 3


@takes(model_options, decoding_options)
def batch(
    source: Annotated[str, Argument(metavar="INPUT", help="JSONL, CSV, Parquet or plain lines: a path, glob or URL.")],
    output: Annotated[str, Argument(help="A .jsonl file; or a folder or URL, which several hosts can share.")],
    batch_size: Annotated[int, Option(help="Rows decoded at once.")] = 16,
    template: Annotated[str | None, Option(help="Builds each prompt from columns: 'Summarise: {article}'.")] = None,
    keep: Annotated[list[str] | None, Option(help="A column to copy to the records. May be repeated.")] = None,
    limit: Annotated[int | None, Option(help="Only the first rows.")] = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run the rows with error records again.")] = False,
    file_format: Annotated[str | None, Option("--format", help="jsonl, csv, parquet or lines.")] = None,
    host: Annotated[int | None, Option(help="This host's number, from 0.")] = None,
    hosts: Annotated[int | None, Option(help="How many hosts share the job.")] = None,
    distributed: Annotated[bool, Option("--distributed", help="Find the other hosts with jax.distributed.")] = False,
    **given: Any,
) -> None:
    """Write one record for each row of a file. The same command resumes. Exits 3 if some rows failed."""
    from pdecode.cli.display import note
    from pdecode.files import expand

    expand(source)
    lm, options = flags.prepare(given, _join_hosts(given["mesh"]) if distributed else None)
    summary = pdecode.run_batch(
        lm,
        source,
        output,
        batch_size=batch_size,
        template=template,
        keep=keep or (),
        limit=limit,
        retry_failed=retry_failed,
        file_format=file_format,
        host=host,
        hosts=hosts,
        **options,
    )
    note(
        f"{summary.written} records written, {summary.resumed} already there, {summary.failed} failed; "
        f"{summary.new_tokens} tokens in {summary.seconds:.1f} s."
    )
    if summary.failed:
        raise Exit(SOME_ROWS_FAILED)


def _join_hosts(mesh: str | None) -> Any:
    """A mesh that fits on one host is made on each, so that hosts share rows and never wait for each other."""
    import jax

    from pdecode.models.sharding import make_mesh, mesh_shape

    try:
        jax.distributed.initialize()
    except (ValueError, RuntimeError) as error:
        raise pdecode.SettingError(f"--distributed found no cluster ({error}). Use --host and --hosts.") from None
    local = mesh is not None and math.prod(mesh_shape(mesh)) <= jax.local_device_count()
    return make_mesh(mesh, jax.local_devices() if local else None)
