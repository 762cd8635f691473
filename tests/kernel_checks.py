"""The checks that a Pallas kernel can get without its hardware."""

import contextlib

import jax
from jax.experimental.pallas import tpu as pltpu

PLATFORMS = {"tpu": ("tpu", "tpu_custom_call"), "gpu": ("cuda", "triton")}


def memory_checked(run, capfd):
    """Runs a kernel in the interpreter that raises on out-of-bounds access and prints races."""
    try:
        result = jax.block_until_ready(run(pltpu.InterpretParams(detect_races=True)))
    finally:
        pltpu.reset_tpu_interpret_mode_state()
    assert "RACE" not in capfd.readouterr().out
    return result


def lowered(function, platform, *shapes, mesh=None):
    """The program's text for a platform that is not here."""
    context = contextlib.nullcontext()
    if platform == "gpu" and jax.__version_info__ >= (0, 11):
        device = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=132, platform="gpu")
        sizes, names = (mesh.axis_sizes, mesh.axis_names) if mesh else ((1,), ("x",))
        kinds = (jax.sharding.AxisType.Auto,) * len(names)
        context = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh(sizes, names, kinds, abstract_device=device))
    with context:
        return jax.jit(function).trace(*shapes).lower(lowering_platforms=PLATFORMS[platform][:1]).as_text()
