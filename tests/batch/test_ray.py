"""The Ray Data example, on a local Ray that talks only to 127.0.0.1."""

import hashlib
import os
import subprocess
import sys

import pandas
import pytest
import tiny

import pdecode
from pdecode.disk_cache import cache_folder

DRIVER = """
import contextlib, os, runpy, signal, sys
script, marks, *arguments = sys.argv[1:]
example, home = runpy.run_path(script), os.environ["HOME"]
import ray

class Mortal(example["Answerer"]):
    def answer(self, request):
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert (os.environ["RAY_USAGE_STATS_ENABLED"], os.environ["HOME"]) == ("0", home)
        open(f"{marks}/{os.getpid()}", "w").close()
        self.answered = getattr(self, "answered", 0) + 1
        with contextlib.suppress(FileExistsError):
            if self.answered == 12:  # in the middle of its second batch
                open(f"{marks}/killed", "x").close()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().answer(request)

example["main"](arguments, Mortal)
"""


@pytest.mark.full
def test_every_row_once_though_a_worker_is_killed(lm, folder, tmp_path, monkeypatch):
    for name in ("LD_PRELOAD", "MALLOC_CONF", "PYTHONMALLOC"):  # Ray's server does not start under CI's allocator
        monkeypatch.delenv(name, raising=False)
    prompts = [f"row {row}" * (row != 7) for row in range(48)]
    pandas.DataFrame({"id": range(48), "prompt": prompts}).to_parquet(tmp_path / "in.parquet")
    (tmp_path / "marks").mkdir()
    # Should the example fail to give Ray a home of its own, this file still keeps it from the metadata addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    variables = {"HOME": str(tmp_path), "PDECODE_CACHE": str(cache_folder())}
    flags = [tmp_path / "in.parquet", tmp_path / "out", "--model", folder, "--batch-size", "2", "--max-new-tokens", "8"]
    command = [sys.executable, "-c", DRIVER, tiny.ROOT / "examples" / "ray_data.py", tmp_path / "marks", *flags]
    subprocess.run(command, env=os.environ | variables, cwd=tmp_path, check=True, timeout=600)

    assert (tmp_path / "marks" / "killed").exists() and len(list((tmp_path / "marks").iterdir())) >= 3
    answers = pandas.read_parquet(tmp_path / "out").sort_values("id")
    assert answers["id"].tolist() == list(range(48)) and answers["error"].dropna().tolist() == ["The prompt is empty."]
    good = answers[answers["id"] != 7]
    seeds = [int.from_bytes(hashlib.sha256(str(row).encode()).digest()[:8]) for row in good["id"]]
    options = {"sampling": pdecode.Sampling(0.7), "max_new_tokens": 8, "method": pdecode.Autoregressive()}
    assert good["text"].tolist() == [x.text for x in pdecode.generate_batch(lm, good["prompt"], seeds=seeds, **options)]
