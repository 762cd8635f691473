"""Tiny checkpoints with seeded random weights, in each family's own file format, written without pdecode."""

import dataclasses
import json
import string
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, END, MASK = 320, 2, 3  # the tokenizer is narrower than the logits
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
MERGES = [
    '" :',
    '{ "',
    '" ,',
    '" }',
    "t r",
    "tr u",
    "tru e",
    "Ġ t",
    "h e",
    "Ġt he",
    "i n",
    "Ġ Ġ",
    "1 0",
    "Ã ©",
    ". Ċ",
    "n a",
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a\n{{ opening }}{% endif %}"
)

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": END,
    "bos_token_id": 0,
    "pad_token_id": None,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
_GEMMA = _SIZES | {
    "model_type": "gemma3_text",
    "tie_word_embeddings": True,
    "num_hidden_layers": 3,
    "sliding_window": 6,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 24,
    "rope_theta": 1e5,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    "final_logit_softcapping": 5.0,
}
_GRANITE = _SIZES | {"tie_word_embeddings": True, "embedding_multiplier": 3.0, "attention_multiplier": 0.1}
_GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 1.5}
EXPERT_FAMILIES = ("granitemoe", "mixtral", "qwen3_moe")
CONFIGS = {
    "llama": _SIZES | {"model_type": "llama", "rope_theta": 1e4},
    "llama3": _SIZES
    | {"model_type": "llama", "head_dim": 24, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    | {"rope_theta": 500.0, "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": _SIZES
    | {"model_type": "mistral", "sliding_window": 7, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    "qwen2": _SIZES | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _SIZES | {"model_type": "qwen3", "head_dim": 32, "rope_parameters": _YARN},
    "gpt2": {"model_type": "gpt2", "vocab_size": VOCAB + 3, "n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 64}
    | {"eos_token_id": END, "bos_token_id": 0},
    "gemma3": _GEMMA,
    "granite": _GRANITE | {"model_type": "granite"},
    "granitemoe": _GRANITE
    | {"model_type": "granitemoe", "num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 64},
    "mixtral": _SIZES | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 9, "intermediate_size": 40},
    "qwen3_moe": _SIZES
    | {"model_type": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "dream": _SIZES | {"model_type": "Dream", "mask_token_id": MASK, "rope_theta": 1e3},
    "llada": {"model_type": "llada", "vocab_size": VOCAB - 20, "embedding_size": VOCAB, "d_model": 64, "n_heads": 4}
    | {"n_kv_heads": 2, "n_layers": 2, "mlp_hidden_size": 96, "max_sequence_length": 256, "weight_tying": False}
    | {"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms", "rope": True, "rope_theta": 500.0}
    | {"rms_norm_eps": 1e-5, "eos_token_id": END, "mask_token_id": MASK, "pad_token_id": 0},
    "nemotron": _SIZES
    | {"model_type": "nemotron_labs_diffusion", "mask_token_id": MASK, "block_size": 4, "sliding_window": None}
    | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0}},
}
_QWEN35 = _SIZES | {"model_type": "qwen3_5_text", "num_hidden_layers": 3, "full_attention_interval": 2}
_QWEN35 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "partial_rotary_factor": 0.5,
}
_QWEN35 |= {"linear_value_head_dim": 16}
_GEMMA4 = _SIZES | {
    "model_type": "gemma4_text",
    "tie_word_embeddings": True,
    "sliding_window": 6,
    "global_head_dim": 32,
}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
_ROUTED = {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32, "num_global_key_value_heads": 1}
_FACTORS = {"short_factor": [1, 1.3, 1.9, 2.2, 3, 4.5], "long_factor": [1.1, 2, 5, 9, 20, 31]}
LISTED = {  # their tensors' names and shapes are transformers' own: see scripts/fixtures/reference_logits.py
    "smollm3": _SIZES
    | {"model_type": "smollm3", "no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 9},
    "phi3": _SIZES
    | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 64,
        "sliding_window": 11,
    }
    | {"rope_scaling": {"type": "longrope"} | _FACTORS},
    "olmo3": _SIZES
    | {"model_type": "olmo3", "sliding_window": 6, "layer_types": _GEMMA4["layer_types"], "rope_scaling": _YARN},
    "ministral3": _SIZES | {"model_type": "ministral3", "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.4}},
    "gpt_oss": _SIZES
    | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
    | {"sliding_window": 6, "swiglu_limit": 1.5, "rope_parameters": _YARN | {"truncate": False}},
    "qwen3_5": _QWEN35,
    "qwen3_5_moe": _QWEN35
    | {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"shared_expert_intermediate_size": 48},
    "lfm2": _SIZES
    | {"model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 24, "conv_bias": True},
    "gemma4": _GEMMA4
    | {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *_GEMMA4["layer_types"] * 2]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 5.0}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB},
    "gemma4_moe": _GEMMA4 | _ROUTED | {"enable_moe_block": True, "attention_k_eq_v": True},
    "gemma4_unified": _GEMMA4 | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True},
    "gemma2": _SIZES
    | {"model_type": "gemma2", "tie_word_embeddings": True, "sliding_window": 6, "query_pre_attn_scalar": 24}
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 5.0, "rope_theta": 300.0, "head_dim": 64},
    "qwen3_next": _QWEN35
    | {"model_type": "qwen3_next", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"shared_expert_intermediate_size": 48},
    "ministral": _SIZES | {"model_type": "ministral", "sliding_window": 6, "layer_types": _GEMMA4["layer_types"]},
    "olmo2": _SIZES | {"model_type": "olmo2", "rope_parameters": _YARN},
}
_ASSISTING = _GEMMA4 | {"hidden_size": 32, "vocab_size_per_layer_input": 0}
_SEEING = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim", "position_embedding_size"), 8)
_SEEING |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "patch_size"), 1)
OTHERS = {  # which are no causal models
    "diffusion_gemma": {"model_type": "diffusion_gemma", "canvas_length": 8, "vision_config": _SEEING}
    | {"text_config": _GEMMA4 | _ROUTED | {"model_type": "diffusion_gemma_text"}},
    "gemma4_assistant": {"model_type": "gemma4_assistant", "backbone_hidden_size": 64, "text_config": _ASSISTING}
    | {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 5},
}
CONFIGS |= LISTED | OTHERS
PROBE = (np.arange(40) * 37 + 11) % 300  # the tokens whose logits are compared with other implementations


