"""What later releases must keep: the documented names, and the ability to open what was stored."""

import inspect
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import tiny
import typer

import pdecode
from pdecode.cli import app
from pdecode.training import draft_objective

SAMPLES = tiny.ROOT / "tests" / "data" / "formats"
ARGUMENTS = {
    "load": "name dtype mesh adapter weights activations cache_dtype kernels invariant draft draft_weights "
    "long_context revision subfolder token",
    "shipped": "name",
    "save": "lm folder to overwrite",
    "generate": "lm prompt",
    "stream": "lm prompt",
    "generate_batch": "lm prompts seeds n batch_size",
    "decode": "model tokens lengths key",
    "init": "model tokens lengths key method max_new_tokens stop_tokens sampling head limits logprobs memory n "
    "min_new_tokens",
    "Engine": "lm batch_size cache_tokens method head memory",
    "Server": "lm",
    "Conversation": "lm messages",
    "reward": "lm texts",
    "step": "model state",
    "tune": "model",
    "score": "model tokens lengths temperature outputs",
    "encode": "lm prompts width",
    "add_lora": "model rank key targets",
    "loglikelihood": "lm contexts continuations batch_size",
    "Likelihood": "logprob is_greedy",
    "certified_head": "lm bound epsilon budget index measure",
    "train": "lm data out report encoding",
    "run_batch": "lm source output batch_size template keep limit retry_failed file_format host hosts encoding n "
    "ordered settings",
    "read_records": "output",
    "prime": "lm tokens",
    "kernels": "backend",
    "enable_compilation_cache": "",
    "Autoregressive": "",
    "Jacobi": "window",
    "Lookahead": "window ngram guesses",
    "Recycling": "width adaptive",
    "Speculative": "width threshold recycle shared_noise",
    "SetBlock": "block_size gamma verify branches threshold in_order",
    "MaskedDiffusion": "block_size gamma threshold steps prefix_cache",
    "CanvasDiffusion": "steps gamma first_temperature last_temperature patience settled_entropy",
    "Sampling": "temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty logit_bias",
    "Skeleton": "router max_points point_tokens constrain_outline outline_prompt point_prompt",
    "JsonSchema": "schema strict",
    "Choice": "choices",
    "ToolCall": "name arguments id",
    "Grammar": "grammar start",
    "Regex": "pattern",
    "PromptCache": "entries",
    "DraftMemory": "",
    "Tree": "tokens parents blocks confidences",
    "Verdict": "tree estimates hidden last before states",
    "State": "cache rows scratch memory",
    "Decoded": "tokens lengths logprobs status forward_passes commits memory",
    "Options": "method sampling max_new_tokens stop stop_tokens seed head constraint close_in_time skeleton logprobs "
    "raw system thinking template_args infill cache memory date top_logprobs prompt_logprobs min_new_tokens banned",
    "Training": "steps batch_size accumulate learning_rate warmup rank gated block_size block_sizes all_masked copies "
    "mask_token max_length answer_tokens validation remat save_every seed anchored drafter draft_vocab "
    "draft_layers draft_window anchors",
    "TrainingResult": "lm history",
    "BatchSummary": "rows resumed failed written new_tokens seconds records incomplete",
    "Result": "text tokens finish_reason seed stats reasoning valid logprobs points notes commits spellings "
    "top_logprobs prompt_logprobs prompt_top_logprobs tool_calls closing_text",
    "Stats": "forward_passes new_tokens prompt_tokens cached_tokens prefill_seconds decode_seconds compile_seconds "
    "head_rows_share head_fallback_rate method",
    "Point": "title text tokens finish_reason after",
    "Piece": "text reasoning point preview result",
    "CacheSpec": "num_kv_heads head_dim window",
    "paged_attention": "queries keys values cache scale logit_cap",
    "LanguageModel": "model tokenizer name",
    "Transformer": "embedding layers final_norm config",
}
ERRORS = "PdecodeError SettingError PromptError CheckpointError ConstraintError DataError DecodingError QueueFullError"
MODEL = "model dtype weights activations cache-dtype invariant no-invariant "
MODEL += "adapter mesh kernels draft draft-weights long-context revision"
DECODING = f"{MODEL} method max-new-tokens temperature top-k top-p min-p repetition-penalty presence-penalty seed stop"
DECODING += " raw system thinking logprobs head json-schema grammar regex skeleton"
CONTROLS = "top-logprobs prompt-logprobs min-new-tokens banned logit-bias frequency-penalty"
EVALUATION = "include-path num-fewshot apply-chat-template output"
CONTROLS += " choice strict tools tool-choice close-in-time"
DECODING += f" {CONTROLS}"
FLAGS = {
    "eval": f"{MODEL} {EVALUATION} limit system batch-size max-length method json",
    "generate": f"{DECODING} json trace infill",
    "batch": f"{DECODING} batch-size template keep limit retry-failed format host hosts distributed encoding n ordered "
    "settings",
    "serve": f"{MODEL} host port api-key batch-size",
    "chat": f"{MODEL} method system temperature",
    "convert": "to dtype weights adapter mesh revision",
    "train": "out model dtype weights mesh steps batch-size accumulate learning-rate rank gated block-size all-masked "
    "copies mask-token max-length answer-tokens validation remat save-every seed anchored encoding drafter "
    "draft-vocab draft-layers draft-window anchors revision adapter block-sizes hedged",
    "bench": f"{MODEL} prompts method head max-new-tokens temperature top-k top-p raw shape width context json "
    "report size "
    "encoding",
    "info": "model context batch-size dtype weights cache-dtype mesh kernels json device device-memory revision",
}


