"""Llama, and the dense families that differ from it in little."""

from pdecode.errors import CheckpointError
from pdecode.loading.families.family import Family
from pdecode.loading.families.keys import Json, activation, all_but_every, layer_windows, require, size
from pdecode.loading.families.ropes import rope, rope_settings, ropes_by_window
from pdecode.models import AttentionConfig, MLPConfig, ModelConfig, NormConfig

NAMES = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "layers": "layers",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_PHI = NAMES | dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj")
_PHI |= dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")
_OLMO = NAMES | {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384}
_MINISTRAL_ROPE |= {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}


def llama(hf: Json, *more_ropes: str) -> ModelConfig:
    layers, heads = size(hf, "num_hidden_layers"), size(hf, "num_attention_heads")
    head_size = size(hf, "head_dim", size(hf, "hidden_size") // heads)
    kv_heads, bias = size(hf, "num_key_value_heads", heads), bool(hf.get("attention_bias"))
    turning = rope(hf, rope_settings(hf), hf.get("rope_theta", 1e4), *more_ropes)
    # Many configs keep the trained length here, and leave it to the factor to say how far positions are stretched.
    stretched = int(turning.trained_context * turning.factor) if turning.scaling in ("linear", "yarn") else 0
    return ModelConfig(
        vocab_size=size(hf, "vocab_size"),
        hidden_size=size(hf, "hidden_size"),
        max_model_len=max(size(hf, "max_position_embeddings", 2048), stretched),
        windows=(None,) * layers,
        ropes=(turning,) * layers,
        attention=AttentionConfig(heads, kv_heads, head_size, head_size**-0.5, qkv_bias=bias, output_bias=bias),
        mlp=MLPConfig(
            size(hf, "intermediate_size"), activation(hf.get("hidden_act", "silu")), bias=bool(hf.get("mlp_bias"))
        ),
        norm=NormConfig(float(hf.get("rms_norm_eps", 1e-6))),
        tied=bool(hf.get("tie_word_embeddings", False)),
    )


def mistral(hf: Json) -> ModelConfig:
    config = llama(hf)
    window = hf.get("sliding_window", 4096)
    return config.replace(windows=layer_windows(hf, window, [window is not None] * config.num_layers))


def qwen2(hf: Json) -> ModelConfig:
    return _qwen(hf).replace(attention={"qkv_bias": True, "output_bias": False})


def qwen3(hf: Json) -> ModelConfig:
    return _qwen({"head_dim": 128, **hf}).replace(attention={"qk_norm": True})


def _qwen(hf: Json) -> ModelConfig:
    config = llama(hf)
    window = hf.get("sliding_window", 4096) if hf.get("use_sliding_window") else None
    sliding = [layer >= hf.get("max_window_layers", 28) for layer in range(config.num_layers)]
    return config.replace(windows=layer_windows(hf, window, sliding))


def granite(hf: Json) -> ModelConfig:
    return llama(hf).replace(
        embedding_scale=float(hf.get("embedding_multiplier", 1)),
        residual_scale=float(hf.get("residual_multiplier", 1)),
        logit_scale=1 / float(hf.get("logits_scaling", 1)),
        attention={"query_scale": float(hf.get("attention_multiplier", 1))},
    )


def ministral3(hf: Json) -> ModelConfig:
    defaults = {"head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5, "sliding_window": None}
    return mistral({**defaults, **hf, "rope_parameters": hf.get("rope_parameters") or _MINISTRAL_ROPE})


def smollm3(hf: Json) -> ModelConfig:
    config = llama({"rope_theta": 2e6, "max_position_embeddings": 32_768, "tie_word_embeddings": True, **hf})
    turned = hf.get("no_rope_layers") or all_but_every(size(hf, "no_rope_layer_interval", 4), config)  # 1 means RoPE
    if len(turned) < (layers := config.num_layers):
        raise CheckpointError(f"config.json has no_rope_layers for only {len(turned)} of its {layers} layers.")
    ropes = tuple(own if turns else None for own, turns in zip(config.ropes, turned))
    window = hf.get("sliding_window") if hf.get("use_sliding_window") else None
    return config.replace(ropes=ropes, windows=layer_windows(hf, window, [own is None for own in ropes]))


def phi3(hf: Json) -> ModelConfig:
    hf = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, **hf}
    settings = {**rope_settings(hf)}
    trained = "original_max_position_embeddings"
    if settings.get("rope_type", settings.get("type")) in ("su", "yarn", "longrope"):
        settings |= {"rope_type": "longrope", trained: size(hf, trained)}
    config = llama({**hf, "rope_scaling": settings, "rope_parameters": None}, "longrope", "partial")
    config = config.replace(windows=layer_windows({}, hf.get("sliding_window"), [True] * config.num_layers))
    if (own := config.ropes[0]) is None or own.scaling != "longrope":
        return config
    if {len(own.divisors), len(own.long_divisors)} != {pairs := int(config.attention.head_dim * own.share) // 2}:
        raise CheckpointError(f"config.json needs {pairs} numbers in each of short_factor and long_factor.")
    longest = config.max_model_len
    return config.replace(max_model_len=min(longest, own.trained_context), long_context=longest)


def olmo2(hf: Json) -> ModelConfig:
    require(hf, clip_qkv=None)
    config = llama({"rms_norm_eps": 1e-5, **hf})
    return config.replace(norm={"inputs": False, "outputs": True}, attention={"qk_norm": True, "joint_qk_norm": True})


def olmo3(hf: Json) -> ModelConfig:
    config = olmo2({**hf, "rope_parameters": None, "rope_scaling": None})
    windows = layer_windows(hf, hf.get("sliding_window", 4096), all_but_every(4, config))
    theta = (hf.get("rope_parameters") or {}).get("rope_theta") or hf.get("rope_theta", 5e5)
    return config.replace(windows=windows, ropes=ropes_by_window(hf, windows, (theta, theta)))


FAMILIES = {
    "llama": Family(llama, NAMES),
    "mistral": Family(mistral, NAMES, architecture="MistralForCausalLM"),
    "ministral": Family(mistral, NAMES, architecture="MinistralForCausalLM"),
    "ministral3": Family(ministral3, NAMES, architecture="Ministral3ForCausalLM"),
    "qwen2": Family(qwen2, NAMES),
    "qwen3": Family(qwen3, NAMES, architecture="Qwen3ForCausalLM"),
    "granite": Family(granite, NAMES),
    "smollm3": Family(smollm3, NAMES),
    "phi3": Family(phi3, _PHI),
    "olmo2": Family(olmo2, _OLMO),
    "olmo3": Family(olmo3, _OLMO),
}
