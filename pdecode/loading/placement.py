"""Chooses how a model is held on its devices, and checks that it fits there."""

import dataclasses
from typing import Any

from pdecode.checks import check_choice
from pdecode.devices import Device
from pdecode.models import Placement, Transformer, bytes_per_device
from pdecode.models.memory import check_fits
from pdecode.ops import GROUPS, Backend


def choose_placement(
    dtype: Any, weights: str, kernels: str, mesh: Any, target: Device | None = None, cache_dtype: str = "auto"
) -> Placement:
    if not isinstance(dtype, str):
        dtype = getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)
    check_choice("dtype", dtype, ("auto", "float32", "bfloat16"))
    check_choice("weights", weights, ("auto", "float32", *GROUPS))
    check_choice("cache_dtype", cache_dtype, ("auto", "fp8"))
    device = target or Device.of_mesh(mesh)
    Backend(kernels, device).check()
    dtype = device.dtype if dtype == "auto" else dtype
    # An accelerator's compiler folds a row's scale into the product. It has no such rule for groups.
    grouped = weights == "int4" or device.platform == "cpu"
    stored = dtype if weights == "auto" else weights
    return Placement(dtype, stored, kernels, mesh, target, grouped, weights == "float32", cache_dtype == "fp8")


def for_checkpoint(placement: Placement, stored: str) -> Placement:
    """The CPU kernel widens bfloat16 in registers, so there the weights stay narrow at no loss."""
    narrow = stored == "bfloat16" and Backend(placement.kernels, placement.device).has_linear_kernel
    if narrow and placement.weights == "float32" and not placement.wide:
        return dataclasses.replace(placement, weights="bfloat16")
    return placement


def check_room(plan: Transformer) -> None:
    remedy = "Use weights='int8' or 'int4', a mesh with a larger model axis, or a smaller model."
    check_fits(plan.device, {"weights": bytes_per_device(plan)}, "This model's weights need", remedy)
