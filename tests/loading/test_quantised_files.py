"""Quantised checkpoints hold the values of their dequantised twins, stay narrow, and compute alike."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import passes
import pytest
import tiny
import tiny_quantised
from reference_logits import transformers_logits
from safetensors.numpy import load_file
from tiny_quantised import FORMATS

import pdecode
from pdecode.devices import Device
from pdecode.models import Placement, bytes_per_device
from pdecode.ops import Backend, QuantizationConfig
from pdecode.ops.linear import project

pytestmark = pytest.mark.filterwarnings("ignore:Only the weights", "ignore:The context of")
FAMILIES = dict.fromkeys(FORMATS, "llama") | {"mxfp4": "gpt_oss", "awq": "qwen3_moe", "gptq reordered": "phi3"}
FAMILIES |= {"fp8 blocks": "qwen3_5", "packed 4": "lfm2"}


@pytest.mark.parametrize("kind", FORMATS)
def test_the_values_are_exact_and_stay_narrow(kind, tmp_path):
    quantised, plain = tiny_quantised.write(tmp_path, FAMILIES[kind], kind)
    lm = pdecode.load(quantised)
    assert bytes_per_device(lm.model.layers) < (0.4 if kind == "mxfp4" else 0.33) * bytes_per_device(
        pdecode.load(plain).model.layers
    )
    assert pdecode.load(quantised, dtype="bfloat16").identity == lm.identity
    pdecode.save(lm, tmp_path / "out", to="hf")
    written, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", plain))
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-6), written, expected)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize(
    "form",
    [
        QuantizationConfig("int4", 96, "float16", True),
        QuantizationConfig("fp4", 32, "bfloat16"),
        QuantizationConfig("int8", 288, zero=True, order=True),
        QuantizationConfig("fp8", 0),
    ],
    ids=str,
)
def test_products_with_each_form(form, kernels):
    rng, (outs, width) = np.random.default_rng(0), (37, 576)
    plan = Placement().quantized_linear(("mlp", "width"), (outs, width), True, form)
    drawn = jax.tree.map(
        lambda x: (rng.integers(-99, 99, x.shape) * 0.7 ** (x.dtype.kind not in "iu")).astype(x.dtype), plan
    )
    codes = rng.integers(256, size=plan.weight.size * plan.weight.dtype.itemsize, dtype=np.uint8)
    codes = np.where(codes & 127 == 127, 1, codes).astype(np.uint8)  # which is no NaN in fp8
    matrix = drawn.replace(
        weight=codes.view(plan.weight.dtype).reshape(outs, -1), order=plan.order and rng.permutation(width)
    )
    values = np.stack([codes & 15, codes >> 4], -1) if form.kind.endswith("4") else matrix.weight
    values = values.view(jnp.float4_e2m1fn) if form.kind == "fp4" else values
    values = np.float64(values).reshape(outs, width // (form.group or width), -1) - 8 * (form.kind == "int4")
    values -= 0 if matrix.zero is None else matrix.zero[..., None]
    dense, x = (
        (values * np.float64(matrix.scale).reshape(outs, -1, 1)).reshape(outs, -1),
        np.float32(rng.normal(size=(9, width))),
    )
    expected = (x[:, matrix.order] if form.order else x) @ dense.T + matrix.bias
    found = jax.jit(lambda x, matrix: project(x, [matrix], Backend(kernels, Device.default()))[0][0])(x, matrix)
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=pytest.mark.long if FAMILIES[x] == "llama" else pytest.mark.full) for x in FORMATS]
)
def test_transformers_logits_for_the_dequantised_weights_after_saving(kind, tmp_path):
    pytest.importorskip("torch")
    quantised, plain = tiny_quantised.write(tmp_path, FAMILIES[kind], kind)
    pdecode.save(lm := pdecode.load(quantised), tmp_path / "saved")
    restored = pdecode.load(tmp_path / "saved", mesh="model=2" if kind in ("awq", "gptq reordered") else None)
    assert restored.identity == lm.identity and jax.tree.structure(restored.model) == jax.tree.structure(lm.model)
    found = passes.in_prefill_by_steps_and_through_trees(restored.model)
    np.testing.assert_allclose(found, transformers_logits(plain, tiny.PROBE[:27]), atol=1e-3)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (FORMATS["awq"] | {"version": "gemv"}, "gemv"),
        (FORMATS["gptq"] | {"bits": 3}, "3 bits"),
        (FORMATS["gptq"] | {"checkpoint_format": "marlin"}, "marlin"),
        (FORMATS["fp8 blocks"] | {"fmt": "e5m2"}, "e5m2"),
        (FORMATS["packed 4"] | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (FORMATS["packed 4"] | {"config_groups": {"a": {"weights": {"num_bits": 4, "actorder": "group"}}}}, "actorder"),
        (FORMATS["packed 4"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (FORMATS["packed 4"] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("awq", "wrong kind"),
    ],
)
def test_other_layouts_are_refused_from_the_config_alone(settings, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS["llama"] | {"quantization_config": settings}))
    with pytest.raises(pdecode.CheckpointError, match=cause):
        pdecode.load(tmp_path)


def test_what_cannot_be_done_with_them_is_refused(tmp_path):
    quantised, _ = tiny_quantised.write(tmp_path, "qwen3_moe", "gptq reordered")
    with pytest.raises(pdecode.SettingError, match="already quantised"):
        pdecode.load(quantised, weights="int8")
    with pytest.raises(pdecode.CheckpointError, match="desc_act"):
        pdecode.load(quantised)
    (quantised / "config.json").write_text(
        json.dumps(tiny.CONFIGS["qwen3_moe"] | {"quantization_config": FORMATS["awq"]})
    )
    with pytest.raises(pdecode.CheckpointError, match="has shape"):
        pdecode.load(quantised)
