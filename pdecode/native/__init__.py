"""Optional CPU kernels, called through `jax.ffi`."""

from pdecode.native.build import available, status
from pdecode.native.calls import attention, chosen_rows, matmul, take_rows

__all__ = ["attention", "available", "chosen_rows", "matmul", "status", "take_rows"]
