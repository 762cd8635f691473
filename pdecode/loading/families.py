"""The supported families: for each, how to read its config and what it calls each weight."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pdecode.errors import CheckpointError
from pdecode.loading import configs
from pdecode.loading.configs import Json
from pdecode.loading.tensors import Tensor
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


def _experts(router: str, block: str, gate: str, up: str, down: str) -> dict[str, str]:
    return {"router": f"{router}.weight", "gate": f"{block}.{gate}", "up": f"{block}.{up}", "down": f"{block}.{down}"}


# In a name, {} stands for an expert's number. Without it, one tensor holds them all.
_FUSED = "gate_up_proj", "gate_up_proj", "down_proj"
_LINEAR = "input_linear.weight", "input_linear.weight", "output_linear.weight"
_QWEN_EXPERTS = (
    _experts("mlp.gate", "mlp.experts.{}", "gate_proj.weight", "up_proj.weight", "down_proj.weight"),
    _experts("mlp.gate", "mlp.experts", *_FUSED),
)
_MIXTRAL_EXPERTS = (
    _experts("block_sparse_moe.gate", "block_sparse_moe.experts.{}", "w1.weight", "w3.weight", "w2.weight"),
    _QWEN_EXPERTS[1],
)
_GRANITE_EXPERTS = (
    _experts("block_sparse_moe.router.layer", "block_sparse_moe", *_LINEAR),
    _experts("block_sparse_moe.router", "block_sparse_moe.experts", *_FUSED),
)
# Buffers that old versions of transformers saved, and the parts of a multimodal model that are not text.
UNUSED = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|(^|\.)(vision_tower|multi_modal_projector)\.")


class Source(NamedTuple):
    """Where a pdecode array lies in a Hugging Face checkpoint."""

    tensor: str
    transposed: bool = False
    part: int = 0  # of `parts` equal pieces along the outputs
    parts: int = 1
    experts: int = 0  # that the array stacks along its rows

    def shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The tensors that hold an array of this shape."""
        whole = (shape[0] // max(self.experts, 1) * self.parts, *shape[1:])
        if "{}" in self.tensor:
            return dict.fromkeys(map(self.tensor.format, range(self.experts)), whole)
        return {self.tensor: (self.experts, *whole) if self.experts else whole[::-1] if self.transposed else whole}

    def read(self, tensors: Mapping[str, Tensor]) -> np.ndarray:
        if "{}" in self.tensor:
            return np.concatenate([tensors[self.tensor.format(index)].read() for index in range(self.experts)])
        array = tensors[self.tensor].read()
        if self.experts:
            return np.split(array, self.parts, 1)[self.part].reshape(-1, array.shape[2])
        return np.split(array.T if self.transposed else array, self.parts)[self.part]

    def written(self, parts: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The tensors for the arrays of all its parts."""
        if not self.experts:
            whole = np.concatenate(parts)
            return {self.tensor: np.ascontiguousarray(whole.T if self.transposed else whole)}
        whole = np.concatenate([part.reshape(self.experts, -1, part.shape[1]) for part in parts], 1)
        return {self.tensor.format(i): x for i, x in enumerate(whole)} if "{}" in self.tensor else {self.tensor: whole}


@dataclass(frozen=True)
class Family:
    read: Callable[[Json], Config]
    names: Mapping[str, str]
    prefixes: tuple[str, ...] = ("model.", "")  # what may stand before the names; the first is written on export
    heads: tuple[str, ...] = ("lm_head",)
    transposed: bool = False  # the layers' matrices are stored [in, out]
    tokenizer: str = "AutoTokenizer"  # a class of transformers, in place of one that ships with the checkpoint
    own_code: bool = False  # transformers runs it only with code from the checkpoint
    expert_names: tuple[Mapping[str, str], ...] = ()  # each form in which they are stored; the first is written

    def source(self, name: str, prefix: str | None = None, head: str | None = None, experts: int = 0) -> Source:
        *path, module, kind = name.split(".")
        prefix = self.prefixes[0] if prefix is None else prefix
        if module == "head":
            return Source(f"{head or self.heads[0]}.{kind}")
        if not path:
            return Source(f"{prefix}{self.names[module]}.{kind}")
        names, layer = self.expert_names[0] if "experts" in path else self.names, f"{self.names['layers']}.{path[1]}"
        fused = [other for other, theirs in names.items() if theirs == names[module]]
        tensor = f"{prefix}{layer}.{names[module]}"
        if "experts" in path:
            return Source(tensor, False, fused.index(module), len(fused), 0 if module == "router" else experts)
        transposed = self.transposed and kind == "weight" and not module.endswith("norm")
        return Source(f"{tensor}.{kind}", transposed, fused.index(module), len(fused))

    def as_stored_in(self, tensors: Collection[str]) -> "Family":
        """With the form of its experts that a checkpoint has."""
        found = [x for x in self.expert_names if any(name.endswith(x["down"].format(0)) for name in tensors)]
        return dataclasses.replace(self, expert_names=(*found, *self.expert_names))


FAMILIES = {
    "llama": Family(configs.llama, _LLAMA),
    "mistral": Family(configs.mistral, _LLAMA),
    "qwen2": Family(configs.qwen2, _LLAMA),
    "qwen3": Family(configs.qwen3, _LLAMA),
    "granite": Family(configs.granite, _LLAMA),
    "granitemoe": Family(configs.granite_moe, _LLAMA, expert_names=_GRANITE_EXPERTS),
    "mixtral": Family(configs.mixtral, _LLAMA, expert_names=_MIXTRAL_EXPERTS),
    "qwen3_moe": Family(configs.qwen3_moe, _LLAMA, expert_names=_QWEN_EXPERTS),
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
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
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
