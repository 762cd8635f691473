"""Block-masked attention. `reference`, `tpu`, `mosaic`, `triton` and `cudnn` each `attend` to the same `Inputs`."""

from pallas_kernels.attention.inputs import Inputs, Store

__all__ = ["Inputs", "Store"]
