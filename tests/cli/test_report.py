"""`pdecode bench --report`."""

import json
import os
import subprocess
import sys

import pytest

import pdecode
from pdecode.bench import report
from pdecode.bench.cases import CASES


def running(code):
    """A case that another process can unpickle. It returns the value of the code."""

    class Case:
        def __reduce__(self):
            return eval, (f"lambda rig: {code}",)

    return Case()


@pytest.mark.full
def test_a_case_that_fails_crashes_or_hangs_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_MOST_OF_THE_REST", 0.001)
    monkeypatch.setattr(report, "_LEAST_SECONDS", 15)
    codes = "1 / 0", "__import__('os')._exit(7)", "__import__('time').sleep(999)", "{'size': rig.size_name}"
    lines = list(report.write_report(tmp_path / "report.json", {code: running(code) for code in codes}, "toy"))
    assert json.loads((tmp_path / "report.json").read_text()) == {"cases": lines}
    assert [line.get("error") for line in lines] == [
        "ZeroDivisionError: division by zero",
        "Its process ended with the code 7.",
        "It took more than 15 s.",
        None,
    ]
    assert lines[-1]["size"] == "toy"


def test_cases_past_the_deadline_are_named_and_a_bad_path_is_refused_first(tmp_path):
    lines = list(report.write_report(tmp_path / "report.json", CASES, "toy", seconds=0))
    assert [line["case"] for line in lines] == list(CASES) and all("ran out" in line["error"] for line in lines)
    with pytest.raises(pdecode.SettingError, match="cannot be written"):
        next(report.write_report(tmp_path, CASES, "toy"))


@pytest.mark.full
def test_every_case_at_a_toy_size(tmp_path):
    command = [sys.executable, "-m", "pdecode", "bench", "--report", tmp_path / "report.json", "--size", "toy"]
    shown = subprocess.run(
        command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, stdout=subprocess.PIPE, text=True, check=True
    )
    cases = {case["case"]: case for case in json.loads((tmp_path / "report.json").read_text())["cases"]}
    assert list(cases) == list(CASES) == [line.partition(":")[0] for line in shown.stdout.splitlines()]
    assert not [case for case in cases.values() if case.get("error") or case["warnings"]]
    assert (
        cases["int4"]["floor_milliseconds"]
        < cases["int8"]["floor_milliseconds"]
        < cases["one row"]["floor_milliseconds"]
    )
    assert cases["long context"]["floor_milliseconds"] > cases["one row"]["floor_milliseconds"]
    assert 0.5 < sum(kernel["share"] for kernel in cases["32 rows"]["kernels"]) <= 1.001
    assert "pass_milliseconds" in cases["transformers, compiled"]
