"""Mixtures of experts on Llama's layers."""

from pdecode.errors import CheckpointError
from pdecode.loading.families.family import Family
from pdecode.loading.families.keys import Json, all_but_every, layer_windows, size
from pdecode.loading.families.llama import NAMES, granite, llama, mistral
from pdecode.models import ModelConfig


def each(router: str, block: str, *matrices: str) -> dict[str, str]:
    own = {f"experts.{ours}": f"{block}.{{expert}}.{name}" for ours, name in zip(("gate", "up", "down"), matrices)}
    return {"experts.router": router, **own}


def fused(router: str, block: str, both: str = "gate_up_proj", down: str = "down_proj") -> dict[str, str]:
    own = {f"experts.{ours}.weight": f"{block}.{name}" for ours, name in (("gate", both), ("up", both), ("down", down))}
    return {"experts.router": router, **own}


QWEN = each("mlp.gate", "mlp.experts", "gate_proj", "up_proj", "down_proj"), fused("mlp.gate", "mlp.experts")
_MIXTRAL = each("block_sparse_moe.gate", "block_sparse_moe.experts", "w1", "w3", "w2"), QWEN[1]
_GRANITE = (
    fused("block_sparse_moe.router.layer", "block_sparse_moe", "input_linear.weight", "output_linear.weight"),
    fused("block_sparse_moe.router", "block_sparse_moe.experts"),
)
_OSS = fused("mlp.router", "mlp.experts")
_OSS |= {ours.replace("weight", "bias"): f"{theirs}_bias" for ours, theirs in _OSS.items() if "weight" in ours}
_OSS_ROPE = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


def granite_moe(hf: Json) -> ModelConfig:
    return with_experts(granite(hf), hf, size(hf, "intermediate_size"), (8, 2))


def mixtral(hf: Json) -> ModelConfig:
    defaults = {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131_072}
    return with_experts(mistral({**defaults, **hf}), hf, size(hf, "intermediate_size"), (8, 2))


def qwen3_moe(hf: Json) -> ModelConfig:
    window = hf.get("sliding_window", 4096) if hf.get("use_sliding_window") else None
    config, period = llama({"max_position_embeddings": 32_768, **hf}), size(hf, "decoder_sparse_step", 1)
    dense = tuple(i for i in range(config.num_layers) if i in (hf.get("mlp_only_layers") or ()) or (i + 1) % period)
    windows = layer_windows({}, window, [True] * config.num_layers)
    config = config.replace(windows=windows, attention={"qk_norm": True}, moe={"dense_layers": dense})
    config = with_experts(config, hf, size(hf, "moe_intermediate_size", 768), (128, 8))
    return config.replace(moe={"renormalize": bool(hf.get("norm_topk_prob"))})


def gpt_oss(hf: Json) -> ModelConfig:
    defaults = {"head_dim": 64, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5}
    turning = hf.get("rope_parameters") or _OSS_ROPE
    config = llama({**defaults, "attention_bias": True, **hf, "rope_parameters": turning})
    return with_experts(config, hf, size(hf, "intermediate_size"), (128, 4)).replace(
        windows=layer_windows(hf, hf.get("sliding_window", 128), all_but_every(2, config)),
        attention={"sinks": True},
        moe={"bias": True, "clamp": (float(hf.get("swiglu_alpha", 1.702)), float(hf.get("swiglu_limit", 7)))},
    )


def with_experts(config: ModelConfig, hf: Json, width: int, usual: tuple[int, int]) -> ModelConfig:
    """`usual` is how many experts the family has, and how many of them a token chooses, unless the config says."""
    count = size(hf, "num_local_experts" if "num_local_experts" in hf else "num_experts", usual[0])
    chosen = size(hf, "num_experts_per_tok", usual[1])
    if chosen > count:
        raise CheckpointError(f"config.json lets a token choose {chosen} of only {count} experts.")
    if config.mlp.activation == "gelu":
        raise CheckpointError("Experts with the activation 'gelu' are not supported; 'silu' and 'gelu_new' are.")
    has_dense = config.moe.dense_layers or config.moe.shared_expert
    mlp_width = config.mlp.intermediate_size if has_dense else chosen * width  # by which drafters and scratch are sized
    moe = {"num_experts": count, "top_k": chosen, "intermediate_size": width}
    return config.replace(moe=moe, mlp={"intermediate_size": mlp_width})


FAMILIES = {
    "granitemoe": Family(granite_moe, NAMES, expert_names=_GRANITE),
    "mixtral": Family(mixtral, NAMES, expert_names=_MIXTRAL),
    "qwen3_moe": Family(qwen3_moe, NAMES, expert_names=QWEN, architecture="Qwen3MoeForCausalLM"),
    "gpt_oss": Family(
        gpt_oss,
        NAMES | {"sinks": "self_attn.sinks"},
        expert_names=(_OSS,),
        transposed=r"experts\.\w+_proj$",
        blocks={"gate_up_proj": lambda config: config.moe.intermediate_size},
    ),
}
