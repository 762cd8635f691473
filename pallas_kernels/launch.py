"""What every kernel shares: precision, padding, and how it is launched on its platform."""

import importlib.util
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

Interpret = Any  # False, True, or pltpu.InterpretParams for the memory checks


def precision(dtype: Any) -> lax.Precision:
    """float32 means full-precision products; accelerators would otherwise round the operands."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def dot_transposed(x: Array, y: Array) -> Array:
    """Returns `x @ y.T` for a matrix `y`, summed in float32."""
    dimensions = (((x.ndim - 1,), (1,)), ((), ()))
    return lax.dot_general(x, y, dimensions, precision=precision(x.dtype), preferred_element_type=jnp.float32)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def power_of_two(size: int) -> int:
    """Returns the smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def pad_to(x: Array, axis: int, multiple: int, mode: str = "constant", **fill: float) -> Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, padding, mode, **fill) if padding[axis][1] else x


def triton_options(interpret: Interpret) -> dict[str, Any]:
    """Returns keyword arguments of `pallas_call` that choose Triton. The interpreters take no compiler parameters."""
    if interpret:
        return {"interpret": interpret}
    from jax.experimental.pallas import triton

    return {"compiler_params": triton.CompilerParams(num_warps=4, num_stages=2)}


def has_triton() -> bool:
    """Whether this JAX still has that back end."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None
