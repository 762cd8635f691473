"""Exact parallel decoding of language models in JAX.

Names are imported on first use, so that the command line answers `--help` without loading JAX.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdecode._public import *  # noqa: F403

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    if not name.startswith("_") or name == "__all__":
        # `from pdecode import native` asks here first, possibly while the public names are still being imported.
        if name != "__all__" and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        public = vars(importlib.import_module("pdecode._public"))
        if name == "__all__":
            return sorted(x for x in public if not x.startswith("_"))
        if name in public:
            return globals().setdefault(name, public[name])
    raise AttributeError(f"module 'pdecode' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
