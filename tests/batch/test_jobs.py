"""Nothing is lost, and nothing is done twice."""

import json
import multiprocessing
import os
import queue
import random
import signal
import socket
import subprocess
import sys
import time

import fsspec
import jax
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from marks import long, slow

import pdecode
from pdecode import DataError, Sampling, progress, read_records, run_batch
from pdecode.batch import file_sink, lease, worker
from pdecode.batch.parts_sink import PartsSink

OPTIONS = {"method": pdecode.Jacobi(2), "sampling": Sampling(1.0), "max_new_tokens": 8, "batch_size": 2, "seed": 1}
PROMPTS = [f"row {n}" for n in range(9)]


def write(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def outcomes(output):
    return sorted((r["row"], r["tokens"] or r["finish_reason"]) for r in read_records(output))


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in PROMPTS])


@pytest.fixture(scope="module")
def expected(lm):
    return list(enumerate(result.tokens for result in pdecode.generate_batch(lm, PROMPTS, **OPTIONS)))


@pytest.fixture(autouse=True)
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)


def crashing_on(monkeypatch, prompt, error):
    answer = worker.answer

    def crash(core, jobs):
        if any(job[1] == prompt for job in jobs):
            raise error
        return answer(core, jobs)

    monkeypatch.setattr(worker, "answer", crash)


def test_rows_bring_their_own_settings_and_bad_rows_get_records(lm, tmp_path):
    rows = [
        {"id": 2**63 + 1, "prompt": "a", "seed": 5, "top_k": 3, "max_new_tokens": 4, "note": "kept\u2028"},
        {"id": "twice", "messages": [{"role": "user", "content": "a"}], "schema": {"enum": ["yes"]}},
        {"id": "twice", "prompt": None},
        {"prompt": "\ud800", "note": "\ud800"},
        "not json",
        {"prompt": "a", "temperature": -1},
        {"prompt": "a" * 2000},
    ]
    summary = run_batch(lm, write(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", keep=["note"], **OPTIONS)
    records = sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda r: r["row"])
    assert (summary.written, summary.failed) == (7, 5)
    assert [r["id"] for r in records] == [2**63 + 1, "twice", "twice", 3, None, 5, 6]
    alone = pdecode.generate(
        lm, "a", seed=5, sampling=Sampling(1.0, top_k=3), max_new_tokens=4, method=OPTIONS["method"]
    )
    assert (records[0]["tokens"], records[0]["note"], records[1]["text"]) == (alone.tokens, "kept\u2028", '"yes"')
    for record, cause in zip(records[2:], ("missing", "surrogate", "not JSON", "temperature", "context")):
        assert (
            record["finish_reason"] == "error"
            and record["line"] == record["row"] + 1
            and cause.lower() in record["error"].lower()
        )


def test_a_torn_line_at_any_byte(lm, source, tmp_path, expected):
    output = tmp_path / "out.jsonl"
    run_batch(lm, source, output, **OPTIONS)
    whole = output.read_bytes()
    for size in (0, 1, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) // 2, len(whole)):
        output.write_bytes(whole[:size])
        assert run_batch(lm, source, output, **OPTIONS | {"seed": None}).resumed == whole[:size].count(b"\n")
        assert outcomes(output) == expected and output.read_bytes().count(b"\n") == len(PROMPTS)


def test_a_full_disk(lm, source, tmp_path, expected, monkeypatch):
    write_record = file_sink.FileSink.write

    def fill_up(sink, records):
        if records[0]["row"] == 4:
            sink._file.write(b'{"row": 4, "tok')
            raise OSError(28, "No space left on device")
        write_record(sink, records)

    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"No space left.*resumes"):
        patch.setattr(file_sink.FileSink, "write", fill_up)
        run_batch(lm, source, tmp_path / "out.jsonl", **OPTIONS)
    assert run_batch(lm, source, tmp_path / "out.jsonl", **OPTIONS).resumed > 0
    assert outcomes(tmp_path / "out.jsonl") == expected


