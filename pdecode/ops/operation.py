"""An operation with its kernels, and the one place where a kernel is chosen."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pdecode import sharding
from pdecode.devices import KERNEL_PLATFORMS
from pdecode.errors import SettingError
from pdecode.ops.backend import Backend
from pdecode.ops.trial import Trial

_LOWERED_AS = {"cpu": "cpu", "tpu": "tpu", "gpu": "cuda"}


@dataclass(frozen=True)
class Kernel:
    """One back end's implementation of an operation.

    Attributes:
        run: Takes the `Backend`, then one shard's operands, then the operation's settings as keywords.
        supports: Takes the `Backend` and the operands' shapes, and returns whether `run` can serve.
        optional: Whether it is a mere shortcut. If the user named its back end and it cannot serve, the reference then
            runs, where any other kernel would raise an error.
        favoured: Takes what `supports` does, and returns whether it should beat the reference. The automatic choice
            goes by this only for a device that is not here to be timed.
    """

    run: Callable[..., Any]
    supports: Callable[..., Any] = lambda *_, **__: True
    optional: bool = False
    favoured: Callable[..., Any] = lambda *_, **__: True


@dataclass(frozen=True, eq=False)
class Operation:
    """A table of kernels by back end.

    Attributes:
        trial: Takes the arguments of `Kernel.supports`, and returns the `Trial` by which the automatic choice is made
            on an accelerator.
        varying: Names the operation if its reference's bits depend on the batch, so that it cannot serve an invariant
            model.
    """

    trial: Callable[..., Trial] | None = None
    varying: str | None = None
    kernels: dict[str, Any] = field(default_factory=dict)

    def choose(self, backend: Backend, mesh: sharding.AnyMesh | None, *operands: Any, **settings: Any) -> list[str]:
        """Returns the best back end for each platform on which the program may run. It is empty for the reference.

        Raises:
            SettingError: The user named a back end whose kernel cannot take these operands.
        """
        offered = {name: self.kernels[name] for name in backend.candidates if name in self.kernels}
        able = [] if sharding.is_foreign(mesh) else self.can_run(backend, *operands, **settings)
        if backend.invariant:
            return self._invariant(backend, able, *operands, **settings)
        if backend.asked != "auto":
            if not able and not all(kernel.optional for kernel in offered.values()):
                raise SettingError(
                    f"kernels={backend.asked!r} cannot run this model's shapes, type or mesh; use 'auto'."
                )
            return _first_of_each_platform(able)
        here = [name for name in able if backend.device.present and KERNEL_PLATFORMS[name] == backend.device.platform]
        winner = self.trial(backend, *operands, **settings).winner(backend, here) if here and self.trial else None

        def wanted(name: str) -> bool:
            return name == winner if winner and name in here else offered[name].favoured(backend, *operands, **settings)

        return _first_of_each_platform([*filter(wanted, able)])

    def can_run(self, backend: Backend, *operands: Any, **settings: Any) -> list[str]:
        """Returns the back ends whose kernels can take the operands. An invariant model has only its own device's."""
        names = [name for name in backend.candidates if name in self.kernels]
        if backend.invariant and not backend.interprets:
            names = [name for name in names if KERNEL_PLATFORMS[name] == backend.device.platform]
        return [name for name in names if self.kernels[name].supports(backend, *operands, **settings)]

    def _invariant(self, backend: Backend, able: list[str], *operands: Any, **settings: Any) -> list[str]:
        """The choice must not depend on a pass's size, so speed has no say in it."""
        here, tried = able[:1], able and backend.device.present and backend.asked == "auto"
        if tried and self.trial and not self.trial(backend, *operands, **settings).passed(backend, here[0]):
            raise SettingError(f"invariant=True needs the {here[0]} kernels, one of which failed its check here.")
        if self.varying and not here:
            raise SettingError(
                f"invariant=True needs a kernel for this model's {self.varying}, and there is none on "
                f"{backend.device.name} with kernels={backend.asked!r}. `pdecode info` says what would."
            )
        return here

    def bound(self, name: str, backend: Backend, **settings: Any) -> Callable:
        """Returns one back end's kernel as a function of the operands alone."""
        return functools.partial(self.kernels[name].run, backend, **settings)

    def select(
        self, backend: Backend, mesh: Any, reference: Callable, wrap: Callable, *operands: Any, **settings: Any
    ) -> Callable:
        """Returns the function that computes the operation here.

        With "auto", a kernel is lowered only for its own platform, so the program is right wherever it ends up.
        Gradients are always those of the reference.

        Args:
            backend: The kernels that the user asked for, and the device.
            mesh: The mesh that the operands are split over, or None.
            reference: The operation in plain JAX.
            wrap: Turns a kernel into a function with the arguments of `reference`, as a rule by running it on shards.
            *operands: What `Kernel.supports` judges.
            **settings: Static values, which every kernel gets.
        """
        chosen = self.choose(backend, mesh, *operands, **settings)
        kernels: Any = {_LOWERED_AS[KERNEL_PLATFORMS[x]]: wrap(self.bound(x, backend, **settings)) for x in chosen}
        if not kernels:
            return reference
        if backend.asked != "auto" or (backend.device.certain and "cpu" in kernels):  # this saves tracing the reference
            [kernel] = kernels.values()
        else:
            kernel = functools.partial(lax.platform_dependent, default=reference, **kernels)
        return with_gradient_of(reference, kernel, same_values=not backend.training)


def _first_of_each_platform(names: list[str]) -> list[str]:
    return [*{KERNEL_PLATFORMS[name]: name for name in reversed(names)}.values()]


def with_gradient_of(reference: Callable, kernel: Callable, same_values: bool = True) -> Callable:
    """Returns a function with the values of `kernel` and the derivatives of `reference`.

    Without `same_values`, it has the reference's values while it is differentiated, which saves running both.
    """

    def tangent_rule(primals: tuple, tangents: tuple) -> Any:
        # Operands without a tangent stay constants: frozen weights must not cost a product with zeros.
        leaves, structure = jax.tree.flatten(primals)
        live = {i: dot for i, dot in enumerate(jax.tree.leaves(tangents)) if not isinstance(dot, SymbolicZero)}

        def of_live(values: dict[int, Any]) -> Any:
            return reference(*jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)]))

        values, derivatives = jax.jvp(of_live, ({i: leaves[i] for i in live},), (live,))
        return function(*primals) if same_values else values, derivatives

    function = jax.custom_jvp(lambda *operands: kernel(*operands))
    function.defjvp(tangent_rule, symbolic_zeros=True)
    return function
