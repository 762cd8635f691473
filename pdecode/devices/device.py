"""What pdecode needs to know of a device, and the choices that follow from it."""

import contextlib
import dataclasses
import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from pallas_kernels import mosaic
from pallas_kernels.launch import has_triton
from pdecode import native
from pdecode.checks import check_choice
from pdecode.devices import cards, probe

_TYPICAL_RIDGES = {"cpu": 4.0, "gpu": 100.0, "tpu": 120.0}
_ATTAINED = 0.5  # of a card's advertised ratio of arithmetic to bandwidth, in products of few rows; assumed
_FLOAT32_SLOWDOWN = 8  # of an accelerator's full-precision products
_PER_TOKEN = 0.015  # attention and drafting for one more token on a CPU, as a share of a one-token pass
_GPU_SHARE = 0.75  # of a card's memory, which JAX takes by default
_HOST_CACHE_SHARE = 0.25
_AMPERE, _ADA, _HOPPER = 8.0, 8.9, 9.0
# In the order in which they are preferred.
KERNEL_PLATFORMS = {"native": "cpu", "tpu": "tpu", "jax-tpu": "tpu", "mosaic": "gpu", "triton": "gpu", "cudnn": "gpu"}


@dataclass(frozen=True)
class Device:
    name: str
    platform: str  # "cpu", "gpu" or "tpu"
    memory: int | None  # the bytes that JAX may use
    # The tokens at which a pass's arithmetic takes as long as reading weights of two bytes. None: measure it.
    ridge: float | None
    wide: bool  # whether a few large operations cost less than many small ones, even if they do more work
    capability: float = 0.0  # CUDA's; 0 for other devices
    certain: bool = True  # False where the program may yet be compiled for another platform
    cores: int = 0  # a GPU's multiprocessors
    present: bool = False  # whether it is an accelerator of this process, on which kernels can be tried

    @staticmethod
    def named(name: str) -> "Device":
        """Returns a device that need not be here: "cpu", or one of `cards.CARDS`."""
        name = cards.ALIASES.get(name.lower(), name.lower())
        check_choice("device", name, ("cpu", *cards.CARDS))
        if name == "cpu":
            # Hosts of one program must agree, and so cannot each trust their own clock.
            ridge = None if jax.process_count() == 1 else _TYPICAL_RIDGES["cpu"]
            return Device("cpu", "cpu", _host_memory(), ridge, wide=False)
        card = cards.CARDS[name]
        share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or _GPU_SHARE) if card.platform == "gpu" else 1
        ridge = _ATTAINED * 1000 * card.arithmetic / card.bandwidth
        memory = int(share * card.gibibytes * 2**30)
        return Device(name, card.platform, memory, ridge, True, card.capability, cores=card.cores)

    @staticmethod
    def default() -> "Device":
        """Returns where JAX puts arrays that are not told where to go."""
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        device = jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen
        return _describe(device.platform, device.device_kind)

    @staticmethod
    def of_mesh(mesh: Mesh | AbstractMesh | None) -> "Device":
        """Returns the default device, where there is no mesh or it names none."""
        named = None if mesh is None else mesh.abstract_mesh.abstract_device
        return Device.default() if named is None else _describe(named.platform, named.device_kind)

    @staticmethod
    def holding(array: Any) -> "Device":
        """Returns the device of an array, be it real, traced or a `jax.ShapeDtypeStruct`.

        A traced array names its device only through a mesh. Without one, JAX's default device is the best guess.
        """
        real = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        if real and array.committed:
            named = next(iter(array.devices()))
        else:
            meshes = (jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh())
            named = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), None)
        device = _describe(named.platform, named.device_kind) if named else Device.default()
        # A program that is traced on a CPU, or for no device in particular, may be exported to any.
        certain = (named is not None and device.platform != "cpu") or (real and not probe.tracing())
        return device if certain else dataclasses.replace(device, certain=False)

    def lacks(self, kernels: str) -> str | None:
        """Returns what one of `KERNEL_PLATFORMS` needs and does not find here."""
        platform = KERNEL_PLATFORMS[kernels]
        # A program that may yet go to some GPU can hold Triton's kernels. The others must know the card.
        if platform != self.platform and (self.certain or kernels not in ("tpu", "triton")):
            return f"a {platform.upper()}; this is a {self.platform.upper()}"
        if kernels == "native" and not native.available():
            return f"the CPU kernels, but {native.status().detail}"
        generation, capability = ("Hopper", _HOPPER) if kernels == "mosaic" else ("Ampere", _AMPERE)
        if platform == self.platform == "gpu" and self.capability < capability:
            return f"an NVIDIA card of the {generation} generation or newer"
        if kernels == "triton" and not has_triton():
            return f"Pallas's Triton back end, which JAX {jax.__version__} lacks; install 'jax<0.12.2'"
        return mosaic.lacks() if kernels == "mosaic" else None

    @property
    def dtype(self) -> str:
        """The arithmetic that suits it."""
        return "bfloat16" if self.platform == "tpu" or self.capability >= _AMPERE else "float32"

    @property
    def multiplies_fp8(self) -> bool:
        return self.capability >= _ADA

    def widens_in_products(self, dtype: Any) -> bool:
        """Returns whether XLA multiplies by weights of this one-byte type without first writing them out wider."""
        return self.platform == "tpu" or self.capability >= (_AMPERE if dtype == "int8" else _ADA)

    @property
    def lanes(self) -> int:
        """The multiple to which an array's last axis is padded in memory."""
        return 128 if self.platform == "tpu" else 1

    @property
    def scalar_memory(self) -> int:
        """The bytes in which a TPU's kernel can keep its page table."""
        return 2**14 if self.name == "v3" else 2**20

    @property
    def free_width(self) -> int:
        """The tokens of a pass that it surely runs about as fast as one."""
        return 1 if self.platform == "cpu" else 128

    @property
    def layer_cost(self) -> float:
        """The bytes of weights that it could read in the time of a layer's small operations. Assumed, but for CPUs."""
        return 3e6 if self.platform == "cpu" else 1e8

    @property
    def cache_allowance(self) -> float:
        """The bytes that a batch's cache should stay under, even where more would fit: a host has other tenants."""
        return _HOST_CACHE_SHARE * self.memory if self.memory and self.platform == "cpu" else math.inf

    @property
    def page_size(self) -> int:
        """The tokens in a page of the cache: the block of keys that its attention kernel reads at once."""
        return {"cpu": 32, "gpu": 64, "tpu": 128}.get(self.platform, 64)

    def chunk_size(self, batch: int) -> int:
        """Returns each row's prefill chunk in pure `decode`: just enough to be bound by arithmetic, since the last
        chunk's padding is paid for.
        """
        return max(32 // batch, 8) if self.platform == "cpu" else max(512 // batch, 64)

    def prefill_budgets(self, kernel: bool) -> tuple[int, ...]:
        """Returns the tokens of prompts for which an engine's step is compiled, in rising order.

        The CPU's own `kernel` pays little for padding, so one large budget serves all.
        """
        return (128,) if kernel else (32,) if self.platform == "cpu" else (128, 512, 2048)

    def prefill_beside_decoding(self, rows: int) -> float:
        """Returns the most tokens of prompts in a step for which so many rows wait. A CPU would keep them too long."""
        return max(32, 2 * rows) if self.platform == "cpu" else math.inf

    @property
    def step_seconds(self) -> float:
        """How long an engine's step may last, for which streams and new requests wait.

        A CPU's is longer, since there the host's work between two steps takes cores from the passes.
        """
        return 0.05 if self.platform == "cpu" else 0.015

    @property
    def cache_tokens_per_row(self) -> int:
        """What an engine's cache has for each row by default."""
        return 1024 if self.platform == "cpu" else 4096

    def run_size(self, kernel: bool) -> int:
        """Returns how many queries read keys together. In a chunk that packs prompts, each takes a multiple of this.

        `kernel`: whether the CPU's own runs, which groups queries by itself.
        """
        return 1 if kernel else {"cpu": 8, "gpu": 32, "tpu": 64}.get(self.platform, 32)

    def pass_cost(self, tokens: float, weights: str, dtype: str, kernel: bool) -> float:
        """Returns a pass's time in readings of the weights, which is about the larger of that and the arithmetic.

        `kernel` says whether the CPU's own kernels run.
        """
        ridge = probe.cpu_ridge(weights, dtype, kernel) if self.ridge is None else None
        if ridge is None:
            slowdown = _FLOAT32_SLOWDOWN if dtype == "float32" and self.platform != "cpu" else 1
            ridge = (self.ridge or _TYPICAL_RIDGES["cpu"]) * probe.bits(weights) / 16 / slowdown
        further = _PER_TOKEN * tokens * min(2 * _TYPICAL_RIDGES["cpu"] / ridge, 1)
        if kernel and self.platform == "cpu" and (bits := probe.bits(weights)) < 16:
            # Unpacking hides less arithmetic behind the reading, and the rest is a larger share of a shorter pass.
            return math.hypot(1, tokens / ridge) + further * 16 / bits
        return math.cbrt(1 + (tokens / ridge) ** 3) + further


@functools.cache
def _describe(platform: str, kind: str) -> Device:
    """A device that is here speaks for itself. One that is absent is looked up by its kind."""
    platform = "gpu" if platform in ("cuda", "rocm") else platform
    if name := "cpu" if platform == "cpu" else cards.name_of(kind):
        device = Device.named(name)
    else:
        device = Device(kind, platform, None, _TYPICAL_RIDGES.get(platform, _TYPICAL_RIDGES["gpu"]), wide=True)
    present = next((local for local in jax.local_devices() if local.device_kind == kind), None)
    if present is None:
        return device
    capability = str(getattr(present, "compute_capability", ""))  # AMD's cards have a name there
    return dataclasses.replace(
        device,
        memory=(present.memory_stats() or {}).get("bytes_limit") or device.memory,
        capability=float(capability) if capability.replace(".", "").isdigit() else 0.0,
        cores=getattr(present, "core_count", device.cores),
        present=platform != "cpu",
    )


def _host_memory() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return physical
