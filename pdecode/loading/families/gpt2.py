"""GPT-2."""

from pdecode.loading.families.family import Family
from pdecode.loading.families.keys import Json, activation, require, size
from pdecode.models import AttentionConfig, MLPConfig, ModelConfig, NormConfig

_NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "final_norm": "ln_f",
    "layers": "h",
    "attention_norm": "ln_1",
    "query": "attn.c_attn",
    "key": "attn.c_attn",
    "value": "attn.c_attn",
    "output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


def gpt2(hf: Json) -> ModelConfig:
    require(hf, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    layers, heads, width = size(hf, "n_layer"), size(hf, "n_head"), size(hf, "n_embd")
    head_dim, inner = width // heads, size(hf, "n_inner", 4 * width)
    return ModelConfig(
        vocab_size=size(hf, "vocab_size"),
        hidden_size=width,
        max_model_len=size(hf, "n_positions", 1024),
        windows=(None,) * layers,
        ropes=(None,) * layers,
        attention=AttentionConfig(heads, heads, head_dim, head_dim**-0.5, qkv_bias=True, output_bias=True),
        mlp=MLPConfig(inner, activation(hf.get("activation_function", "gelu_new")), gated=False, bias=True),
        norm=NormConfig(float(hf.get("layer_norm_epsilon", 1e-5)), centered=True),
        tied=bool(hf.get("tie_word_embeddings", True)),
        learned_positions=True,
    )


FAMILIES = {"gpt2": Family(gpt2, _NAMES, ("transformer.", ""), transposed=r"\.c_\w+\.weight$")}
