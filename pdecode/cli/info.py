"""`pdecode info`."""

import json
import platform
from collections import Counter
from importlib import metadata
from typing import Annotated, Any

from typer import Option

import pdecode
from pdecode.cli import flags


def info(
    model: Annotated[
        str | None, Option(help="Also say how much memory this model needs. No weights are fetched.")
    ] = None,
    context: Annotated[int, Option(min=1, help="Tokens in each row, prompt and output together.")] = 4096,
    batch_size: Annotated[int, Option(min=1, help="Rows decoded at once.")] = 1,
    dtype: flags.Dtype = "auto",
    weights: flags.Weights = "auto",
    mesh: flags.Mesh = None,
    kernels: flags.Kernels = "auto",
    as_json: flags.Json = False,
) -> None:
    """Show the devices, the versions, the kernels that will run, and the memory that a model needs."""
    import jax

    from pdecode import native
    from pdecode.cli.display import show
    from pdecode.convert.load import memory_needed
    from pdecode.models.memory import device_memory

    libraries = {name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "transformers", "llguidance")}
    facts: dict[str, dict[str, Any]] = {
        "versions": {"pdecode": pdecode.__version__, "python": platform.python_version(), **libraries},
        "devices": dict(Counter(device.device_kind for device in jax.devices())),
        "kernels": {**pdecode.kernels(kernels), "native": native.status().detail},
        "memory": {"available": device_memory()},
    }
    if model is not None:
        needed = memory_needed(model, batch_size, context, dtype, mesh, weights=weights, kernels=kernels)
        facts["memory"] |= {**needed, "fits": sum(needed.values()) <= (device_memory() or float("inf"))}
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    memory = {name: f"{x / 1e9:.2f} GB" if type(x) is int else x for name, x in facts.pop("memory").items()}
    for title, entries in {**facts, "memory per device": memory}.items():
        show(f"{title}: {', '.join(f'{name} {value}' for name, value in entries.items())}", end="\n")