@pytest.mark.parametrize("sink, name", [(file_sink.FileSink, "out.jsonl"), (PartsSink, "parts")])
def test_restarts_on_a_full_disk_blame_no_row(lm, source, tmp_path, expected, monkeypatch, sink, name):
    def full(*_):
        raise OSError(28, "No space left on device")

    write_note = sink.write_note
    with monkeypatch.context() as patch:
        patch.setattr(sink, "write", full)
        if sink is PartsSink:  # a store that fails may not remove the journal either
            patch.setattr(sink, "write_note", lambda own, note, x: full() if x is None else write_note(own, note, x))
        for _ in range(8):
            with pytest.raises(DataError, match="No space left"):
                run_batch(lm, source, tmp_path / name, **OPTIONS)
    run_batch(lm, source, tmp_path / name, **OPTIONS)
    assert outcomes(tmp_path / name) == expected


def test_a_log_gets_a_line_of_progress_while_no_row_finishes(lm, source, tmp_path, monkeypatch):
    lines, answer = queue.SimpleQueue(), worker.answer
    monkeypatch.setattr(progress, "LOG_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(progress, "say", lines.put)

    def slowly(*arguments):
        assert lines.get(timeout=60).startswith("Decoding: 0 of 9 after 0:00:")
        return answer(*arguments)

    monkeypatch.setattr(worker, "answer", slowly)
    assert run_batch(lm, source, tmp_path / "out.jsonl", **OPTIONS).failed == 0


@pytest.mark.parametrize("name", ["out.jsonl", "parts"])
def test_only_the_same_job_resumes(lm, block_lm, source, tmp_path, name, expected):
    output = tmp_path / name
    run_batch(lm, source, output, limit=2, **OPTIONS)
    other = write(tmp_path / "other.jsonl", [{"prompt": "new"}])
    for model, rows, change, cause in (
        (lm, other, {}, "input"),
        (block_lm, source, {}, "model"),
        (lm, source, {"sampling": Sampling(0.5)}, "temperature"),
        (lm, source, {"seed": 2}, "seed"),
    ):
        with pytest.raises(DataError, match=f"another {cause}"):
            run_batch(model, rows, output, **OPTIONS | change)
    with pdecode.batch.job._sink(str(output), 0, 1), pytest.raises(DataError, match="Another job"):
        run_batch(lm, source, output, **OPTIONS)
    run_batch(lm, source, output, **OPTIONS | {"method": pdecode.Recycling(6), "batch_size": 1})  # speed only
    assert outcomes(output) == expected


def test_a_job_resumes_only_under_its_own_reveal_rule(block_lm, source, tmp_path):
    def run(**rule):
        method = pdecode.SetBlock(4, verify=False, **rule)
        return run_batch(block_lm, source, tmp_path / "out.jsonl", limit=1, **OPTIONS | {"method": method})

    run(gamma=0.0)
    path = tmp_path / "out.jsonl.manifest.json"
    stored = json.loads(path.read_text())
    stored["settings"]["method"] = {"block_size": 4, "gamma": 0.0}  # some manifests name no other rule
    path.write_text(json.dumps(stored))
    assert run(gamma=0.0).written == 0
    for rule in ({"gamma": 0.0, "in_order": True}, {"threshold": 0.0}, {"gamma": 0.1}):
        with pytest.raises(DataError, match="another method"):
            run(**rule)


def test_other_files_are_not_overwritten(lm, source):
    for output in (source, source.parent):
        with pytest.raises(DataError, match="no manifest"):
            run_batch(lm, source, output, **OPTIONS)
    assert len(source.read_text().splitlines()) == len(PROMPTS)


@pytest.mark.parametrize("name", ["out.jsonl", "parts"])
def test_a_row_that_raises_fails_alone_and_can_be_retried(lm, source, tmp_path, expected, monkeypatch, name):
    with monkeypatch.context() as patch:
        crashing_on(patch, "row 3", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED"))
        assert run_batch(lm, source, tmp_path / name, **OPTIONS).failed == 1
    assert outcomes(tmp_path / name) == [*expected[:3], (3, "error"), *expected[4:]]
    assert run_batch(lm, source, tmp_path / name, **OPTIONS).written == 0
    assert run_batch(lm, source, tmp_path / name, retry_failed=True, **OPTIONS).written == 1
    assert outcomes(tmp_path / name) == expected


def test_a_row_that_kills_the_job_does_not_do_so_for_ever(lm, source, tmp_path, expected, monkeypatch):
    class Death(BaseException):
        pass

    crashing_on(monkeypatch, "row 1", Death())
    for _ in range(5):
        with pytest.raises(Death):
            run_batch(lm, source, tmp_path / "out.jsonl", **OPTIONS)
    run_batch(lm, source, tmp_path / "out.jsonl", **OPTIONS)
    assert outcomes(tmp_path / "out.jsonl") == [expected[0], (1, "error"), *expected[2:]]


def test_a_job_whose_rows_all_fail_stops(lm, tmp_path):
    source = write(tmp_path / "in.jsonl", [{"prompt": "a", "top_p": 7}] * 1000)
    with pytest.raises(DataError, match=r"first 64 rows failed.*top_p"):
        run_batch(lm, source, tmp_path / "out.jsonl", **OPTIONS)


@pytest.fixture(params=["folder", *slow("s3")])
def bucket(request, tmp_path):
    return str(tmp_path / "parts") if request.param == "folder" else request.getfixturevalue("s3") + "/run"


def test_a_rows_schema_never_names_a_file(lm, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["yes"]}')
    source = write(tmp_path / "in.jsonl", [{"prompt": "a", "schema": json.dumps(str(tmp_path / "schema.json"))}])
    run_batch(lm, source, tmp_path / "out.jsonl", **OPTIONS)
    assert "must be a JSON object" in next(pdecode.read_records(tmp_path / "out.jsonl"))["error"]


def test_hosts_share_an_output_and_resume_in_another_number(lm, source, bucket, expected):
    remote = f"{bucket}-input.jsonl"
    with fsspec.open(remote, "wb") as file:
        file.write(source.read_bytes())
    lost = PartsSink(bucket, 1, 3)
    lost._lease.acquire()  # host 1 starts, and is never heard of again
    for host in (0, 2):
        assert run_batch(lm, remote, bucket, host=host, hosts=3, **OPTIONS).written == 3
    parts = {name: lost._store.get(name) for name in lost._store.names() if name.startswith("part-")}
    assert [run_batch(lm, remote, bucket, host=host, hosts=2, **OPTIONS).written for host in (1, 0)] == [2, 1]
    assert (
        outcomes(bucket) == expected
        and len(parts) == 2
        and all(lost._store.get(n) == part for n, part in parts.items())
    )
    with pytest.raises(DataError, match="taken over"):
        lost._lease.renew()


@pytest.mark.parametrize("kills", [*slow(7), *long(20)])
def test_killed_at_random_moments(lm, folder, tmp_path, kills):
    source = write(tmp_path / "in.jsonl", [{"prompt": f"row {n}"} for n in range(150 * kills)])
    output, rng = tmp_path / "out.jsonl", random.Random(0)
    flags = "--method autoregressive --temperature 1 --seed 1 --max-new-tokens 8 --batch-size 2"
    command = ["batch", str(source), str(output), "--model", str(folder), *flags.split()]
    processes = multiprocessing.get_context("forkserver")  # each run is a new process, with the slow imports done
    theirs = ["transformers.models.auto.tokenization_auto", "transformers.models.llama.configuration_llama"]
    processes.set_forkserver_preload(["pdecode.batch", "pdecode.loading.load", "pdecode.cli", *theirs])

    def start():
        job = processes.Process(target=exec, args=(f"from pdecode.cli import app; app({command!r})", {}))
        job.start()
        return job

    output.touch()
    for kill in range(kills):
        size, job = output.stat().st_size, start()
        while kill % 5 and output.stat().st_size <= size and job.is_alive():  # most kills land among the writes
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1 if kill % 5 else 2))
        job.kill()
        job.join()
        assert job.exitcode == -signal.SIGKILL
    assert 0 < len(outcomes(output)) < 150 * kills
    (job := start()).join()
    assert job.exitcode == 0
    run_batch(lm, source, tmp_path / "calm.jsonl", **OPTIONS)
    assert outcomes(output) == outcomes(tmp_path / "calm.jsonl")


