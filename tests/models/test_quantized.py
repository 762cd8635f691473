"""Quantised weights: their codes against a plain reading, and models against the oracle with the decoded weights."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny

import pdecode
from pdecode import native
from pdecode.loading.families import FAMILIES
from pdecode.models import named_arrays
from pdecode.native import calls
from pdecode.ops import Weights, quantization

KINDS = pytest.mark.parametrize("kind", ["int8", "int4"])


def decoded(codes, scale):
    codes, scale = np.asarray(codes), np.float64(scale).reshape(len(codes), -1)
    if codes.dtype == np.uint8:
        codes = np.dstack([codes % 16, codes // 16]).reshape(len(codes), -1) - 8.0
    return codes * scale.repeat(codes.shape[1] // scale.shape[1], 1)


def scores(lm):
    return np.asarray(pdecode.score(lm.model, tiny.PROBE[None], np.array([len(tiny.PROBE)])))[0, 1:]


@KINDS
def test_groups_keep_small_columns_beside_large_ones(kind):
    size, top = quantization.GROUPS[kind], {"int8": 127, "int4": 7}[kind]
    sizes = np.repeat([1e-6, 1, 1e6, 0], size)
    weight = np.float32(np.random.default_rng(0).standard_t(5, (200, 4 * size)) * sizes)
    groups, ours = (
        weight.reshape(200, 4, size)[:, :3],
        decoded(*quantization.by_groups(weight, kind)).reshape(200, 4, -1),
    )
    step = np.abs(groups).max(-1, keepdims=True) / top
    error, rounding = (np.square(x - groups).sum((0, 2)) for x in (ours[:, :3], np.round(groups / step) * step))
    assert (error < {"int8": 1.1, "int4": 0.75}[kind] * rounding).all() and not ours[:, 3].any()


@pytest.mark.skipif(not native.available(), reason=native.status().detail)
@KINDS
@pytest.mark.parametrize("rows, groups", [(1, 1), (2, 3), (3, 6), (5, 9), (70, 27)])
def test_the_kernels_products(kind, rows, groups):
    rng = np.random.default_rng(rows)
    weight = np.float32(rng.normal(size=(37, width := groups * quantization.GROUPS[kind])))
    # No value lies halfway between two steps, where a processor's rounding could choose.
    steps = rng.integers(-126, 127, (rows, width // 32, 32)) + rng.uniform(-0.4, 0.4, (rows, width // 32, 32))
    steps[..., 5], steps[1:2, 0] = rng.choice([-127, 127], steps.shape[:2]), 0
    x = np.float32(steps * rng.uniform(1e-4, 0.02, (rows, width // 32, 1))).reshape(rows, width)
    codes, scale = quantization.by_groups(weight, kind)
    matrix = Weights(codes, scale, jnp.arange(37.0))
    [product] = calls.matmul(x, [matrix])
    np.testing.assert_allclose(product, oracle.in_bytes(x) @ decoded(codes, scale).T + np.arange(37), atol=5e-4)
    np.testing.assert_array_equal(calls.matmul(x[-1:], [matrix])[0], product[-1:])


@pytest.mark.skipif(not native.available(), reason=native.status().detail)
@KINDS
def test_the_largest_codes_do_not_overflow_and_a_bad_value_spoils_only_its_row(kind):
    codes = np.repeat(np.int8([[-128], [127]]) if kind == "int8" else np.uint8([[0], [255]]), 64, 1)
    scale = jnp.ones((2, decoded(codes, np.ones(2)).shape[1] // quantization.GROUPS[kind]), jnp.bfloat16)
    weight = decoded(codes, scale)
    x = np.repeat(np.float32([[127], [-127], [1], [1]]), weight.shape[1], 1)
    x[2, 40], x[3, 3] = np.nan, -np.inf
    [product] = calls.matmul(x, [Weights(codes, scale)])
    np.testing.assert_array_equal(product[:2], x[:2] @ weight.T)
    assert not np.isfinite(product[2:]).any()


class RoundingInputs(oracle.Weights):
    def linear(self, x, name):
        return super().linear(x if name == "lm_head" else oracle.in_bytes(x), name)


@pytest.mark.parametrize(
    "kind, how",
    [
        ("int8", {}),
        ("int4", {}),
        ("int4", {"kernels": "xla"}),
        ("int4", {"mesh": "model=2"}),  # which divides the output's groups, and not those of the way down
        ("int8", {"mesh": "model=2", "kernels": "xla"}),
    ],
)
def test_a_model_computes_with_its_codes(folder, kind, how):
    lm = pdecode.load(folder, weights=kind, **how)
    arrays, tensors, layer = named_arrays(lm.model), tiny.weights("llama"), lm.model.layers[0]
    assert layer.mlp.up.scale.shape == (96, 64 // quantization.GROUPS[kind]) and lm.model.head.scale.ndim == 1
    assert layer.mlp.down.grouped == (kind == "int4")  # 96 columns
    for name in (name for name in arrays if name.endswith(".scale")):
        source = FAMILIES["llama"].tensor(name.replace("scale", "weight"))[0]
        weight = decoded(arrays[name.replace("scale", "weight")], arrays[name])
        assert np.std(weight - tensors[source]) < {"int8": 0.01, "int4": 0.1}[kind] * tensors[source].std()
        tensors[source] = weight
    truth, rounded = (
        np.log(oracle.softmax(kind(tensors).logits(tiny.PROBE)))[range(39), tiny.PROBE[1:]]
        for kind in (oracle.Weights, RoundingInputs)
    )
    if "kernels" in how or not native.available():
        np.testing.assert_allclose(scores(lm), truth, atol=1e-3)
    else:  # One value that is rounded the other way changes all that follows, so only the size of the error is known.
        assert np.std(scores(lm) - truth) < 1.5 * np.std(rounded - truth)


def test_int4_is_stored_and_is_not_quantised_again(folder, lm, tmp_path):
    small = pdecode.load(folder, weights="int4")
    pdecode.save(small, tmp_path / "small")
    pdecode.save(lm, tmp_path / "full")
    for again in (pdecode.load(tmp_path / "small"), pdecode.load(tmp_path / "full", weights="int4")):
        np.testing.assert_equal(*({n: np.asarray(x) for n, x in named_arrays(m.model).items()} for m in (again, small)))
    pdecode.save(small, tmp_path / "theirs", to="hf")
    unrounded = pdecode.load(tmp_path / "small", kernels="xla")
    np.testing.assert_allclose(scores(pdecode.load(tmp_path / "theirs")), scores(unrounded), atol=1e-3)
    with pytest.raises(pdecode.SettingError, match="holds int4 weights"):
        pdecode.load(tmp_path / "small", weights="int8")
