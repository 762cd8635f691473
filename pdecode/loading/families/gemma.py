"""Gemma 2, 3 and 4, and DiffusionGemma."""

import math

from pdecode.errors import CheckpointError
from pdecode.loading.families.experts import each, fused, with_experts
from pdecode.loading.families.family import Family
from pdecode.loading.families.keys import Json, all_but_every, layer_windows, require, size
from pdecode.loading.families.llama import NAMES, llama
from pdecode.loading.families.ropes import rope, rope_settings, ropes_by_window
from pdecode.models import ModelConfig

_THIRD = NAMES | {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_FOURTH = _THIRD | {
    "multiplier": "layer_scalar",
    "expert_norms.dense_output": "post_feedforward_layernorm_1",
    "expert_norms.input": "pre_feedforward_layernorm_2",
    "expert_norms.output": "post_feedforward_layernorm_2",
    "own_input.gate": "per_layer_input_gate",
    "own_input.projection": "per_layer_projection",
    "own_input.norm": "post_per_layer_input_norm",
    "layer_inputs.embedding": "embed_tokens_per_layer",
    "layer_inputs.projection": "per_layer_model_projection",
    "layer_inputs.norm": "per_layer_projection_norm",
}
_CANVAS = _FOURTH | {
    "multiplier": "/model.encoder.language_model.layers.{layer}.layer_scalar",
    "canvas_multiplier": "layer_scalar",
    "conditioning.norm": "self_conditioning.pre_norm",
    **{f"conditioning.{name}": f"self_conditioning.{name}_proj" for name in ("gate", "up", "down")},
}
_ROUTER = {"experts.router.input_gains": "router.scale", "experts.router.gains": "router.per_expert_scale"}
_EXPERTS = (
    fused("router.proj", "experts") | _ROUTER,
    each("router.proj", "experts", "gate_proj", "up_proj", "down_proj") | _ROUTER,
)
_DEFAULTS = {  # published multimodal configs leave out whatever equals these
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
_SECOND_DEFAULTS = {"vocab_size": 256_000, "max_position_embeddings": 8192}
_SECOND_DEFAULTS |= {"final_logit_softcapping": 30, "attn_logit_softcapping": 50}
_FOURTH_DEFAULTS = _DEFAULTS | {"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512}
_COUNTS = {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0}  # which may be 0
_FOURTH_ROPES = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


def _gemma(hf: Json, period: int, *more_ropes: str) -> ModelConfig:
    require(hf, attn_logit_softcapping=None)
    activation = hf.get("hidden_activation", "gelu_pytorch_tanh")
    config = llama({**hf, "rope_parameters": None, "rope_scaling": None, "hidden_act": activation})
    windows = layer_windows(hf, hf["sliding_window"], all_but_every(period, config))
    thetas = hf.get("rope_theta", 1e6), hf.get("rope_local_base_freq", 1e4)
    return config.replace(
        windows=windows,
        ropes=ropes_by_window(hf, windows, thetas, *more_ropes),
        embedding_scale=math.sqrt(config.hidden_size),
        logit_cap=hf.get("final_logit_softcapping"),
        attention={"qk_norm": True},
        norm={"outputs": True},
    )


def gemma2(hf: Json) -> ModelConfig:
    hf = {**_DEFAULTS, **_SECOND_DEFAULTS, **hf}
    config = gemma3({**hf, "attn_logit_softcapping": None, "sliding_window_pattern": 2})
    ropes = (rope(hf, rope_settings(hf), hf.get("rope_theta", 1e4)),) * config.num_layers
    cap = hf["attn_logit_softcapping"]
    return config.replace(ropes=ropes, attention={"qk_norm": False, "logit_cap": float(cap) if cap else None})


def gemma3(hf: Json) -> ModelConfig:
    hf = {**_DEFAULTS, **hf}
    require(hf, use_bidirectional_attention=False)
    config = _gemma(hf, hf.get("sliding_window_pattern", hf.get("_sliding_window_pattern", 6)))
    return config.replace(attention={"query_scale": hf["query_pre_attn_scalar"] ** -0.5}, norm={"offset": 1.0})


def gemma4_layers(hf: Json) -> ModelConfig:
    """Reads the layers of Gemma 4, wherever their keys and values come from.

    The last layer has full attention, whatever the config says.
    """
    hf = {**_FOURTH_DEFAULTS, **hf, "rope_parameters": hf.get("rope_parameters") or _FOURTH_ROPES}
    if hf.get("use_bidirectional_attention") != "vision":
        require(hf, use_bidirectional_attention=False)
    usual = (["sliding_attention"] * 5 + ["full_attention"]) * size(hf, "num_hidden_layers")
    kinds = [*(hf.get("layer_types") or usual[: hf["num_hidden_layers"]])[:-1], "full_attention"]
    config = _gemma({**hf, "layer_types": kinds}, 6, "proportional")
    inputs, kv_shared = (size(hf, key, usual) if hf.get(key, usual) else 0 for key, usual in _COUNTS.items())
    if inputs:
        require({"vocab_size_per_layer_input": 262_144, **hf}, vocab_size_per_layer_input=config.vocab_size)
    config = config.replace(
        num_kv_shared_layers=kv_shared,
        per_layer_input_size=inputs,
        layer_multipliers=True,
        attention={
            "query_scale": 1.0,
            "value_norm": True,
            "full_heads": _full_heads(hf, config),
            "full_values": not hf.get("attention_k_eq_v"),
        },
        mlp={"kv_shared_intermediate_size": config.mlp.intermediate_size * (2 if hf.get("use_double_wide_mlp") else 1)},
        moe={"shared_expert": "normed" if hf.get("enable_moe_block") else None},
    )
    if not config.moe.shared_expert:
        return config
    counts = size(hf, "num_experts"), size(hf, "top_k_experts")
    return with_experts(config, hf, size(hf, "moe_intermediate_size"), counts)


def gemma4(hf: Json) -> ModelConfig:
    config = gemma4_layers(hf)
    if {window for layer, window in enumerate(config.windows) if not config.shares_kv(layer)} != set(config.windows):
        raise CheckpointError("config.json's num_kv_shared_layers leaves a kind of layer with no keys to share.")
    return config


def gemma4_unified(hf: Json) -> ModelConfig:
    """Reads Gemma 4 without experts or inputs for each layer."""
    fixed = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4({"max_position_embeddings": 262_144, "sliding_window": 1024, **hf, **fixed})


def _full_heads(hf: Json, config: ModelConfig) -> tuple[int, int]:
    if "per_layer_config" not in hf:
        own = size(hf, "num_global_key_value_heads", config.attention.num_kv_heads) if hf.get("attention_k_eq_v") else 0
        return own or config.attention.num_kv_heads, size(hf, "global_head_dim", 512)
    usual = {"num_key_value_heads": config.attention.num_kv_heads, "head_dim": config.attention.head_dim}
    given = {int(layer): own for layer, own in (hf["per_layer_config"] or {}).items()}
    full = usual | given.get(config.num_layers - 1, {})
    expected = (usual if window else full for window in config.windows)
    if full.keys() != usual.keys() or any(usual | given.get(at, {}) != own for at, own in enumerate(expected)):
        raise CheckpointError("config.json's per_layer_config may only give all full layers the same heads.")
    return size(full, "num_key_value_heads"), size(full, "head_dim")


def diffusion_gemma(hf: Json) -> ModelConfig:
    require(hf, tie_word_embeddings=True)
    fixed = {"enable_moe_block": True, "attention_k_eq_v": True, **dict.fromkeys(_COUNTS, 0)}
    config = gemma4({"final_logit_softcapping": 30.0, **hf["text_config"], **fixed, "tie_word_embeddings": True})
    return config.replace(canvas=size(hf, "canvas_length", 256))


FAMILIES = {
    "gemma2": Family(gemma2, _THIRD),
    "gemma3_text": Family(gemma3, _THIRD, architecture="Gemma3ForCausalLM"),
    "gemma4_text": Family(gemma4, _FOURTH, expert_names=_EXPERTS, architecture="Gemma4ForCausalLM"),
    "gemma4_unified_text": Family(gemma4_unified, _FOURTH, architecture="Gemma4UnifiedForCausalLM"),
    "diffusion_gemma": Family(diffusion_gemma, _CANVAS, ("model.decoder.",), expert_names=_EXPERTS),
}
