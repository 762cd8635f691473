"""Reads a Tunix model's settings and arrays as pdecode's. No array leaves the devices."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from tunix.models.llama3 import model as llama3

from pdecode import sharding
from pdecode.errors import CheckpointError

_CONTEXT = 2**20  # Tunix's models name none, and their positions are not stretched to one
# Tunix's name: the arrays that it holds side by side, and for a matrix the axes of its inputs.
_ARRAYS: dict[str, tuple[str, tuple[int, ...]]] = {
    "embedder.input_embedding": ("embedding.weight", (1,)),
    "lm_head.w": ("head.weight", (0,)),
    **{f"attn.{name[0]}_proj.w": (f"{name}.weight", (0,)) for name in ("query", "key", "value")},
    **{f"attn.{name[0]}_bias": (f"{name}.bias", ()) for name in ("query", "key", "value")},
    **{f"attn.{name}.w": ("output.weight", (0, 1)) for name in ("o_proj", "attn_vec_einsum")},
    "attn.q_einsum.w": ("query.weight", (1,)),
    "attn.kv_einsum.w": ("key.weight value.weight", (2,)),
    "attn.qkv_einsum.w": ("query.weight key.weight value.weight", (2,)),
    **{f"mlp.{name}_proj.kernel": (f"{name}.weight", (0,)) for name in ("gate", "up", "down")},
    **{f"mlp.{name}_proj": (f"experts.{name}.weight", (1,)) for name in ("gate", "up", "down")},
    "mlp.router.kernel": ("experts.router.weight", (0,)),
}
_NORMS = {
    "final_norm": ("final_norm.w", "final_norm.scale"),
    "attention_norm": ("input_layernorm.w", "pre_attention_norm.scale"),
    "mlp_norm": ("post_attention_layernorm.w", "pre_ffw_norm.scale"),
    "query_norm": ("attn.q_norm.w", "attn._query_norm.scale"),
    "key_norm": ("attn.k_norm.w", "attn._key_norm.scale"),
    "attention_output_norm": ("post_attention_norm.scale",),
    "mlp_output_norm": ("post_ffw_norm.scale",),
}
_ARRAYS |= {theirs: (f"{ours}.weight", ()) for ours, names in _NORMS.items() for theirs in names}
_NOT_TEXT = ("vision_encoder.", "embedder.mm_")


def config_of(actor: Any) -> dict[str, Any]:
    """Returns the actor's configuration as a `config.json`.

    It follows what Tunix computes, even where that departs from the published model.
    """
    modules = [kind.__module__.split(".") for kind in type(actor).__mro__]
    family = next((path[2] for path in modules if path[:2] == ["tunix", "models"]), type(actor).__name__)
    if family not in ("llama3", "qwen2", "qwen3", "gemma3"):
        raise CheckpointError(f"pdecode's rollouts take Tunix's llama3, qwen2, qwen3 and gemma3, and not {family}.")
    own = actor.config
    sizes = {
        "hidden_size": own.embed_dim,
        "intermediate_size": own.hidden_dim,
        "num_hidden_layers": own.num_layers,
        "num_attention_heads": own.num_heads,
        "num_key_value_heads": own.num_kv_heads,
        "head_dim": own.head_dim,
        "max_position_embeddings": _CONTEXT,
    }
    if family == "gemma3":
        return sizes | _gemma(own)
    sizes |= {"vocab_size": own.vocab_size, "rope_theta": own.rope_theta, "rms_norm_eps": own.norm_eps}
    if family == "llama3":
        return sizes | {"model_type": "llama", "tie_word_embeddings": own.weight_tying, "rope_theta": _llama_theta(own)}
    sizes |= {"model_type": family, "tie_word_embeddings": own.use_tied_embedding}
    if not getattr(own, "num_experts", None):
        return sizes
    experts = {"num_experts": own.num_experts, "num_experts_per_tok": own.num_experts_per_tok, "norm_topk_prob": True}
    return sizes | experts | {"model_type": "qwen3_moe", "moe_intermediate_size": own.hidden_dim}


def _llama_theta(own: Any) -> float:
    """In Tunix 0.1.8, Llama's attention never reads the config's, and has no Llama 3 scaling either."""
    if "rope_theta" in inspect.getsource(llama3.Attention):
        return own.rope_theta
    return inspect.signature(llama3.apply_rope).parameters["rope_theta"].default


def _gemma(own: Any) -> dict[str, Any]:
    def rope(theta: float, factor: float) -> dict[str, Any]:
        return {"rope_theta": theta, **({"rope_type": "linear", "factor": factor} if factor != 1 else {})}

    by_head = own.query_pre_attn_norm.name.endswith("HEAD_DIM")
    return {
        "model_type": "gemma3_text",
        "vocab_size": own.num_embed,
        "sliding_window": own.sliding_window_size,
        "query_pre_attn_scalar": own.head_dim if by_head else own.embed_dim // own.num_heads,
        "rope_parameters": {
            "sliding_attention": rope(own.local_base_frequency, own.local_scale_factor),
            "full_attention": rope(own.global_base_frequency, own.global_scale_factor),
        },
    }


def arrays_of(params: Any, actor: Any) -> Iterator[tuple[str, jax.Array]]:
    """Copies of the `params`, one at a time, since the trainer donates its own to its next step."""
    for path, variable in nnx.to_flat_state(params):
        if (name := ".".join(map(str, path))).startswith(_NOT_TEXT) or isinstance(variable, nnx.RngState):
            continue
        layer, base, half = re.fullmatch(r"(layers\.\d+\.|)(.*?)(_lora_[ab]|)", name).groups()  # type: ignore[union-attr]
        ours, inputs = _ARRAYS.get(base, ("", ()))
        if not ours or (half and ours.startswith(("experts", "embedding"))):
            raise CheckpointError(
                f"pdecode's rollouts cannot take {name}. They need weights that are not quantised, and LoRAs only on "
                "attention, a dense feed-forward part or an untied head."
            )
        names, array = [layer + own for own in ours.split()], variable.get_value()
        if half == "_lora_a":
            down = _converted(array, tuple(range(array.ndim - 1)), 1, 1.0)[0]
            yield from ((own.replace("weight", "lora.down"), down) for own in names)
        elif half:
            ups = _converted(array, (0,), len(names), _lora_scale(actor, path[:-1]))
            yield from zip((own.replace("weight", "lora.up") for own in names), ups)
        else:
            yield from zip(names, _converted(array, inputs, len(names), 1.0))


def _lora_scale(actor: Any, module: tuple[Any, ...]) -> float:
    """The state does not hold it. Qwix applies the first of its rules that names the module."""
    rules = getattr(getattr(actor, "_qwix_provider", None), "_rules", ())
    rule = next((rule for rule in rules if re.fullmatch(rule.module_path, "/".join(map(str, module)))), None)
    if rule is None or not hasattr(rule, "alpha"):
        raise CheckpointError(
            "This LoRA's alpha is unknown. Add it with qwix.apply_lora_to_model, of Qwix 0.1.10 or later."
        )
    return rule.alpha / rule.rank


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _converted(array: jax.Array, inputs: tuple[int, ...], parts: int, scale: float) -> list[jax.Array]:
    def convert(array: jax.Array) -> list[jax.Array]:
        if not inputs:
            return [jnp.copy(array).ravel()]
        matrix = jax.lax.collapse(jnp.moveaxis(array, inputs, range(-len(inputs), 0)), array.ndim - len(inputs))
        matrix = jnp.copy(matrix) if scale == 1 else scale * matrix.astype(jnp.float32)
        return jnp.split(matrix.reshape(-1, matrix.shape[-1]), parts)

    return sharding.with_automatic_axes(convert, array)(array)
