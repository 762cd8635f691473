"""Quantised checkpoints of random codes, packed word by word as each format's makers describe, without pdecode."""

import jax.numpy as jnp
import numpy as np
import tiny


def compressed(layout, **weights):
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": {"weights": weights}}}


FORMATS = {
    "fp8 blocks": {"quant_method": "fp8", "weight_block_size": [48, 64]},
    "fp8 tensor": {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
    "mxfp4": {"quant_method": "mxfp4"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 16},
    "gptq reordered": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "gptq_v2 8": {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "packed 4": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    "packed 8": compressed("pack-quantized", num_bits=8, strategy="channel", symmetric=True),
    "int8 groups": compressed("int-quantized", num_bits=8, strategy="group", group_size=32, symmetric=True),
    "float8 rows": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
}
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(values, bits, order=None):
    """Along the last axis."""
    count = 32 // bits
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % count)]).reshape(len(values), -1, count).astype(np.uint32)
    return sum(values[..., column] << bits * place for place, column in enumerate(order or range(count))).view(np.int32)


def matrix(rng, settings, name, shape):
    """Its tensors, and the matrix that they stand for."""
    method, module = settings["quant_method"], name.removesuffix("weight")
    if method == "mxfp4":
        codes = rng.integers(16, size=(shape[0], shape[2], shape[1] // 32, 32), dtype=np.uint8)
        scales = rng.integers(121, 125, codes.shape[:3], dtype=np.uint8)
        dense = (_FP4[codes] * 2.0 ** (scales[..., None] - 127.0)).reshape(*codes.shape[:2], -1).mT
        return {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": scales}, dense
    own = settings.get("config_groups", {}).get("group_0", {}).get("weights", settings)
    (outs, width), bits = shape, own.get("bits", own.get("num_bits"))
    if method == "fp8" or own.get("type") == "float":
        rows, columns = settings.get("weight_block_size") or (outs if method == "fp8" else 1, width)
        scale = np.float32(rng.uniform(0.1, 0.3, (-(-outs // rows), -(-width // columns))))
        codes = rng.normal(size=shape).astype(jnp.float8_e4m3fn)
        dense = np.float32(codes) * np.kron(scale, np.ones((rows, columns)))[:outs, :width]
        if settings.get("activation_scheme"):
            return {name: codes, f"{name}_scale_inv": scale.reshape(()), f"{module}activation_scale": scale[0]}, dense
        return {name: codes, name + ("_scale_inv" if method == "fp8" else "_scale"): scale}, dense
    group, middle = own["group_size"] if own.get("group_size", 0) > 0 else width, 2 ** (bits - 1)
    groups = np.arange(width, dtype=np.int32) // group
    groups = rng.permutation(groups) if own.get("desc_act") else groups
    codes, scale = (
        rng.integers(2 * middle, size=shape),
        np.float16(rng.uniform(0.1, 0.3, (outs, -(-width // group))) / middle),
    )
    zero = np.full(scale.shape, middle) if own.get("symmetric") else rng.integers(2 * middle, size=scale.shape)
    dense = (codes - zero[:, groups]) * np.float64(scale[:, groups])
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": words(codes.T, 4, order), "qzeros": words(zero.T, 4, order), "scales": scale.T}
    elif method == "gptq":
        stored = (zero - ("checkpoint_format" not in own)) % (2 * middle)
        parts = {"qweight": words(codes, bits).T, "qzeros": words(stored.T, bits), "scales": scale.T, "g_idx": groups}
        parts |= {"bias": np.zeros(outs, np.float16)} if bits == 8 else {}
    elif settings["format"] == "int-quantized":
        parts = {"weight": np.int8(codes - middle), "weight_scale": scale}
    else:
        parts = {"weight_packed": words(codes, bits), "weight_scale": scale, "weight_shape": np.array(shape)}
        parts |= {} if own["symmetric"] else {"weight_zero_point": words(zero.T, bits).T}
    return {module + part: np.ascontiguousarray(x) for part, x in parts.items()}, dense


def write(folder, family, kind, **changes):
    """The quantised checkpoint, and an ordinary one of the same values. Routers and small matrices stay as they are."""
    rng, settings, quantised, plain = np.random.default_rng(0), FORMATS[kind], {}, tiny.weights(family, **changes)
    for name, array in plain.items():
        quantised[name] = array
        if (
            name.endswith("_proj") if kind == "mxfp4" else array.ndim == 2 and "embed" not in name
        ) and array.size > 999:
            parts, dense = matrix(rng, settings, name, quantised.pop(name).shape)
            quantised |= parts
            plain[name] = np.ascontiguousarray(dense, np.float32)
    return (
        tiny.write(folder / "quantised", family, quantised, tokenizer=False, quantization_config=settings, **changes),
        tiny.write(folder / "plain", family, plain, tokenizer=False, **changes),
    )
