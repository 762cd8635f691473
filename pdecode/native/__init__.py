"""Optional CPU kernels, called through `jax.ffi`."""

from pdecode.native.build import available, status
from pdecode.native.calls import (
    GROUPS,
    PACKED,
    Gating,
    Stream,
    Weights,
    attention,
    chosen_rows,
    contenders,
    delta_commit,
    delta_rule,
    experts,
    feed_forward,
    matmul,
    mix,
    take_rows,
    top_k,
)

__all__ = [
    "GROUPS",
    "PACKED",
    "Gating",
    "Stream",
    "Weights",
    "attention",
    "available",
    "chosen_rows",
    "contenders",
    "delta_commit",
    "delta_rule",
    "experts",
    "feed_forward",
    "matmul",
    "mix",
    "status",
    "take_rows",
    "top_k",
]
