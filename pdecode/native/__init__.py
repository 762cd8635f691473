"""Optional CPU kernels, called through `jax.ffi`."""

from pdecode.native.build import available, status
from pdecode.native.calls import Stream, Weights, attention, chosen_rows, feed_forward, matmul, mix, take_rows

__all__ = [
    "Stream",
    "Weights",
    "attention",
    "available",
    "chosen_rows",
    "feed_forward",
    "matmul",
    "mix",
    "status",
    "take_rows",
]
