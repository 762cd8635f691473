"""On a CPU, with default settings, a token's log-probability is the same bits however it was decoded."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import same_bits
import tiny
from marks import long, slow

import pdecode
from pdecode import native
from pdecode.cli import main
from pdecode.decoding import invariance, tuning
from pdecode.devices import Device

pytestmark = [
    pytest.mark.skipif(not native.available(), reason="only the CPU's kernels are invariant"),
    pytest.mark.filterwarnings("ignore:The context of", "ignore:.* is multimodal"),
]
TOKENS = np.random.default_rng(0).integers(4, 300, 70, np.int32)


def prompts_for(lm, seed, lengths):
    rng = np.random.default_rng(seed)
    return [rng.integers(4, lm.model.config.vocab_size, length).tolist() for length in lengths]


@pytest.mark.parametrize(
    "family, dtype, seed",
    [("llama", "float32", 0), pytest.param("granitemoe", "bfloat16", 1, marks=pytest.mark.full)]
    + [pytest.param(*case, marks=pytest.mark.long) for case in [("gemma3", "float32", 2), ("gpt_oss", "bfloat16", 3)]],
)
def test_every_way_of_decoding_and_scoring(family, dtype, seed, tmp_path):
    """Heads of 64 take both forms of the CPU's attention."""
    lm = pdecode.load(tiny.write(tmp_path, family, seed=seed, head_dim=64), dtype)
    methods = {0: same_bits.METHODS[2:3], 1: same_bits.METHODS[1::2]}.get(seed, same_bits.METHODS)
    found, *happened = same_bits.differing(lm, prompts_for(lm, seed, [150, 31, 67]), 70, methods, pdecode.Sampling(0.7))
    assert all(happened) and not any(found.values()), found


@pytest.mark.full
@pytest.mark.parametrize("method", ["learned drafts", "verified blocks"])
def test_the_methods_that_need_more_weights(method, folder, request):
    if method == "learned drafts":
        lm, method = pdecode.load(folder, draft=folder), pdecode.Speculative(6)
    else:
        lm, method = request.getfixturevalue("block_lm"), pdecode.SetBlock()
    options = {"max_new_tokens": 40, "stop_tokens": [], "logprobs": True}
    plain, drafted = (pdecode.generate(lm, "a b c", method=x, **options) for x in (pdecode.Autoregressive(), method))
    assert drafted.logprobs == plain.logprobs and drafted.stats.forward_passes < 40


def optimised(code, *arguments):
    """What the code prints in a process with XLA's own settings. The tests' switch off much that could change bits."""
    environment = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"} | {
        "PYTHONPATH": str(tiny.ROOT / "tests")
    }
    command = [sys.executable, "-c", f"import json, sys, numpy, pdecode, same_bits; {code}", *map(str, arguments)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.full
def test_score_at_a_temperature_when_xla_optimises(folder):
    code = (
        "lm, prompts = pdecode.load(sys.argv[1]), ([[5, 6, 7], [8, 9, 0]], [3, 2]); "
        "options = {'method': pdecode.Jacobi(3), 'logprobs': 'tempered', 'max_new_tokens': 40, 'stop_tokens': []}; "
        "out = pdecode.decode(lm, *prompts, sampling=pdecode.Sampling(0.7), **options); "
        "print([out.logprobs.tolist(), pdecode.score(lm, *prompts, temperature=0.7, outputs=out).tolist()])"
    )
    sampled, scored = optimised(code, folder)
    assert sampled == scored and np.all(sampled)


FAMILIES = [name for name in tiny.CONFIGS if name not in ("dream", "llada", "diffusion_gemma", "gemma4_assistant")]
IN_CI = ["gemma4_moe", "gpt2", "granitemoe", "qwen3_5_moe"]


@pytest.mark.parametrize(
    "families", [*slow(IN_CI), *long([x for x in FAMILIES if x not in IN_CI])], ids=["some", "the rest"]
)
def test_each_familys_logits(families, tmp_path):
    folders = [tiny.write(tmp_path / family, family, tokenizer=False) for family in families]
    code = (
        "from pdecode.decoding.invariance import differing_ways; tokens = numpy.arange(70, dtype='int32') * 37 % 300; "
    )
    code += "print(json.dumps([differing_ways(pdecode.load(x).model, tokens) for x in sys.argv[1:]]))"
    found = dict(zip(families, optimised(code, *folders), strict=True))
    assert not [family for family, ways in found.items() if any(ways.values())], found


@pytest.mark.parametrize(
    "settings",
    [{"cache_dtype": "fp8", "weights": "int4", "dtype": "bfloat16"}, *slow({"mesh": "model=2", "invariant": True})],
    ids=["narrow", "a mesh"],
)
def test_other_settings(folder, settings):
    assert not any(invariance.differing_ways(pdecode.load(folder, **settings).model, TOKENS).values())


def test_the_measure_sees_an_order_that_depends_on_the_pass(lm, monkeypatch):
    logits = type(lm.model).logits
    monkeypatch.setattr(type(lm.model), "logits", lambda self, x: logits(self, x) * (1 + 1e-6 * (x.shape[1] > 1)))
    found = invariance.differing_ways(lm.model, TOKENS[:25])
    assert found == {"in a batch": 0, "in trees": 25, "in chunks": 23, "without a cache": 25}


def test_what_cannot_be_invariant_is_refused(folder, tmp_path):
    with pytest.raises(pdecode.SettingError, match="needs a kernel for this model's attention"):
        pdecode.load(folder, kernels="xla", invariant=True)
    with pytest.raises(pdecode.SettingError, match="needs a kernel for this model's attention"):
        pdecode.load(folder, kernels="gpu-interpret", invariant=True)
    with pytest.raises(pdecode.SettingError, match="needs a causal model"):
        pdecode.load(tiny.write(tmp_path, "llada", tokenizer=False), invariant=True)
    assert pdecode.load(folder, invariant=True).model.invariant


@pytest.mark.parametrize("slowdown, invariant", [(1.04, True), (1.06, False), (None, False)])
def test_an_accelerator_is_invariant_by_default_where_that_costs_under_5_percent(lm, slowdown, invariant, monkeypatch):
    def seconds(model):
        return {"1": 1.0, "512": 9.0} if not model.invariant else slowdown and {"1": 0.5, "512": 9.0 * slowdown}

    monkeypatch.setattr(tuning, "seconds_by_width", seconds)
    model = lm.model.replace(target=dataclasses.replace(Device.named("v5e"), present=True), kernels="tpu")
    assert [invariance.with_invariance(model, x).invariant for x in (None, True, False)] == [invariant, True, False]


@pytest.mark.parametrize(
    "flags, holds", [("", "across batches, trees"), ("--device v5e", "with invariant=True"), ("--device t4", "no")]
)
def test_info_says_what_holds(flags, holds, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pdecode", "info", "--json", *flags.split()])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert json.loads(capsys.readouterr().out)["invariance"]["holds"].startswith(holds)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_models(name, dtype):
    code = "lm = pdecode.load(*sys.argv[1:3]); prompts = [*map(lm.tokenizer.encode, sys.argv[3:])]; "
    code += "print(json.dumps(same_bits.differing(lm, prompts, 100, sampling=pdecode.Sampling(0.8))))"
    questions = "Why is ice slippery?", "Write a story about a kite. " * 20, "List ten rivers, with a fact for each."
    found, *happened = optimised(code, name, dtype, *questions)
    assert all(happened) and not any(found.values()), found
