"""What training adds to a model: LoRAs, on all of its layers' matrices but the experts', and the masks' embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from pdecode.models.base import PagedModel
from pdecode.models.names import named_linears, with_linears
from pdecode.models.transformer import Transformer
from pdecode.ops import Linear, Lora, full_shape

_OFFSETS = 16  # anchored masks that are further than this from the known text share the last offset


@dataclass(frozen=True)
class Adaptation:
    block_size: int
    rank: int = 0  # 0: no LoRA
    gated: bool = False
    dtype: str = "float32"  # of the LoRA
    anchored: bool = False

    @staticmethod
    def of(model: Transformer) -> "Adaptation | None":
        if model.mask_embedding is None or model.config.block_size is None:
            return None
        lora, anchored = next(iter(adaptable(model).values())).lora, model.mask_offsets is not None
        if lora is None:
            return Adaptation(model.config.block_size, anchored=anchored)
        return Adaptation(model.config.block_size, len(lora.down), model.gated, lora.down.dtype.name, anchored)

    def attach(self, model: Transformer) -> Transformer:
        """Returns the model with a `jax.ShapeDtypeStruct` for each new array."""
        width, layout = model.config.hidden_size, dict[str, Any]()
        for name, matrix in adaptable(model).items() if self.rank else ():
            outs, ins = full_shape(matrix.weight)
            shapes = {f"{name}.lora.down": (self.rank, ins), f"{name}.lora.up": (outs, self.rank)}
            layout |= {name: {"shape": shape, "dtype": self.dtype} for name, shape in shapes.items()}
        layout["mask_embedding"] = {"shape": (width,), "dtype": "float32"}
        layout |= {"mask_offsets": {"shape": (_OFFSETS, width), "dtype": "float32"}} if self.anchored else {}
        config = model.config.replace(block_size=self.block_size)
        return with_additions(model, layout).replace(config=config, gated=self.gated)


def adaptable(model: Transformer) -> dict[str, Linear]:
    return {name: x for name, x in named_linears({"layers": model.layers}).items() if ".experts." not in name}


def with_additions(model: Transformer, layout: Mapping[str, Mapping[str, Any]]) -> Transformer:
    """`layout` gives the `shape` and `dtype` of LoRAs and masks by name. They are small, and so are replicated."""
    everywhere = model.final_norm.weight.sharding
    arrays: Any = {name: jax.ShapeDtypeStruct(**x, sharding=everywhere) for name, x in layout.items()}
    adapted = {
        name: matrix.replace(
            lora=Lora(arrays[f"{name}.lora.down"], arrays[f"{name}.lora.up"], arrays.get(f"{name}.lora.scaling"))
        )
        for name, matrix in named_linears(model).items()
        if f"{name}.lora.up" in arrays
    }
    model = with_linears(model, adapted)
    return model.replace(mask_embedding=arrays.get("mask_embedding"), mask_offsets=arrays.get("mask_offsets"))


def has_lora(model: PagedModel) -> bool:
    return any(".lora." in name for name in adapter_arrays(model))


def adapter_arrays(model: PagedModel) -> dict[str, Any]:
    return {name: x for name, x in model.arrays().items() if name.startswith("mask_") or ".lora." in name}