def test_public_names():
    assert set(pdecode.__all__) == {*ARGUMENTS, *ERRORS.split(), "Drafter", "Model", "Request", "Status"}
    for name, arguments in ARGUMENTS.items():
        parameters = inspect.signature(getattr(pdecode, name)).parameters
        by_position = [name for name, x in parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
        promised = [name for name in arguments.split() if parameters[name].kind is not inspect.Parameter.KEYWORD_ONLY]
        assert by_position[: len(promised)] == promised
    assert all(issubclass(getattr(pdecode, name), pdecode.PdecodeError) for name in ERRORS.split())
    assert [status.name for status in pdecode.Status] == "RUNNING STOP LENGTH NON_FINITE BAD_PROMPT STALE_HEAD".split()


def test_flags():
    for name, command in typer.main.get_command(app).commands.items():
        offered = {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}
        assert {f"--{flag}" for flag in FLAGS[name].split()} <= offered


@pytest.mark.full
def test_a_program_written_against_the_release_finds_what_it_found_then(folder, diffusion_folder, tmp_path):
    """The JSON is what commit 098e1d3 printed; its skeleton is what 7d96470 writes under today's form of titles."""
    program = tiny.ROOT / "tests" / "releases" / "program_1.py"
    command = [sys.executable, program, folder, diffusion_folder]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed) == json.loads(program.with_suffix(".json").read_text())


PROMPT, ROWS = [5, 6, 7], [{"prompt": [5, 6]}, {"prompt": [7]}]
TRAINING = {"steps": 2, "rank": 1, "save_every": 1, "answer_tokens": 4, "validation": 0, "learning_rate": 0.1}
JOB = {"method": pdecode.Autoregressive(), "sampling": pdecode.Sampling(1.0), "max_new_tokens": 4}
VERSIONS = pytest.mark.parametrize("version", [1, 2, 3])


@pytest.fixture(scope="module")
def stored():
    return pdecode.load(SAMPLES / "model-1")


