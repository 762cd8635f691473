"""The one transformer, its weights and its cache.

Axes: B rows, T new tokens, H query heads, K key heads, D head size, L layers, S cache slots, V vocabulary, E width.
"""

from pdecode.models.cache import Cache, KeysValues, Prefix
from pdecode.models.config import Config, Rope
from pdecode.models.matrix import Lora, Matrix
from pdecode.models.transformer import Feed, Transformer, forward, model_of

__all__ = [
    "Cache",
    "Config",
    "Feed",
    "KeysValues",
    "Lora",
    "Matrix",
    "Prefix",
    "Rope",
    "Transformer",
    "forward",
    "model_of",
]
