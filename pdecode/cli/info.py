"""`pdecode info`."""

import dataclasses
import json
import platform
import re
from collections import Counter
from importlib import metadata
from typing import Annotated, Any

from typer import Option

import pdecode
from pdecode.cli import flags
from pdecode.errors import SettingError

_UNITS = {"b": 1, "mb": 10**6, "mib": 2**20, "gb": 10**9, "gib": 2**30}
_USUAL_HEAD_SIZE = 128


def info(
    model: Annotated[
        str | None, Option(help="Also say how much memory this model needs. No weights are fetched.")
    ] = None,
    context: Annotated[int, Option(min=1, help="Tokens in each row, prompt and output together.")] = 4096,
    batch_size: Annotated[int, Option(min=1, help="Rows decoded at once.")] = 1,
    dtype: flags.Dtype = "auto",
    weights: flags.Weights = "auto",
    cache_dtype: flags.CacheDtype = "auto",
    mesh: flags.Mesh = None,
    kernels: flags.Kernels = "auto",
    as_json: flags.Json = False,
    device: Annotated[
        str | None, Option(help="Plan for a device that need not be here, such as v5e, v6e, t4, a100 or h100.")
    ] = None,
    device_memory: Annotated[str | None, Option(help="What each device can hold, as in 24GB or 16GiB.")] = None,
    revision: flags.Revision = None,
) -> None:
    """Show the devices, the versions, the kernels that will run, and the memory that a model needs."""
    import jax

    from pdecode import native
    from pdecode.cli.display import show
    from pdecode.devices import Device
    from pdecode.loading.checkpoint.hub import find_folder, pinned
    from pdecode.loading.load import memory_needed
    from pdecode.loading.placement import choose_placement
    from pdecode.models.memory import amount
    from pdecode.sharding import abstract_mesh

    target = Device.default() if device is None else Device.named(device)
    target = target if device_memory is None else dataclasses.replace(target, memory=_parse_bytes(device_memory))
    libraries = {name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "transformers", "llguidance")}
    cpu_kernels = native.status().detail if target.platform == "cpu" else "the device is not a CPU"
    placement = choose_placement(dtype, weights, kernels, abstract_mesh(mesh), target, cache_dtype)
    needs = None
    if model is not None:
        needs = memory_needed(find_folder(pinned(model, revision), weights=False), batch_size, context, placement)
    elif revision is not None:
        raise SettingError("--revision needs a --model.")
    facts: dict[str, Any] = {
        "versions": {"pdecode": pdecode.__version__, "python": platform.python_version(), **libraries},
        "devices": dict(Counter(present.device_kind for present in jax.devices())),
        "target": {"name": target.name, "platform": target.platform},
        "kernels": {**_kernels(placement, needs and needs.config), "native": cpu_kernels},
        "invariance": _invariance(placement, needs and needs.config),
        "memory": {"available": target.memory},
    }
    largest = {}
    if needs is not None:
        largest["largest_batch"], total = needs.largest_batch, sum(needs.parts.values())
        facts["target"]["dtype"] = placement.dtype
        facts["memory"] |= {**needs.parts, "total": total, "fits": total <= (target.memory or total)}
    if as_json:
        print(json.dumps({**facts, "memory": facts["memory"] | largest, **largest}, indent=2))
        return
    memory = {name: amount(x) if type(x) is int else x for name, x in facts.pop("memory").items()}
    why = facts["kernels"].pop("why")
    for title, entries in {**facts, "memory per device": memory}.items():
        show(f"{title}: {', '.join(f'{name} {value}' for name, value in entries.items())}", end="\n")
        if title == "kernels":
            show(f"why: {why}", end="\n")
    if largest.get("largest_batch") is not None:
        show(f"largest batch at {context} tokens: {largest['largest_batch']}", end="\n")


def _kernels(placement: Any, config: Any) -> dict[str, str]:
    from pdecode.ops import Backend, attention

    backend = Backend(placement.kernels, placement.device)
    scoring = attention.Scoring(None, *(config.attention.sinks, config.attention.logit_cap) if config else ())
    head_dim = config.attention.head_dim if config else _USUAL_HEAD_SIZE
    needs = attention.needs(head_dim, placement.dtype, backend, scoring)
    products = backend.summary({"mosaic": None if backend.chip.multiplies(placement.dtype) else "bfloat16"})
    return products | {"attention": backend.summary(needs)["attention"]} | backend.reasons(needs)


def _invariance(placement: Any, config: Any) -> dict[str, str]:
    """Says whether a token's logits are the same bits in every pass. A model's odd sizes may yet stand in the way."""
    from pdecode.ops import Backend

    chosen, recurrent = _kernels(placement, config)["backend"], config is not None and bool(config.recurrence.layers)
    possible = Backend(placement.kernels, placement.device, invariant=True).candidates
    if chosen not in possible or (config is not None and not config.autoregressive):
        return {
            "holds": "no",
            "why": "only the CPU's, Mosaic's and the TPU's kernels can promise it, for causal models",
        }
    if chosen != "native":
        if config is not None and config.recurrence.delta:
            return {"holds": "no", "why": "the delta rule has no kernel here"}
        return {
            "holds": "with invariant=True, or by default if tuning finds that it costs under 5%",
            "why": f"the {chosen} kernels can promise it",
        }
    holds = "across batches" if recurrent else "across batches, trees, chunks and score"
    return {
        "holds": holds if placement.mesh is None else f"{holds}, with invariant=True",
        "why": "the CPU's kernels sum in one order",
    }


def _parse_bytes(text: str) -> int:
    """A bare number is gigabytes, or bytes from a million on."""
    parts = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?(?:e\d{1,2})?)\s*([mg]i?b|b|)\s*", text.lower())
    size = parts and int(float(parts[1]) * _UNITS[parts[2] or ("gb" if float(parts[1]) < 1e6 else "b")])
    if not size:
        raise SettingError(f"--device-memory must be a size above 0, such as 24GB or 16GiB, not {text!r}.")
    return size