@VERSIONS
def test_a_stored_model_index_and_adapter(stored, version):
    head = pdecode.certified_head(stored, index=SAMPLES / f"index-{version}", measure=False)
    assert pdecode.generate(stored, PROMPT, head=head, seed=0, **JOB).tokens == [7, 12, 3, 3]
    adapted = pdecode.load(SAMPLES / "model-1", adapter=SAMPLES / f"adapter-{version}")
    for lm in (adapted, pdecode.load(SAMPLES / f"model-{max(version, 2)}")):
        assert (
            pdecode.generate(lm, PROMPT, method=pdecode.SetBlock(4, verify=False), max_new_tokens=4).tokens == [18] * 4
        )


def test_a_stored_quantised_model_has_the_identity_of_its_full_weights(stored):
    assert pdecode.load(SAMPLES / "model-int8-3").identity == stored.identity


@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_a_stored_model_with_a_scale_for_each_row(weights):
    model = pdecode.load(SAMPLES / "model-int8-1", weights=weights).model
    scores = pdecode.score(model, np.array([[5, 9, 4, 7]]), np.array([4]))
    assert scores[0].tolist() == pytest.approx([0, -4.3527, -6.0867, -1.1722], abs=1e-3)


@pytest.mark.parametrize("kind, expected", [("eagle3", [-0.064, -0.266, 0.406]), ("dflash", [0.527, -0.905, 0.255])])
def test_a_stored_drafter(kind, expected):
    model = pdecode.load(SAMPLES / "model-1", draft=SAMPLES / f"drafter-{kind}-2").model
    batch = draft_objective.Batch(np.array([[*PROMPT, 8, 9]]), np.array([5]), np.array([[2]]), np.ones((1, 1, 2)))
    assert jax.jit(draft_objective.guesses)(model, batch)[1][0, 0, 1, :3].tolist() == pytest.approx(expected, abs=1e-2)


@VERSIONS
def test_a_stored_training_run_resumes(stored, tmp_path, version):
    shutil.copytree(SAMPLES / f"training-{version}", tmp_path / "out.resume")
    seen = []
    pdecode.train(stored, ROWS, tmp_path / "out", report=seen.append, **TRAINING)
    assert [(entry["step"], entry["training"]["masked"]) for entry in seen] == [(2, pytest.approx(2.814, abs=1e-3))]


@pytest.mark.full
@pytest.mark.parametrize("kind, loss", [("eagle3", 3.227), ("dflash", 3.185)])
def test_a_drafters_training_run_of_version_2_resumes_with_its_design(stored, tmp_path, kind, loss):
    """The losses are those of the release's unbroken runs."""
    shutil.copytree(SAMPLES / f"training-{kind}-2", tmp_path / "out.resume")
    settings = {name: value for name, value in TRAINING.items() if name != "rank"}
    history = pdecode.train(stored, ROWS, tmp_path / "out", drafter=kind, block_size=2, **settings).history
    assert history[-1]["training"]["loss"] == pytest.approx(loss, abs=1e-2)
    assert pdecode.load(SAMPLES / "model-1", draft=tmp_path / "out").model.draft.part_norms


@pytest.mark.parametrize("output", ["out.jsonl", "parts"])
@VERSIONS
def test_a_stored_batch_job_resumes(stored, tmp_path, output, version):
    job = shutil.copytree(SAMPLES / f"batch-{version}", tmp_path / "job")
    summary = pdecode.run_batch(stored, job / "in.jsonl", job / output, batch_size=1, **JOB)
    assert (summary.rows, summary.resumed, summary.failed, summary.written) == (3, 2, 1, 1)
    assert sorted((r["row"], r["tokens"]) for r in pdecode.read_records(job / output)) == [
        (0, [23, 18, 17, 16]),
        (1, []),
        (2, [23, 0, 23, 20]),
    ]
    (job / "in.jsonl").write_text((job / "in.jsonl").read_text().replace("null", "[6]"))
    summary = pdecode.run_batch(stored, job / "in.jsonl", job / output, batch_size=1, retry_failed=True, **JOB)
    assert (summary.rows, summary.resumed, summary.failed, summary.written) == (3, 2, 0, 1)


