"""Logits of the tests' tiny checkpoints as transformers computes them.

`python scripts/reference_logits.py` stores them in tests/data, so that `make test` can compare without PyTorch.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tiny

FAMILIES = ("llama", "llama3", "mistral", "qwen2", "qwen3", "gpt2", "gemma3", "nemotron")
COLUMNS = slice(0, None, 8)  # of the vocabulary, to keep the file small


def transformers_logits(folder: Path, tokens: Any, mask: np.ndarray | None = None) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    bias = None if mask is None else torch.tensor(np.where(mask, 0, -1e30), dtype=torch.float32)[None, None]
    with torch.no_grad():
        return model(torch.tensor(np.array([tokens])), attention_mask=bias).logits[0].numpy()


def block_mask(size: int, block: int) -> np.ndarray:
    """Causal text, then a last block whose slots see each other."""
    return np.tri(size, dtype=bool) | (np.arange(size) >= size - block)[:, None]


def family_logits(family: str, folder: Path) -> np.ndarray:
    if family != "nemotron":
        return transformers_logits(tiny.write(folder, family, tokenizer=False), tiny.PROBE)
    # The published model is transformers' Ministral 3 under other names, given the block mask.
    tensors = {n.replace("encoder", "model").replace("diffusion", "lm"): x for n, x in tiny.weights(family).items()}
    tiny.write(folder, family, tensors, tokenizer=False)
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS[family] | {"model_type": "ministral3"}))
    return transformers_logits(folder, tiny.PROBE, block_mask(len(tiny.PROBE), 4))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        logits: dict[str, Any] = {name: family_logits(name, Path(scratch, name))[:, COLUMNS] for name in FAMILIES}
    np.savez_compressed(tiny.ROOT / "tests" / "data" / "transformers_logits.npz", **logits)
