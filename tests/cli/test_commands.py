import io
import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import tiny

import pdecode
from pdecode.bench import steps
from pdecode.bench.methods import before_loop
from pdecode.bench.models import shape_json
from pdecode.cli import display, main


@pytest.fixture
def run(monkeypatch, capsys, folder):
    def call(*arguments, model=folder):
        monkeypatch.setattr(sys, "argv", ["pdecode", *map(str, arguments), *(["--model", str(model)] if model else [])])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


@pytest.mark.full
def test_choices_wider_schemas_and_tools(run, folder, tmp_path):
    def answer(model, *flags):
        code, out, _ = run("generate", "a", "--method", "autoregressive", *flags, model=model)
        assert code == 0
        return out

    assert answer(folder, "--choice", "yes", "--choice", "no, never") in ("yes\n", "no, never\n")
    unique = json.dumps({"const": [1, 2], "uniqueItems": True})
    assert run("generate", "a", "--json-schema", unique)[0] == 2
    assert json.loads(answer(folder, "--json-schema", unique, "--no-strict", "--json"))["valid"]
    shutil.copytree(folder, tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text("{{ '<tool_call> arguments' if tools }}" + tiny.TEMPLATE)
    (tmp_path / "tools.json").write_text('[{"name": "now"}]', encoding="utf-16")
    call = json.loads(answer(tmp_path / "model", "--tools", str(tmp_path / "tools.json"), "--tool-choice", "now"))
    assert (call["name"], call["arguments"]) == ("now", {})


def test_generate(run, lm):
    flags = ["generate", "Hi", "--method", "recycling:width=6", "--max-new-tokens", 12, "--top-k", 9, "--seed", 3]
    expected = pdecode.generate(
        lm, "Hi", method=pdecode.Recycling(6), max_new_tokens=12, sampling=pdecode.Sampling(top_k=9), seed=3
    )
    code, out, err = run(*flags)
    assert (code, out) == (0, expected.text + "\n") and "12 tokens in" in err
    assert json.loads(run(*flags, "--json", "--head", "certified")[1])["tokens"] == expected.tokens
    assert run(*flags, "--regex", "ab{2}")[1] == "abb\n"
    assert "\x1b[" in run(*flags, "--trace")[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_piped_prompt_is_read_as_a_file_is(run, monkeypatch, encoding):
    flags = ["--method", "recycling:width=6", "--max-new-tokens", 12]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Café\r\nnow".encode(encoding))))
    code, out, err = run("generate", "-", *flags)
    if encoding == "cp1252":
        assert code == 2 and "0xE9 is not UTF-8" in err
    else:
        assert (code, out) == run("generate", "Café\nnow", *flags)[:2]


def test_a_terminal_gets_no_control_characters_and_a_pipe_gets_the_text(capsys, monkeypatch):
    display.show("a\x1b]0;x\x07\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    display.show("a\x1b]0;x\x07\n")
    assert capsys.readouterr().out == "a\x1b]0;x\x07\na\\x1b]0;x\\x07\n"


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["generate", ""], "empty"),
        (["generate", "a", "--top-p", 2], "top_p"),
        (["generate", "a", "--method", "beam"], "--method"),
        (["generate", "a", "--method", "jacobi:size=3"], "no setting 'size'"),
        (["generate", "a", "--method", "set-block"], "pdecode train"),
        (["generate", "a", "--grammar", "missing.lark"], "does not exist"),
        (["generate", "a", "--regex", "a", "--skeleton", "always"], "cannot be combined"),
        (["generate", "a", "--mesh", "model=64"], "64 devices"),
        (["info", "--device", "abacus"], "'v5e'"),
        (["info", "--device-memory", "lots"], "--device-memory"),
        (["info", "--device", "t4", "--kernels", "tpu"], "needs a TPU"),
        (["batch", "missing.jsonl", "out.jsonl"], "No file matches"),
        (["train", "missing.jsonl", "--out", "out", "--steps", 0], "steps"),
    ],
)
def test_a_mistake_exits_2_with_one_message(run, arguments, cause):
    code, out, err = run(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1) and cause in err


def test_batch_has_its_own_exit_code_for_failed_rows(run, tmp_path):
    (tmp_path / "in.csv").write_text("Name;seed\nAda;1\nBo;x\n")
    flags = [
        "--template",
        "Hi {name}",
        "--keep",
        "Name",
        "--settings",
        "seed",
        "--method",
        "recycling:width=6",
        "--max-new-tokens",
        4,
    ]
    assert run("batch", tmp_path / "in.csv", tmp_path / "out.jsonl", "--limit", 1, *flags)[0] == 0
    assert run("batch", tmp_path / "in.csv", tmp_path / "out.jsonl", *flags)[0] == 3
    assert [(r["Name"], r["finish_reason"]) for r in pdecode.read_records(tmp_path / "out.jsonl")] == [
        ("Ada", "length"),
        ("Bo", "error"),
    ]