def test_sigterm_flushes_first(lm, source, tmp_path, expected, monkeypatch):
    write_record, written = PartsSink.write, []

    def terminate_at_the_third(sink, records):
        if len(written) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        write_record(sink, records)
        written.append(records[0]["row"])

    monkeypatch.setattr(PartsSink, "write", terminate_at_the_third)
    with pytest.raises(SystemExit, match="143"):
        run_batch(lm, source, tmp_path / "parts", **OPTIONS)
    assert outcomes(tmp_path / "parts") == [expected[row] for row in sorted(written)] and len(written) == 3


def test_a_device_that_keeps_failing_stops_the_job_and_blames_no_row(lm, tmp_path, monkeypatch):
    calls, prompts = [], [f"row {n}" for n in range(64)]

    def broken(*_):
        calls.append(1)
        raise jax.errors.JaxRuntimeError("INTERNAL: the device is gone")

    monkeypatch.setattr(worker, "answer", broken)
    with pytest.raises(pdecode.DecodingError, match=r"keeps failing.*the device is gone"):
        run_batch(lm, prompts, tmp_path / "out.jsonl", **OPTIONS)
    assert len(calls) == 8 and outcomes(tmp_path / "out.jsonl") == []  # 64 rows, 32, ... 1, and the simplest request