def test_work_of_version_1_goes_on_reading_its_tables_as_it_did(tmp_path):
    """Spaces, line breaks, a bad byte, settings, a spelt token and the end token would all be taken otherwise now."""
    tiny.make_tokenizer(thinking=True).save_pretrained(tiny.write(tmp_path / "llama", "llama", eos_token_id=0))
    lm, job = pdecode.load(tmp_path / "llama"), shutil.copytree(SAMPLES / "table-1", tmp_path / "job")
    manifest = job / "parts" / "manifest.json"
    stored = json.loads(manifest.read_text())
    stored["settings"]["keep"] = "top_k"  # as that version stored a name that was given alone
    manifest.write_text(json.dumps(stored))
    for limit in (2, None):  # the first run rewrites the manifest
        pdecode.run_batch(lm, job / "in.csv", job / "parts", keep=["top_k"], limit=limit, batch_size=1, **JOB)
    found = sorted((r["row"], r["tokens"]) for r in pdecode.read_records(job / "parts"))
    assert found == [(0, [32, 67, 199, 264]), (1, []), (2, [241, 210, 251, 153])]
    assert len({path.suffixes[0] for path in (job / "parts").glob("part-*")}) == 1

    shutil.copytree(SAMPLES / "training-table-1", tmp_path / "out.resume")
    history = pdecode.train(lm, job / "train.csv", tmp_path / "out", **TRAINING).history
    assert history[-1]["training"]["masked"] == pytest.approx(6.648, abs=1e-2)


def test_a_job_of_version_2_keeps_its_setting_columns_and_closes_in_time(lm, tmp_path):
    job, constraint = shutil.copytree(SAMPLES / "table-2", tmp_path / "job"), pdecode.Regex("[a-z]+!{4}")
    options = {"method": pdecode.Autoregressive(), "constraint": constraint, "max_new_tokens": 8}
    for own in ({"limit": 2}, {"limit": 3, "settings": ["temperature"], "close_in_time": True}, {}):
        pdecode.run_batch(lm, job / "in.csv", job / "out.jsonl", template="On {city}", batch_size=1, **options, **own)
    records = list(pdecode.read_records(job / "out.jsonl"))
    for record, city, heat in zip(records, ["Oslo", "Rome", "Lima", "Bern"], [1.5, 0.5, 2, 1], strict=True):
        own = {"seed": record["seed"], "sampling": pdecode.Sampling(heat), "close_in_time": True}
        assert record["tokens"] == pdecode.generate(lm, f"On {city}", **options, **own).tokens
        assert record["valid"] and record.keys() == records[0].keys()


@pytest.mark.parametrize("name", ["ordered", "parts.parquet/"])
def test_incomplete_rows_within_the_parts_of_version_2_are_retried(lm, tmp_path, name):
    output = f"{shutil.copytree(SAMPLES / 'table-2', tmp_path / 'job')}/{name}"
    rows, whole = (
        [{"prompt": "a", "regex": f"[ab]{{{n}}}"} for n in (9, 2, 3, 9, 2, 9)],
        list(pdecode.read_records(output)),
    )
    options = {"method": pdecode.Autoregressive(), "batch_size": 1, "ordered": name == "ordered"}
    assert pdecode.run_batch(lm, rows, output, max_new_tokens=6, **options).incomplete == 3
    summary = pdecode.run_batch(lm, rows, output, max_new_tokens=12, retry_failed=True, **options)
    records = list(pdecode.read_records(output))
    records = records if name == "ordered" else sorted(records, key=lambda record: record["row"])
    assert (summary.written, summary.incomplete) == (3, 0) and all(x in records for x in whole if x["valid"])
    assert [len(record["text"]) for record in records] == [9, 2, 3, 9, 2, 9]
