"""The checks that a Pallas kernel can get without its hardware."""

import contextlib

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

PLATFORMS = {"tpu": ("tpu", "tpu_custom_call"), "gpu": ("cuda", "triton")}
HAS_TRITON = jax.__version_info__ < (0, 12, 2)
LOWERABLE = ["tpu", pytest.param("gpu", marks=pytest.mark.skipif(not HAS_TRITON, reason="this JAX has no Triton"))]


def memory_checked(run, capfd):
    """Runs a kernel in the interpreter that raises on out-of-bounds access and prints races."""
    try:
        result = jax.block_until_ready(run(pltpu.InterpretParams(detect_races=True)))
    finally:
        pltpu.reset_tpu_interpret_mode_state()
    assert "RACE" not in capfd.readouterr().out
    return result


def mesh_on(platform, sizes, names):
    """From JAX 0.11, lowering for Triton without a GPU needs a mesh that names a card."""
    kinds = (jax.sharding.AxisType.Auto,) * len(names)
    if platform != "gpu" or jax.__version_info__ < (0, 11):
        return jax.make_mesh(sizes, names, kinds)
    device = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=132, platform="gpu")
    return jax.sharding.AbstractMesh(sizes, names, kinds, abstract_device=device)


def absent(platform, kind, data=1, model=1):
    """A mesh of devices that are not here."""
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    kinds = (jax.sharding.AxisType.Auto,) * 2
    return jax.sharding.AbstractMesh((data, model), ("data", "model"), kinds, abstract_device=device)


def lowered(function, platform, *shapes, mesh=None):
    """The program's text for a platform that is not here."""
    mesh = mesh or mesh_on(platform, (1,), ("x",))
    abstract = isinstance(mesh, jax.sharding.AbstractMesh)
    with jax.sharding.use_abstract_mesh(mesh) if abstract else contextlib.nullcontext():
        return jax.jit(function).trace(*shapes).lower(lowering_platforms=PLATFORMS[platform][:1]).as_text()
