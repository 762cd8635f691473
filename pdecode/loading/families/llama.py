"""Llama, and the dense families that differ from it in little."""

import dataclasses

from pdecode.errors import CheckpointError
from pdecode.loading.families.family import Family
from pdecode.loading.families.keys import (
    Json,
    activation,
    all_but_every,
    layer_windows,
    require,
    rope,
    rope_settings,
    ropes_by_window,
    size,
)
from pdecode.models import Config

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


def llama(hf: Json, *more_ropes: str) -> Config:
    layers, heads = size(hf, "num_hidden_layers"), size(hf, "num_attention_heads")
    head_size = size(hf, "head_dim", size(hf, "hidden_size") // heads)
    turning = rope(hf, rope_settings(hf), hf.get("rope_theta", 1e4), *more_ropes)
    # Many configs keep the trained length here, and leave it to the factor to say how far positions are stretched.
    stretched = int(turning.trained_context * turning.factor) if turning.scaling in ("linear", "yarn") else 0
    return Config(
        vocab=size(hf, "vocab_size"),
        width=size(hf, "hidden_size"),
        heads=heads,
        key_heads=size(hf, "num_key_value_heads", heads),
        head_size=head_size,
        mlp_width=size(hf, "intermediate_size"),
        context=max(size(hf, "max_position_embeddings", 2048), stretched),
        windows=(None,) * layers,
        ropes=(turning,) * layers,
        query_scale=head_size**-0.5,
        norm_eps=float(hf.get("rms_norm_eps", 1e-6)),
        tied=bool(hf.get("tie_word_embeddings", False)),
        activation=activation(hf.get("hidden_act", "silu")),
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


def ministral3(hf: Json) -> Config:
    defaults = {"head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5, "sliding_window": None}
    return mistral({**defaults, **hf, "rope_parameters": hf.get("rope_parameters") or _MINISTRAL_ROPE})


def smollm3(hf: Json) -> Config:
    config = llama({"rope_theta": 2e6, "max_position_embeddings": 32_768, "tie_word_embeddings": True, **hf})
    turned = hf.get("no_rope_layers") or all_but_every(size(hf, "no_rope_layer_interval", 4), config)  # 1 means RoPE
    if len(turned) < config.layers:
        raise CheckpointError(f"config.json has no_rope_layers for only {len(turned)} of its {config.layers} layers.")
    ropes = tuple(own if turns else None for own, turns in zip(config.ropes, turned))
    window = hf.get("sliding_window") if hf.get("use_sliding_window") else None
    return dataclasses.replace(config, ropes=ropes, windows=layer_windows(hf, window, [own is None for own in ropes]))


def phi3(hf: Json) -> Config:
    hf = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, **hf}
    settings = {**rope_settings(hf)}
    trained = "original_max_position_embeddings"
    if settings.get("rope_type", settings.get("type")) in ("su", "yarn", "longrope"):
        settings |= {"rope_type": "longrope", trained: size(hf, trained)}
    config = llama({**hf, "rope_scaling": settings, "rope_parameters": None}, "longrope", "partial")
    config = dataclasses.replace(config, windows=layer_windows({}, hf.get("sliding_window"), [True] * config.layers))
    if (own := config.ropes[0]) is None or own.scaling != "longrope":
        return config
    if {len(own.divisors), len(own.long_divisors)} != {pairs := int(config.head_size * own.share) // 2}:
        raise CheckpointError(f"config.json needs {pairs} numbers in each of short_factor and long_factor.")
    return dataclasses.replace(config, context=min(config.context, own.trained_context), long_context=config.context)


def olmo2(hf: Json) -> Config:
    require(hf, clip_qkv=None)
    config = llama({"rms_norm_eps": 1e-5, **hf})
    return dataclasses.replace(config, input_norms=False, output_norms=True, head_norms=True, joint_head_norms=True)


def olmo3(hf: Json) -> Config:
    config = olmo2({**hf, "rope_parameters": None, "rope_scaling": None})
    windows = layer_windows(hf, hf.get("sliding_window", 4096), all_but_every(4, config))
    theta = (hf.get("rope_parameters") or {}).get("rope_theta") or hf.get("rope_theta", 5e5)
    return dataclasses.replace(config, windows=windows, ropes=ropes_by_window(hf, windows, (theta, theta)))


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
