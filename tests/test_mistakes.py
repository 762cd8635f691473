"""Whatever a user gets wrong raises one of pdecode's errors."""

import dataclasses
import functools
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import pdecode
from pdecode import Sampling, SettingError
from pdecode.cli import flags

WRONG = [object(), {"a": object()}, [[1], [2, None]], b"\xff", -7.5, np.zeros((2, 2))]
ONE = {"method": pdecode.Autoregressive(), "max_new_tokens": 1}


def calls(lm):
    """Each function with arguments that work, and the names of those that it has besides."""
    options = [field.name for field in dataclasses.fields(pdecode.Options)]
    rows = {"model": lm.model, "tokens": [[5]], "lengths": [1]}
    batch = "batch_size template keep limit file_format host hosts encoding n ordered adapters"
    yield pdecode.load, {"name": lm.name}, "dtype mesh adapter weights kernels routing".split()
    yield pdecode.save, {"lm": lm, "folder": "saved"}, ["to"]
    yield pdecode.generate, {"lm": lm, "prompt": "a", **ONE}, options
    yield pdecode.generate_batch, {"lm": lm, "prompts": ["a"], **ONE}, ["seeds", "n", "batch_size"]
    yield (
        pdecode.decode,
        rows | ONE,
        "key stop_tokens sampling head limits logprobs memory n min_new_tokens unknown".split(),
    )
    yield (
        (lambda **given: pdecode.Engine(**given).close()),
        {"lm": lm},
        "batch_size cache_tokens max_loras max_lora_rank method head memory".split(),
    )
    with pdecode.Engine(lm, 1, method=ONE["method"]) as engine:
        yield engine.submit, {"prompt": "a", **ONE}, options
        yield engine.warm_up, {}, ["context"]
        yield engine.update_weights, {"weights": lm.model}, []
        yield engine.add_adapter, {"name": "a", "adapter": pdecode.add_lora(lm)}, []
        yield engine.remove_adapter, {"name": "a"}, []
        yield engine.pause, {}, ["drain"]
    yield pdecode.score, rows, ["temperature", "outputs", "entropies", "routing"]
    yield pdecode.Conversation, {"lm": lm, "messages": "a"}, "tools system thinking template_args date unknown".split()
    yield (lambda item: pdecode.Conversation(lm, "a").append(item)), {"item": None}, []
    yield pdecode.reward, {"lm": lm, "texts": ["a"]}, ["batch_size"]
    yield pdecode.encode, {"lm": lm, "prompts": ["a"]}, ["width", "raw", "unknown"]
    yield pdecode.loglikelihood, {"lm": lm, "contexts": ["a"], "continuations": ["b"]}, ["batch_size"]
    yield pdecode.add_lora, {"model": lm.model}, ["rank", "key", "alpha", "targets"]
    yield lm.with_weights, {"weights": lm.model}, []
    yield lm.model.with_arrays, {"arrays": {}}, []
    yield pdecode.step, {"model": lm.model, "state": None}, []
    yield pdecode.certified_head, {"lm": lm}, "bound epsilon budget index".split()
    yield pdecode.run_batch, {"lm": lm, "source": ["a"], "output": "out", **ONE}, batch.split()
    yield (lambda output: list(pdecode.read_records(output))), {"output": "out"}, []
    yield pdecode.train, {"lm": lm, "data": [], "out": "adapter"}, ["report", "encoding"]
    yield pdecode.kernels, {}, ["backend"]
    yield Sampling.from_model, {"lm": lm}, []
    yield lm.replace, {}, ["model", "tokenizer", "unknown"]
    yield pdecode.Grammar, {"grammar": 'start: "a"'}, ["start"]
    yield pdecode.Regex, {"pattern": "a"}, []
    yield pdecode.JsonSchema, {"schema": {}}, ["strict"]
    yield pdecode.Choice, {"choices": ["a"]}, []
    yield pdecode.Regex("a").accepts, {"text": "a"}, []
    for name in "Jacobi Lookahead Recycling SetBlock MaskedDiffusion Sampling Skeleton Training PromptCache".split():
        kind = getattr(pdecode, name)
        yield kind, {}, [field.name for field in dataclasses.fields(kind)] if name != "PromptCache" else ["entries"]


