"""The description follows the weights, and everything else follows the description."""

import dataclasses
import types

import jax
import numpy as np
import pytest
import tiny
from kernel_checks import absent

import pdecode
from pdecode.bench.models import shape_config
from pdecode.decoding.methods.choice import choose_method
from pdecode.devices import Device, device, probe
from pdecode.engine import programs
from pdecode.engine.sizes import Sizer
from pdecode.loading import heads
from pdecode.models import Placement, abstract_model
from pdecode.ops import Backend
from pdecode.text.query import make_query


@pytest.mark.parametrize(
    "platform, kind, name",
    [
        ("tpu", "TPU v5 lite", "v5e"),
        ("tpu", "TPU v5", "v5p"),
        ("tpu", "TPU v6 lite", "v6e"),
        ("gpu", "Tesla T4", "t4"),
        ("gpu", "NVIDIA L40S", "l40s"),
        ("gpu", "NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("gpu", "NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("gpu", "NVIDIA H100 80GB HBM3", "h100"),
    ],
)
def test_weights_on_an_absent_device_describe_it(platform, kind, name):
    model, traced = (
        abstract_model(shape_config("smollm2-135m"), Placement("bfloat16", "bfloat16", mesh=absent(platform, kind))),
        [],
    )
    jax.eval_shape(lambda model: traced.append((model.device, choose_method(model, 1))), model)
    assert traced[0][0] == model.device == Device.named(name)
    assert traced[0][0].wide and traced[0][0].chunk_size(1) == 512 and traced[0][1].width >= 16


def test_the_default_back_end_is_not_asked(lm, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert (lm.model.device.platform, lm.model.device.wide) == ("cpu", False)
    assert not {"tpu", "mosaic", "triton", "cudnn"} & set(lm.model.backend.candidates)


@pytest.mark.parametrize("capability, dtype", [("9.0", "bfloat16"), ("7.5", "float32"), ("gfx90a", "float32")])
def test_a_card_that_is_here_decides_the_kernels_the_type_and_the_memory(monkeypatch, capability, dtype):
    card = types.SimpleNamespace(platform="gpu", device_kind="New", compute_capability=capability)
    card.memory_stats = lambda: {"bytes_limit": 123}
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [card])
    monkeypatch.setattr(device, "_describe", device._describe.__wrapped__)
    assert (Device.default().dtype, Device.default().memory) == (dtype, 123)
    assert pdecode.kernels()["attention"] == ("pallas-gpu" if dtype == "bfloat16" else "xla")
    assert Backend("auto", Device.named("t4")).candidates == []


def test_nothing_is_timed_while_a_caller_traces(lm, monkeypatch, tmp_path):
    timed = []
    monkeypatch.setenv("PDECODE_CACHE", str(tmp_path))
    monkeypatch.setattr(probe.tuning, "_known", {})
    monkeypatch.setattr(probe, "_time_products", lambda *_: timed.append("ridge") or {"one": 1.0, "many": 4.0})
    monkeypatch.setattr(heads, "speed_ratio", lambda *_: timed.append("head") or 2.0)

    def run(model):
        return pdecode.decode(model, [[5]], [1], head=pdecode.certified_head(model), max_new_tokens=2)

    jax.eval_shape(run, lm.model)
    jax.eval_shape(lambda: run(lm.model))  # the weights are real, and the caller is tracing all the same
    assert not timed
    pdecode.certified_head(lm)
    measured = choose_method(lm.model, 1)
    probe.tuning._known.clear()
    assert jax.eval_shape(lambda model: choose_method(model, 1), lm.model) == measured and timed == ["head", "ridge"]


def test_a_job_that_cannot_fit_is_refused_with_figures_before_it_compiles(lm, monkeypatch):
    monkeypatch.setattr(programs, "vacant", None)
    small = tiny.on_device(lm, memory=lm.weight_bytes + 500_000)
    figures = r"weights 0\.41 MB, cache 0\.52 MB, tables .* which has 0\.91 MB\. Not even one row fits"
    with pytest.raises(pdecode.SettingError, match=figures):
        pdecode.generate(small, [5], method=pdecode.Autoregressive(), max_new_tokens=1000)

    model = abstract_model(shape_config("qwen3-8b"), Placement("bfloat16", "int8", mesh=absent("tpu", "TPU v5 lite")))
    with pytest.raises(pdecode.SettingError, match=r"16 rows .* cache 9\.66 GB.* largest batch that fits is 1[23]\."):
        jax.eval_shape(
            lambda model: pdecode.decode(model, np.ones((16, 4000), int), [1] * 16, max_new_tokens=96), model
        )


@pytest.mark.parametrize("method", [pdecode.Jacobi(511), pdecode.Recycling(512), pdecode.Lookahead(64, 5, 64)])
def test_a_pass_whose_logits_cannot_fit_is_refused(method):
    """Those of 16 rows of 512 tokens take 5 GB a copy, and 7 GB are free."""
    model = abstract_model(shape_config("qwen3-8b"), Placement("bfloat16", "int8", mesh=absent("tpu", "TPU v5 lite")))
    with pytest.raises(pdecode.SettingError, match="largest batch that fits is 7"):
        jax.eval_shape(lambda x: pdecode.decode(x, [[5]] * 16, [1] * 16, method=method, max_new_tokens=8), model)


def test_an_accelerators_batch_takes_as_many_pages_as_fit(lm):
    options = pdecode.Options(method=pdecode.Autoregressive(), max_new_tokens=8)
    queries = [make_query(lm, [n] * 900, options) for n in range(80)]
    card = dataclasses.replace(Device.named("h100"), memory=4 * 10**7)
    sizes = Sizer(lm.replace(model=lm.model.replace(target=card)), options).for_call(queries, 80)
    assert 0.7 * card.memory < sizes.pages[0] * 2 * 2 * 2 * card.page_size * 16 * 4 < card.memory - lm.weight_bytes
