"""The checks that a Pallas kernel can get without its hardware."""

import contextlib
import functools
from unittest import mock

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.mosaic import IMAGINED

CLUSTERED = IMAGINED._replace(peers=4)  # the tests' eight CPU devices give XLA eight threads

PLATFORMS = {"tpu": ("tpu", "tpu_custom_call"), "triton": ("cuda", "triton"), "mosaic": ("cuda", "mosaic_gpu")}
HAS_TRITON, HAS_MOSAIC = jax.__version_info__ < (0, 12, 2), jax.__version_info__ >= (0, 11, 2)
WITH_TRITON = pytest.mark.skipif(not HAS_TRITON, reason="this JAX has no Triton")
WITH_MOSAIC = pytest.mark.skipif(not HAS_MOSAIC, reason="this JAX's Mosaic is too old")
INTERPRETS_MOSAIC = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="this JAX's interpreter is too old")
LOWERABLE = ["tpu", pytest.param("triton", marks=WITH_TRITON), pytest.param("mosaic", marks=WITH_MOSAIC)]
INTERPRETABLE = ["tpu", "triton", pytest.param("mosaic", marks=INTERPRETS_MOSAIC)]


def memory_checked(name, run, capfd):
    """Runs a kernel in the interpreter that raises on out-of-bounds access, and prints races or raises on them too."""
    if name == "mosaic":
        from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state as reset
        from jax.experimental.pallas.mosaic_gpu import InterpretGPUParams as Parameters
    else:
        reset, Parameters = pltpu.reset_tpu_interpret_mode_state, pltpu.InterpretParams
    try:
        result = jax.block_until_ready(run(Parameters(detect_races=True)))
    finally:
        reset()
    assert "RACE" not in capfd.readouterr().out
    return result


def interpreted(name, kernel, capfd, *operands, **options):
    """Mosaic has only the interpreter that checks, and takes float32 on an imagined card."""
    if name != "mosaic":
        return jax.jit(functools.partial(kernel, interpret=True, **options))(*operands)
    kernel = functools.partial(kernel, **{"chip": CLUSTERED, **options})
    return memory_checked(name, lambda how: jax.jit(functools.partial(kernel, interpret=how))(*operands), capfd)


@contextlib.contextmanager
def blackwell():
    """The interpreter cannot run `mma`, so a plain product stands in for that one operation."""

    def mma(total, left, right):
        return total + jax.numpy.dot(left, right, preferred_element_type=total.dtype)

    with mock.patch("jax.experimental.pallas.mosaic_gpu.mma", mma):
        yield CLUSTERED._replace(capability=10.0)


def mesh_on(platform, sizes, names):
    """From JAX 0.11, lowering for a GPU without one needs a mesh that names a card."""
    kinds = (jax.sharding.AxisType.Auto,) * len(names)
    if platform == "tpu" or jax.__version_info__ < (0, 11):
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
