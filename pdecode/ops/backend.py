"""Which back ends may run, given what the user asked for and the device."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from pallas_kernels import mosaic
from pdecode.checks import check_choice
from pdecode.devices import KERNEL_PLATFORMS, Device
from pdecode.errors import SettingError

_INTERPRETED = {"tpu-interpret": "tpu", "gpu-interpret": "triton", "mosaic-interpret": "mosaic"}
_GROUPS = {"auto": tuple(KERNEL_PLATFORMS), "gpu": ("mosaic", "triton"), "xla": ()}
_INVARIANT = "native", "tpu", "mosaic"  # These sum in an order that the weights' shapes and the positions fix.
BACKENDS = (*_GROUPS, *KERNEL_PLATFORMS, *_INTERPRETED)


class Backend(NamedTuple):
    """The kernels that the user asked for, and the device that they are for."""

    asked: str
    device: Device
    training: bool = False  # Only reverse-mode gradients are taken, so they may have rules of their own.
    invariant: bool = False  # Whether a token's bits must not depend on its pass. What cannot promise that is refused.

    def check(self) -> None:
        """Raises `SettingError` if the name is unknown, or if the device lacks what the named kernels need."""
        check_choice("kernels", self.asked, BACKENDS)
        if self.asked == "auto":
            return
        needs = [mosaic.lacks(True)] if self.asked == "mosaic-interpret" else [*map(self._lacks, self._named)]
        if needs and all(needs):
            raise SettingError(f"kernels={self.asked!r} needs {'; or else '.join(dict.fromkeys(map(str, needs)))}.")

    @property
    def _named(self) -> tuple[str, ...]:
        named = _GROUPS.get(self.asked, (_INTERPRETED.get(self.asked, self.asked),))
        return tuple(name for name in named if name in _INVARIANT or not self.invariant)

    def _lacks(self, kernel: str) -> str | None:
        return None if self.interprets else self.device.lacks(kernel)

    @property
    def candidates(self) -> list[str]:
        """The back ends that may run, best first. They are of one platform, unless the device is uncertain."""
        here = [name for name in self._named if not self._lacks(name)]
        return here if here or self.asked == "auto" else list(self._named)

    @property
    def has_linear_kernel(self) -> bool:
        """Whether products run in the CPU's kernel, which reads weights of any type and skips rows of zeros."""
        return "native" in self.candidates

    @property
    def keeps_order(self) -> bool:
        """Whether its kernels' sums do not depend on the pass, so that it is worth keeping XLA's so as well."""
        return self.invariant or (self.has_linear_kernel and not self.training)

    @property
    def interprets(self) -> bool:
        return self.asked in _INTERPRETED

    @property
    def chip(self) -> mosaic.Chip:
        """The GPU for which Mosaic's kernels are tiled."""
        real = mosaic.Chip(self.device.capability, self.device.cores or mosaic.H100.cores)
        return mosaic.IMAGINED if self.interprets else real

    def anywhere(self) -> "Backend":
        """Returns the back end for a decoding state, which a program for another platform may yet take."""
        return self._replace(device=dataclasses.replace(self.device, certain=False))

    def summary(self, needs: Mapping[str, str | None] = {}) -> dict[str, str]:
        """Returns what runs each operation. `needs` says what each back end misses in a model."""
        chosen = self._first(needs)
        ours = {"native": "native", "tpu": "pallas-tpu", "mosaic": "pallas-gpu", "triton": "pallas-gpu"}.get(
            chosen, "xla"
        )
        ours = f"pallas-{self.asked}" if self.interprets else ours
        attention = self.asked if self.asked in ("cudnn", "jax-tpu") else ours
        return {"matmul": "native" if self.has_linear_kernel else ours, "attention": attention, "head": ours}

    def reasons(self, needs: Mapping[str, str | None] = {}) -> dict[str, str]:
        """Returns the back end that runs, and why it is that one."""
        chosen, passed_over = self._first(needs), []
        for name in itertools.takewhile(lambda name: name != chosen, self._named):
            if KERNEL_PLATFORMS[name] == self.device.platform:
                passed_over.append(f"{name} needs {self._lacks(name) or needs[name]}")
        why = "; ".join(passed_over) or f"it is the first choice for {self.device.name}"
        why += "; on first use, each operation goes to whichever is fastest here" * self.device.present
        why = why if self.asked in ("auto", "gpu") else "it was asked for"
        if chosen == "cudnn" != self.asked:
            return {"backend": "xla", "why": f"{why}; cuDNN takes the chunks of a single prompt"}
        return {"backend": chosen, "why": why}

    def _first(self, needs: Mapping[str, str | None]) -> str:
        self.check()
        usable = [name for name in self.candidates if not needs.get(name)]
        if self.asked != "auto" and self.candidates and not usable:
            raise SettingError(f"kernels={self.asked!r} cannot run this model: it needs {needs[self.candidates[0]]}.")
        return next(iter(usable), "xla")


def kernels(backend: str = "auto") -> dict[str, str]:
    """Returns the first choice for each operation on the default device.

    On an accelerator, the automatic choice then times it against the others at each size, and may keep one of those.

    Args:
        backend: A value of `load`'s `kernels`.

    Returns:
        "native", "xla", "cudnn", "jax-tpu" or a name that begins with "pallas-", for each of "matmul", "attention" and
        "head".

    Raises:
        SettingError: The back end is unknown, or cannot run on this device.
    """
    return Backend(backend, Device.default()).summary()
