"""`jax.jit` with a second cache, on disk, which is asked before anything is traced."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import backend
from jax.tree_util import PyTreeDef

from pdecode.background import in_background
from pdecode.clock import preparing
from pdecode.devices import tracing
from pdecode.program_cache import entries, store
from pdecode.program_cache.entries import Compiled
from pdecode.program_cache.keys import UnknownCodeError, key_of
from pdecode.progress import waiting

_MOST_IN_MEMORY = 2048

_form_of_array = operator.attrgetter("aval.shape", "aval.dtype", "aval.weak_type", "committed", "sharding")


class _Call(NamedTuple):
    """All that a call's arguments tell a program."""

    static: tuple[Hashable, ...]
    structure: PyTreeDef
    forms: tuple[tuple[Any, ...], ...]  # of the leaves: a shape, a type, whether that is weak, and where they must be

    def abstract_leaves(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(shape, dtype, weak_type=weak, sharding=sharding if committed else None)
            for shape, dtype, weak, committed, sharding in self.forms
        ]


class _InMemory(dict):
    """Holds a future for each kind of call, until `jax.clear_caches`."""

    cache_clear = dict.clear
    __hash__ = object.__hash__  # type: ignore[assignment]


_in_memory, _lock = _InMemory(), threading.Lock()
backend.register_backend_cache(_in_memory, "pdecode's programs")


class Program:
    """A jitted function of positional arguments, which stands at the top of one of pdecode's modules.

    It is plain `jax.jit` inside a trace, on several hosts, and for arguments that hold a user's own code.
    """

    def __init__(
        self, function: Callable, static_argnums: Any = (), donate_argnums: int | None = None, **options: Any
    ) -> None:
        self._jitted = jax.jit(function, static_argnums=static_argnums, donate_argnums=donate_argnums, **options)
        self._function, self._donated, self._options = function, donate_argnums, options
        self._static = np.atleast_1d(static_argnums).tolist()
        self.lower, self.__doc__ = self._jitted.lower, function.__doc__

    def __call__(self, *arguments: Any) -> Any:
        if _applies():
            leaves, call = self._split(arguments)
            try:
                if compiled := _once(self._compiled, call):
                    return compiled.structure.unflatten(compiled.run(*leaves))
            except ValueError as error:
                if "layouts" not in str(error):  # An array with a layout of its own is refused before anything runs.
                    raise
        return self._jitted(*arguments)

    def eval_shape(self, *arguments: Any) -> Any:
        """Returns the shapes of the results. Nothing is compiled."""
        found = _applies() and _once(self._shapes, self._split(arguments)[1])
        return jax.tree.unflatten(*found) if found else self._jitted.eval_shape(*arguments)

    def prepare(self, *arguments: Any) -> None:
        """Has another thread load or compile the program, if that is still to do. The arguments may then be donated."""
        if _applies() and _signature(self._compiled, call := self._split(arguments)[1]) not in _in_memory:
            in_background(_once, self._compiled, call)

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Any], _Call]:
        leaves, structure = jax.tree.flatten([None if at in self._static else x for at, x in enumerate(arguments)])
        return leaves, _Call(tuple(arguments[at] for at in self._static), structure, tuple(map(_form, leaves)))

    def _key(self, what: str, call: _Call) -> str:
        name = self._function.__module__, self._function.__qualname__
        real = (x for *_, x in call.forms if x and not isinstance(getattr(x, "mesh", None), jax.sharding.AbstractMesh))
        placed = {device for sharding in real for device in sharding.device_set}
        devices = sorted(placed, key=lambda device: device.id) or jax.local_devices()[:1]
        return key_of((what, name, self._options, call, jax.sharding.get_abstract_mesh()), devices)

    def _traced(self, call: _Call) -> tuple[jax.stages.Traced, PyTreeDef]:
        """Traces from leaves to leaves, since a model's structure cannot be stored. Returns the results' too."""
        structures = []

        def flat(*leaves: Any) -> list[Any]:
            arguments = call.structure.unflatten(leaves)
            for at, value in zip(self._static, call.static):
                arguments[at] = value
            results, structure = jax.tree.flatten(self._function(*arguments))
            structures.append(structure)
            return results

        flat.__name__ = self._function.__name__
        starts = np.cumsum([0, *(child.num_leaves for child in call.structure.children())]).tolist()
        donated = () if self._donated is None else tuple(range(starts[self._donated], starts[self._donated + 1]))
        return jax.jit(flat, donate_argnums=donated, **self._options).trace(*call.abstract_leaves()), structures[0]

    def _shapes(self, call: _Call) -> tuple[PyTreeDef, list[jax.ShapeDtypeStruct]]:
        if (stored := entries.read(key := self._key("shapes", call))) is None:
            traced, structure = self._traced(call)
            entries.write(key, stored := (structure, [(x.shape, x.dtype) for x in traced.out_info]))
        return stored[0], [jax.ShapeDtypeStruct(*x) for x in stored[1]]

    def _compiled(self, call: _Call) -> Compiled:
        if (compiled := entries.ahead.take(key := self._key("program", call))) is None:
            with waiting("Compiling"):
                traced, structure = self._traced(call)
                compiled = entries.compile_and_save(key, traced.lower(), structure)
        return compiled


def stored_jit(**options: Any) -> Callable[[Callable], Program]:
    """Returns a decorator that makes a `Program`. The options are those of `jax.jit`."""
    return functools.partial(Program, **options)


def _applies() -> bool:
    return not (tracing() or jax.config.jax_disable_jit or jax.process_count() > 1) and store.size_limit() > 0  # type: ignore[attr-defined]


def _form(leaf: Any) -> tuple[Any, ...]:
    if hasattr(leaf, "committed"):
        return _form_of_array(leaf)
    kind, sharding = jax.typeof(leaf), getattr(leaf, "sharding", None)
    return kind.shape, kind.dtype, kind.weak_type, sharding is not None, sharding


def _signature(make: Callable, call: _Call) -> Hashable:
    return make, call, jax.sharding.get_abstract_mesh(), *jax.config.values.values()


def _once(make: Callable[[_Call], Any], call: _Call) -> Any:
    """Returns `make(call)`, which one thread works out for all. It is None where a user's own code is involved."""
    signature = _signature(make, call)
    with _lock:
        future: Any = _in_memory.get(signature)
        if is_first := future is None:
            if len(_in_memory) >= _MOST_IN_MEMORY:
                del _in_memory[next(iter(_in_memory))]
            future = _in_memory[signature] = Future()
    with contextlib.nullcontext() if future.done() else preparing(announced=False):  # It may only be loaded.
        if is_first:
            try:
                future.set_result(make(call))
            except UnknownCodeError:
                future.set_result(None)
            except BaseException as error:
                _in_memory.pop(signature, None)
                future.set_exception(error)
        return future.result()
