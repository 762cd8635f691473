"""Chooses between an operation's kernels and its plain-JAX form."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pallas_kernels.launch import triton_lacks
from pdecode import native
from pdecode.checks import check_choice
from pdecode.errors import SettingError

BACKENDS = ("auto", "xla", "native", "tpu", "gpu", "tpu-interpret", "gpu-interpret")


def kernels(backend: str = "auto") -> dict[str, str]:
    """Which implementation of each operation runs on the default device: "native", "pallas-..." or "xla"."""
    check_backend(backend)
    chosen = _resolve(backend)
    own = chosen if chosen in ("native", "xla") else f"pallas-{chosen}"
    return {"matmul": "native" if chosen == "native" else "xla", "attention": own, "head": own}


def check_backend(backend: str) -> None:
    check_choice("kernels", backend, BACKENDS)
    platform = {"native": "cpu", "tpu": "tpu", "gpu": "gpu"}.get(backend, jax.default_backend())
    if platform != jax.default_backend():
        raise SettingError(
            f"kernels={backend!r} needs a {platform.upper()}; this is a {jax.default_backend().upper()}."
        )
    if backend == "native" and not native.available():
        raise SettingError(f"kernels='native' cannot be used: {native.status().detail}.")
    if backend == "gpu" and (lacking := triton_lacks()):
        raise SettingError(f"kernels='gpu' needs {lacking}.")


def _resolve(backend: str) -> str:
    if backend != "auto":
        return backend
    usable = {"cpu": "native" if native.available() else "", "tpu": "tpu", "gpu": "" if triton_lacks() else "gpu"}
    return usable.get(jax.default_backend()) or "xla"


def dispatch(backend: str, plain: Callable, **offered: Callable | None) -> Callable:
    """The operation for `backend`, given its `native`, `tpu` and `gpu` kernels.

    A kernel that is left out does not exist, and the plain form stands in. One that is None cannot take these
    operands, which only "auto" forgives. With "auto" the choice is made at lowering, so no platform pays for another's
    kernel. Gradients always take the plain form.
    """
    name = backend.removesuffix("-interpret")
    if backend == "auto":
        usable = {
            "cpu": offered.get("native") if native.available() else None,
            "tpu": offered.get("tpu"),
            "cuda": None if triton_lacks() else offered.get("gpu"),
        }
        branches = {platform: kernel for platform, kernel in usable.items() if kernel}
        fast: Callable = functools.partial(lax.platform_dependent, default=plain, **branches)
        return _with_gradient_of(plain, fast) if branches else plain
    if name not in offered:
        return plain
    kernel = offered[name]
    if kernel is None:
        raise SettingError(f"kernels={backend!r} cannot run this model's shapes, type or mesh; use 'auto'.")
    return _with_gradient_of(plain, kernel)


def interprets(backend: str) -> bool:
    return backend.endswith("-interpret")


def _with_gradient_of(plain: Callable, fast: Callable) -> Callable:
    def tangent_rule(primals: tuple, tangents: tuple) -> Any:
        # Operands without a tangent stay constants: frozen weights must not cost a product with zeros.
        leaves, structure = jax.tree.flatten(primals)
        live = {i: dot for i, dot in enumerate(jax.tree.leaves(tangents)) if not isinstance(dot, SymbolicZero)}

        def of_live(values: dict[int, Any]) -> Any:
            return plain(*jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)]))

        return jax.jvp(of_live, ({i: leaves[i] for i in live},), (live,))

    function = jax.custom_jvp(lambda *operands: fast(*operands))
    function.defjvp(tangent_rule, symbolic_zeros=True)
    return function
