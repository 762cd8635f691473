"""The names under which arrays and settings are stored and shown. They never change, so the code's own names can.

Checkpoints of every format version, `arrays()`, `add_lora`'s targets and the families' tables all use stored names.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax

from pdecode.ops import Linear

# It goes from a piece of a path in the pytree to that piece of the stored name. The first entry that fits is taken.
STORED_ARRAYS = {
    "mixer_norm.": "attention_norm.",
    "mixer_output_norm.": "attention_output_norm.",
    "mixer.gate.": "attention_gate.",
    "mixer.input_gate.": "key.",
    "mixer.output_gate.": "query.",
    **{f"mixer.{name}.": f"delta.{name}." for name in ("strength", "decay", "decay_bias", "log_rates", "norm")},
    "mixer.": "",
    "mlp.router.": "experts.router.",
    "mlp.shared_expert_gate.": "dense_share.",
    "mlp.shared_expert.": "",
    "mlp.norms.": "expert_norms.",
    "mlp.": "",
    "per_layer_input.": "own_input.",
}
# It goes from a field of `ModelConfig` to its name in manifests. A field that is not listed is stored under its path.
STORED_SETTINGS = {
    **{"vocab_size": "vocab", "hidden_size": "width", "max_model_len": "context"},
    **{"num_kv_shared_layers": "borrowing_layers", "per_layer_input_size": "layer_input_width"},
    **{"attention.num_heads": "heads", "attention.num_kv_heads": "key_heads", "attention.head_dim": "head_size"},
    **{"attention.qk_norm": "head_norms", "attention.joint_qk_norm": "joint_head_norms"},
    **{"attention.value_norm": "value_norms", "attention.gated": "gated_attention"},
    **{f"attention.{x}": x for x in ("query_scale", "qkv_bias", "output_bias", "sinks", "full_heads", "full_values")},
    **{"attention.logit_cap": "attention_cap", "recurrence.layers": "recurrent_layers", "recurrence.delta": "delta"},
    **{"recurrence.kernel_size": "taps", "recurrence.bias": "convolution_bias"},
    **{"mlp.intermediate_size": "mlp_width", "mlp.activation": "activation", "mlp.gated": "gated_mlp"},
    **{"mlp.bias": "mlp_bias", "mlp.kv_shared_intermediate_size": "borrowing_mlp_width"},
    **{"moe.num_experts": "experts", "moe.top_k": "chosen_experts", "moe.intermediate_size": "expert_width"},
    **{"moe.renormalize": "normalised_shares", "moe.dense_layers": "dense_layers", "moe.bias": "expert_bias"},
    **{"moe.clamp": "expert_clamp", "moe.shared_expert": "beside_experts", "norm.eps": "norm_eps"},
    **{"norm.centered": "layer_norm", "norm.offset": "norm_offset", "norm.inputs": "input_norms"},
    "norm.outputs": "output_norms",
}
_PIECES = re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, STORED_ARRAYS))})")


@functools.lru_cache(maxsize=2**14)
def _stored_name(path: tuple[Any, ...]) -> str:
    dotted = jax.tree_util.keystr(path, simple=True, separator=".") + "."
    return _PIECES.sub(lambda piece: STORED_ARRAYS[piece[0]], dotted)[:-1]


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def named_arrays(tree: Any) -> dict[str, Any]:
    """Returns the leaves under their stored names, such as `layers.3.query.weight`."""
    return {_stored_name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def with_arrays(tree: Any, arrays: Mapping[str, Any]) -> Any:
    """Returns `tree` with the named leaves replaced."""
    return jax.tree.map_with_path(lambda path, x: arrays.get(_stored_name(path), x), tree)


def named_linears(tree: Any) -> dict[str, Linear]:
    """Returns the linear layers under their stored names, such as `layers.3.query`."""
    return {_stored_name(path): x for path, x in jax.tree.leaves_with_path(tree, is_linear) if is_linear(x)}


def with_linears(tree: Any, linears: Mapping[str, Linear]) -> Any:
    """Returns `tree` with the named linear layers replaced."""
    return jax.tree.map_with_path(lambda path, x: linears.get(_stored_name(path), x), tree, is_leaf=is_linear)
