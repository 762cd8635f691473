"""Reads the keys of `config.json` that families have in common. A feature that pdecode lacks is refused by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from pdecode.errors import CheckpointError
from pdecode.models import ModelConfig

Json = Mapping[str, Any]

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


def size(hf: Json, key: str, default: int | None = None) -> int:
    value = default if hf.get(key) is None else hf[key]
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise CheckpointError(f"config.json needs a positive integer for {key!r}, not {value!r}.")
    return value


def require(hf: Json, **expected: Any) -> None:
    for key, value in expected.items():
        if hf.get(key) is not None and hf[key] != value:
            raise CheckpointError(f"config.json sets {key} to {hf[key]!r}, which pdecode does not support.")


def activation(name: str) -> Any:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"The activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def layers_of_kind(hf: Json, kind: str, usual: Sequence[bool]) -> list[bool]:
    """For each layer, whether `layer_types` gives it this kind and not full attention."""
    if not (kinds := hf.get("layer_types")):
        return list(usual)
    if len(kinds) != len(usual) or set(kinds) - {"full_attention", kind}:
        raise CheckpointError(f"config.json has layer_types that pdecode does not support: {sorted(set(kinds))}.")
    return [own == kind for own in kinds]


def all_but_every(period: int, config: ModelConfig) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(config.num_layers)]


def layer_windows(hf: Json, window: int | None, sliding: Sequence[bool]) -> tuple[int | None, ...]:
    window = None if window is None else size({"sliding_window": window}, "sliding_window")
    return tuple(window if slides else None for slides in layers_of_kind(hf, "sliding_attention", sliding))
