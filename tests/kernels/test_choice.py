"""Which back end runs, and what happens when an accelerator's kernel turns out not to work."""

import dataclasses
import functools
import json
import sys
import warnings

import jax
import numpy as np
import oracle
import pytest

import pdecode
from pallas_kernels.attention import tpu as tpu_attention
from pallas_kernels.head import tpu as tpu_head
from pdecode.cli import main
from pdecode.devices import Device, device
from pdecode.ops import Backend, self_test

PROMPT = list(range(10, 50))


@pytest.fixture
def pretend(monkeypatch):
    def to_be(version):
        monkeypatch.setattr(jax, "__version_info__", version)
        monkeypatch.setattr(device, "has_triton", lambda: version < (0, 12, 2))

    return to_be


@pytest.mark.parametrize(
    "version, flags, backend, why",
    [
        ((0, 12, 2), "--device h100", "mosaic", "first choice for h100"),
        ((0, 11, 2), "--device b200", "mosaic", "first choice for b200"),
        ((0, 10, 2), "--device h100", "triton", "mosaic needs JAX 0.11.2"),
        ((0, 12, 1), "--device h100 --dtype float32", "triton", "mosaic needs bfloat16"),
        ((0, 12, 2), "--device h100 --dtype float32", "xla", "triton needs Pallas's Triton back end"),
        ((0, 12, 1), "--device h100 --model TINY --context 64", "triton", "mosaic needs a head size of 64"),
        ((0, 12, 1), "--device a100", "triton", "mosaic needs an NVIDIA card of the Hopper generation"),
        ((0, 12, 2), "--device a100", "xla", "cuDNN takes the chunks"),
        ((0, 12, 1), "--device t4", "xla", "triton needs an NVIDIA card of the Ampere generation"),
        ((0, 12, 1), "--device a100 --kernels gpu", "triton", "Hopper"),
        ((0, 12, 1), "--device h100 --kernels triton", "triton", "asked for"),
        ((0, 12, 2), "--device v5e", "tpu", "first choice for v5e"),
    ],
)
def test_info_says_which_runs_and_why(version, flags, backend, why, pretend, folder, monkeypatch, capsys):
    pretend(version)
    monkeypatch.setattr(sys, "argv", ["pdecode", "info", "--json", *flags.replace("TINY", str(folder)).split()])
    with pytest.raises(SystemExit, match="0"):
        main()
    facts = json.loads(capsys.readouterr().out)["kernels"]
    assert facts["backend"] == backend and why in facts["why"]
    assert facts["attention"] == {"xla": "xla", "tpu": "pallas-tpu"}.get(backend, "pallas-gpu")


@pytest.mark.parametrize(
    "name, card, message",
    [
        ("mosaic", "a100", "Hopper"),
        ("triton", "h100", r"Triton back end.*jax<0\.12\.2"),
        ("gpu", "a100", r"Hopper.*or else.*Triton back end.*jax<0\.12\.2"),
        ("cudnn", "t4", "Ampere"),
        ("gpu", "v5e", r"needs a GPU; this is a TPU\.$"),
    ],
)
def test_a_named_back_end_that_is_not_there_is_refused(name, card, message, pretend):
    pretend((0, 12, 2))
    with pytest.raises(pdecode.SettingError, match=message):
        Backend(name, Device.named(card)).check()


@pytest.fixture
def as_if_on(lm, monkeypatch):
    """The tiny model, told that this CPU is an accelerator."""
    monkeypatch.setattr(self_test, "_faults", {})

    def on(card, kernels="auto"):
        target = dataclasses.replace(Device.named(card), present=True)
        return lm.model.replace(target=target, kernels=kernels)

    jax.clear_caches()
    return on


def traced(model, count=3):
    def run(model):
        head = pdecode.certified_head(model)
        method = pdecode.Autoregressive()
        return pdecode.decode(model, [PROMPT], [40], method=method, head=head, max_new_tokens=count).tokens

    return jax.jit(run).trace(model)


def interpret(monkeypatch):
    """Makes the TPU's kernels run here, and returns the calls of its attention."""
    attend, calls = tpu_attention.attend, []

    def attention(inputs, window, _, tiles, *rest):
        calls.append(tiles)
        return attend(inputs, window, True, tiles, *rest)

    def interpreted(kernel, *operands, interpret):
        return kernel(*operands, True)

    monkeypatch.setattr(tpu_attention, "attend", attention)
    for name in ("sketch_product", "chosen_rows"):
        monkeypatch.setattr(tpu_head, name, functools.partial(interpreted, getattr(tpu_head, name)))
    return calls


def test_a_kernel_that_cannot_run_gives_way_to_plain_jax_with_one_warning(as_if_on):
    with pytest.warns(RuntimeWarning, match="The tpu kernel for .* failed its check here, so plain JAX runs") as said:
        program = traced(as_if_on("v5e"))
        traced(as_if_on("v5e"), 4)
    assert sorted(str(each.message).split()[4] for each in said) == ["attention", "chosen", "sketch"]
    assert "pallas_call" not in str(program.jaxpr)
    assert program.lower().compile()(as_if_on("v5e")).tolist() == [oracle.greedy(PROMPT, 3)]


def test_a_kernel_that_passes_is_used_and_is_tried_once(as_if_on, monkeypatch):
    calls = interpret(monkeypatch)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert "block_masked_attention" in str(traced(as_if_on("v5e")).jaxpr)
        tried = calls.count(None)  # a self-test brings no plan
        traced(as_if_on("v5e"), 4)
    assert calls.count(None) == tried > 0


@pytest.mark.parametrize("fault", [lambda x: x * 1.01, lambda x: x.at[-1, 0, -1, -1].set(np.nan)], ids=["1%", "NaN"])
def test_a_wrong_result_is_caught(fault):
    values = jax.numpy.ones((2, 3, 4, 5))
    with pytest.warns(RuntimeWarning, match="away from the reference"):
        pairs = [(values, values), (fault(values), values)]
        assert not self_test.SelfTest(repr(fault), lambda _: pairs, 1e-3).passed_by("x")


def test_a_named_kernel_is_not_tried_or_replaced(as_if_on):
    program = traced(as_if_on("v5e", "tpu"))
    with pytest.raises(ValueError, match="interpret"):
        program.lower()
    assert not self_test._faults
