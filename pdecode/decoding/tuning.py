"""What is timed on whole passes of a model, once for each accelerator: their cost by width, and CUDA graphs.

Only the first few layers run, with the model's own weights. `ops.trial` does the like for single operations.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdecode.devices import tracing, tuning
from pdecode.devices.tuning import Timings
from pdecode.models import Cache, ForwardBatch, PagedModel, model_of
from pdecode.program_cache import Program
from pdecode.sampling import ranking

PASSES = 8  # in one timed call
_WIDTHS, _CONTEXT = (1, 32, 128, 512), 1024
_WIDEST_TREE = 128  # A wider pass stands for a chunk of prefill.
_GRAPHS = "xla_gpu_enable_command_buffer"
GRAPH_OPTIONS: dict[str, dict[str, str]] = {
    "default": {},  # A loop then asks the host at each trip whether to go on.
    "with loops": {_GRAPHS: "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"},
    "off": {_GRAPHS: ""},
}


def tune(model: Any) -> dict[str, str]:
    """Times the model's passes on its accelerator, unless that was done before, and returns options for `jax.jit`.

    `generate` and the engine do this by themselves. Call it before you put `decode` inside a `jax.jit` of your own,
    where the weights are not at hand. On a CPU it does nothing.

    Args:
        model: What `load` returns, its `model`, or a `Model` of your own.

    Returns:
        The `compiler_options` under which its decoding loop is fastest. They choose how CUDA graphs are used.
    """
    own = model_of(model).located()
    pass_cost(own, 1)
    return dict(GRAPH_OPTIONS[graphs_for(own)])


def pass_cost(model: PagedModel, tokens: int) -> float:
    """Returns the time of a pass with so many tokens on each shard, in units of one with a single token.

    Where it has not been measured and cannot be now, it is calculated.
    """
    if not (found := seconds_by_width(model)):
        return model.pass_cost(tokens)
    costs = np.maximum.accumulate([found[str(width)] for width in _WIDTHS]) / found["1"]
    return float(np.interp(tokens, _WIDTHS, costs) * max(tokens / _WIDTHS[-1], 1))


def seconds_by_width(model: PagedModel) -> Timings | None:
    """Returns the measured time of a pass at a few widths, or None."""
    found = _timings("passes by width", model, _time_widths)
    return found if found and all(map(math.isfinite, found.values())) else None


def graphs_for(model: PagedModel) -> str:
    """Returns the name of the fastest of the `GRAPH_OPTIONS`."""
    found = model.device.platform == "gpu" and _timings("CUDA graphs", model, _time_graphs)
    return tuning.fastest(found) if found else "default"


class TunedLoop:
    """A decoding loop, jitted under the best `GRAPH_OPTIONS`. It takes a `Decoder`, and then a donated state."""

    def __init__(self, function: Callable) -> None:
        self._jitted = {
            name: Program(function, donate_argnums=1, compiler_options=options or None)
            for name, options in GRAPH_OPTIONS.items()
        }
        self.lower = self._jitted["default"].lower

    def __call__(self, decoder: Any, *operands: Any) -> Any:
        return self._program(decoder)(decoder, *operands)

    def prepare(self, decoder: Any, *operands: Any) -> None:
        self._program(decoder).prepare(decoder, *operands)

    def _program(self, decoder: Any) -> Program:
        in_our_hands = decoder.model.device.present and not tracing()  # Only the outermost jit can have options.
        return self._jitted[decoder.graphs if in_our_hands else "default"]


@functools.partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def full_cache(model: PagedModel, context: int, capacity: int) -> Cache:
    """Returns the cache of one row, which claims to hold `context` tokens."""
    pages = model.cache_layout.held(capacity)
    cache = model.empty_cache(pages, 1).with_own_pages(1, capacity, pages)
    return cache.replace(lengths=jnp.array([context], jnp.int32))


def run_passes(model: PagedModel, cache: Cache, tokens: Array) -> tuple[Cache, Array]:
    """Runs so many `PASSES` of `tokens` [1, T], in a loop with a branch, as decoding does. The text stays as long."""

    def one(_: Array, carry: tuple[Cache, Array]) -> tuple[Cache, Array]:
        cache, tokens = carry
        batch = ForwardBatch.chain(tokens, cache.lengths)._replace(only_chains=tokens.size > _WIDEST_TREE or None)
        hidden, new_kv, _ = model.forward(cache, batch)
        best = ranking.argmax(model.logits(hidden))
        # The tokens stay unlike each other, so that they choose unlike experts.
        tokens = lax.cond(best[0, 0] >= 0, lambda: (tokens + best) % model.config.vocab_size, lambda: tokens)
        return model.commit(cache, new_kv, jnp.ones_like(cache.lengths)), tokens

    # The bound is dynamic, like that of decoding's own loop, which XLA cannot unroll.
    cache, tokens = lax.fori_loop(0, PASSES * (cache.lengths[0] >= 0), one, (cache, tokens))
    return cache.replace(lengths=cache.lengths - PASSES), tokens


def timed_passes(model: PagedModel, width: int, context: int, graphs: str = "default") -> Callable[[], Array]:
    """Returns a function that runs `PASSES` passes, always on the same tokens, and gives those that they lead to."""
    program = jax.jit(run_passes, donate_argnums=1, compiler_options=GRAPH_OPTIONS[graphs] or None)
    caches = [full_cache(model, context, context + PASSES + width)]
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, width), dtype=np.int32)

    def run() -> Array:
        caches[0], result = program(model, caches[0], tokens)
        return result

    return run


def _timings(what: str, model: PagedModel, measure: Callable[[PagedModel], Timings]) -> Timings | None:
    if not model.device.present:
        return None
    at_hand = isinstance(model.anchor, jax.Array) and not isinstance(model.anchor, jax.core.Tracer)
    mesh = model.mesh and dict(model.mesh.shape)
    title = f"{what} of {_described(model.config)} in {model.formats}, by {model.kernels} on {mesh}"
    return tuning.timings(title, (lambda: measure(model.without_draft())) if at_hand else None)


_described = functools.lru_cache(maxsize=16)(repr)


def _time_widths(model: PagedModel) -> Timings:
    short, share = model.shortened()

    @jax.jit
    def head_alone(model: PagedModel, hidden: Array) -> Array:
        def one(_: Array, hidden: Array) -> Array:
            return hidden + (ranking.argmax(model.logits(hidden)) < 0)[..., None]

        return lax.fori_loop(0, PASSES, one, hidden)

    def seconds(width: int) -> float:
        hidden = np.ones((1, width, model.config.hidden_size), jnp.dtype(model.dtype))
        runs = {"all": timed_passes(short, width, _CONTEXT), "head": lambda: head_alone(short, hidden)}
        found = tuning.seconds_of(runs)
        return (found["head"] + max(found["all"] - found["head"], 0) / share) / PASSES

    return {
        str(width): _or_infinity(f"A pass of {width} tokens", functools.partial(seconds, width)) for width in _WIDTHS
    }


def _time_graphs(model: PagedModel) -> Timings:
    runs = functools.cache(functools.partial(timed_passes, model.shortened()[0], 1, _CONTEXT))

    def seconds(name: str) -> float:
        if not jnp.array_equal(runs(name)(), runs("default")()):
            raise ArithmeticError("it gives other tokens.")
        return tuning.seconds_of({name: runs(name)})[name] / PASSES

    return {x: _or_infinity(f"The setting {x!r} of CUDA graphs", functools.partial(seconds, x)) for x in GRAPH_OPTIONS}


def _or_infinity(what: str, seconds: Callable[[], float]) -> float:
    try:
        return seconds()
    except Exception as error:  # Any of the compilers and drivers below may raise anything.
        warnings.warn(f"{what} failed its check here: {str(error)[:300]}", RuntimeWarning, stacklevel=2)
        return math.inf
