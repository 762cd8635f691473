"""What makes two runs the same job: everything that decides the tokens, and nothing that decides only the speed."""

import dataclasses
import hashlib
import json
from typing import Any

import jax
import numpy as np

from pdecode.convert.language_model import LanguageModel
from pdecode.decoding.method import Drafter, Method
from pdecode.errors import DataError
from pdecode.head import CertifiedHead
from pdecode.models.adapter import adapter_arrays
from pdecode.sampling import Sampling
from pdecode.text.options import Options

FORMAT = "batch output"
VERSION = 1
_PLAIN = (
    "max_new_tokens",
    "stop",
    "stop_tokens",
    "close_in_time",
    "logprobs",
    "raw",
    "system",
    "thinking",
    "template_args",
    "infill",
)


def describe(lm: LanguageModel, options: Options, method: Method, inputs: dict[str, Any]) -> dict[str, Any]:
    adapter = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(adapter_arrays(lm.model))))
    sampling = options.sampling or Sampling()
    skeleton = options.skeleton and {
        name: getattr(value, "__qualname__", value) for name, value in vars(options.skeleton).items()
    }
    settings = {
        **inputs,
        "model": [lm.identity, adapter.hexdigest()[:32]],
        "dtype": lm.model.dtype,
        "weights": "int8" if lm.model.embedding.scale is not None else "auto",
        "method": "lossless" if isinstance(method, Drafter) else dataclasses.asdict(method),  # type: ignore[call-overload]
        "epsilon": float(options.head.epsilon) if isinstance(options.head, CertifiedHead) else 0.0,
        **{name: float(getattr(sampling, name)) for name in Sampling.traced},
        **{name: getattr(options, name) for name in _PLAIN},
        "constraint": options.constraint and repr(options.constraint),
        "skeleton": skeleton,
    }
    return json.loads(json.dumps(settings, default=str))


def new_manifest(settings: dict[str, Any], seed: int) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "seed": seed, "settings": settings}


def check_manifest(stored: Any, output: str) -> None:
    if not isinstance(stored, dict) or stored.get("format") != FORMAT or not {"seed", "settings"} <= stored.keys():
        raise DataError(f"The manifest of {output} is damaged, or is not pdecode's.")
    if stored.get("version") not in range(1, VERSION + 1):
        raise DataError(f"{output} has format version {stored.get('version')!r}. Upgrade pdecode to read it.")


def _without_unused_rules(settings: dict[str, Any]) -> dict[str, Any]:
    """A method's setting that is off equals one that is absent, so that a method can gain settings."""
    if not isinstance(method := settings.get("method"), dict):
        return settings
    return settings | {"method": {name: x for name, x in method.items() if x is not None and x is not False}}


def check_same_job(stored: dict[str, Any], settings: dict[str, Any], seed: int | None, output: str) -> None:
    check_manifest(stored, output)
    before, now = (_without_unused_rules(each) for each in (stored["settings"], settings))
    changed = [name for name, value in before.items() if now.get(name) != value]
    changed += ["seed"] if seed not in (None, stored["seed"]) else []
    if changed:
        raise DataError(
            f"{output} belongs to a job with another {', '.join(changed)}. "
            "Repeat that job's command to resume it, or choose another output."
        )