@pytest.mark.full
def test_no_argument_of_a_wrong_kind_raises_a_raw_exception(lm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raw, tried = [], 0
    for function, arguments, others in calls(lm):
        for name in [*arguments, *others]:
            for value in WRONG:
                try:
                    function(**arguments | {name: value})
                except pdecode.PdecodeError:
                    tried += 1
                except Exception as error:
                    raw.append(f"{function.__name__}({name}={value!r:.12}): {error!r:.90}")
    assert not raw, "\n".join(raw)
    assert tried > 600


def test_limits_are_named(lm):
    with pytest.raises(SettingError, match="from 1 to 2147483647"):
        pdecode.generate(lm, "a", max_new_tokens=10**12)
    for keyword in ("const", "enum"):
        with pytest.raises(pdecode.ConstraintError, match="nested more than 64"):
            pdecode.JsonSchema({keyword: functools.reduce(lambda inner, _: [inner], range(200), 1)})


def test_the_pure_functions_take_what_load_returns(lm):
    np.testing.assert_array_equal(*(pdecode.score(model, [tiny.PROBE], [40]) for model in (lm, lm.model)))
    np.testing.assert_array_equal(*(pdecode.decode(model, [[5]], [1], **ONE).tokens for model in (lm, lm.model)))


def test_top_k_as_other_engines_write_it(lm):
    assert Sampling(top_k=-1) == Sampling() and Sampling(top_k=np.array([-1, 3])).top_k.tolist() == [0, 3]
    with pytest.warns(UserWarning, match="transformers would use 50"):
        assert Sampling.from_model(lm.replace(generation={"do_sample": True})) == Sampling(1.0)
    with warnings.catch_warnings(action="error"):
        assert Sampling.from_model(lm.replace(generation={"do_sample": True, "top_k": 5})).top_k == 5


@pytest.mark.parametrize("path", ["2024", "MyIndex", "True", "1e3", "s3://b/Key"])
def test_an_index_is_a_path(path):
    assert flags.parse_head(f"certified:index={path},budget=7") == {"index": path, "budget": 7}


@dataclasses.dataclass(frozen=True)
class Careless(pdecode.Drafter):
    """Node 0 is a mask, holds another token and has a parent; other parents lie outside the tree, or in a circle."""

    text: tuple

    def propose(self, state):
        ahead = jnp.array(self.text)[state.rows.produced[:, None] + jnp.array([3, 0, 0, 1, 1, 0])]
        return pdecode.Tree(ahead, jnp.array([[2, -4, 99, 1, 5, 4]]), jnp.array([[1, 0, 0, 0, 0, 0]]))


@pytest.mark.parametrize("wide", [False, True])
def test_a_drafters_mistakes_cannot_change_the_output(lm, wide):
    plain = pdecode.generate(lm, "a", method=pdecode.Autoregressive(), max_new_tokens=12)
    ours = pdecode.generate(tiny.on_device(lm, wide=wide), "a", method=Careless(tuple(plain.tokens)), max_new_tokens=12)
    assert ours.tokens == plain.tokens and ours.stats.forward_passes < 12


@pytest.mark.full
def test_blocks_of_one_in_a_large_vocabulary(tmp_path):
    lm = pdecode.load(tiny.write(tmp_path, "nemotron", tokenizer=False, vocab_size=2048))
    ours, plain = (
        pdecode.generate(lm, [5, 6], method=m, max_new_tokens=4) for m in (pdecode.SetBlock(1), ONE["method"])
    )
    assert ours.tokens == plain.tokens
