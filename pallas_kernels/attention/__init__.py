"""Block-masked attention. The `reference` and each back end's module `attend` to the same `Inputs`."""

from pallas_kernels.attention.inputs import Inputs, Store

__all__ = ["Inputs", "Store"]
