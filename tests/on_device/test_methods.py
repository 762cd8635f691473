"""Every method, with this device's kernels and forms, against plain decoding in plain JAX; then the benchmark."""

import dataclasses
import json
import sys

import jax
import numpy as np
import pytest
import tiny
from loras import with_a_lora

import pdecode
from pdecode.bench.models import shape_config
from pdecode.cli import main
from pdecode.decoding import invariance
from pdecode.devices import Device
from pdecode.loading.placement import choose_placement
from pdecode.models import Placement, abstract_model, bytes_per_device, random_model, with_arrays
from pdecode.models.adapter import Adaptation, adapter_arrays
from pdecode.models.drafts.plans import Design
from pdecode.models.drafts.small_model import SmallModel
from pdecode.ops import Backend
from pdecode.sharding import make_mesh
from pdecode.skeleton import answer
from pdecode.skeleton.outline import Heading

DEVICE = Device.default()
SMALL = DEVICE.platform == "cpu"
LIMIT = 32
TINY = shape_config("tiny")
LARGE = TINY.replace(  # It is built on a CPU too, so that CI notices when a field is renamed.
    vocab_size=32_000, hidden_size=1024, mlp={"intermediate_size": 2048}, attention={"num_heads": 8, "num_kv_heads": 2}
)
CONFIG = TINY if SMALL else LARGE
CONFIG = dataclasses.replace(CONFIG, windows=(None, 50), ropes=CONFIG.ropes * 2)
TOKENS, LENGTHS = np.random.default_rng(0).integers(4, 60, (4, 90)), np.array([90, 1, 33, 64])
# The last row is rewarded for repeating itself, so that even a random model accepts drafts.
SAMPLING = pdecode.Sampling(
    np.array([0, 1, 0.7, 0]),
    np.array([0, 0, 20, 0]),
    np.array([1, 0.9, 1, 1]),
    presence_penalty=np.array([0, 0, 1, -9]),
)


def decoded(model, method, sampling=SAMPLING, **options):
    options |= {"method": method, "sampling": sampling, "max_new_tokens": LIMIT, "stop_tokens": []}
    result = jax.device_get(pdecode.decode(model, TOKENS, LENGTHS, 3, **options))
    assert (result.status == pdecode.Status.LENGTH).all()
    return result


@pytest.fixture(scope="module")
def model():
    """In float32, where near ties are rare."""
    plan = Adaptation(4).attach(random_model(CONFIG, Placement()))
    return with_arrays(plan, {name: jax.numpy.full(x.shape, 0.01) for name, x in adapter_arrays(plan).items()})


@pytest.fixture(scope="module")
def plain(model):
    return decoded(model.replace(kernels="xla"), pdecode.Autoregressive())


@pytest.mark.parametrize(
    "method",
    [
        pdecode.Autoregressive(),
        pdecode.Jacobi(),
        pdecode.Lookahead(),
        pdecode.Lookahead(5, 4, 5),
        pdecode.Recycling(32),
        pdecode.SetBlock(),
    ],
    ids=lambda method: type(method).__name__,
)
def test_lossless_methods(model, plain, method):
    ours = decoded(model, method)
    np.testing.assert_array_equal(ours.tokens, plain.tokens)
    np.testing.assert_allclose(ours.logprobs, plain.logprobs, atol=1e-3)
    assert ours.forward_passes[3] < LIMIT / 2 or not isinstance(method, pdecode.Recycling)


@pytest.mark.parametrize("kind", ["model", "eagle3", "dflash"])
def test_drafts(model, plain, kind):
    """The model is a good draft for itself. The other two are untrained, and only have to change nothing."""
    draft = SmallModel(model)
    if kind != "model":
        config = dataclasses.replace(CONFIG, windows=(None,), ropes=CONFIG.ropes[:1])
        plan = Design(kind, config, (0, 1), CONFIG.vocab_size, 4).plan(CONFIG, Placement())
        draft = jax.tree.map(lambda x: jax.random.normal(jax.random.key(x.size), x.shape) / 20, plan)
    ours = decoded(model.replace(draft=draft), pdecode.Speculative(8))
    np.testing.assert_array_equal(ours.tokens, plain.tokens)
    assert kind != "model" or (ours.forward_passes < LIMIT / 2).all()


def test_an_adapter_for_each_row():
    lm, prompt = pdecode.LanguageModel(random_model(CONFIG, Placement())), TOKENS[0].tolist()
    adapted, options = {str(seed): with_a_lora(lm, seed, 8, 0.05) for seed in range(2)}, {"max_new_tokens": 8}
    with pdecode.Engine(lm, 4, method=pdecode.Autoregressive(), max_loras=2) as engine:
        for name, own in adapted.items():
            engine.add_adapter(name, own)
        found = [x.result().tokens for x in engine.submit_many([prompt] * 3, adapter=[*adapted, None], **options)]
    alone = (pdecode.generate(x, prompt, method=pdecode.Autoregressive(), **options) for x in (*adapted.values(), lm))
    assert found == [result.tokens for result in alone] and found[0] != found[2]


def test_the_certified_head(model, plain):
    head = pdecode.certified_head(model, measure=False)
    np.testing.assert_array_equal(decoded(model, pdecode.Recycling(4), head=head).tokens, plain.tokens)


@pytest.mark.skipif(jax.local_device_count() < 2, reason="there is one device")
def test_a_mesh(plain):
    sharded = random_model(CONFIG, Placement(mesh=make_mesh("model=2")))
    np.testing.assert_array_equal(decoded(sharded, pdecode.Recycling(8)).tokens, plain.tokens)


