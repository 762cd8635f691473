"""Frozen settings that are also pytrees, so that changing a number does not mean compiling again."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np


class Settings:
    """The base of frozen dataclasses whose `traced` fields are leaves. Their other fields decide the program."""

    traced: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        """Turns NumPy's scalars into Python's. Arrays stay as they are, since a field may be traced."""
        vars(self).update({name: x.item() for name, x in vars(self).items() if isinstance(x, np.generic)})

    def __init_subclass__(cls) -> None:
        def flatten(settings: Any) -> tuple[list, tuple]:
            values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
            leaves = [values.pop(name) for name in cls.traced]
            return [float(x) if isinstance(x, int | float) else x for x in leaves], tuple(values.items())

        def unflatten(static: tuple, leaves: Any) -> Any:
            settings = object.__new__(cls)  # JAX passes placeholders as leaves, which the checks would refuse
            settings.__dict__.update(static, **dict(zip(cls.traced, leaves)))
            return settings

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