def test_a_constraint_that_was_not_met_has_that_exit_code_too(run, tmp_path):
    (tmp_path / "in.txt").write_text("a\n")
    job, flags = ["batch", tmp_path / "in.txt", tmp_path / "out.jsonl"], ["--method", "recycling:width=6"]
    flags += ["--regex", "[ab]{6,9}!", "--logit-bias", "68=99", "--max-new-tokens"]
    code, _, said = run(*job, *flags, 4)
    assert code == 3 and "0 failed, 1 incomplete" in said
    assert run(*job, *flags, 12, "--retry-failed")[0] == 0
    assert run("generate", "a", *flags, 8)[:2] == (3, "aaaaaaaa\n")
    assert run("generate", "a", *flags, 8, "--close-in-time")[:2] == (0, "aaaaaaa!\n")


@pytest.mark.parametrize("to", ["hf", "orbax"])
def test_a_drafter_is_not_converted_into_its_model(run, tmp_path, to):
    drafter = tiny.ROOT / "tests" / "data" / "formats" / "drafter-eagle3-2"
    code, _, said = run("convert", drafter, tmp_path / "out", "--to", to, model=None)
    assert code == 2 and "holds a drafter" in said and not (tmp_path / "out").exists()


@pytest.mark.full
def test_convert_train_and_decode(run, folder, tmp_path):
    assert run("convert", folder, tmp_path / "orbax", model=None)[0] == 0
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, tiny.alphabet_rows()[:5])))
    code, _, err = run(
        "train", tmp_path / "data.jsonl", "--out", tmp_path / "adapter", "--steps", 2, model=tmp_path / "orbax"
    )
    assert code == 0 and "validation loss" in err
    record = json.loads(run("generate", "A", "--json", "--max-new-tokens", 3, "--adapter", tmp_path / "adapter")[1])
    assert "VerifiedBlocks" in record["stats"]["method"]
    further = "--adapter", tmp_path / "adapter", "--hedged", "--block-size", 20, "--block-sizes", 18, 20, "--steps", 1
    assert run("train", tmp_path / "data.jsonl", "--out", tmp_path / "on", "--validation", 0, *further)[0] == 0
    settings = json.loads((tmp_path / "on" / "pdecode.json").read_text())["training"]["settings"]
    assert (settings["hedged"], settings["block_sizes"]) == (True, [18, 20])


