"""The families in which most layers have a recurrent state in place of attention."""

import dataclasses

from pallas_kernels.launch import round_up
from pdecode.errors import CheckpointError
from pdecode.loading.families.experts import QWEN, with_experts
from pdecode.loading.families.family import Family
from pdecode.loading.families.keys import Json, all_but_every, layers_of_kind, require, size
from pdecode.loading.families.llama import NAMES, llama
from pdecode.models import ModelConfig

_QWEN = NAMES | {"attention_gate": "self_attn.q_proj"}
_QWEN_MOE = _QWEN | {name: f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}
_QWEN_MOE |= {"dense_share": "mlp.shared_expert_gate"}
_DELTA = {
    **dict.fromkeys(("query", "key", "value"), "linear_attn.in_proj_qkv"),
    "attention_gate": "linear_attn.in_proj_z",
    "output": "linear_attn.out_proj",
    "convolution": "linear_attn.conv1d",
    "delta.strength": "linear_attn.in_proj_b",
    "delta.decay": "linear_attn.in_proj_a",
    "delta.decay_bias": "linear_attn.dt_bias",
    "delta.log_rates": "linear_attn.A_log",
    "delta.norm": "linear_attn.norm",
}
_NEXT_DELTA = _DELTA | dict.fromkeys(("query", "key", "value", "attention_gate"), "linear_attn.in_proj_qkvz")
_NEXT_DELTA |= dict.fromkeys(("delta.strength", "delta.decay"), "linear_attn.in_proj_ba")
_LFM = NAMES | {
    "final_norm": "embedding_norm",
    "attention_norm": "operator_norm",
    "output": "self_attn.out_proj",
    "query_norm": "self_attn.q_layernorm",
    "key_norm": "self_attn.k_layernorm",
    "mlp_norm": "ffn_norm",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
}
_CONVOLUTION = {
    **dict.fromkeys(("key", "query", "value"), "conv.in_proj"),
    "output": "conv.out_proj",
    "convolution": "conv.conv",
}
_HEADS, _DELTA_HEADS = (lambda config: config.attention.num_heads), (lambda config: config.recurrence.delta[0])
_DELTA_SIZES = {"num_key_heads": 16, "num_value_heads": 32, "key_head_dim": 128, "value_head_dim": 128}


def qwen3_5(hf: Json) -> ModelConfig:
    require(hf, attn_output_gate=True, hidden_act="silu", mlp_only_layers=[], decoder_sparse_step=1)
    config = llama({"head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25, **hf}, "partial")
    key_heads, heads, keys, values = (size(hf, f"linear_{key}", usual) for key, usual in _DELTA_SIZES.items())
    if heads % key_heads:
        raise CheckpointError(f"config.json has {heads} linear value heads, no multiple of its {key_heads} key heads.")
    recurrent = layers_of_kind(hf, "linear_attention", all_but_every(size(hf, "full_attention_interval", 4), config))
    config = _with_states(config, recurrent, size(hf, "linear_conv_kernel_dim", 4))
    recurrence = {"kind": "gated_delta_net", "delta": (key_heads, heads, keys, values)}
    return config.replace(recurrence=recurrence, attention={"gated": True}, norm={"offset": 1.0})


def qwen3_5_moe(hf: Json) -> ModelConfig:
    require(hf, norm_topk_prob=True)
    config = qwen3_5({**hf, "intermediate_size": size(hf, "shared_expert_intermediate_size", 512)})
    config = config.replace(moe={"shared_expert": "gated"})
    return with_experts(config, hf, size(hf, "moe_intermediate_size", 512), (256, 8))


def qwen3_next(hf: Json) -> ModelConfig:
    return qwen3_5_moe({"num_experts": 512, "num_experts_per_tok": 10, **hf})


def lfm2(hf: Json) -> ModelConfig:
    inner = size(hf, "block_ff_dim", hf.get("intermediate_size", 12_288))
    stretch = hf.get("block_ffn_dim_multiplier", 1)
    if hf.get("block_auto_adjust_ff_dim", True):
        inner = 2 * inner // 3
        inner = inner if stretch is None else round_up(int(stretch * inner), size(hf, "block_multiple_of", 256))
    renamed = {
        "intermediate_size": inner,
        "rms_norm_eps": hf.get("norm_eps", 1e-5),
        "tie_word_embeddings": hf.get("tie_embedding", hf.get("tie_word_embeddings", True)),
    }
    config = llama({"rope_theta": 1e6, "max_position_embeddings": 128_000, **hf, **renamed})
    attending = range(config.num_layers) if hf.get("full_attn_idxs") is None else hf["full_attn_idxs"]
    recurrent = layers_of_kind(hf, "conv", [layer not in attending for layer in range(config.num_layers)])
    config = _with_states(config, recurrent, size(hf, "conv_L_cache", 3))
    return config.replace(recurrence={"bias": bool(hf.get("conv_bias"))})


def _with_states(config: ModelConfig, recurrent: list[bool], taps: int) -> ModelConfig:
    if taps < 2:
        raise CheckpointError("config.json gives its convolutions one tap, and pdecode needs at least two.")
    layers = tuple(layer for layer, has in enumerate(recurrent) if has)
    return config.replace(recurrence={"layers": layers, "kernel_size": taps}, attention={"qk_norm": True})


_DENSE = Family(qwen3_5, _QWEN, recurrent_names=_DELTA, blocks={"q_proj": _HEADS}, architecture="Qwen3_5ForCausalLM")
FAMILIES = {
    "qwen3_5_text": _DENSE,
    "qwen3_5_moe_text": dataclasses.replace(
        _DENSE, read=qwen3_5_moe, names=_QWEN_MOE, expert_names=QWEN, architecture="Qwen3_5MoeForCausalLM"
    ),
    "qwen3_next": Family(
        qwen3_next,
        _QWEN_MOE,
        expert_names=QWEN,
        recurrent_names=_NEXT_DELTA,
        blocks={"q_proj": _HEADS, "in_proj_qkvz": _DELTA_HEADS, "in_proj_ba": _DELTA_HEADS},
    ),
    "lfm2": Family(lfm2, _LFM, recurrent_names=_CONVOLUTION),
}
