"""Low-rank additions to a linear layer (LoRA, arXiv 2106.09685): one for all tokens, or one of many for each."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.launch import dot_transposed
from pallas_kernels.linear import Weights
from pdecode import sharding
from pdecode.ops.backend import Backend
from pdecode.ops.matmul import matmul
from pdecode.ops.operation import Operation

BANKED_LORA = Operation()  # Its kernels take and return what `banked_additions` does, without the back end.


class Lora(struct.PyTreeNode):
    """The addition `scaling * up @ down`."""

    down: Array  # [rank, in]
    up: Array  # [out, rank]
    scaling: Array | None = None  # [1] is alpha over the rank, and None stands for 1. It has no gradient.

    @property
    def scaled_up(self) -> Array:
        return self.up if self.scaling is None else (self.up * lax.stop_gradient(self.scaling)).astype(self.up.dtype)


class LoraBank(struct.PyTreeNode):
    """The LoRAs of several adapters, each in a slot of so many rows as the highest rank. Spare rows are zeros."""

    down: Array  # [slots * rank, in]
    up: Array  # [slots * rank, out] is transposed, so that an adapter's part is one stretch of memory.
    ranks: Array  # [slots] says how many of each slot's rows are in use.

    @property
    def rank(self) -> int:
        return len(self.down) // len(self.ranks)


def additions(x: Array, loras: Sequence[Lora], adapted: Array | None, backend: Backend) -> list[Array]:
    """Returns what each LoRA adds to its product with `x` [..., in]. `adapted` [...] may limit that to some tokens."""
    pairs = [(lora.down, lora.scaled_up) for lora in loras]
    return _through(x, pairs, None if adapted is None else adapted[..., None], backend)


def banked_additions(x: Array, banks: Sequence[LoraBank], slots: Array, backend: Backend) -> list[Array]:
    """Is `additions`, where each token's adapter is in its one of the `slots` [...]. They count from 1, and 0 is none.

    Plain JAX takes a bank for one wide LoRA, and keeps each token's own columns. That needs no gather and no sorting.
    """

    def reference(x: Array, banks: Sequence[LoraBank], slots: Array) -> list[Array]:
        own = jnp.arange(len(banks[0].down)) // banks[0].rank + 1 == slots[..., None]
        return _through(x, [(bank.down, bank.up.T) for bank in banks], own, backend)

    mesh = sharding.mesh_of(banks[0].down)
    run = reference if mesh else BANKED_LORA.select(backend, mesh, reference, lambda kernel: kernel, x, banks, slots)
    return run(x, banks, slots)


def _through(x: Array, pairs: Sequence[tuple[Array, Array]], kept: Array | None, backend: Backend) -> list[Array]:
    results = []
    for (_, up), low in zip(pairs, matmul(x, [Weights(down) for down, _ in pairs], None, backend)):
        low, up = (low if kept is None else jnp.where(kept, low, 0)).astype(x.dtype), up.astype(x.dtype)
        in_order = backend.invariant or (backend.keeps_order and sharding.mesh_of(up) is None)
        results.append(matmul(low, [Weights(up)], None, backend)[0] if in_order else dot_transposed(low, up))
    return results
