"""`pdecode.run_batch`: decodes every row of an input that its output does not hold yet."""

import contextlib
import importlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pdecode.api import DEFAULT_BATCH_SIZE
from pdecode.batch import manifest
from pdecode.batch.file_sink import FileSink, ParquetSink
from pdecode.batch.inputs import InputOptions, JobInputs, Source, Version1Inputs
from pdecode.batch.journal import Journal
from pdecode.batch.ledger import FAILED, PENDING, TORN, Ledger, rows_in
from pdecode.batch.openai_files import OpenAIInputs
from pdecode.batch.parts_sink import PartsSink
from pdecode.batch.signals import Termination
from pdecode.batch.sink import RESUMES, Record, Sink, incomplete
from pdecode.batch.terms import Terms
from pdecode.batch.worker import Outcome, Worker
from pdecode.checks import check_choice, check_integer, check_type
from pdecode.engine.adapters import Adapters
from pdecode.engine.core import Core
from pdecode.engine.samples import shared_options
from pdecode.errors import DataError, SettingError
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.loading.storage import Location
from pdecode.progress import logged_progress_bar, say

_HOPELESS = 64  # failures without one success, after which a job gives up
_OUTPUTS = "a .jsonl file, a .parquet file, a folder or a URL"


@dataclass(kw_only=True)
class BatchSummary:
    """What `run_batch` returns, for this host's share of the rows.

    Attributes:
        rows: All its rows.
        resumed: The rows that earlier runs had finished.
        failed: The rows with an error record, those of earlier runs included.
        incomplete: The records whose constraint or tool call was not met, likewise.
        written: The rows that this run wrote.
        records: The records that it wrote. A row has one for each sample.
        new_tokens: The tokens in those.
        seconds: The time that it took.
    """

    rows: int
    resumed: int
    failed: int
    incomplete: int
    written: int = 0
    records: int = 0
    new_tokens: int = 0
    seconds: float = 0.0


