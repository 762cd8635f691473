"""The operations that layers are made of. Each has a plain-JAX reference, and back ends register kernels for it.

A layer calls an operation and names no back end: `Operation.select` makes the choice. Importing a module of
`backends` is all that it takes to offer its kernels.
"""

import pdecode.ops.backends.cpu
import pdecode.ops.backends.pallas
from pdecode.ops.backend import Backend
from pdecode.ops.context import ForwardContext
from pdecode.ops.linear import Linear, gathered
from pdecode.ops.lora import Lora, LoraBank
from pdecode.ops.norm import Norm, normalized
from pdecode.ops.quantization import GROUPS, QuantizationConfig, Weights, full_shape
from pdecode.ops.residual import Residual, Stream
