"""Models, their layers and their KV cache.

Axes: B rows, T new tokens, H query heads, K KV heads, D head size, L layers, S slots of a page, V vocabulary, and E
hidden size.
"""

from pdecode.models.abstract import abstract_model, random_model
from pdecode.models.base import PagedModel
from pdecode.models.batch import ForwardBatch, Output, at_places
from pdecode.models.cache import Cache, CacheLayout, CacheSpec
from pdecode.models.config import AttentionConfig, MLPConfig, ModelConfig, NormConfig, Rope
from pdecode.models.custom import Model, model_of, paged_attention
from pdecode.models.drafts.protocol import Draft, Guess
from pdecode.models.names import named_arrays, named_linears, with_arrays, with_linears
from pdecode.models.placement import Placement, bytes_per_device, is_quantised, total_bytes, unquantized_arrays
from pdecode.models.transformer import Transformer, transformer_of