def run_batch(
    lm: LanguageModel,
    source: Source,
    output: Location,
    *,
    file_format: str | None = None,
    encoding: str | None = None,
    template: str | None = None,
    keep: Sequence[str] = (),
    settings: Sequence[str] | None = None,
    adapters: Mapping[str, Any] | None = None,
    n: int = 1,
    ordered: bool = False,
    limit: int | None = None,
    retry_failed: bool = False,
    batch_size: int = DEFAULT_BATCH_SIZE,
    host: int | None = None,
    hosts: int | None = None,
    **options: Any,
) -> BatchSummary:
    """Answers every row of a source, and writes the records as they finish. The same call resumes an interrupted job.

    A file is `.jsonl` or `.ndjson`; `.json`, with an array or an object on each line; `.csv` or `.tsv`, with commas,
    semicolons, tabs or bars; `.parquet`; or any other, with a prompt on each line unless it clearly holds a table or
    JSON with the columns that the job needs. It may be gzipped. A row may have 4,000,000 characters, and empty ones are
    skipped. A JSON array is read whole, and all the others as streams.

    A table's header is looked for in its first 20 lines, and lines above it are skipped as a title. If a line could be
    either the header or a row, the file is refused. Letter case and spaces in a column's name do not matter. Cells keep
    their spaces, unless the header itself has a space after each delimiter. Line breaks inside a cell become newlines
    if they match the file's own. In a table of one column, a comma does not split a row. A tab-separated table may
    quote as CSV does, and if any of its quotes breaks CSV's rules, all of them are ordinary text.

    Args:
        lm: What `load` returns.
        source: A path, a glob or an fsspec URL; or a list, an iterable or a `datasets.Dataset` of prompts or of dicts.
            A glob leaves out the job's own output. An iterable that cannot be indexed is copied to a file, and must
            end.
        output: A local `.jsonl` or `.parquet` file, or a folder or URL, which several hosts can share.
        file_format: "jsonl", "json", "csv", "parquet" or "lines", in place of what the extension says. With "openai",
            both the input and the output are OpenAI Batch files.
        encoding: Needed for any but UTF-8, UTF-16 and UTF-32, and for UTF-16 that has no byte order mark and does not
            start with a Latin letter. A bad byte fails its row in JSON, and the whole file in any other format.
        template: Builds prompts from columns. `{name}` is a column, `{meta.title}` or `{turns[0]}` a part of one, and
            `{{` a brace. Other braces are text. A row fails if all the cells that it names are empty.
        keep: The columns to copy to the records. If records have a field of that name, `text` becomes `input_text`.
        settings: The columns by which a row changes the job's options. Left out, there are none if there is a template,
            and otherwise every column that has a setting's name and is not kept is one.
        adapters: LoRAs by name, each as `Engine.add_adapter` takes it. A row names one in the setting `adapter`, or in
            an OpenAI Batch file as its `model`.
        n: The samples of each row, up to 4,096. Their records stand together, with `sample` and `samples`, and have the
            seeds of `generate_batch`. If one fails, its whole row does.
        ordered: Keeps the records in the order of their rows. The job then runs at most 32 batches ahead of its oldest
            unfinished row, and rows that were held back at a kill are decoded again.
        limit: Stops after so many rows.
        retry_failed: Runs the rows again that failed or are incomplete. It may come with a higher `max_new_tokens`.
        batch_size: The most rows that are decoded at a time.
        host: This host's number. The default is what `jax.distributed` says.
        hosts: The number of hosts. Host 1 of 4 takes rows 1, 5, 9 and so on, or in an ordered job the second quarter.
        **options: The fields of `Options`.

    Returns:
        The counts of rows and records.

    Raises:
        DataError: The source cannot be read, the output belongs to another job or cannot be written, or the first 64
            rows all failed.
        SettingError: An option is out of range.
        DecodingError: The device seems broken: a trivial request fails too, or nine rows fail one after another.
    """
    check_loaded(lm)
    check_choice("ordered", ordered, (True, False))
    check_type("file_format", file_format, str, "'csv'")
    limit = None if limit is None else check_integer("limit", limit, 1)
    lockstep = not lm.model.anchor.is_fully_addressable  # one model over all hosts: the first writes
    (host, hosts), output, ordered = _share(host, hosts, lockstep), _path(output), bool(ordered)
    sink, writes = _sink(output, host, hosts), not (lockstep and jax.process_index())
    with _output_errors(output):
        terms = Terms.of(manifest.read(sink, output) if writes else None)
    terms = Terms(*_from_the_first_host(terms)) if lockstep else terms
    lm = manifest.as_it_began(lm, terms)
    shared = manifest.with_first_methods(lm, shared_options(lm, terms.defaults | options), terms)

    tables = importlib.import_module("pdecode.batch.tables") if _is_parquet(output) else None  # which needs an extra
    loras = Adapters.of(lm, batch_size, adapters)
    if shared.adapter is not None:
        loras.named(shared.adapter)
    given = InputOptions(file_format, encoding, template, keep, settings, n, loras.names)
    if file_format != "openai":
        inputs = (Version1Inputs if terms.version == 1 else JobInputs)(source, given, terms, sink.owns)
    elif template or keep or settings is not None or tables:
        raise SettingError("OpenAI's format fixes its lines: it takes no template, keep or settings, and no Parquet.")
    else:
        inputs = OpenAIInputs(lm, source, given, terms, sink.owns)
    core, survey = Core(lm, shared, batch_size, adapters=loras), inputs.survey()
    inputs.choose_fields(shared, survey)
    description = manifest.describe(lm, shared, core.method, inputs, survey, ordered)
    description |= {"set of adapters": {name: loras.named(name).digest for name in loras.names}} if adapters else {}
    sample_hash = lm.sample_hash if terms.version <= 2 else None  # now, while all hosts of a mesh can take part
    if hosts > 1 and options.get("seed") is None:
        shared = shared.with_seed(manifest.shared_seed(description, survey))
    total, ledger = min(survey.size, limit or survey.size), Ledger(survey.size)
    # In order, each host takes a stretch of rows, so that its parts need no merging with the others'.
    share = range(total * host // hosts, total * (host + 1) // hosts) if ordered else range(host, total, hosts)
    termination, begun = Termination(), None

    with _output_errors(output), termination.watched(), sink if writes else contextlib.nullcontext():
        if writes:
            retried = set[int]()
            if stored := manifest.read(sink, output):
                known = manifest.with_identity(stored, sample_hash, lm.identity)
                manifest.check_same_job(known, description, options, output, retry_failed)
                ledger.read(sink, stored)
                retried = ledger.rows(FAILED) | ledger.incomplete_rows() if retry_failed else retried
                manifest.check_same_input(sink, stored, survey, ledger.rows(FAILED) | retried, output)
            stored = manifest.write(sink, stored, inputs.terms, description, survey, shared)
            sink.begin(ordered, tables.Table(sink, inputs) if tables else None)
            if again := ledger.rows(TORN) | {row for row in retried if row in share}:
                sink.drop(again)
                ledger.marks[list(again)] = PENDING
            if line := inputs.describe_columns(survey):
                say(line)
            begun = stored["seed"], stored["date"]
        if lockstep:
            begun = _from_the_first_host(begun)
            ledger.marks = np.asarray(multihost_utils.broadcast_one_to_all(ledger.marks))
        assert begun is not None
        core.options = shared.replace(seed=begun[0], date=datetime.fromisoformat(begun[1]))

        summary = BatchSummary(rows=len(share), **ledger.counts(share))
        rows = enumerate(itertools.islice(inputs.rows(), share.stop))
        pending = ((index, row) for index, row in rows if index in share and ledger.marks[index] == PENDING)
        with contextlib.nullcontext() if lockstep else Journal(sink, host, summary.resumed) as journal:
            windows = Worker(core, inputs, ordered).windows(pending, journal)
            _drive(windows, sink if writes else None, summary, termination)
        if writes:
            sink.finish()
    return summary


def read_records(output: Location) -> Iterator[Record]:
    """Returns the records of a job's output, as they stand. Each has its input's index as `row`, unless it is OpenAI's.

    Args:
        output: The file, folder or URL that `run_batch` was given.

    Raises:
        DataError: It cannot be read.
    """
    sink = _sink(output := _path(output), 0, 1)
    with _output_errors(output):
        if (stored := manifest.read(sink, output)) is None:
            raise DataError(f"{output} has no manifest, so it is not a job's output.")
        yield from (record for records, whole in rows_in(sink, stored) if whole for record in records)


def _path(output: Any) -> str:
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise SettingError(f"The output must be {_OUTPUTS}, not {output!r:.80}.")
    return os.fspath(output)


def _share(host: int | None, hosts: int | None, lockstep: bool) -> tuple[int, int]:
    if host is None and hosts is None:
        return (0, 1) if lockstep else (jax.process_index(), jax.process_count())
    if host is None or hosts is None or lockstep:
        raise SettingError("Give host and hosts together, and only when each host holds a whole model.")
    hosts = check_integer("hosts", hosts, 1)
    return check_integer("host", host, 0, hosts - 1), hosts


def _sink(output: str, host: int, hosts: int) -> Sink:
    if "://" in output or os.path.isdir(output) or not os.path.splitext(output)[1]:
        return PartsSink(output, host, hosts)
    if not output.lower().endswith((".jsonl", ".ndjson", ".json", ".parquet")):
        raise SettingError(f"The output must be {_OUTPUTS}, not {output}. End a folder with /.")
    if hosts > 1:
        raise SettingError("Several hosts cannot share one file. Give a folder or a URL as the output.")
    return ParquetSink(output) if _is_parquet(output) else FileSink(output)


def _is_parquet(output: str) -> bool:
    return output.rstrip("/").lower().endswith(".parquet")


@contextlib.contextmanager
def _output_errors(output: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{output} cannot be used: {error}. {RESUMES}") from None


def _from_the_first_host(value: Any) -> Any:
    """Returns the first host's value, which must have a form in JSON. Every host of a mesh must call this."""
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(own))))
    return json.loads(np.asarray(multihost_utils.broadcast_one_to_all(np.resize(own, size)), np.uint8).tobytes())


def _drive(
    windows: Iterator[Iterator[Outcome]], sink: Sink | None, summary: BatchSummary, termination: Termination
) -> None:
    start, cause = time.perf_counter(), ""
    with logged_progress_bar() as bar:
        task = bar.add_task("Decoding", total=summary.rows, completed=summary.resumed)
        for window in windows:
            for outcome in window:
                with termination.deferred():
                    if sink:
                        sink.write(outcome.records)
                    summary.written += 1
                    summary.records += len(outcome.records)
                    summary.incomplete += sum(map(incomplete, outcome.records))
                    summary.failed += outcome.cause is not None
                summary.new_tokens += outcome.new_tokens
                summary.seconds, cause = time.perf_counter() - start, outcome.cause or cause
                speed = summary.new_tokens / summary.seconds
                bar.update(task, advance=1, description=f"Decoding, {speed:.0f} tokens/s")
            if _HOPELESS <= summary.failed == summary.resumed + summary.written < summary.rows:
                raise DataError(f"All of the first {summary.failed} rows failed, so the job stops. The last: {cause}")
