"""Block-masked attention. `reference.attend`, `tpu.attend` and `gpu.attend` compute the same function of `Inputs`."""

from pallas_kernels.attention.inputs import Inputs, Store
from pallas_kernels.attention.tiles import Plan

__all__ = ["Inputs", "Plan", "Store"]
