"""Room for many LoRAs beside each linear layer, so that each row of a batch can have its own.

The room has a fixed size, and an adapter is data in one of its slots. So adapters come and go with no compiling.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdecode import sharding
from pdecode.errors import SettingError
from pdecode.models.adapter import adaptable, has_lora
from pdecode.models.base import PagedModel
from pdecode.models.memory import check_fits, weight_bytes
from pdecode.models.names import with_linears
from pdecode.models.transformer import transformer_of
from pdecode.ops import Lora, LoraBank, full_shape
from pdecode.program_cache import stored_jit

Loras = Mapping[str, tuple[np.ndarray, np.ndarray]]  # down [rank, in] and the scaled up [out, rank], by linear layer
Banks = dict[str, LoraBank]


class BankSize(NamedTuple):
    slots: int
    rank: int


def check_can_have_banks(model: PagedModel) -> None:
    transformer_of(model, "An adapter for each request")
    if not model.config.autoregressive:
        raise SettingError("An adapter for each request needs a causal model. Load a diffusion model with its adapter.")
    if has_lora(model):
        raise SettingError("This model has a LoRA of its own. For an adapter for each request, use its base model.")


def check_banks_fit(model: Any, size: BankSize) -> None:
    columns = sum(sum(full_shape(linear.weight)) for linear in adaptable(model).values())
    parts = {"weights": weight_bytes(model), "adapters": size.slots * size.rank * columns * _type_in(model).itemsize}
    need = f"The model with {size.slots} adapters of rank {size.rank} needs"
    check_fits(model.device, parts, need, "Lower max_loras or max_lora_rank.")


def _type_in(model: PagedModel) -> np.dtype:
    """The CPU's kernel reads float32."""
    return jnp.dtype("float32" if model.device.platform == "cpu" else model.dtype)


@stored_jit(static_argnums=1, keep_unused=True)  # only the unused weights tell it where to run
def empty_banks(model: Any, size: BankSize) -> Banks:
    """Adapters are small, and so are replicated."""

    def bank(outs: int, ins: int) -> LoraBank:
        down, up = (jnp.zeros((size.slots * size.rank, width), _type_in(model)) for width in (ins, outs))
        return LoraBank(down, up, jnp.zeros(size.slots, jnp.int32))

    return sharding.replicate({name: bank(*full_shape(x.weight)) for name, x in adaptable(model).items()}, model.mesh)


def with_slot(model: PagedModel, banks: Banks, slot: int, loras: Loras) -> Banks:
    """Returns the banks, which are donated, with these LoRAs in a slot that is counted from 0."""

    def as_a_slot(name: str, bank: LoraBank) -> LoraBank:
        down, up = (np.zeros((bank.rank, x.shape[1]), x.dtype) for x in (bank.down, bank.up))
        if rank := len(loras[name][0]) if name in loras else 0:
            down[:rank], up[:rank] = loras[name][0].astype(model.dtype), loras[name][1].T.astype(model.dtype)
        return LoraBank(down, up, np.array([rank], np.int32))  # type: ignore[arg-type]

    return _written(banks, {name: as_a_slot(name, bank) for name, bank in banks.items()}, np.int32(slot), model.mesh)


@stored_jit(static_argnums=3, donate_argnums=0)
def _written(banks: Banks, new: Banks, slot: Array, mesh: Any) -> Banks:
    written = jax.tree.map(lambda old, own: lax.dynamic_update_slice_in_dim(old, own, slot * len(own), 0), banks, new)
    return sharding.replicate(written, mesh)


def with_banks(model: Any, banks: Banks) -> PagedModel:
    return with_linears(model, {name: x.replace(bank=banks[name]) for name, x in adaptable(model).items()})


def has_banks(model: Any) -> bool:
    return not model.has_own_head and any(x.bank is not None for x in adaptable(model).values())


def with_loras(model: Any, loras: Loras) -> PagedModel:
    """Returns the model with one adapter as its own."""
    linears = adaptable(model)
    return with_linears(model, {name: linears[name].replace(lora=Lora(*x)) for name, x in loras.items()})  # type: ignore[arg-type]
