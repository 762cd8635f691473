"""Reads the settings of rotary position embeddings (RoPE), and of their scaling to long contexts."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pdecode.errors import CheckpointError
from pdecode.loading.families.keys import Json, require
from pdecode.models import Rope

_ROPES = "default", "linear", "llama3", "yarn"


def rope_settings(hf: Json, kind: str | None = None) -> Json:
    """Returns the settings for a `kind` of layer, from `rope_parameters` or, as it was once called, `rope_scaling`.

    Settings that name no kind are for full attention. With no `kind`, all layers must have the same.
    """
    merged: dict[str, Any] = {}
    for settings in (hf.get("rope_parameters") or {}, hf.get("rope_scaling") or {}):
        by_kind = [own for own in settings.values() if isinstance(own, Mapping)]
        if kind is None and any(own != by_kind[0] for own in by_kind):
            raise CheckpointError("config.json gives each kind of layer its own RoPE, which this family does not have.")
        if by_kind:
            settings = by_kind[0] if kind is None else settings.get(kind) or {}
        elif kind == "sliding_attention":
            continue
        if settings.keys() & {"rope_type", "type"}:
            merged = {key: merged[key] for key in ("rope_theta", "partial_rotary_factor") if key in merged}
        merged |= settings
    return merged


def ropes_by_window(
    hf: Json, windows: Sequence[int | None], thetas: tuple[float, float], *more: str
) -> tuple[Rope, ...]:
    """`thetas` are the usual ones of layers without and with a window."""
    kinds = "full_attention", "sliding_attention"
    far, near = (rope(hf, rope_settings(hf, kind), theta, *more) for kind, theta in zip(kinds, thetas))
    return tuple(far if window is None else near for window in windows)


def rope(hf: Json, settings: Json | None, theta: float, *more: str) -> Rope:
    """`more` are further types that the family has, or "partial" if it may turn only a part of each head."""
    settings = {key: value for key, value in (settings or {}).items() if value is not None}
    kind, theta = settings.get("rope_type", settings.get("type", "default")), float(settings.get("rope_theta", theta))
    if kind not in (*_ROPES, *more):
        raise CheckpointError(f"RoPE scaling of type {kind!r} is not supported; linear, llama3 and yarn are.")
    both = {**hf, **settings}
    require(both, rope_interleaved=False)
    if "partial" not in more and kind != "proportional":
        require(both, partial_rotary_factor=1.0)
    if not 0 < (share := float(both.get("partial_rotary_factor") or 1)) <= 1:
        raise CheckpointError(f"config.json needs a partial_rotary_factor between 0 and 1, not {share}.")
    trained: Any = settings.get("original_max_position_embeddings", hf.get("max_position_embeddings", 0))
    factor = float(settings["factor"] if kind in _ROPES[1:] else settings.get("factor", 1) if kind in more else 1)
    own = Rope(theta, kind, factor, trained, query_growth=settings.get("llama_4_scaling_beta", 0.0), share=share)
    if kind == "llama3":
        return dataclasses.replace(own, slow_turns=settings["low_freq_factor"], fast_turns=settings["high_freq_factor"])
    if kind == "longrope":
        stretch = settings.get("factor", hf["max_position_embeddings"] / trained)
        magnitude = settings.get("attention_factor", math.sqrt(1 + math.log(max(stretch, 1), trained)))
        short, long = (tuple(map(float, settings[key])) for key in ("short_factor", "long_factor"))
        return dataclasses.replace(own, factor=1.0, magnitude=magnitude, divisors=short, long_divisors=long)
    if kind != "yarn":
        return own

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    paired = settings.get("mscale") and settings.get("mscale_all_dim")
    magnitude = gain(settings["mscale"]) / gain(settings["mscale_all_dim"]) if paired else gain(1)
    return dataclasses.replace(
        own,
        slow_turns=settings.get("beta_slow", 1),
        fast_turns=settings.get("beta_fast", 32),
        magnitude=settings.get("attention_factor", magnitude),
        whole_pairs=bool(settings.get("truncate", True)),
    )


def has_usual_keys(own: Rope) -> bool:
    """Returns whether a Llama's config.json can describe it."""
    return own.scaling in _ROPES and not own.query_growth


def rope_keys(own: Rope | None) -> Json:
    """Is the inverse of `rope`. It writes the keys that transformers reads in all its versions."""
    if own is None or not has_usual_keys(own):
        raise CheckpointError(f"A Llama's config.json has no keys for these rotary embeddings: {own}.")
    scaling = {"rope_type": own.scaling, "factor": own.factor, "original_max_position_embeddings": own.trained_context}
    if own.scaling == "llama3":
        scaling |= {"low_freq_factor": own.slow_turns, "high_freq_factor": own.fast_turns}
    if own.scaling == "yarn":
        scaling |= {"beta_slow": own.slow_turns, "beta_fast": own.fast_turns, "truncate": own.whole_pairs}
        scaling["attention_factor"] = own.magnitude
    partial = {} if own.share == 1 else {"partial_rotary_factor": own.share}
    return {"rope_theta": own.theta, "rope_scaling": None if own.scaling == "default" else scaling, **partial}