@pytest.mark.parametrize("causal", [True, False], ids=["unverified blocks", "masked diffusion"])
def test_lossy_methods_do_not_depend_on_the_kernels(model, causal):
    """Each pass reveals a run in order, or a whole block, so that no near tie between two slots decides anything."""
    method = pdecode.SetBlock(verify=False, in_order=True) if causal else pdecode.MaskedDiffusion(4, steps=1)
    model = model.replace(config=model.config.replace(causal=causal))
    np.testing.assert_array_equal(decoded(model, method).tokens, decoded(model.replace(kernels="xla"), method).tokens)


@pytest.mark.parametrize("width, certified", [(8, False)] + [(1, True), (64, True)] * (not SMALL))
def test_int8_in_the_devices_own_arithmetic(width, certified):
    """Near ties are routine in bfloat16, so the tokens are scored again, in one pass, and not compared."""
    model = random_model(CONFIG, Placement(DEVICE.dtype, "int8"))
    method = pdecode.Recycling(width) if width > 1 else pdecode.Autoregressive()
    ours = decoded(model, method)
    if certified:
        same = decoded(model, method, head=pdecode.certified_head(model, measure=False)).tokens == ours.tokens
        assert same.all(1).sum() >= len(same) - 1  # a row may meet a near tie
    text = np.pad(TOKENS, [(0, 0), (0, LIMIT)])
    at = LENGTHS[:, None] + np.arange(LIMIT)
    np.put_along_axis(text, at, ours.tokens, 1)
    scores = np.asarray(pdecode.score(model.replace(kernels="xla"), text, LENGTHS + LIMIT))
    np.testing.assert_allclose(ours.logprobs, np.take_along_axis(scores, at, 1), atol=0.1)


def test_constraints_and_skeletons(tmp_path, monkeypatch):
    lm = pdecode.load(tiny.write(tmp_path, "llama", head_dim=128), dtype="float32")
    xla = lm.replace(model=lm.model.replace(kernels="xla"))
    monkeypatch.setattr(answer, "parse_outline", lambda *_: [Heading("Eggs"), Heading("Milk")])  # it writes no outline
    skeleton = pdecode.Skeleton("always", 2, 10, False, "List: {question}", "Say more of {question} and {point}")
    for options in ({"constraint": pdecode.Regex("(true,|10;){9}")}, {"skeleton": skeleton}):
        options |= {"sampling": pdecode.Sampling(1.0), "seed": 3, "max_new_tokens": 64}
        ours = pdecode.generate(lm, "Shopping?", method=pdecode.Recycling(4), **options)
        assert ours.tokens == pdecode.generate(xla, "Shopping?", method=pdecode.Autoregressive(), **options).tokens
        assert ours.valid or len(ours.points) == 2


def test_an_engine_mixes_trees_and_prompts_of_every_budget(tmp_path):
    lm = pdecode.load(tiny.write(tmp_path, "llama", head_dim=128, max_position_embeddings=4096), dtype="float32")
    prompts = [tiny.words(n, n) for n in (3, 40, 150, 600, 2500)[: 3 if SMALL else None]]
    options = {"sampling": pdecode.Sampling(1.0), "seed": 3, "stop_tokens": []}
    options["max_new_tokens"] = [200, *[9] * len(prompts[1:])]
    with pdecode.Engine(lm, 2, method=pdecode.Recycling(4) if SMALL else None) as engine:
        ours = [request.result().tokens for request in engine.submit_many(prompts, **options)]
    xla = lm.replace(model=lm.model.replace(kernels="xla"))
    assert ours == [x.tokens for x in pdecode.generate_batch(xla, prompts, method=pdecode.Autoregressive(), **options)]


def test_the_benchmark(monkeypatch, capsys):
    def fits(shape, weights):
        plan = abstract_model(shape_config(shape), choose_placement("auto", weights, "auto", None))
        return bytes_per_device(plan) < 0.7 * (DEVICE.memory or 0)

    larger = [] if SMALL else [("qwen3-8b", "auto"), ("qwen3-8b", "int8"), ("smollm2-135m", "auto")]
    shape, weights = next((pair for pair in larger if fits(*pair)), ("tiny", "auto"))
    flags = f"--shape {shape} --weights {weights} --width 1 --width 32 --context {128 if SMALL else 8192} --json"
    monkeypatch.setattr(sys, "argv", ["pdecode", "bench", *flags.split()])
    with pytest.raises(SystemExit, match="0"):
        main()
    _, rows, kernel_rows = json.loads(capsys.readouterr().out).values()
    with capsys.disabled():
        print(f"\npdecode bench {flags}", *rows, *kernel_rows, sep="\n")
    assert {row["width"] for row in rows} == {1, 32} and all(row["milliseconds"] > 0 for row in rows)
    timed = {row["kernels"] for row in kernel_rows if row["operation"] == "attention"}
    assert timed >= {*Backend("auto", DEVICE).candidates, "xla"}


def test_the_same_bits_in_every_pass(record_property):
    """The summary says what holds by default. Where the device can be invariant, it must be."""
    usual = random_model(CONFIG, choose_placement("auto", "auto", "auto", None))
    tokens = TOKENS[0, : 25 if SMALL else None].astype(np.int32)
    try:
        fixed = invariance.with_invariance(usual, True)
    except pdecode.SettingError as error:
        fixed, facts = None, [str(error)]
    else:
        facts = [] if SMALL else [f"an invariant pass takes up to {invariance.cost_of_invariance(usual):.2f}x as long"]
    found = invariance.differing_ways(invariance.with_invariance(usual, None), tokens)
    record_property("invariance", "; ".join([f"by default, of {len(tokens)} tokens these differ: {found}", *facts]))
    assert fixed is None or not any(invariance.differing_ways(fixed, tokens).values())
