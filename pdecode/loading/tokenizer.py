"""Loads a tokenizer in the one form that the rest relies on: transformers' wrapper of the tokenizers library."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

from pdecode.errors import CheckpointError, failures_named
from pdecode.loading.checkpoint.files import read_json
from pdecode.loading.tokenizer_class import AUTOMATIC, class_for
from pdecode.models import ModelConfig

_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def load_tokenizer(folder: Path, kind: str) -> Any:
    """Loads the folder's tokenizer, or returns None if it has none. `kind` names a class of transformers."""
    files = (*_FILES, "tekken.json") if importlib.util.find_spec("mistral_common") else _FILES
    if not any((folder / name).exists() for name in files):
        return None
    kind = class_for(folder) if kind == AUTOMATIC else kind
    import transformers

    with failures_named(CheckpointError, f"The tokenizer in {folder} cannot be loaded"):
        if _is_mistrals_own(folder):  # some were published with a wrong pattern for splitting words
            stored = transformers.PreTrainedTokenizerFast.from_pretrained(folder, fix_mistral_regex=True)
            if _with_a_template(stored, folder).chat_template or not (folder / "tekken.json").exists():
                return stored
        tokenizer = getattr(transformers, kind).from_pretrained(folder, trust_remote_code=False)
        if (folder / "tokenizer.json").exists() and _departs(tokenizer, folder):
            stored = _with_a_template(transformers.PreTrainedTokenizerFast.from_pretrained(folder), folder)
            return stored if stored.chat_template or hasattr(tokenizer, "backend_tokenizer") else tokenizer
        return _with_a_template(tokenizer, folder) if hasattr(tokenizer, "backend_tokenizer") else tokenizer


def _is_mistrals_own(folder: Path) -> bool:
    """Returns whether it is Mistral's byte-level tokenizer. Other makers put their own on that architecture."""
    kind = read_json(folder / "config.json", required=False).get("model_type")
    if kind not in ("mistral", "ministral", "mistral3") or not (folder / "tokenizer.json").exists():
        return False
    stored = (folder / "tokenizer.json").read_bytes()
    return b'"ByteLevel"' in stored and (kind == "mistral3" or b'"[INST]"' in stored)


def _with_a_template(tokenizer: Any, folder: Path) -> Any:
    """A multimodal checkpoint may have its chat template only in the file that transformers' processors read."""
    if not tokenizer.chat_template:
        tokenizer.chat_template = read_json(folder / "chat_template.json", required=False).get("chat_template")
    return tokenizer


def _departs(tokenizer: Any, folder: Path) -> bool:
    """Returns whether transformers took another library, or built Llama 2's spelling of spaces over a byte-level
    vocabulary.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        return True
    if "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder):
        return False
    return (read_json(folder / "tokenizer.json").get("decoder") or {}).get("type") == "ByteLevel"


def on_the_tokenizers_library(tokenizer: Any) -> Any:
    """Converts one of transformers' other back ends, such as mistral-common's."""
    if tokenizer is None or hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    import transformers

    what = f"A {type(tokenizer).__name__} cannot be used as the tokenizer"
    with (
        failures_named(CheckpointError, what, "Use transformers' AutoTokenizer."),
        tempfile.TemporaryDirectory() as copy,
    ):
        tokenizer.save_pretrained(copy, save_format="hf")
        if not Path(copy, "tokenizer_config.json").exists():
            raise CheckpointError(f"{what}: this version of transformers cannot convert it. Upgrade transformers.")
        starts = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        return transformers.PreTrainedTokenizerFast.from_pretrained(copy, add_bos_token=starts)


def with_its_end_token(config: ModelConfig, tokenizer: Any) -> ModelConfig:
    """A tuned model often ends its turns with a token that only its tokenizer was told of."""
    ends: list[Any] = [*config.end_tokens, getattr(tokenizer, "eos_token_id", None)]
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "backend_tokenizer") else {}
    if {"<|channel|>", "<|return|>"} <= added.keys():  # Harmony, whose turn goes on after a message's end
        ends = [end for end in (*ends, added["<|return|>"], added.get("<|call|>")) if end != added.get("<|end|>")]
    return config.replace(end_tokens=tuple(x for x in dict.fromkeys(ends) if x in range(config.vocab_size)))