def shapes(family, config):
    if family in LISTED | OTHERS:
        return json.loads((ROOT / "tests" / "data" / "tensor_shapes.json").read_text())[family]
    if family == "gpt2":
        width = config["n_embd"]
        layer = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
        layer |= {"ln_2": (width,), "mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}
        named = {f"h.{i}.{name}": shape for i in range(2) for name, shape in layer.items()} | {"ln_f": (width,)}
        named = {
            f"{n}.{kind}": s if kind == "weight" else s[-1:] for n, s in named.items() for kind in ("weight", "bias")
        }
        return named | {"wte.weight": (config["vocab_size"], width), "wpe.weight": (config["n_positions"], width)}
    if family == "llada":
        layer = {"attn_norm": (64,), "q_proj": (64, 64), "k_proj": (32, 64), "v_proj": (32, 64), "attn_out": (64, 64)}
        layer |= {"ff_norm": (64,), "ff_proj": (96, 64), "up_proj": (96, 64), "ff_out": (64, 96)}
        named = {f"blocks.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
        named |= {"wte": (VOCAB, 64), "ln_f": (64,), "ff_out": (VOCAB, 64)}
        return {f"model.transformer.{name}.weight": shape for name, shape in named.items()}

    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    matrices = {"self_attn.q_proj": (queries, width), "self_attn.k_proj": (keys, width)}
    matrices |= {"self_attn.v_proj": (keys, width), "self_attn.o_proj": (width, queries)}
    matrices |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head} if family in ("qwen3", "qwen3_moe", "gemma3") else {}
    norms |= {"pre_feedforward_layernorm": width, "post_feedforward_layernorm": width} if family == "gemma3" else {}
    biased = list(matrices)[: {"llama3": 7, "qwen2": 3, "dream": 3}.get(family, 0)]
    layer = {f"{name}.weight": shape for name, shape in matrices.items()}
    layer |= {f"{name}.weight": (size,) for name, size in norms.items()} | {
        f"{n}.bias": matrices[n][:1] for n in biased
    }
    body, top = ("encoder", "diffusion_head") if family == "nemotron" else ("model", "lm_head")
    named = {f"{body}.layers.{i}.{n}": s for i in range(config["num_hidden_layers"]) for n, s in layer.items()}
    for i in range(config["num_hidden_layers"]):
        if family in EXPERT_FAMILIES and i not in config.get("mlp_only_layers", ()):
            named = {name: shape for name, shape in named.items() if f".{i}.mlp." not in name}
            named |= {f"model.layers.{i}.{name}.weight": shape for name, shape in expert_shapes(family, config).items()}
    named |= {f"{body}.embed_tokens.weight": (config["vocab_size"], width), f"{body}.norm.weight": (width,)}
    return named if config["tie_word_embeddings"] else named | {f"{top}.weight": (config["vocab_size"], width)}


def expert_shapes(family, config):
    count, width = config.get("num_experts") or config["num_local_experts"], config["hidden_size"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    if family == "granitemoe":
        named = {"router.layer": (count, width), "input_linear": (count, 2 * inner, width)}
        return {f"block_sparse_moe.{n}": s for n, s in (named | {"output_linear": (count, width, inner)}).items()}
    block, *names = (
        "block_sparse_moe w1 w3 w2".split() if family == "mixtral" else "mlp gate_proj up_proj down_proj".split()
    )
    each = list(zip(names, [(inner, width), (inner, width), (width, inner)]))
    return {f"{block}.gate": (count, width)} | {f"{block}.experts.{e}.{n}": s for e in range(count) for n, s in each}


def weights(family, seed=0, **changes):
    """Large enough that a wrong layer shows. RandomState's stream is frozen, so stored references stay right."""
    rng = np.random.RandomState(seed)

    def draw(name, shape):
        if name.endswith("token_ordering"):
            return rng.permutation(shape[0])
        if len(shape) >= 2:
            return rng.normal(0, 1 if "embed" in name and family == "llama" else 0.2, shape).astype(np.float32)
        return rng.normal(
            1 if name.endswith(("weight", "scalar", "scale")) and family != "gemma3" else 0, 0.2, shape
        ).astype(np.float32)

    return {n: draw(n, shape) for n, shape in shapes(family, CONFIGS[family] | changes).items()}


def head_weights(family):
    """Qwen3.5's own drafter, as it lies beside the model."""
    rng, layer = np.random.RandomState(5), "model.layers.1."
    own = {f"layers.0.{name.removeprefix(layer)}": x for name, x in weights(family, 1).items() if layer in name}
    own |= {
        f"{name}.weight": rng.normal(0, 0.2, 64) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    return {f"mtp.{name}": np.float32(x) for name, x in (own | {"fc.weight": rng.normal(0, 0.1, (64, 128))}).items()}


def write(folder, family, tensors=None, seed=0, tokenizer=True, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | changes))
    save_file(tensors or weights(family, seed, **changes), folder / "model.safetensors", {"format": "pt"})
    if tokenizer:
        make_tokenizer().save_pretrained(folder)
    return folder


def make_tokenizer(thinking=False):
    """Byte-level, so that characters are split over tokens. Like Llama's, it adds a start token."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *(m.replace(" ", "") for m in MERGES)]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [tuple(m.split()) for m in MERGES])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|endoftext|> $A", None, [(SPECIAL[0], 0)])
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<think>", "</think>"] * thinking)
    template = TEMPLATE.replace("{{ opening }}", "{{ '<think>' if enable_thinking }}") if thinking else TEMPLATE
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=SPECIAL[0], eos_token=SPECIAL[2], chat_template=template
    )


def make_piece_tokenizer(kind):
    """With SentencePiece's "▁" for a space: Llama 2's BPE with "byte fallback", or a "unigram" one."""
    import tokenizers
    from tokenizers import decoders
    from transformers import PreTrainedTokenizerFast

    pieces = [*SPECIAL, "<s>", "<unk>", "▁", *"abcosux<>|é", "▁a", "▁c", "ab"]
    if kind == "unigram":
        model = tokenizers.models.Unigram([(piece, -1.0) for piece in [*pieces, "\n", "\ufffd"]], pieces.index("<unk>"))
        decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        vocabulary = {piece: i for i, piece in enumerate([*pieces, *(f"<0x{byte:02X}>" for byte in range(256))])}
        model = tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "c"), ("a", "b")], byte_fallback=True)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        decoder = decoders.Sequence(steps)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False), decoder
    backend.add_special_tokens([*SPECIAL, "<s>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIAL[2], chat_template=TEMPLATE)


def scripted(lm, tokens):
    """The Llama, changed so that each of the `tokens`, which must be distinct, is followed by the next."""
    model = lm.model
    head = np.zeros(model.head.weight.shape, np.float32)
    head[tokens[1:]] = np.asarray(model.embedding.weight)[tokens[:-1]]
    silent = {name: 0 * x for name, x in model.arrays().items() if name.endswith((".output.weight", ".down.weight"))}
    return lm.replace(model=model.with_arrays(silent | {"head.weight": model.head.weight * 0 + head}))


def configured(model, **changes):
    """The same weights under other settings."""
    from pdecode.models import Placement, abstract_model, with_arrays

    plan = abstract_model(model.config.replace(**changes), Placement(model.dtype, kernels=model.kernels))
    return with_arrays(plan, model.arrays()).replace(spelling=model.spelling)


def on_device(lm, **changes):
    """The model, told that its device is otherwise: `wide=True` runs an accelerator's forms on this CPU."""
    return lm.replace(model=lm.model.replace(target=dataclasses.replace(lm.model.device, **changes)))


def words(seed, count):
    return np.random.default_rng(seed).integers(4, 260, count).tolist()


def recital(letter, count=14):
    """The letters that follow one, going round."""
    return (string.ascii_uppercase * 2).partition(letter)[2][:count]


def alphabet_rows():
    return [
        {"prompt": lead + x, "completion": recital(x)} for x in string.ascii_uppercase for lead in ("", "go ", "from ")
    ]


def shared_data(name):
    """The rows of a public data file, which lies outside the repository."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not here")
    return [json.loads(line) for line in path.read_text().split("\n") if line]
