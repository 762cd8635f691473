"""Models of well-known shapes with random weights, and a tokenizer for them, for benchmarks that download nothing."""

import itertools
import string
from typing import Any

import jax

from pallas_kernels import samples
from pdecode.loading.families import read_config
from pdecode.models import ModelConfig, Placement, Transformer, random_model
from pdecode.models.names import named_linears, with_linears
from pdecode.models.placement import READ_BY_ROWS
from pdecode.ops import Linear

_SIZES = "model_type", "num_hidden_layers", "hidden_size", "intermediate_size"
_KEYS = *_SIZES, "num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"
SHAPES = {
    "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 8, 151_936, False),
    "qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 6144, 32, 4, 151_936, False),
    "qwen3.5-9b": ("qwen3_5_text", 32, 4096, 12288, 16, 4, 248_320, False),
    "llama-3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128_256, False),
    "llama-3.1-70b": ("llama", 80, 8192, 28672, 64, 8, 128_256, False),
    "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 49_152, True),
    "tiny": ("qwen3", 1, 32, 32, 2, 1, 64, False),
}


def shape_json(name: str) -> dict[str, Any]:
    """Returns a config.json for one of the `SHAPES`."""
    more = {"head_dim": 128, "norm_topk_prob": True} if SHAPES[name][0] == "qwen3_moe" else {}
    return {**dict(zip(_KEYS, SHAPES[name])), **more, "max_position_embeddings": 32_768}


def shape_config(name: str) -> ModelConfig:
    return read_config(shape_json(name), {})


def in_format(config: ModelConfig, placement: Placement, form: str) -> Transformer:
    """Returns a random model whose layers' matrices are in one of `samples.FORMATS`, as a checkpoint has them."""
    model = random_model(config, placement)

    def converted(seed: int, linear: Linear) -> Linear:
        own = samples.matrix(seed, linear.weights.outs, linear.weights.width, **samples.FORMATS[form])
        scale = jax.tree.map(lambda x: (x * own.width**-0.5).astype(x.dtype), own.scale)
        return linear.replace(weight=own.values, scale=scale, zero=own.zero)

    linears = {name: x for name, x in named_linears(model).items() if x.axes[0] not in READ_BY_ROWS}
    return with_linears(model, dict(zip(linears, itertools.starmap(converted, enumerate(linears.values())))))


def made_up_tokenizer(size: int) -> Any:
    """Returns a tokenizer of an end token, the bytes, and as many short strings as fill the vocabulary."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    letters, end = string.ascii_letters + string.digits + '",:', "<|end|>"
    words = ("".join(word) for length in itertools.count(2) for word in itertools.product(letters, repeat=length))
    pieces = itertools.chain([end], sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), words)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(pieces, range(size))), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)
