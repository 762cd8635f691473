"""Operations that run half of a decoder layer at once: a norm, several products, and the residual's addition.

They have no reference of their own. The layer passes its unfused computation, which also gives the gradients.
"""

from pdecode.ops.operation import Operation

# Its kernels take a `Residual` and the gate, up and down `Linear`s, with the setting `activation`. They return the
# `Stream`.
FUSED_MLP = Operation()
# Its kernels take a `Residual`, the query, key, value and output `Linear`s, the query's and key's `Norm`s, the
# rotation, the sinks and attention's `Inputs`, whose queries and keys are mere shapes. Its settings are `window`,
# `query_scale` and `cap`. They return the `Stream`, and the new keys and values.
FUSED_ATTENTION = Operation()
