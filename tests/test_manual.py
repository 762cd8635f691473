"""The examples in the manual run. Tiny models stand in for the ones that they name, except in the notebook."""

import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from compiles import lowered

import pdecode
from pdecode.cli import main
from pdecode.loading import load
from pdecode.loading.checkpoint import hub, judging

PAGES = [tiny.ROOT / "README.md", *sorted((tiny.ROOT / "docs").rglob("*.md"))]
# Every other page has examples, so one whose examples are no longer found fails. `tests/tunix` runs its own page.
NOT_RUN = {"architecture.md", "choosing.md", "figures.md", "from-vllm.md", "kernels.md", "tunix.md"}
WITH_EXAMPLES = [page for page in PAGES if page.name not in NOT_RUN and page.parent.name != "reference"]


@pytest.fixture
def stand_ins(monkeypatch, tmp_path, made, lm, diffusion_folder):
    def with_tools(path):
        tiny.write(path, "llama")
        (path / "chat_template.jinja").write_text("{{ '<tool_call> arguments' if tools }}" + tiny.TEMPLATE)

    def find(name, **options):
        name = made("with-tools", with_tools) if "SmolLM3" in str(name) else name
        chosen = (
            diffusion_folder if "LLaDA" in str(name) else lm.name if str(name).startswith("HuggingFaceTB/") else name
        )
        return hub.find_folder(chosen, **options)

    for module in (load, judging):
        monkeypatch.setattr(module, "find_folder", find)
    monkeypatch.setattr(pdecode, "shipped", lambda name: tmp_path / "checkpoints" / name)
    monkeypatch.chdir(tmp_path)
    adapter = made("manual-adapter", lambda path: pdecode.train(lm, tiny.alphabet_rows(), path, steps=1))
    shutil.copytree(adapter, tmp_path / "checkpoints" / "demo-adapter")
    shutil.copytree(tiny.ROOT / "examples", tmp_path / "examples")
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in "abc"))
    (tmp_path / "reviews.csv").write_text("id,product,review\n1,kettle,Loud.\n")


def examples_in(page):
    """Returns a page's `python` blocks as strings, and the pdecode commands of its `sh` blocks as lists, in order."""
    found = []
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        commands = re.findall(r"^(?:\S*/)?(pdecode .*)", code.replace("\\\n", ""), re.MULTILINE)
        found += [code] if language == "python" else [shlex.split(command, comments=True) for command in commands]
    return found


@pytest.mark.full
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples(page, stand_ins, monkeypatch):
    names, examples = {}, examples_in(page)
    assert examples
    for example in examples:
        if isinstance(example, str):
            exec(example, names)
            continue
        monkeypatch.setattr(sys, "argv", example)
        with pytest.raises(SystemExit) as ended:
            main()
        assert ended.value.code == 0, example


def test_no_page_with_examples_is_left_out():
    assert [page.name for page in PAGES if page not in WITH_EXAMPLES and examples_in(page)] == ["tunix.md"]


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_of_the_pages_that_mkdocs_does_not_build(name):
    links = re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)", (tiny.ROOT / name).read_text())
    assert links
    for path, anchor in links:
        assert (tiny.ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", (tiny.ROOT / path).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", pdecode.__all__)
def test_a_public_name_is_in_the_reference_with_its_arguments_and_result(name):
    reference = "".join(page.read_text() for page in PAGES if page.parent.name == "reference")
    assert f"::: pdecode.{name}\n" in reference
    found = getattr(pdecode, name)
    text = found.__doc__
    assert text.splitlines()[0].endswith(".")
    if inspect.isfunction(found):
        signature = inspect.signature(found)
        assert [x for x in signature.parameters if not re.search(rf"^ +\**{x}: ", text, re.MULTILINE)] == []
        assert signature.return_annotation is None or re.search("Returns|Yields", text)


@pytest.mark.full
def test_scripts(stand_ins, capsys):
    runpy.run_path("examples/drafter.py")
    with lowered() as programs:
        source = (tiny.ROOT / "examples" / "rollouts.py").read_text()
        exec(source.replace("range(STEPS)", "range(400)"), rollouts := {})  # random weights learn more slowly
    assert [programs.count(f"jit({name})") for name in ("roll_out", "learn")] == [1, 1] and rollouts["gap"] < 1e-3
    assert sum(rollouts["history"][-20:]) > 2 * sum(rollouts["history"][:20])


@pytest.mark.full
def test_the_asynchronous_example_at_a_toy_size(stand_ins, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", "async_grpo.py --steps 3 --samples 2 --width 160".split())
    with lowered() as programs:
        runpy.run_path("examples/async_grpo.py")
    assert re.findall(r"(?m)^version (\d)", capsys.readouterr().out) == ["1", "2", "3"]
    assert programs.count("jit(learn)") == 1


@pytest.mark.full
def test_installed_outside_the_checkout(folder, lm, tmp_path):
    """The notebook installs it from a git URL, with all that it pulls in. Then from a wheel, with no compiler."""

    def run(*command, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def files_in(top):
        return {path.relative_to(top): path.read_bytes() for path in top.rglob("*") if path.is_file()}

    binaries, expected = tmp_path / "venv" / "bin", pdecode.generate(lm, "Hi", max_new_tokens=8).tokens
    generate = (binaries / "pdecode", "generate", "Hi", "--model", folder, "--max-new-tokens", "8", "--json")
    run(sys.executable, "-m", "venv", "venv")
    run(binaries / "pip", "install", "-q", "--no-compile", "ipykernel", "nbclient")
    notebook, source = shutil.copy(tiny.ROOT / "examples" / "tour.ipynb", tmp_path), f"git+{tiny.ROOT.as_uri()}"
    run(binaries / "jupyter-execute", "--inplace", notebook, PDECODE_SOURCE=source, PIP_COMPILE="0", XLA_FLAGS="")
    shown = [output for cell in json.loads(Path(notebook).read_text())["cells"] for output in cell.get("outputs", [])]
    text = "".join("".join(output.get("text") or output.get("data", {}).get("text/html", "")) for output in shown)
    assert text.count("The same tokens: True") == 2 and "Valid: True" in text and "a cheese: " in text
    assert "&quot;name&quot;: &quot;Nadia Costa&quot;" in re.sub("<[^>]*>", "", text)
    assert "Version 2 of the weights" in text
    assert "torch" not in run(binaries / "pip", "freeze").lower()
    assert json.loads(run(*generate))["tokens"] == expected
    assert json.loads(run(binaries / "pdecode", "info", "--json"))["kernels"]["matmul"] == pdecode.kernels()["matmul"]

    run("git", "clone", "-q", tiny.ROOT, "clone")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
    run(binaries / "pip", "install", "-q", "--no-deps", "--force-reinstall", *(tmp_path / "dist").iterdir())
    bare = {"PATH": str(binaries), "CXX": "", "PDECODE_CACHE": str(tmp_path / "empty")}
    assert json.loads(run(*generate, **bare))["tokens"] == expected
    for name in ("demo-adapter", "demo-adapter-hedged", "smollm2-135m-eagle3"):
        shipped = Path(run(binaries / "python", "-c", f"import pdecode; print(pdecode.shipped({name!r}), end='')"))
        assert shipped.is_relative_to(tmp_path / "venv") and files_in(shipped) == files_in(
            tiny.ROOT / "checkpoints" / name
        )
    assert json.loads(run(binaries / "pdecode", "info", "--json", **bare))["kernels"]["matmul"] == "xla"
