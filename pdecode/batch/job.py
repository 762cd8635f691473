"""`pdecode.run_batch`: decodes every row of an input that its output does not hold yet."""

import contextlib
import hashlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pdecode.api import DEFAULT_BATCH_SIZE, shared_options
from pdecode.batch import manifest
from pdecode.batch.file_sink import FileSink
from pdecode.batch.inputs import Inputs
from pdecode.batch.journal import Journal
from pdecode.batch.parts_sink import PartsSink
from pdecode.batch.signals import Termination
from pdecode.batch.sink import Record, Sink, failed
from pdecode.batch.worker import Worker
from pdecode.checks import check_integer
from pdecode.convert.language_model import LanguageModel
from pdecode.errors import DataError, SettingError
from pdecode.progress import progress_bar
from pdecode.sampling.noise import seed_words
from pdecode.text.schedule import Scheduler

Location = str | os.PathLike[str]

_PENDING, _DONE, _FAILED = range(3)
_HOPELESS = 64  # failures without one success, after which a job gives up


@dataclass
class BatchSummary:
    """Of this host's share."""

    rows: int
    resumed: int  # rows that earlier runs had finished
    failed: int  # rows with an error record, those of earlier runs included
    written: int = 0
    new_tokens: int = 0
    seconds: float = 0.0


def run_batch(
    lm: LanguageModel,
    source: Location,
    output: Location,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    template: str | None = None,
    keep: Sequence[str] = (),
    limit: int | None = None,
    retry_failed: bool = False,
    file_format: str | None = None,
    host: int | None = None,
    hosts: int | None = None,
    **options: Any,
) -> BatchSummary:
    """Writes one record for each row of `source`, a path, glob or URL. The same call resumes an interrupted job.

    `output` is a local `.jsonl` file, or a folder or URL, which several hosts can share: this is `host` of `hosts`,
    by default as `jax.distributed` says. `template` builds prompts from columns, `keep` copies columns to the records,
    and `limit` stops after that many rows. The other options are those of `generate`.
    """
    check_integer("batch_size", batch_size, 1)
    if limit is not None:
        check_integer("limit", limit, 1)
    shared = shared_options(lm, options)
    lockstep = not lm.model.embedding.weight.is_fully_addressable  # one model over all hosts: the first writes
    host, hosts = _share(host, hosts, lockstep)
    inputs, scheduler = Inputs(source, file_format, template, keep), Scheduler(lm, shared, batch_size)
    count, digest = inputs.survey()
    described = {"input": digest, "template": template, "keep": keep}
    settings = manifest.describe(lm, shared, scheduler.decoder(1).method, described)
    sink = None if lockstep and jax.process_index() else _sink(os.fspath(output), host, hosts)
    share, states = range(host, min(count, limit or count), hosts), np.zeros(count, np.uint8)
    termination = Termination()

    with _output_errors(output), termination.watched(), sink or contextlib.nullcontext():
        seed = shared.seed or 0
        if sink:
            # Hosts that start together cannot agree on a drawn seed, so they derive one from the job.
            derived = int(hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:13], 16)
            seed = _resume(sink, os.fspath(output), settings, options.get("seed"), derived if hosts > 1 else seed)
            if retry_failed:
                sink.drop_errors(share)
            _mark(sink, states, os.fspath(output))
        if lockstep:
            words, states = map(np.asarray, multihost_utils.broadcast_one_to_all((seed_words(seed), states)))
            seed = int(words[0]) << 32 | int(words[1])
        scheduler.options = shared.replace(seed=seed)

        mine = states[share.start : share.stop : share.step]
        summary = BatchSummary(len(share), int((mine != _PENDING).sum()), int((mine == _FAILED).sum()))
        journal = Journal(sink, host, summary.resumed) if sink and not lockstep else None
        rows = enumerate(itertools.islice(inputs.rows(), share.stop))
        pending = ((index, row) for index, row in rows if index in share and states[index] == _PENDING)
        try:
            _drive(Worker(scheduler, inputs).windows(pending, journal), sink, summary, termination)
        except (SystemExit, KeyboardInterrupt, DataError):
            _close(journal)
            raise
        _close(journal)
    return summary


def read_records(output: Location) -> Iterator[Record]:
    """The records of a job's output, in the order written. Each has its input's index as `row`."""
    sink = _sink(os.fspath(output), 0, 1)
    with _output_errors(output):
        if (stored := sink.read_note("manifest")) is None:
            raise DataError(f"{output} has no manifest, so it is not a job's output.")
        manifest.check_manifest(stored, os.fspath(output))
        yield from sink.records()


def _share(host: int | None, hosts: int | None, lockstep: bool) -> tuple[int, int]:
    if host is None and hosts is None:
        return (0, 1) if lockstep else (jax.process_index(), jax.process_count())
    if host is None or hosts is None or lockstep:
        raise SettingError("Give host and hosts together, and only when each host holds a whole model.")
    check_integer("hosts", hosts, 1)
    check_integer("host", host, 0, hosts - 1)
    return host, hosts


def _sink(output: str, host: int, hosts: int) -> Sink:
    if "://" in output or os.path.isdir(output) or not os.path.splitext(output)[1]:
        return PartsSink(output, host, hosts)
    if not output.lower().endswith((".jsonl", ".ndjson", ".json")):
        raise SettingError(f"The output must be a .jsonl file, a folder or a URL, not {output}. End a folder with /.")
    if hosts > 1:
        raise SettingError("Several hosts cannot share one file. Give a folder or a URL as the output.")
    return FileSink(output)


@contextlib.contextmanager
def _output_errors(output: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{output} cannot be used: {error}. Its records are safe; the same command resumes.") from None


def _resume(sink: Sink, output: str, settings: dict[str, Any], given: int | None, otherwise: int) -> int:
    """Writes the manifest, or checks the job against the one that is there. Returns the job's seed."""
    if (stored := sink.read_note("manifest")) is None:
        sink.write_note(
            "manifest", stored := manifest.new_manifest(settings, otherwise if given is None else int(given))
        )
    manifest.check_same_job(stored, settings, given, output)
    return stored["seed"]


def _mark(sink: Sink, states: np.ndarray, output: str) -> None:
    for record in sink.records():
        if record["row"] not in range(len(states)):
            raise DataError(f"{output} holds a record for row {record['row']}, which the input does not have.")
        states[record["row"]] = _FAILED if failed(record) else _DONE


def _close(journal: Journal | None) -> None:
    if journal:
        journal.close()


def _drive(
    windows: Iterator[Iterator[Record]], sink: Sink | None, summary: BatchSummary, termination: Termination
) -> None:
    start, cause = time.perf_counter(), ""
    with progress_bar() as bar:
        task = bar.add_task("Decoding", total=summary.rows, completed=summary.resumed)
        for window in windows:
            for record in window:
                with termination.deferred():
                    if sink:
                        sink.write(record)
                    summary.written += 1
                    summary.failed += failed(record)
                summary.new_tokens += len(record["tokens"])
                summary.seconds, cause = time.perf_counter() - start, record.get("error", cause)
                bar.update(
                    task, advance=1, description=f"Decoding, {summary.new_tokens / summary.seconds:.0f} tokens/s"
                )
            if _HOPELESS <= summary.failed == summary.resumed + summary.written < summary.rows:
                raise DataError(f"All of the first {summary.failed} rows failed, so the job stops. The last: {cause}")
