"""The paged KV cache, with a file for each kind of pool."""

from pdecode.models.cache.cache import Cache
from pdecode.models.cache.kv import CacheSpec, KVPool, NewKV
from pdecode.models.cache.layout import CacheLayout
from pdecode.models.cache.pool import PoolSpec, after_reading, stack_layers
from pdecode.models.cache.routing import RoutingSpec