@pytest.mark.full
def test_train_a_drafter_and_decode(run, lm, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    settings = ["--drafter", "dflash", "--steps", 2, "--answer-tokens", 8, "--draft-window", 16]
    code, _, err = run("train", tmp_path / "prompts.txt", "--out", tmp_path / "drafter", *settings)
    assert code == 0 and "accepted length" in " ".join(err.split())
    flags = ["--draft", tmp_path / "drafter", "--draft-weights", "int8", "--method", "speculative:width=4"]
    record = json.loads(run("generate", "A", "--json", "--max-new-tokens", 9, *flags)[1])
    assert record["tokens"] == pdecode.generate(lm, "A", max_new_tokens=9).tokens
    assert record["stats"]["method"].startswith("Speculative(width=4")


def test_bench(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nb\na\n")
    report = json.loads(
        run("bench", "--prompts", tmp_path / "prompts.txt", "--method", "recycling:width=6", "--json")[1]
    )
    plain, drafted = report["rows"]
    assert report["kernels"] == pdecode.kernels() and plain["tokens_per_pass"] == 1 <= drafted["tokens_per_pass"]
    assert drafted["matched"] == drafted["prompts"] == 2
    assert before_loop([1, 2, 3] + [4, 5] * 10) == 5


@pytest.mark.full
def test_bench_beside_the_papers(run, block_lm, tmp_path):
    pdecode.save(block_lm, tmp_path / "model")
    (tmp_path / "prompts.txt").write_text("go C\ngo K\n")
    flags = "--papers", "--prompts", tmp_path / "prompts.txt", "--max-new-tokens", 16, "--json"
    rows = {row["paper"]: row for row in json.loads(run("bench", *flags, model=tmp_path / "model")[1])["rows"]}
    assert len(rows) == 7 and all(row["speed"] > 0 and row["difference"] for row in rows.values())
    assert [row["same_outputs"] for row in rows.values()][:4] == ["2/2"] * 4
    assert rows["CSV-Decode"]["fewer_passes"] == 1 < rows["Set blocks"]["fewer_passes"]
    assert "its own methods" in run("bench", "--papers", "--method", "jacobi")[2]


@pytest.mark.full
def test_bench_on_random_weights(run, monkeypatch):
    monkeypatch.setattr(steps, "_PROBE_BYTES", 2**20)
    rows = json.loads(run("bench", "--shape", "tiny", "--width", 2, "--context", 9, "--mesh", "model=2", "--json")[1])[
        "rows"
    ]
    assert [(row["kernels"], row["width"], row["context"]) for row in rows] == [("auto", 2, 9), ("xla", 2, 9)]
    assert all(row["milliseconds"] > 0 and row["floor_milliseconds"] > 0 for row in rows)


def test_info(run):
    facts = json.loads(run("info", "--json", "--context", 128, "--batch-size", 2, "--mesh", "data=2,model=64")[1])
    assert facts["memory"]["cache"] == 2 * 2 * 2 * 128 * 16 * 4 and facts["memory"]["fits"]
    assert facts["kernels"]["matmul"] == pdecode.kernels()["matmul"]
    assert "--revision needs a --model" in run("info", "--revision", "v2", model=None)[2]


@pytest.mark.parametrize("command", ["generate a", "info", "convert someone/model out", "train rows.txt --out out"])
def test_a_revision_reaches_the_hub(run, monkeypatch, tmp_path, command):
    from huggingface_hub import errors

    def lacks_it(*_, revision, **__):
        raise errors.RevisionNotFoundError(revision, response=mock.Mock(headers={}))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lacks_it)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.txt").write_text("a\n")
    code, _, err = run(*command.split(), "--revision", "v2", model="convert" not in command and "someone/model")
    assert code != 0 and "someone/model has no revision 'v2'" in " ".join(err.split())


def test_controls(run, lm):
    flags = "--top-logprobs 2 --prompt-logprobs --min-new-tokens 3 --frequency-penalty 9 --logit-bias 2=90,70=30"
    command = ["generate", "a", "--json", *flags.split(), "--logit-bias", '{"71": 35}', "--banned", "dd"]
    record = json.loads(run(*command, "--max-new-tokens", 8, "--method", "autoregressive")[1])
    sampling = pdecode.Sampling(frequency_penalty=9, logit_bias={2: 90, 70: 30, 71: 35})
    options = {"min_new_tokens": 3, "banned": ["dd"], "max_new_tokens": 8, "method": pdecode.Autoregressive()}
    assert record["tokens"] == pdecode.generate(lm, "a", sampling=sampling, **options).tokens
    assert [len(top) for top in record["top_logprobs"]] == [2] * 4
    assert len(record["prompt_logprobs"]) == record["stats"]["prompt_tokens"]
    assert run("generate", "a", "--logit-bias", "2:90")[0] == 2


def test_info_plans_for_a_device_that_is_absent(run, tmp_path):
    qwen = shape_json("qwen3-8b") | {"max_position_embeddings": 40_960}
    (tmp_path / "config.json").write_text(json.dumps(qwen))

    def plan(*flags):
        return json.loads(run("info", "--json", "--context", 4096, *flags, model=tmp_path)[1])

    row = 2 * 36 * 8 * 4096 * 128 * 2
    facts = plan("--device", "v5e", "--weights", "int8", "--batch-size", 8)
    assert (facts["kernels"]["attention"], facts["target"]["dtype"]) == ("pallas-tpu", "bfloat16")
    assert facts["memory"]["weights"] == pytest.approx(8.19e9, rel=0.002) and facts["memory"]["cache"] == 8 * row
    assert facts["memory"]["fits"] and 6e6 < facts["memory"]["tables"] < 8e6
    assert plan("--device", "v5e", "--batch-size", 8)["memory"]["fits"] is False
    assert plan("--device", "t4")["largest_batch"] == 0
    for flags, step in (
        (["--device", "v5e", "--weights", "int8"], 1),
        (["--device", "H100"], 1),
        (["--device", "a100", "--device-memory", "24GiB"], 1),
        (["--device", "v6e", "--mesh", "data=2,model=4"], 2),
    ):
        largest = plan(*flags)["largest_batch"]
        full, over = (plan(*flags, "--batch-size", rows)["memory"] for rows in (largest, largest + 1))
        assert full["fits"] and not over["fits"] and largest % step == 0
        assert 0 < full["available"] - full["weights"] - full["cache"] < 3 * row
    sizes = [plan("--device-memory", size)["memory"]["available"] for size in ("24", "24 GB", "1.5GiB", "24000000000")]
    assert sizes == [24e9, 24e9, 1.5 * 2**30, 24e9]
    assert "largest batch at 4096 tokens: " in run("info", "--device", "l4", model=tmp_path)[1]


def test_help_and_import_load_nothing_heavy():
    script = "import sys, pdecode.cli; assert 'jax' not in sys.modules; pdecode.generate; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "llguidance", "lark"} & set(modules)
