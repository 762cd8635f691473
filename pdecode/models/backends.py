"""Chooses between an operation's kernels and its plain-JAX form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pdecode.checks import check_choice
from pdecode.devices import Device
from pdecode.errors import SettingError

BACKENDS = ("auto", "xla", "native", "tpu", "gpu", "tpu-interpret", "gpu-interpret")
_PLATFORMS = {"native": "cpu", "tpu": "tpu", "gpu": "cuda"}  # as JAX names them when it lowers


class Backend(NamedTuple):
    """The kernels that the user asked for, and the device that they are for."""

    asked: str
    device: Device

    def check(self) -> None:
        check_choice("kernels", self.asked, BACKENDS)
        if self.asked in _PLATFORMS and (lacking := self.device.lacks(self.asked)):
            raise SettingError(f"kernels={self.asked!r} needs {lacking}.")

    @property
    def candidates(self) -> list[str]:
        """The kernels that may run: at most one, unless the device is uncertain."""
        if self.asked == "auto":
            return [name for name in _PLATFORMS if not self.device.lacks(name)]
        return [] if self.asked == "xla" else [self.asked.removesuffix("-interpret")]

    @property
    def interprets(self) -> bool:
        return self.asked.endswith("-interpret")

    def anywhere(self) -> "Backend":
        """For a state, which a program for another platform may yet take."""
        return self._replace(device=dataclasses.replace(self.device, certain=False))

    def summary(self) -> dict[str, str]:
        self.check()
        chosen = next(iter(self.candidates), "xla") if self.asked == "auto" else self.asked
        own = chosen if chosen in ("native", "xla") else f"pallas-{chosen}"
        return {"matmul": "native" if chosen == "native" else "xla", "attention": own, "head": own}


def kernels(backend: str = "auto") -> dict[str, str]:
    """Which implementation of each operation runs on the default device: "native", "pallas-..." or "xla"."""
    return Backend(backend, Device.default()).summary()


def dispatch(backend: Backend, plain: Callable, **offered: Callable | None) -> Callable:
    """The operation for `backend`, given its `native`, `tpu` and `gpu` kernels.

    A kernel that is left out does not exist, and the plain form stands in. One that is None cannot take these
    operands, which only "auto" forgives. With "auto", a kernel is lowered only for its own platform, so the program
    is right wherever it ends up. Gradients always take the plain form.
    """
    chosen = {name: offered[name] for name in backend.candidates if name in offered}
    if backend.asked == "auto":
        branches = {_PLATFORMS[name]: kernel for name, kernel in chosen.items() if kernel}
        fast: Callable = functools.partial(lax.platform_dependent, default=plain, **branches)
        fast = branches.get("cpu", fast) if backend.device.certain else fast  # which saves tracing the plain form
        return _with_gradient_of(plain, fast) if branches else plain
    if not chosen:
        return plain
    [kernel] = chosen.values()
    if kernel is None:
        raise SettingError(f"kernels={backend.asked!r} cannot run this model's shapes, type or mesh; use 'auto'.")
    return _with_gradient_of(plain, kernel)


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
