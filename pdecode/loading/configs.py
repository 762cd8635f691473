"""Reads each family's `config.json`. A feature that the transformer lacks is refused by name."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from pdecode.errors import CheckpointError
from pdecode.models import Config, Rope

Json = Mapping[str, Any]

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_GEMMA_DEFAULTS = {  # published multimodal configs leave out whatever equals these
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def llama(hf: Json) -> Config:
    layers, heads = size(hf, "num_hidden_layers"), size(hf, "num_attention_heads")
    head_size = size(hf, "head_dim", size(hf, "hidden_size") // heads)
    rope = _rope(hf, hf.get("rope_scaling") or hf.get("rope_parameters"), hf.get("rope_theta", 1e4))
    # Many configs keep the trained length here, and leave it to the factor to say how far positions are stretched.
    stretched = int(rope.trained_context * rope.factor) if rope.scaling in ("linear", "yarn") else 0
    return Config(
        vocab=size(hf, "vocab_size"),
        width=size(hf, "hidden_size"),
        heads=heads,
        key_heads=size(hf, "num_key_value_heads", heads),
        head_size=head_size,
        mlp_width=size(hf, "intermediate_size"),
        context=max(size(hf, "max_position_embeddings", 2048), stretched),
        windows=(None,) * layers,
        ropes=(rope,) * layers,
        query_scale=head_size**-0.5,
        norm_eps=float(hf.get("rms_norm_eps", 1e-6)),
        tied=bool(hf.get("tie_word_embeddings", False)),
        activation=_activation(hf.get("hidden_act", "silu")),
        qkv_bias=bool(hf.get("attention_bias")),
        output_bias=bool(hf.get("attention_bias")),
        mlp_bias=bool(hf.get("mlp_bias")),
    )


def mistral(hf: Json) -> Config:
    config = llama(hf)
    window = hf.get("sliding_window", 4096)
    return dataclasses.replace(config, windows=layer_windows(hf, window, [window is not None] * config.layers))


def qwen2(hf: Json) -> Config:
    return dataclasses.replace(_qwen(hf), qkv_bias=True, output_bias=False)


def qwen3(hf: Json) -> Config:
    return dataclasses.replace(_qwen({"head_dim": 128, **hf}), head_norms=True)


def _qwen(hf: Json) -> Config:
    config = llama(hf)
    window = hf.get("sliding_window", 4096) if hf.get("use_sliding_window") else None
    sliding = [layer >= hf.get("max_window_layers", 28) for layer in range(config.layers)]
    return dataclasses.replace(config, windows=layer_windows(hf, window, sliding))


def granite(hf: Json) -> Config:
    return dataclasses.replace(
        llama(hf),
        embedding_scale=float(hf.get("embedding_multiplier", 1)),
        query_scale=float(hf.get("attention_multiplier", 1)),
        residual_scale=float(hf.get("residual_multiplier", 1)),
        logit_scale=1 / float(hf.get("logits_scaling", 1)),
    )


def granite_moe(hf: Json) -> Config:
    return _with_experts(granite(hf), hf, size(hf, "intermediate_size"), (8, 2))


def mixtral(hf: Json) -> Config:
    defaults = {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131_072}
    return _with_experts(mistral({**defaults, **hf}), hf, size(hf, "intermediate_size"), (8, 2))


def qwen3_moe(hf: Json) -> Config:
    window = hf.get("sliding_window", 4096) if hf.get("use_sliding_window") else None
    config, period = llama({"max_position_embeddings": 32_768, **hf}), size(hf, "decoder_sparse_step", 1)
    dense = tuple(i for i in range(config.layers) if i in (hf.get("mlp_only_layers") or ()) or (i + 1) % period)
    config = dataclasses.replace(config, windows=(window,) * config.layers, head_norms=True, dense_layers=dense)
    config = _with_experts(config, hf, size(hf, "moe_intermediate_size", 768), (128, 8))
    return dataclasses.replace(config, normalised_shares=bool(hf.get("norm_topk_prob")))


def _with_experts(config: Config, hf: Json, width: int, usual: tuple[int, int]) -> Config:
    """`usual` is how many experts the family has, and how many of them a token chooses, unless the config says."""
    count = size(hf, "num_local_experts" if "num_local_experts" in hf else "num_experts", usual[0])
    chosen = size(hf, "num_experts_per_tok", usual[1])
    if chosen > count:
        raise CheckpointError(f"config.json lets a token choose {chosen} of only {count} experts.")
    if config.activation != "silu":
        raise CheckpointError(f"Experts with the activation {hf['hidden_act']!r} are not supported; 'silu' is.")
    mlp_width = config.mlp_width if config.dense_layers else chosen * width  # by which drafters and scratch are sized
    return dataclasses.replace(config, experts=count, chosen_experts=chosen, expert_width=width, mlp_width=mlp_width)


def gpt2(hf: Json) -> Config:
    require(hf, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    layers, heads, width = size(hf, "n_layer"), size(hf, "n_head"), size(hf, "n_embd")
    return Config(
        vocab=size(hf, "vocab_size"),
        width=width,
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        mlp_width=size(hf, "n_inner", 4 * width),
        context=size(hf, "n_positions", 1024),
        windows=(None,) * layers,
        ropes=(None,) * layers,
        query_scale=(width // heads) ** -0.5,
        norm_eps=float(hf.get("layer_norm_epsilon", 1e-5)),
        tied=bool(hf.get("tie_word_embeddings", True)),
        activation=_activation(hf.get("activation_function", "gelu_new")),
        gated_mlp=False,
        layer_norm=True,
        learned_positions=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )


def gemma3(hf: Json) -> Config:
    hf = {**_GEMMA_DEFAULTS, **hf.get("text_config", hf)}
    require(hf, attn_logit_softcapping=None, use_bidirectional_attention=False)
    activation = hf.get("hidden_activation", "gelu_pytorch_tanh")
    config = llama({**hf, "rope_parameters": None, "rope_scaling": None, "hidden_act": activation})
    period = hf.get("sliding_window_pattern", hf.get("_sliding_window_pattern", 6))
    windows = layer_windows(hf, hf["sliding_window"], [(layer + 1) % period != 0 for layer in range(config.layers)])
    by_kind = hf.get("rope_parameters") or {}
    far = _rope(
        hf, {**(by_kind.get("full_attention") or {}), **(hf.get("rope_scaling") or {})}, hf.get("rope_theta", 1e6)
    )
    near = _rope(hf, by_kind.get("sliding_attention"), hf.get("rope_local_base_freq", 1e4))
    return dataclasses.replace(
        config,
        windows=windows,
        ropes=tuple(far if window is None else near for window in windows),
        query_scale=hf["query_pre_attn_scalar"] ** -0.5,
        norm_offset=1.0,
        head_norms=True,
        output_norms=True,
        embedding_scale=math.sqrt(config.width),
        logit_cap=hf.get("final_logit_softcapping"),
    )


def llada(hf: Json) -> Config:
    # These default to other values in the published code, so here they must be spelled out.
    require({"block_type": "sequential", "layer_norm_type": "default", **hf}, block_type="llama", layer_norm_type="rms")
    require({"activation_type": "swiglu", "rope": False, **hf}, activation_type="silu", rope=True)
    require(hf, alibi=False, attention_layer_norm=False, input_emb_norm=False, scale_logits=False, block_group_size=1)
    require(hf, include_bias=False, bias_for_layer_norm=False, layer_norm_with_affine=True, multi_query_attention=False)
    renamed = {
        "vocab_size": hf.get("embedding_size") or hf.get("vocab_size"),
        "hidden_size": size(hf, "d_model"),
        "num_hidden_layers": size(hf, "n_layers"),
        "num_attention_heads": size(hf, "n_heads"),
        "num_key_value_heads": hf.get("n_kv_heads"),
        "intermediate_size": size(hf, "mlp_hidden_size", hf.get("mlp_ratio", 4) * size(hf, "d_model")),
        "max_position_embeddings": hf.get("max_sequence_length", 1024),
        "rope_theta": hf.get("rope_theta", 1e4),
        "rms_norm_eps": hf.get("rms_norm_eps", 1e-5),
        "tie_word_embeddings": hf.get("weight_tying", True),
    }
    bias = bool(hf.get("include_qkv_bias"))
    return dataclasses.replace(llama(renamed), qkv_bias=bias, causal=False, mask_token=hf["mask_token_id"])


def dream(hf: Json) -> Config:
    require(hf, use_sliding_window=False)
    return dataclasses.replace(qwen2(hf), causal=False, shifted=True, mask_token=hf.get("mask_token_id", 151_666))


def nemotron_diffusion(hf: Json) -> Config:
    config = mistral({"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, **hf})
    return dataclasses.replace(config, mask_token=hf["mask_token_id"], block_size=size(hf, "block_size", 32))


def size(hf: Json, key: str, default: int | None = None) -> int:
    value = default if hf.get(key) is None else hf[key]
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise CheckpointError(f"config.json needs a positive integer for {key!r}, not {value!r}.")
    return value


def require(hf: Json, **expected: Any) -> None:
    for key, value in expected.items():
        if hf.get(key) is not None and hf[key] != value:
            raise CheckpointError(f"config.json sets {key} to {hf[key]!r}, which pdecode does not support.")


def _activation(name: str) -> Any:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"The activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def layer_windows(hf: Json, window: int | None, sliding: list[bool]) -> tuple[int | None, ...]:
    if kinds := hf.get("layer_types"):
        if len(kinds) != len(sliding) or set(kinds) - {"full_attention", "sliding_attention"}:
            raise CheckpointError(f"config.json has layer_types that pdecode does not support: {sorted(set(kinds))}.")
        sliding = [kind == "sliding_attention" for kind in kinds]
    return tuple(window if slides else None for slides in sliding)


def _rope(hf: Json, settings: Json | None, theta: float) -> Rope:
    """`settings` is `rope_parameters`, or `rope_scaling` as it was called before transformers 5."""
    settings = {key: value for key, value in (settings or {}).items() if value is not None}
    require({**hf, **settings}, partial_rotary_factor=1.0, truncate=True, rope_interleaved=False)
    kind, theta = settings.get("rope_type", settings.get("type", "default")), float(settings.get("rope_theta", theta))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise CheckpointError(f"RoPE scaling of type {kind!r} is not supported; linear, llama3 and yarn are.")
    trained: Any = settings.get("original_max_position_embeddings", hf.get("max_position_embeddings", 0))
    factor = 1.0 if kind == "default" else float(settings["factor"])
    rope = Rope(theta, kind, factor, trained, query_growth=settings.get("llama_4_scaling_beta", 0.0))
    if kind == "llama3":
        return dataclasses.replace(
            rope, slow_turns=settings["low_freq_factor"], fast_turns=settings["high_freq_factor"]
        )
    if kind != "yarn":
        return rope

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    both = settings.get("mscale") and settings.get("mscale_all_dim")
    magnitude = gain(settings["mscale"]) / gain(settings["mscale_all_dim"]) if both else gain(1)
    return dataclasses.replace(
        rope,
        slow_turns=settings.get("beta_slow", 1),
        fast_turns=settings.get("beta_fast", 32),
        magnitude=settings.get("attention_factor", magnitude),
    )
