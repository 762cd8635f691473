"""Every benchmark runs at a toy size. Nothing is asserted about a time."""

import json
import re

import harness
import pytest
import tiny

PROBLEMS = [
    {"prompt": f"What is {n} and {n}?", "completion": str(2 * n), "suits_skeleton": n % 2 == 0} for n in range(5)
]
# Tunix's needs another environment, and runs in tests/tunix.
NAMES = sorted(harness.benchmarks().keys() - {"tunix"})


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_it_runs_and_prints_its_figures(name, long_folder, tmp_path, capsys):
    (tmp_path / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROBLEMS))
    (tmp_path / "a.jinja").write_text(tiny.TEMPLATE)
    (tmp_path / "a.json").write_text(json.dumps({"schema": {"type": "integer"}, "tests": [{"data": 1, "valid": True}]}))
    config = json.loads((long_folder / "config.json").read_text()) | {"architectures": ["LlamaForCausalLM"]}
    (tmp_path / "models" / "a").mkdir(parents=True)
    (tmp_path / "models" / "a" / "config.json").write_text(json.dumps(config))
    data = {
        "routers": "problems.jsonl",
        "lm-eval": "problems.jsonl",
        "templates": "",
        "schemas": "",
        "configs": "models",
    }
    given = ["--data", str(tmp_path / data[name])] if name in data else []
    harness.main([name, "--toy", "--model", str(long_folder), *given])
    out = capsys.readouterr().out
    assert re.search(r"\| [^|\n]*\d", out) and not re.search(r"(?m)\bnan\b|^wrong:|WRONG", out), out


def test_the_manual_names_only_benchmarks_that_exist():
    pages = [tiny.ROOT / "README.md", *(tiny.ROOT / "docs").rglob("*.md")]
    named = {name for page in pages for name in re.findall(r"scripts/bench ([a-z][a-z-]*)", page.read_text())}
    assert named == harness.benchmarks().keys()
