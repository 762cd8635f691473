"""The supported families, and the reading of a `config.json` of any."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from pdecode.errors import CheckpointError
from pdecode.loading.families import experts, gemma, gpt2, hybrids, llama, masked
from pdecode.loading.families.family import Family
from pdecode.loading.families.keys import Json, size
from pdecode.models import ModelConfig

FAMILIES = {name: x for group in (llama, gpt2, gemma, experts, hybrids, masked) for name, x in group.FAMILIES.items()}
_WRAPPERS = {  # multimodal checkpoints: the usual family of their text model, and whether it is usually tied
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": ("gemma4_unified_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "qwen3_vl": ("qwen3_vl_text", False),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", False),
}
# Text models that are another family's once images are left out, with what they fix or assume otherwise.
_VL = {"rope_theta": 5e5, "max_position_embeddings": 128_000}
_ALIKE: dict[str, tuple[Json, Json]] = {
    "qwen3_vl_text": (_VL, {"model_type": "qwen3"}),
    "qwen3_vl_moe_text": (_VL, {"model_type": "qwen3_moe", "norm_topk_prob": True}),
}
_DENOISING = {  # from generation_config.json to `CanvasDiffusion`
    "max_denoising_steps": "steps",
    "entropy_bound": "gamma",
    "t_max": "first_temperature",
    "t_min": "last_temperature",
    "stability_threshold": "patience",
    "confidence_threshold": "settled_entropy",
}


def text_part(hf: Json) -> Json:
    """Returns the config of a multimodal checkpoint's text model; any other as it is."""
    if not isinstance(kind := hf.get("model_type"), str) or kind not in _WRAPPERS:
        return hf
    with reading_config():
        (usual, tied), text, key = _WRAPPERS[kind], hf.get("text_config", hf), "tie_word_embeddings"
        own = usual if text.get("model_type", kind) == kind else text["model_type"]
        defaults, fixed = _ALIKE.get(own, ({}, {}))
        return {**defaults, **text, "model_type": own, key: text.get(key) or hf.get(key, text.get(key, tied)), **fixed}


def is_multimodal(hf: Json) -> bool:
    return bool(hf.get("vision_config") or hf.get("audio_config") or text_part(hf) is not hf)


def family_of(hf: Json) -> Family:
    kind = text_part(hf).get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, *_WRAPPERS]))
        raise CheckpointError(f"The architecture {kind!r} is not supported. These are: {known}.")
    return FAMILIES[kind]


@contextlib.contextmanager
def reading_config() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"config.json lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise CheckpointError(f"config.json holds a value of the wrong kind: {error}.") from None


def read_config(hf: Json, generation: Json, read: Callable[[Json], ModelConfig] | None = None) -> ModelConfig:
    """Takes the contents of `config.json` and `generation_config.json`. `read` replaces the family's own reader."""
    read = read or family_of(hf).read
    with reading_config():
        config = read(text_part(hf))
        if "ForSequenceClassification" in str(hf.get("architectures")):  # It has no head, and so is read as tied.
            config = config.replace(num_labels=len(hf.get("id2label") or ()) or size(hf, "num_labels", 2), tied=True)
        asked = {**generation, **(generation.get("sampler_config") or {})} if config.canvas else {}
        denoising = tuple((ours, asked[key]) for key, ours in _DENOISING.items() if asked.get(key) is not None)
    for settings in (config.stored(), *map(vars, filter(None, config.ropes))):
        for name, value in settings.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise CheckpointError(f"config.json gives {value} for the model's {name}, which must be finite.")
    for kv_heads in (config.attention.num_kv_heads, config.attention.for_window(None).num_kv_heads):
        if (heads := config.attention.num_heads) % kv_heads:
            raise CheckpointError(f"config.json has {heads} heads, no multiple of its {kv_heads} key heads.")
    declared = [part.get("eos_token_id") for part in (generation, hf, hf.get("text_config") or {})]
    ends: Any = next((ends for ends in declared if ends is not None), [])
    ends = [end for end in (ends if isinstance(ends, list) else [ends]) if end in range(config.vocab_size)]
    return config.replace(end_tokens=tuple(ends), denoising=denoising)
