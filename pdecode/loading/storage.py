"""Chooses how a model is held on its devices, and checks that it fits there."""

import dataclasses
from typing import Any

from pdecode.checks import check_choice
from pdecode.devices import Device
from pdecode.models import Transformer
from pdecode.models.backends import Backend
from pdecode.models.blueprint import Storage, bytes_per_device
from pdecode.models.memory import check_fits
from pdecode.models.quantized import GROUPS


def choose_storage(dtype: Any, weights: str, kernels: str, mesh: Any, target: Device | None = None) -> Storage:
    if not isinstance(dtype, str):
        dtype = getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)
    check_choice("dtype", dtype, ("auto", "float32", "bfloat16"))
    check_choice("weights", weights, ("auto", "float32", *GROUPS))
    device = target or Device.of_mesh(mesh)
    Backend(kernels, device).check()
    dtype = device.dtype if dtype == "auto" else dtype
    # An accelerator's compiler folds a row's scale into the product. It has no such rule for groups.
    grouped = weights == "int4" or device.platform == "cpu"
    return Storage(dtype, dtype if weights == "auto" else weights, kernels, mesh, target, grouped, weights == "float32")


def for_checkpoint(storage: Storage, stored: str) -> Storage:
    """The CPU kernel widens bfloat16 in registers, so there the weights stay narrow at no loss."""
    narrow = stored == "bfloat16" and "native" in Backend(storage.kernels, storage.device).candidates
    return (
        dataclasses.replace(storage, weights="bfloat16")
        if narrow and storage.weights == "float32" and not storage.wide
        else storage
    )


def check_room(plan: Transformer) -> None:
    remedy = "Use weights='int8' or 'int4', a mesh with a larger model axis, or a smaller model."
    check_fits(plan.device, {"weights": bytes_per_device(plan)}, "This model's weights need", remedy)