def test_a_stores_own_errors_become_one_message(lm, source, monkeypatch):
    class HttpError(Exception):
        pass

    def refuse(*_, **__):
        raise HttpError("403 Forbidden\nand a page of HTML")

    for method, arguments in (("ls", (source, "memory://out")), ("isfile", ("memory://in.jsonl", "memory://out"))):
        with monkeypatch.context() as patch, pytest.raises(DataError, match=r"memory://.*: 403 Forbidden\.") as raised:
            patch.setattr(MemoryFileSystem, method, refuse)
            run_batch(lm, *arguments, **OPTIONS)
        assert "HTML" not in str(raised.value)


@pytest.mark.full
def test_a_bucket_with_folder_markers(lm, source, s3, expected):
    filesystem, name = fsspec.filesystem("s3"), s3.removeprefix("s3://")
    filesystem.pipe_file(f"{name}/in/a.jsonl", source.read_bytes())
    for key in (
        "in/",
        "in/sub/",
        "in/old_$folder$",
        "out/",
        "out/leases/",
        "out/__pdecode__/",
        "out/__pdecode__/leases/",
    ):
        filesystem.call_s3("put_object", Bucket=name, Key=key, Body=b"")
    for limit in (2, None):
        run_batch(lm, f"{s3}/in/*", f"{s3}/out/", limit=limit, **OPTIONS)
    assert outcomes(f"{s3}/out") == expected


@pytest.mark.full
def test_hugging_faces_datasets_load_a_folder(lm, tmp_path):
    import datasets

    for limit in (2, None):
        run_batch(lm, [*PROMPTS, ""], tmp_path / "out", limit=limit, **OPTIONS)
    loaded = datasets.load_dataset("json", data_dir=str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))["train"]
    good = {r["row"]: r["text"] for r in read_records(tmp_path / "out") if r["finish_reason"] != "error"}
    assert dict(zip(loaded["row"], loaded["text"])) == good and len(good) == len(PROMPTS)


HOST = """
import functools, os, sys, time, jax
address, host, flag = sys.argv[1:4]
local_only = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
options = dict(local_only, heartbeat_timeout_seconds=5, shutdown_timeout_seconds=30)
jax.distributed.initialize = functools.partial(jax.distributed.initialize, address, 2, int(host), **options)
from pdecode.batch import job
from pdecode.cli import app
drive = job._drive

def late_or_dead(*arguments):
    if host == "0":
        os._exit(9)
    while not os.path.exists(flag):
        time.sleep(0.1)
    drive(*arguments)

job._drive = late_or_dead
app(sys.argv[4:])
"""


@pytest.mark.full
def test_a_host_outlives_the_first_host_of_its_cluster(lm, source, tmp_path, expected):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    pdecode.save(lm, tmp_path / "model")
    flags = "--distributed --mesh model=2 --method jacobi:window=2 --temperature 1 --seed 1 --max-new-tokens 8"
    command = [tmp_path / "go", "batch", source, tmp_path / "out", "--model", tmp_path / "model", *flags.split()]
    first, second = (subprocess.Popen([sys.executable, "-c", HOST, address, host, *command]) for host in "01")
    try:
        assert first.wait(300) == 9
        time.sleep(10)  # twice as long as a cluster would stand a silent member
        (tmp_path / "go").touch()
        assert second.wait(300) == 0
    finally:
        first.kill()
        second.kill()
    assert outcomes(tmp_path / "out") == expected[1::2]
