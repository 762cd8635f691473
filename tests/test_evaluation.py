"""The model for lm-evaluation-harness, inside the real harness and against its transformers back end."""

import json
import sys

import numpy as np
import pytest
import tiny

import pdecode
from pdecode.cli import main

pytestmark = pytest.mark.full
KINDS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "answer"},
    "cloze": {"output_type": "loglikelihood", "doc_to_target": " {{options[0]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question * 9}}"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{options[0]}}",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False},
    },
}
METRICS = {"choice": "acc", "cloze": "acc", "rolling": "byte_perplexity", "writing": "exact_match"}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    questions = [f"{'and so on, ' * n}is it true that {n} is in the list?" for n in range(6)]
    rows = [{"question": text, "options": ["true", "no", "not at all"], "answer": 0} for text in questions]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, own in KINDS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        task |= {"doc_to_text": "{{question}}", "metric_list": [{"metric": METRICS[name]}], **own}
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder


@pytest.mark.parametrize("chat", [False, True])
def test_every_kind_of_request(folder, tasks, chat):
    import lm_eval

    import pdecode.integrations.lm_eval  # noqa: F401

    def answers(model):
        record = lm_eval.simple_evaluate(
            model,
            {"pretrained": str(folder), "dtype": "float32", "max_length": 64},
            list(KINDS),
            task_manager=lm_eval.tasks.TaskManager(include_path=str(tasks), include_defaults=False),
            apply_chat_template=chat,
            bootstrap_iters=0,
            device="cpu",
        )
        return {name: [sample["filtered_resps"] for sample in own] for name, own in record["samples"].items()}

    ours, theirs = answers("pdecode"), answers("hf")
    assert ours.pop("writing") == theirs.pop("writing") and len(ours) == 3
    for name, values in ours.items():
        np.testing.assert_allclose(np.array(values, float), np.array(theirs[name], float), rtol=1e-5, atol=1e-3)


def test_the_command(folder, tasks, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pdecode", "eval", "--model", str(folder), *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    code, out, _ = run("choice", tasks / "cloze.yaml", "--include-path", tasks, "--output", tmp_path / "record.json")
    record = json.loads((tmp_path / "record.json").read_text())
    assert code == 0 and "|choice" in out and "|cloze" in out and len(record["samples"]["choice"]) == 6
    code, out, _ = run(tasks / "choice.yaml", "--json")
    assert json.loads(out)["choice"]["acc,none"] == record["results"]["choice"]["acc,none"]
    code, _, error = run("choice", "--include-path", tmp_path / "none")
    assert code == 2 and "does not exist" in error


def test_a_tasks_settings_are_honoured_or_refused(lm):
    from lm_eval.api.instance import Instance

    from pdecode.integrations.lm_eval import PdecodeLM

    def texts(**settings):
        request = Instance("generate_until", {}, ("so", {"max_gen_toks": 8, **settings}), 0)
        return PdecodeLM(lm, method=pdecode.Autoregressive()).generate_until([request] * 3)

    sampled = texts(do_sample=True, temperature=3.0, top_p=0.99)
    assert len(set(sampled)) == 3 and sampled == texts(temperature=3.0, top_p=0.99)
    assert texts(do_sample=False, top_p=0.9) == [pdecode.generate(lm, "so", raw=True, max_new_tokens=8).text] * 3
    with pytest.raises(pdecode.SettingError, match="num_beams"):
        texts(num_beams=4)


def test_a_text_that_loses_its_beginning_gets_the_harnesss_warning(lm, caplog):
    from lm_eval.api.instance import Instance

    from pdecode.integrations.lm_eval import PdecodeLM

    model = PdecodeLM(lm, max_length=16, method=pdecode.Autoregressive())
    for kind, second in (("loglikelihood", " b"), ("generate_until", {"until": [], "max_gen_toks": 4})):
        for text, warns in (("a", False), ("a" * 40, True)):
            caplog.clear()
            getattr(model, kind)([Instance(kind, {}, (text, second), 0)])
            assert any(x.name.startswith("lm_eval") and "Truncating" in x.message for x in caplog.records) == warns


def test_the_harness_reads_chats_and_start_tokens_as_it_is_told(lm):
    from pdecode.integrations.lm_eval import PdecodeLM

    own, chat = lm.replace(tokenizer=tiny.make_tokenizer(thinking=True)), [{"role": "user", "content": "a"}]
    own.tokenizer.chat_template = tiny.TEMPLATE + "<think>"
    model = PdecodeLM(own, thinking=False, add_bos_token=False)
    assert (
        model.tok_encode(model.apply_chat_template(chat)) == pdecode.encode(own, [chat], thinking=False)[0][0].tolist()
    )
    texts = "a", f"{own.tokenizer.bos_token}a"
    assert [PdecodeLM(own, add_bos_token=True).tok_encode(text) for text in texts] == [own.tokenizer.encode("a")] * 2
    with pytest.raises(pdecode.SettingError, match="parallelize is an argument of neither"):
        PdecodeLM("someone/model", parallelize=True)
