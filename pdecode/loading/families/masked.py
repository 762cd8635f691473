"""The families that were trained on masks."""

import functools

from pdecode.loading.families.family import Family
from pdecode.loading.families.keys import Json, require, size
from pdecode.loading.families.llama import NAMES, llama, mistral, qwen2
from pdecode.models import ModelConfig

_LLADA = {
    "embedding": "wte",
    "final_norm": "ln_f",
    "layers": "blocks",
    "attention_norm": "attn_norm",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "output": "attn_out",
    "mlp_norm": "ff_norm",
    "gate": "ff_proj",
    "up": "up_proj",
    "down": "ff_out",
}


def llada(hf: Json) -> ModelConfig:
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
    return llama(renamed).replace(causal=False, mask_token=hf["mask_token_id"], attention={"qkv_bias": bias})


def dream(hf: Json) -> ModelConfig:
    require(hf, use_sliding_window=False)
    return qwen2(hf).replace(causal=False, shifted=True, mask_token=hf.get("mask_token_id", 151_666))


def nemotron_diffusion(hf: Json) -> ModelConfig:
    config = mistral({"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, **hf})
    return config.replace(mask_token=hf["mask_token_id"], block_size=size(hf, "block_size", 32))


_OWN_CODE = functools.partial(Family, tokenizer="PreTrainedTokenizerFast", own_code=True)
FAMILIES = {
    "llada": _OWN_CODE(llada, _LLADA, ("model.transformer.",), ("model.transformer.ff_out",)),
    "Dream": _OWN_CODE(dream, NAMES, tokenizer="Qwen2Tokenizer"),
    "nemotron_labs_diffusion": _OWN_CODE(nemotron_diffusion, NAMES, ("encoder.",), ("diffusion_head",)),
}
