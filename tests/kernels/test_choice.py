"""Which back end is the first choice, and which are refused."""

import json
import sys

import jax
import pytest

import pdecode
from pdecode.cli import main
from pdecode.devices import Device, device
from pdecode.ops import Backend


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
