"""Writes an EAGLE-3 or a DFlash as the Hugging Face folder that vLLM and SGLang read."""

import json
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from pdecode.errors import CheckpointError
from pdecode.loading.drafters.reading import published_name
from pdecode.loading.families.ropes import rope_keys
from pdecode.models import ModelConfig, Transformer, named_linears, unquantized_arrays
from pdecode.models.drafts.dflash import DFlash
from pdecode.models.drafts.eagle import Eagle
from pdecode.models.names import named_arrays
from pdecode.ops import gathered

_RETRAIN = "pdecode 0.1.0 trained such drafters. Train it again, which now gives one that both read."


def drafter_config(target: Transformer) -> dict[str, Any]:
    """Returns the config.json of a model's draft, or refuses one that has no such form."""
    draft: Any = target.draft
    if type(draft) not in (Eagle, DFlash) or draft.fusion is None or draft.joint_norm is not None:
        raise CheckpointError("to='drafter' needs a model whose draft is an EAGLE-3 or a DFlash, as train makes them.")
    config: ModelConfig = draft.config
    keys = {
        "model_type": "qwen3" if config.attention.qk_norm else "llama",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.mlp.intermediate_size,
        "hidden_act": config.mlp.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.attention.num_heads,
        "num_key_value_heads": config.attention.num_kv_heads,
        "head_dim": config.attention.head_dim,
        "attention_bias": config.attention.qkv_bias,
        "max_position_embeddings": config.max_model_len,
        "rms_norm_eps": config.norm.eps,
        **rope_keys(config.ropes[0]),
        "tie_word_embeddings": False,
        "torch_dtype": _stored_type(draft),
        "target_hidden_size": target.config.hidden_size,
        "num_target_layers": target.config.num_layers,
    }
    if window := next(filter(None, config.windows), None):
        kinds = ["sliding_attention" if own else "full_attention" for own in config.windows]
        keys |= {"sliding_window": window, "use_sliding_window": True, "layer_types": kinds}
    layers = [at if at >= 0 else at + target.config.num_layers for at in draft.target_layers]
    return keys | (_eagle_keys(draft, layers) if type(draft) is Eagle else _dflash_keys(draft, layers))


def _eagle_keys(draft: Eagle, layers: list[int]) -> dict[str, Any]:
    """vLLM names a state by the layer that reads it, and SGLang by the layer that wrote it."""
    is_llamas = not draft.config.attention.qk_norm
    if not is_llamas or draft.normed_residual:
        warnings.warn(f"vLLM reads this drafter, but SGLang lacks its norms. {_RETRAIN}", stacklevel=5)
    return {
        "architectures": ["LlamaForCausalLMEagle3" if is_llamas else "Eagle3Qwen3ForCausalLM"],
        "draft_vocab_size": draft.config.vocab_size if draft.vocabulary is None else len(draft.vocabulary),
        "eagle_aux_hidden_state_layer_ids": [at + 1 for at in layers],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": layers, "use_aux_hidden_state": True},
        "fc_norm": bool(draft.part_norms),
        "norm_before_residual": draft.normed_residual,
        "norm_output": draft.normed_feedback,
    }


def _dflash_keys(draft: DFlash, layers: list[int]) -> dict[str, Any]:
    if draft.part_norms or draft.mask_embedding is not None:
        raise CheckpointError(f"Neither vLLM nor SGLang has this drafter's norms and its learned mask. {_RETRAIN}")
    if draft.shifted or len(set(draft.ordered)) > 1:
        raise CheckpointError("This DFlash was not trained by pdecode. Use the folder that it came from.")
    return {
        "architectures": ["DFlashDraftModel"],
        "block_size": draft.slots,
        "is_causal": draft.ordered[0],
        "dflash_config": {
            "target_layer_ids": layers,
            "mask_token_id": draft.config.mask_token,
            "causal": draft.ordered[0],
        },
    }


def write_drafter(target: Transformer, keys: dict[str, Any], staging: Path) -> None:
    """A DFlash borrows its target's whole head. An EAGLE-3 has rows of its own, with tables of their ids."""
    draft: Any = target.draft
    is_eagle, ids = type(draft) is Eagle, draft.vocabulary
    draft = draft.replace(head=(draft.head or target.output) if is_eagle else None, vocabulary=None)
    nodes = named_arrays(draft) | {f"{name}.weight": linear for name, linear in named_linears(draft).items()}
    tensors = {}
    for name in unquantized_arrays(jax.eval_shape(lambda: draft)):
        array = np.asarray(gathered(nodes[name])).astype(_stored_type(draft))
        tensors[published_name(name, is_eagle, "midlayer." if is_eagle else "layers.0.")] = array
    if is_eagle:
        ids = np.arange(draft.config.vocab_size) if ids is None else np.asarray(ids, np.int64)
        tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(draft.config.vocab_size), ids)}
    if jax.process_index() == 0:
        (staging / "config.json").write_text(json.dumps(keys, indent=2) + "\n")
        save_file(tensors, staging / "model.safetensors", {"format": "pt"})


def _stored_type(draft: Any) -> str:
    """Its readers run it in their target's type, which is bfloat16 unless that has to be wide."""
    return "float32" if draft.fusion.weight.dtype == jnp.float32 else "bfloat16"
