"""Which kernels a call spends its time in, by JAX's profiler."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from pdecode.devices import Device

_LISTED = 8
_CONTAINERS = "while", "cond", "call"  # These operations only hold others, whose time they would count again.


def busiest_kernels(run: Callable[[], Any]) -> list[dict[str, Any]]:
    """Returns the kernels that take the most time in one call, each with its launches and its share of all kernels'."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times, launches = Counter[str](), Counter[str]()
    for plane in profile.planes:
        for line in plane.lines:
            # A GPU lists its kernels by stream, and a TPU in one line. A CPU's are among the host's other events.
            on_device = plane.name.startswith("/device:") and line.name.startswith(("Stream", "XLA Ops"))
            for event in line.events if on_device or Device.default().platform == "cpu" else ():
                name = re.sub(r"[._]\d+\b", "", event.name.lstrip("%").partition(" = ")[0])[:80]
                if (on_device or "hlo_op" in dict(event.stats)) and not name.startswith(_CONTAINERS):
                    times[name] += event.duration_ns
                    launches[name] += 1
    busiest, total = times.most_common(_LISTED), times.total()
    return [{"name": name, "launches": launches[name], "share": time / total} for name, time in busiest if time]
