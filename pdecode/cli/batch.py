"""`pdecode batch`."""

import math
from typing import Annotated, Any

from typer import Argument, Exit, Option

import pdecode
from pdecode.cli import flags
from pdecode.cli.shared import ALL_OPTIONS, NOT_ALL_ANSWERED, takes


@takes(*ALL_OPTIONS)
def batch(
    source: Annotated[str, Argument(metavar="INPUT", help="JSON, CSV, Parquet or plain lines: a path, glob or URL.")],
    output: Annotated[
        str, Argument(help="A .jsonl or .parquet file; or a folder or URL, which several hosts can share.")
    ],
    file_format: Annotated[
        str | None, Option("--format", "--file-format", help="jsonl, json, csv, parquet, lines or openai.")
    ] = None,
    encoding: flags.Encoding = None,
    template: Annotated[str | None, Option(help="Builds each prompt from columns: 'Summarise: {article}'.")] = None,
    keep: Annotated[list[str] | None, Option(help="A column to copy to the records. May be repeated.")] = None,
    settings: Annotated[
        list[str] | None, Option(help="A column that is a row's setting, such as temperature. May be repeated.")
    ] = None,
    lora: flags.Loras = None,
    n: Annotated[int, Option("--n", help="Samples of each row.")] = 1,
    ordered: Annotated[bool, Option("--ordered", help="Keep the records in the order of the input.")] = False,
    limit: Annotated[int | None, Option(help="Only the first rows.")] = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run failed and incomplete rows again.")] = False,
    batch_size: Annotated[int, Option(help="Rows decoded at once.")] = 16,
    host: Annotated[int | None, Option(help="This host's number, from 0.")] = None,
    hosts: Annotated[int | None, Option(help="How many hosts share the job.")] = None,
    distributed: Annotated[bool, Option("--distributed", help="Find the other hosts with jax.distributed.")] = False,
    **given: Any,
) -> None:
    """Write one record for each row of a file. The same command resumes.

    It exits with 3 if some rows failed, or some constraints or tool calls were not met.
    """
    from pdecode.cli.display import note
    from pdecode.files import expand

    expand(source)
    adapters = flags.named_adapters(lora)
    found = _find_hosts(given["mesh"]) if distributed else (None, None)
    host, hosts = found if host is None and hosts is None else (host, hosts)
    lm, options = flags.prepare(given)
    summary = pdecode.run_batch(
        lm,
        source,
        output,
        batch_size=batch_size,
        template=template,
        keep=keep or (),
        settings=settings and [name for names in settings for name in names.split(",") if name.strip()],
        adapters=adapters,
        limit=limit,
        retry_failed=retry_failed,
        file_format=file_format,
        host=host,
        hosts=hosts,
        encoding=encoding,
        n=n,
        ordered=ordered,
        **options,
    )
    note(
        f"{summary.records} records written, {summary.resumed} already there, {summary.failed} failed, "
        f"{summary.incomplete} incomplete; {summary.new_tokens} tokens in {summary.seconds:.1f} s."
    )
    if summary.incomplete:
        note("Incomplete records have valid=false. --retry-failed with a higher --max-new-tokens runs them again.")
    if summary.failed or summary.incomplete:
        raise Exit(NOT_ALL_ANSWERED)


def _find_hosts(mesh: str | None) -> tuple[int, int] | tuple[None, None]:
    """This host's number, and how many there are, unless they hold one model between them.

    Hosts that each hold their own leave the cluster at once: JAX ends all its members when one is late or dead.
    """
    import jax
    from jax.extend.backend import clear_backends

    from pdecode.sharding import mesh_sizes

    size = 1 if mesh is None else math.prod(mesh_sizes(mesh).values())
    try:
        jax.distributed.initialize()
    except (ValueError, RuntimeError) as error:
        raise pdecode.SettingError(f"--distributed found no cluster ({error}). Use --host and --hosts.") from None
    if size > jax.local_device_count():
        return None, None
    place = jax.process_index(), jax.process_count()
    jax.distributed.shutdown()
    clear_backends()
    return place
