"""The supported families: for each, how to read its config and what it calls each weight."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pdecode.errors import CheckpointError
from pdecode.loading import configs
from pdecode.loading.configs import Json
from pdecode.models import Config

_LLAMA = {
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
_GEMMA = _LLAMA | {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_GPT2 = {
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
# Buffers that old versions of transformers saved, and the parts of a multimodal model that are not text.
UNUSED = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|(^|\.)(vision_tower|multi_modal_projector)\.")


class Source(NamedTuple):
    """Where a pdecode array lies in a Hugging Face checkpoint."""

    tensor: str
    transposed: bool = False
    part: int = 0  # of `parts` equal pieces along the outputs
    parts: int = 1


@dataclass(frozen=True)
class Family:
    read: Callable[[Json], Config]
    names: Mapping[str, str]
    prefixes: tuple[str, ...] = ("model.", "")  # what may stand before the names; the first is written on export
    heads: tuple[str, ...] = ("lm_head",)
    transposed: bool = False  # the layers' matrices are stored [in, out]
    tokenizer: str = "AutoTokenizer"  # a class of transformers, in place of one that ships with the checkpoint
    own_code: bool = False  # transformers runs it only with code from the checkpoint

    def source(self, name: str, prefix: str | None = None, head: str | None = None) -> Source:
        *path, module, kind = name.split(".")
        prefix = self.prefixes[0] if prefix is None else prefix
        if module == "head":
            return Source(f"{head or self.heads[0]}.{kind}")
        if not path:
            return Source(f"{prefix}{self.names[module]}.{kind}")
        fused = [other for other, theirs in self.names.items() if theirs == self.names[module]]
        tensor = f"{prefix}{self.names['layers']}.{path[1]}.{self.names[module]}.{kind}"
        transposed = self.transposed and kind == "weight" and not module.endswith("norm")
        return Source(tensor, transposed, fused.index(module), len(fused))


FAMILIES = {
    "llama": Family(configs.llama, _LLAMA),
    "mistral": Family(configs.mistral, _LLAMA),
    "qwen2": Family(configs.qwen2, _LLAMA),
    "qwen3": Family(configs.qwen3, _LLAMA),
    "gpt2": Family(configs.gpt2, _GPT2, ("transformer.", ""), transposed=True),
    "gemma3_text": Family(configs.gemma3, _GEMMA),
    "gemma3": Family(
        configs.gemma3,
        _GEMMA,
        ("model.", "language_model.model.", "model.language_model."),
        ("lm_head", "language_model.lm_head"),
    ),
    "llada": Family(
        configs.llada,
        _LLADA,
        ("model.transformer.",),
        ("model.transformer.ff_out",),
        tokenizer="PreTrainedTokenizerFast",
        own_code=True,
    ),
    "Dream": Family(configs.dream, _LLAMA, tokenizer="Qwen2Tokenizer", own_code=True),
    "nemotron_labs_diffusion": Family(
        configs.nemotron_diffusion,
        _LLAMA,
        ("encoder.",),
        ("diffusion_head",),
        tokenizer="PreTrainedTokenizerFast",
        own_code=True,
    ),
}


def family_of(hf: Json) -> Family:
    kind = hf.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise CheckpointError(f"The architecture {kind!r} is not supported. These are: {', '.join(FAMILIES)}.")
    return FAMILIES[kind]


@contextlib.contextmanager
def reading_config() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"config.json lacks {error}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"config.json holds a value of the wrong kind: {error}.") from None


def read_config(hf: Json, generation: Json) -> Config:
    """The config for the contents of `config.json` and `generation_config.json`."""
    family = family_of(hf)
    if hf.get("quantization_config") or hf.get("quantization"):
        raise CheckpointError("This checkpoint is quantised. Load the original one; weights='int8' then shrinks it.")
    with reading_config():
        config = family.read(hf)
    for part in (config, *filter(None, config.ropes)):
        for name, value in vars(part).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise CheckpointError(f"config.json gives {value} for the model's {name}, which must be finite.")
    if config.heads % config.key_heads:
        raise CheckpointError(f"config.json has {config.heads} heads, no multiple of its {config.key_heads} key heads.")
    declared = [part.get("eos_token_id") for part in (generation, hf, hf.get("text_config") or {})]
    ends: Any = next((ends for ends in declared if ends is not None), [])
    ends = [end for end in (ends if isinstance(ends, list) else [ends]) if end in range(config.vocab)]
    return dataclasses.replace(config, end_tokens=tuple(ends))
