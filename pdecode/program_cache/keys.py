"""Names a program by all that shapes it, in words that are the same in every process."""

import dataclasses
import enum
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import xxhash
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef
from numpy._core._multiarray_umath import __cpu_features__

import pallas_kernels
from pdecode import native

_PACKAGES = "pdecode", "pallas_kernels", "jax", "numpy", "ml_dtypes", "builtins", "flax"
_VARIABLES = "XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_PLATFORMS"
_SAID_BY_REPR = int, float, str, bytes, type(None), np.dtype, np.generic, enum.Enum, PartitionSpec, AbstractMesh
_IDLE_SETTINGS = "cache", "log", "traceback"  # JAX's settings that are named so change no program.


class UnknownCodeError(Exception):
    """The program runs a user's own code, which may have changed by the next process."""


def key_of(facts: Any, devices: Sequence[Any]) -> str:
    """Returns a hash of the facts, the code, the settings and the devices."""
    settings = {name: x for name, x in jax.config.values.items() if not any(word in name for word in _IDLE_SETTINGS)}
    machine = [(device.device_kind, device.client.platform_version) for device in devices]
    kernels = native.status().build if any(device.platform == "cpu" for device in devices) else None
    variables = [os.environ.get(name) for name in _VARIABLES]
    return xxhash.xxh3_128_hexdigest(repr((described(facts), settings, machine, kernels, variables, _code())).encode())


def described(value: Any) -> str:
    """Returns a text that is equal for two values only if they are.

    Raises:
        UnknownCodeError: It holds something of a class that is not pdecode's or JAX's, or that is not known here.
    """
    if isinstance(value, type):
        return _name(value)
    if isinstance(value, PyTreeDef):
        return _structure(value)
    if isinstance(value, Mesh):
        return described((value.abstract_mesh, value.device_ids.tolist()))
    if isinstance(value, NamedSharding):
        return described((value.mesh, value.spec, value.memory_kind))
    if isinstance(value, Sharding) and value.num_devices == 1:
        return repr(value)
    kind = _name(type(value))
    if isinstance(value, _SAID_BY_REPR):
        return f"{kind}({value!r})"
    if isinstance(value, tuple | list):
        parts = list(map(described, value))
    elif isinstance(value, Mapping | frozenset):
        parts = sorted(map(described, value.items() if isinstance(value, Mapping) else value))
    elif dataclasses.is_dataclass(value):
        parts = [described(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    else:
        raise UnknownCodeError(type(value))
    return f"{kind}({', '.join(parts)})"


def _name(kind: type) -> str:
    if kind.__module__.partition(".")[0] not in _PACKAGES:
        raise UnknownCodeError(kind)
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.lru_cache(256)  # A model's layers are mostly alike, and all its programs share them.
def _structure(tree: PyTreeDef) -> str:
    return xxhash.xxh3_128_hexdigest(described((tree.node_data(), tree.children())).encode())


@functools.cache
def _code() -> Any:
    """Returns the versions, a hash of pdecode's source, and the processor's features, for which XLA compiles."""
    digest = xxhash.xxh3_128()
    for package in (Path(__file__).parents[1], Path(pallas_kernels.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return jax.__version__, jaxlib.__version__, np.__version__, digest.hexdigest(), __cpu_features__
