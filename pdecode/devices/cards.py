"""Common accelerators, by their makers' figures for what JAX counts as one device."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    platform: str
    kind: str  # a pattern for JAX's `device_kind`
    gibibytes: float
    bandwidth: float  # GB/s
    arithmetic: float  # dense 16-bit TFLOP/s
    capability: float = 0.0  # CUDA's
    cores: int = 0  # multiprocessors, where Mosaic's kernels run


CARDS = {
    "v3": Card("tpu", r"TPU v3$", 16, 412, 70),
    "v4": Card("tpu", r"TPU v4$", 32, 1230, 275),
    "v5e": Card("tpu", r"TPU v5(e| lite)$", 16, 820, 197),
    "v5p": Card("tpu", r"TPU v5p?$", 95, 2460, 459),
    "v6e": Card("tpu", r"TPU v6(e| lite)$", 32, 1640, 920),
    "v7x": Card("tpu", r"TPU7x$", 95, 3700, 1155),
    "t4": Card("gpu", r"\bT4\b", 15, 320, 65, 7.5),
    "v100": Card("gpu", r"\bV100", 16, 900, 125, 7.0),
    "l4": Card("gpu", r"\bL4\b", 22.5, 300, 121, 8.9),
    "l40s": Card("gpu", r"\bL40S\b", 45, 864, 362, 8.9),
    "a10": Card("gpu", r"\bA10G?\b", 22.5, 600, 125, 8.6),
    "a100-40gb": Card("gpu", r"\bA100\b.*40GB", 40, 1555, 312, 8.0),
    "a100-80gb": Card("gpu", r"\bA100\b", 80, 2039, 312, 8.0),
    "h100": Card("gpu", r"\bH100\b", 79.1, 3350, 989, 9.0, 132),
    "h200": Card("gpu", r"\bH200\b", 139.7, 4800, 989, 9.0, 132),
    "b200": Card("gpu", r"\bB200\b", 178.3, 8000, 2250, 10.0, 148),
}
ALIASES = {"a100": "a100-80gb", "a10g": "a10", "v5lite": "v5e", "v5litepod": "v5e"}


def name_of(kind: str) -> str | None:
    return next((name for name, card in CARDS.items() if re.search(card.kind, kind)), None)
