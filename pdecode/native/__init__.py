"""Optional CPU kernels. `calls` holds them as JAX functions, and `ops.backends.cpu` offers them to the operations."""

from pdecode.native.build import available, status
