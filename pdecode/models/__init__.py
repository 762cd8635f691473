"""The one transformer, its weights and its cache.

Axes: B rows, T new tokens, H query heads, K key heads, D head size, L layers, S slots of a page, V vocabulary, E width.
"""

from pdecode.models.cache import Cache
from pdecode.models.config import Config, Rope
from pdecode.models.matrix import Lora, Matrix
from pdecode.models.paging import Paging
from pdecode.models.protocol import Draft, Feed, Guess, Model, Output
from pdecode.models.transformer import Transformer, model_of

__all__ = [
    "Cache",
    "Config",
    "Draft",
    "Feed",
    "Guess",
    "Lora",
    "Matrix",
    "Model",
    "Output",
    "Paging",
    "Rope",
    "Transformer",
    "model_of",
]
