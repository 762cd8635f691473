"""What a training loop uses: `encode`, `score`, LoRAs, and new weights."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny
from compiles import lowered

import pdecode
from pdecode import CheckpointError, Sampling, SettingError, generate
from pdecode.engine import automatic
from pdecode.loading.families import read_config
from pdecode.models import Placement, abstract_model

PROMPT = tiny.words(0, 40)
PLAIN = {"method": pdecode.Autoregressive(), "max_new_tokens": 40, "stop_tokens": []}


def on_the_device(family, seed=1):
    return {name: jnp.asarray(array) for name, array in tiny.weights(family, seed).items()}


@pytest.fixture(scope="module")
def other(made):
    return pdecode.load(made("llama-1", lambda path: tiny.write(path, "llama", seed=1)))


def test_encode(lm):
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "hi"}]
    expected = lm.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    tokens, lengths = pdecode.encode(lm, ["hi", chat], system="S", width=20)
    assert tokens.tolist() == [[*expected, *[0] * (20 - len(expected))]] * 2 and lengths.tolist() == [len(expected)] * 2
    tokens, lengths = pdecode.encode(lm, ["abc", [7]], raw=True)
    assert tokens.tolist() == [lm.tokenizer.encode("abc"), [7, 0, 0, 0]] and lengths.tolist() == [4, 1]
    for prompts, options, cause in (
        ("hi", {}, "a list"),
        (["a", ""], {}, "Row 1"),
        (["a", "b" * 20], {"width": 12}, "Row 1.*width of 12"),
        (["a"], {"seed": 1}, "seed"),
    ):
        with pytest.raises(pdecode.PdecodeError, match=cause):
            pdecode.encode(lm, prompts, **options)


def test_score_agrees_with_sampling(lm):
    prompts, heat = [PROMPT[:5], PROMPT[:2]], np.array([0.7, 1.6])
    tokens, lengths = pdecode.encode(lm, prompts)
    options = {"n": 2, "max_new_tokens": 9, "limits": np.array([9, 1, 4, 9]), "method": PLAIN["method"]}
    out = pdecode.decode(lm.model, tokens, lengths, 3, sampling=Sampling(heat), logprobs="warped", **options)
    scored = pdecode.score(lm.model, tokens, lengths, temperature=heat, outputs=out)
    np.testing.assert_allclose(scored, out.logprobs, atol=1e-3)
    texts = [prompts[row // 2] + out.tokens[row, : out.lengths[row]].tolist() for row in range(4)]
    whole = pdecode.score(lm.model, *pdecode.encode(lm, texts), temperature=np.repeat(heat, 2))
    for row, text in enumerate(texts):
        expected = np.log(oracle.softmax(oracle.logits(text) / heat[row // 2]))[range(len(text) - 1), text[1:]]
        np.testing.assert_allclose(whole[row, : len(text)], [0, *expected], atol=1e-3)
        np.testing.assert_allclose(scored[row, : out.lengths[row]], expected[-out.lengths[row] :], atol=1e-3)
    with pytest.raises(SettingError, match="temperature"):
        pdecode.score(lm.model, tokens, lengths, temperature=0)
    for huge in ([[1, 2**32 + 1]], np.array([[1, 2**32 + 1]])):
        with pytest.raises(pdecode.PromptError, match="32 bits"):
            pdecode.score(lm.model, huge, [2])
        with pytest.raises(pdecode.PdecodeError):
            pdecode.decode(lm.model, [[1]], [1], stop_tokens=huge[0])


def test_a_lora_changes_nothing_at_first_and_its_gradient_is_numpys(lm):
    model, (tokens, lengths) = pdecode.add_lora(lm.model, rank=2, key=jax.random.key(0)), pdecode.encode(lm, [PROMPT])
    lora, name = model.arrays("lora"), "layers.1.value.lora.up"
    assert len(lora) == 2 * 7 * 2 and len(pdecode.add_lora(lm, targets=["query"]).arrays("lora")) == 2 * 2

    def total(lora):
        return pdecode.score(model.with_arrays(lora), tokens, lengths, temperature=0.8).sum()

    def reference(up):
        weights = {name: np.float64(x) for name, x in tiny.weights("llama").items()}
        weights["model.layers.1.self_attn.v_proj.weight"] += up @ np.float64(lora["layers.1.value.lora.down"])
        return np.log(oracle.softmax(oracle.Weights(weights).logits(PROMPT) / 0.8))[range(39), PROMPT[1:]].sum()

    value, gradient = jax.value_and_grad(total)(lora)
    step = 1e-5 * np.random.default_rng(0).normal(size=lora[name].shape)
    assert value == pytest.approx(reference(0 * step), rel=1e-4)
    assert (gradient[name] * step).sum() == pytest.approx((reference(step) - reference(-step)) / 2, rel=1e-2)
    for arguments, cause in (((model,), "already"), ((lm, 0), "rank"), ((lm, 2, "a"), "key")):
        with pytest.raises(SettingError, match=cause):
            pdecode.add_lora(*arguments)


def test_a_trained_lora_decodes_and_is_stored(lm, tmp_path):
    model = pdecode.add_lora(lm.model, 2)
    tuned = lm.with_weights(model).with_weights({name: x + 0.05 for name, x in model.arrays("lora").items()})
    pdecode.save(tuned, tmp_path / "model")
    pdecode.save(tuned, tmp_path / "merged", to="hf")
    tokens = [generate(each, PROMPT, **PLAIN).tokens for each in (tuned, *map(pdecode.load, tmp_path.iterdir()))]
    assert tokens[0] == tokens[1] == tokens[2] != oracle.greedy(PROMPT, 40)


@pytest.mark.full
def test_the_gradients_memory():
    """SmolLM2-135M's shape, compiled and not run."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "tie_word_embeddings": True}
    model = abstract_model(read_config(tiny.CONFIGS["llama"] | sizes, {}), Placement())
    gradient = jax.jit(jax.grad(lambda *arguments: pdecode.score(*arguments).sum()))
    compiled = gradient.lower(model, np.zeros((8, 1024), np.int32), np.full(8, 1024)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 5e9


def test_float32_weights_stay_wide(tmp_path):
    narrow = {name: x.astype(jnp.bfloat16) for name, x in tiny.weights("llama").items()}
    tiny.write(tmp_path / "hf", "llama", narrow)
    pdecode.save(pdecode.load(tmp_path / "hf"), tmp_path / "own")
    for name in ("hf", "own"):
        assert {x.dtype.name for x in pdecode.load(tmp_path / name, weights="float32").model.arrays().values()} == {
            "float32"
        }
    name, small = "model.embed_tokens.weight", np.float32(narrow["model.embed_tokens.weight"]) + 1e-5
    assert (pdecode.load(tmp_path / "hf").with_weights({name: small}).model.embedding.weight == small).all()


def test_new_weights_are_neither_copied_nor_compiled_for(lm, other):
    cache, arrays = pdecode.PromptCache(), on_the_device("llama")
    for _ in range(2):
        before = generate(lm, PROMPT, cache=cache, **PLAIN)
    with lowered() as programs:
        with jax.transfer_guard("disallow_explicit"):
            new = lm.with_weights(arrays)
        after = generate(new, PROMPT, cache=cache, **PLAIN)
    assert programs == [] and new.model.layers[1].mlp.down.weight is arrays["model.layers.1.mlp.down_proj.weight"]
    assert (before.stats.cached_tokens, after.stats.cached_tokens) == (39, 0)
    assert after.tokens == generate(other, PROMPT, **PLAIN).tokens != before.tokens
    assert generate(lm, PROMPT, cache=cache, **PLAIN).tokens == before.tokens


@pytest.mark.filterwarnings("ignore:The context")
@pytest.mark.parametrize("family", ["gpt2", "phi3", "qwen3_moe", "gpt_oss", "qwen3_5", "gemma3"])
def test_fused_transposed_and_stacked_tensors(family, tmp_path):
    old, new = (pdecode.load(tiny.write(tmp_path / str(seed), family, seed=seed, tokenizer=False)) for seed in (0, 1))
    jax.tree.map(np.testing.assert_array_equal, old.with_weights(on_the_device(family)).model, new.model)


@pytest.mark.parametrize(
    ("mesh", "devices", "kind"),
    [
        ("data=2,model=2", slice(1), "Auto"),
        ("data=2,model=2", slice(4), "Explicit"),
        ("data=2,model=2", slice(7, 3, -1), "Auto"),
        (None, slice(2), "Auto"),
    ],
)
def test_weights_take_the_models_sharding_without_the_host(folder, other, mesh, devices, kind):
    trainers = jax.sharding.Mesh(jax.devices()[devices], "fsdp", axis_types=getattr(jax.sharding.AxisType, kind))
    arrays = jax.device_put(on_the_device("llama"), jax.NamedSharding(trainers, jax.P("fsdp")))
    sharded = pdecode.load(folder, mesh=mesh)
    with jax.transfer_guard_host_to_device("disallow_explicit"), jax.transfer_guard_device_to_host("disallow_explicit"):
        new = sharded.with_weights(arrays).model
    assert jax.tree.map(lambda x: x.sharding, new) == jax.tree.map(lambda x: x.sharding, sharded.model)
    jax.tree.map(np.testing.assert_array_equal, new.arrays(), other.model.arrays())


def test_weights_that_are_pinned_to_the_device_compile_nothing(lm):
    arrays = jax.device_put(on_the_device("llama"), jax.devices()[0])
    generate(lm, PROMPT, **PLAIN)
    with lowered() as programs:
        generate(lm.with_weights(arrays), PROMPT, **PLAIN)
    assert programs == []


def test_weights_that_do_not_fit(lm, folder, tmp_path):
    tied, arrays = pdecode.load(tiny.write(tmp_path, "llama", tie_word_embeddings=True)), on_the_device("llama")
    for model, given, cause in (
        (lm, {"model.layers.9.mlp.up_proj.weight": np.zeros(1)}, "layers.9"),
        (lm, {"model.norm.weight": np.zeros(3)}, "shape"),
        (lm, {"final_norm.weight": np.zeros(3)}, "shape"),
        (lm, {"model.norm.weight": [0.0] * 64}, "array of floats"),
        (lm, [1], "mapping"),
        (tied, arrays, "tied"),
        (pdecode.load(folder, weights="int8"), arrays, "quantised"),
    ):
        with pytest.raises((CheckpointError, SettingError), match=cause):
            model.with_weights(given)
    tied.with_weights(arrays | {"lm_head.weight": arrays["model.embed_tokens.weight"] + 0})


@pytest.mark.full
def test_an_engine_drops_its_prefixes(lm, other):
    with pdecode.Engine(lm, 4, method=PLAIN["method"]) as engine:
        engine.warm_up(128)
        arrays, options = on_the_device("llama"), {"max_new_tokens": 40, "stop_tokens": []}
        assert [engine.submit(PROMPT, **options).result().stats.cached_tokens for _ in range(2)] == [0, 39]
        with lowered() as programs:
            engine.update_weights(arrays)
            result = engine.submit(PROMPT, **options).result()
        assert (result.tokens, result.stats.cached_tokens, programs) == (generate(other, PROMPT, **PLAIN).tokens, 0, [])

        request = engine.submit(PROMPT[:3], max_new_tokens=900, stop_tokens=[])
        next(request.stream())
        engine.update_weights(lm.model)
        result = request.result()
    count = int(result.notes[0].split()[6])
    assert result.tokens[count:][:5] == oracle.greedy(PROMPT[:3] + result.tokens[:count], 5)


@pytest.mark.full
def test_the_automatic_head_is_passed_over_while_it_is_stale(folder, other, monkeypatch, tmp_path):
    monkeypatch.setattr(automatic, "_SMALLEST_HEAD", 0)
    monkeypatch.setenv("PDECODE_CACHE", str(tmp_path))
    lm, arrays, options = pdecode.load(folder), on_the_device("llama"), {"max_new_tokens": 40, "stop_tokens": []}
    if generate(lm, PROMPT, **options).stats.head_fallback_rate is None:
        pytest.skip("the automatic head needs the CPU's kernels")
    with lowered() as programs:
        new = generate(lm.with_weights(arrays), PROMPT, **options)
        same = generate(lm.with_weights({"model.norm.weight": arrays["model.norm.weight"]}), PROMPT, **options)
    assert (new.tokens, programs) == (generate(other, PROMPT, **PLAIN).tokens, [])
    assert new.stats.head_fallback_rate is None and same.stats.head_fallback_rate is not None


@pytest.mark.parametrize("at_once", [1024, 16])
def test_entropies(lm, monkeypatch, at_once):
    monkeypatch.setattr("pdecode.decoding.scoring._SCORED_AT_ONCE", at_once)
    width = 30 + at_once % 7  # so that each case is traced
    logprobs, entropies = pdecode.score(lm, [PROMPT[:width]], [25], temperature=0.6, entropies=True)
    chances = oracle.softmax(oracle.logits(PROMPT[:24]) / 0.6)
    np.testing.assert_allclose(entropies[0], [0, *-(chances * np.log(chances)).sum(1), *[0] * (width - 25)], atol=1e-3)
    np.testing.assert_allclose(logprobs[0, 1:25], np.log(chances[range(24), PROMPT[1:25]]), atol=1e-3)
