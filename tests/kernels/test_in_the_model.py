"""The model really calls each platform's kernels, and only those."""

import functools
import sys

import jax
import numpy as np
import oracle
import pytest
import tiny
from kernel_checks import HAS_MOSAIC, INTERPRETS_MOSAIC, LOWERABLE, PLATFORMS, lowered, mesh_on
from marks import slow

import pdecode
from pdecode.bench.models import shape_config
from pdecode.devices import Device
from pdecode.loading.placement import choose_placement
from pdecode.models import Placement, abstract_model, bytes_per_device
from pdecode.ops import Backend

PROMPT = list(range(10, 50))


@pytest.mark.parametrize("kernels", ["xla", "tpu-interpret", "gpu-interpret"])
def test_a_whole_decode_gives_the_reference_tokens(folder, kernels):
    lm = pdecode.load(folder, kernels=kernels)
    head = pdecode.certified_head(lm, measure=False)
    result = pdecode.generate(lm, PROMPT, method=pdecode.Jacobi(3), head=head, max_new_tokens=12, stop_tokens=[])
    assert result.tokens == oracle.greedy(PROMPT, 12)
    assert result.stats.head_fallback_rate == 0


@INTERPRETS_MOSAIC
def test_a_whole_decode_through_mosaic(tmp_path):
    folder = tiny.write(tmp_path, "llama", tokenizer=False, head_dim=64, hidden_size=64)
    lm = pdecode.load(folder, kernels="mosaic-interpret")
    head = pdecode.certified_head(lm, measure=False)
    result = pdecode.generate(lm, PROMPT, method=pdecode.Jacobi(3), head=head, max_new_tokens=4, stop_tokens=[])
    plain = pdecode.load(folder, kernels="xla")
    assert result.tokens == pdecode.generate(plain, PROMPT, max_new_tokens=4, stop_tokens=[]).tokens
    assert result.stats.head_fallback_rate == 0
    hidden = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)
    (low, high), logits = head.bounds(lm.model, hidden), plain.model.logits(hidden)
    assert (low <= logits).all() and (logits <= high).all() and (high - low).max() < logits.std()


def lowered_decode(model, platform):
    def run(model, tokens):
        head = pdecode.certified_head(model)
        return pdecode.decode(model, tokens, np.array([4]), method=pdecode.Jacobi(3), head=head, max_new_tokens=8)

    return lowered(run, platform, model, np.ones((1, 4), np.int32))


@pytest.mark.parametrize("platform", LOWERABLE[:2])
def test_no_platform_pays_for_another(platform, tmp_path):
    """A cache that is made for a CPU is not padded, so the TPU's kernel takes it only with heads of 128."""
    text = lowered_decode(pdecode.load(tiny.write(tmp_path, "llama", tokenizer=False, head_dim=128)).model, platform)
    assert all(name in text for name in ("block_masked_attention", "sketch_product", "chosen_rows"))
    assert [marker in text for _, marker in PLATFORMS.values()] == [name == platform for name in PLATFORMS]
    assert "@pdecode_" not in text


@pytest.mark.parametrize("shape", ["llama-3.1-8b", *slow("llama-3.1-70b")])
@pytest.mark.parametrize("platform", ["tpu", "mosaic" if HAS_MOSAIC else "triton"])
def test_large_sharded_models_lower_from_abstract_arrays(shape, platform):
    mesh = mesh_on(platform, (1, 8), ("data", "model"))
    model = abstract_model(shape_config(shape), Placement("bfloat16", "bfloat16", mesh=mesh))
    run = functools.partial(pdecode.decode, method=pdecode.Recycling(16), max_new_tokens=1024)
    array = jax.ShapeDtypeStruct
    text = lowered(run, platform, model, array((8, 3072), "int32"), array((8,), "int32"), mesh=mesh)
    assert PLATFORMS[platform][1] in text
    parameters = {"llama-3.1-8b": 8.03e9, "llama-3.1-70b": 70.55e9}[shape]
    assert bytes_per_device(model) == pytest.approx(2 * parameters / 8, rel=0.01)


def test_a_jax_without_triton_takes_plain_jax_on_a_gpu(lm, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    untraced = tiny.configured(lm.model, norm={"eps": 3e-5})
    assert "triton" not in lowered_decode(untraced, "triton")
    card = Device.named("a100")
    assert set(Backend("auto", card).summary().values()) == {"xla"}
    assert choose_placement("auto", "auto", "auto", None, card).dtype == "bfloat16"
    with pytest.raises(pdecode.SettingError, match=r"Triton back end.*jax<0\.12\.2"):
        Backend("gpu", card).check()


def test_a_named_kernel_runs_or_fails(folder):
    with pytest.raises(pdecode.SettingError, match="needs a TPU"):
        pdecode.load(folder, kernels="tpu")
    assert pdecode.kernels("xla") == {"matmul": "xla", "attention": "xla", "head": "xla"}
