"""What set block training adds to a model: the masks' embeddings, and optionally a LoRA on every projection."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax

from pdecode.models.blueprint import named_arrays
from pdecode.models.matrix import Lora, Matrix, map_matrices
from pdecode.models.transformer import Transformer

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
        lora, anchored = model.layers[0].query.lora, model.mask_offsets is not None
        if lora is None:
            return Adaptation(model.config.block_size, anchored=anchored)
        return Adaptation(model.config.block_size, len(lora.down), model.gated, lora.down.dtype.name, anchored)

    def attach(self, model: Transformer) -> Transformer:
        """The model with a `jax.ShapeDtypeStruct` for each new array. They are small, and so are replicated."""

        def array(shape: tuple[int, ...], dtype: str) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=model.final_norm.weight.sharding)

        def with_lora(matrix: Matrix) -> Matrix:
            outputs, inputs = matrix.weight.shape
            return matrix.replace(
                lora=Lora(array((self.rank, inputs), self.dtype), array((outputs, self.rank), self.dtype))
            )

        return model.replace(
            layers=map_matrices(with_lora, model.layers) if self.rank else model.layers,
            mask_embedding=array((model.config.width,), "float32"),
            mask_offsets=array((_OFFSETS, model.config.width), "float32") if self.anchored else None,
            config=dataclasses.replace(model.config, block_size=self.block_size),
            gated=self.gated,
        )


def adapter_arrays(model: Transformer) -> dict[str, Any]:
    return {name: x for name, x in named_arrays(model).items() if name.startswith("mask_") or ".lora." in name}
