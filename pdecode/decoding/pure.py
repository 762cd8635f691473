"""The pure interface: `decode`, and `init` with `step`. All of it works inside the caller's `jax.jit`."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pdecode import sharding
from pdecode.checks import check_integer, check_number, check_samples, check_type
from pdecode.decoding.constrained import device_masks_for
from pdecode.decoding.device_masks import DeviceMasks
from pdecode.decoding.footprint import Footprint
from pdecode.decoding.loop import Decoder
from pdecode.decoding.method import Method
from pdecode.decoding.start import Layout, begin
from pdecode.decoding.state import Prompts, State, Status
from pdecode.decoding.tuning import TunedLoop
from pdecode.errors import PromptError, SettingError, failures_named
from pdecode.grammar import Constraint
from pdecode.head import CertifiedHead, Head
from pdecode.models import PagedModel, model_of
from pdecode.models.cache import RoutingSpec
from pdecode.program_cache import Program, stored_jit
from pdecode.sampling import Logprobs, Sampler, Sampling
from pdecode.sampling.history import NO_TOKEN, Bias
from pdecode.sampling.noise import row_keys


class Decoded(NamedTuple):
    """What `decode` returns.

    Attributes:
        tokens: [B, max_new_tokens] holds the new ids, the end token included, and 0 past `lengths`.
        lengths: [B] counts them.
        logprobs: [B, max_new_tokens] holds their log-probabilities.
        status: [B] holds a `Status` for each row, since traced code cannot raise.
        forward_passes: [B] counts each row's passes.
        commits: [B, max_new_tokens] holds the pass that settled each token.
        memory: What the method has learned. Pass it to the next call.
        routing: From a model that was loaded with `routing=True`, [B, n, layers, top_k] holds the experts of each token
            of the prompt and then of the output, and -1 from the last on. Otherwise it is None.
    """

    tokens: Array
    lengths: Array
    logprobs: Array
    status: Array
    forward_passes: Array
    commits: Array
    memory: Any
    routing: Array | None = None


class DecodeState(struct.PyTreeNode):
    """Opaque, but for `done` and `result()`."""

    method: Method
    head: Head
    state: State
    max_new_tokens: int = struct.field(pytree_node=False)
    routing_spec: RoutingSpec | None = struct.field(pytree_node=False)

    @property
    def done(self) -> Array:
        return ~self.state.rows.running.any()

    def result(self) -> Decoded:
        return _trim(_result(self.state, self.routing_spec), self.max_new_tokens)


def init(
    model: PagedModel,
    tokens: Any,
    lengths: Any,
    key: Any = 0,
    *,
    method: Method | None = None,
    max_new_tokens: int = 128,
    stop_tokens: Sequence[int] | Array | None = None,
    sampling: Sampling | None = None,
    head: Head | None = None,
    limits: Any = None,
    logprobs: bool | str | None = None,
    memory: Any = None,
    n: int = 1,
    min_new_tokens: Any = 0,
    constraint: Constraint | Sequence[Constraint | None] | None = None,
) -> DecodeState:
    """Prefills the prompts, and returns the state that `step` takes. It works inside `jax.jit`.

    Args:
        model: What `load` returns, its `model`, or a `Model` of your own. Its types and shardings are followed.
        tokens: [B, n] holds the prompts, padded on the right.
        lengths: [B] holds their lengths.
        key: A seed, a JAX key, or a key for each row.
        method: As in `Options`.
        max_new_tokens: The width of the output.
        stop_tokens: Replaces the model's end tokens.
        sampling: Its numbers may be traced, or differ by row.
        head: What `certified_head` returns.
        limits: Each row's own token limit under `max_new_tokens`, which may be traced.
        logprobs: "raw", "tempered", "warped" or False. The default is "raw", but False with a certified head, which
            would have to fall back to give them.
        memory: The `memory` of an earlier result, or what `prime` returns.
        n: Samples each prompt so often, in adjacent rows, and prefills it once. Keys, limits and sampling settings may
            then be given for each prompt or for each row.
        min_new_tokens: As in `Options`. It may be traced, or differ by row.
        constraint: A `Regex`, a `Choice` or a `JsonSchema` without recursion, or a list with one or None for each
            prompt.

    Returns:
        A pytree. Its `done` says whether all rows have ended, and its `result()` is a `Decoded`.

    Raises:
        PromptError: The arrays have the wrong shape or type. Bad values give a row the status `BAD_PROMPT` instead.
        SettingError: An option is out of range, or the run cannot fit in memory.
        ConstraintError: The constraint cannot be made into tables.
    """
    model, (tokens, lengths) = model_of(model), check_tokens(tokens, lengths)
    max_new_tokens = check_integer("max_new_tokens", max_new_tokens, 1)
    n = check_samples(n, len(tokens))
    check_type("sampling", sampling, Sampling, "pdecode.Sampling(temperature=0.7)")
    sampling, batch, width = sampling or Sampling(), len(tokens) * n, tokens.shape[1]
    decoder = Decoder.assemble(model, method, head, batch)
    layout = Layout.fitting(decoder, batch, n, width, max_new_tokens)
    shape = layout.shape
    if not all(hasattr(x, "dtype") or isinstance(x, int | float) for x in jax.tree.leaves(memory)):
        raise SettingError(f"memory must be the `memory` of an earlier result, not {type(memory).__name__}.")
    if decoder.model.device.certain:
        Footprint.of(decoder, together=True).check(batch, shape, layout.pages(decoder, batch))

    def per_row(name: str, value: Any, dtype: Any) -> Array:
        with failures_named(SettingError, f"{name} must be numbers"):
            value = as_array(value, dtype)
        if value.shape not in ((), (batch,), (len(tokens),)):
            raise SettingError(f"{name} must be one value or one for each of the {batch} rows, not {value.shape}.")
        return value.repeat(batch // value.size)

    with failures_named(SettingError, "stop_tokens must be a list of ids"):
        stops = as_array(model.config.end_tokens if stop_tokens is None else stop_tokens, np.int32).ravel()
    mode = Logprobs.parse(not isinstance(head, CertifiedHead) if logprobs is None else logprobs)
    sampling.check_ids(model.config.vocab_size)
    check_number("min_new_tokens", min_new_tokens, 0, max_new_tokens)
    biases = sampling.logit_bias or {NO_TOKEN: 0.0}
    sampler = Sampler(
        keys=row_keys(key, batch, n),
        logprobs=per_row("logprobs", int(mode), np.int32),
        top_logprobs=per_row("top_logprobs", 0, np.int32),
        min_new_tokens=per_row("min_new_tokens", min_new_tokens, np.int32),
        biased=per_row("logit_bias", bool(sampling.logit_bias), bool),
        **{name: per_row(name, getattr(sampling, name), np.float32) for name in Sampling.numbers},  # type: ignore[arg-type]
    )
    limits = per_row("limits", max_new_tokens if limits is None else limits, np.int32).clip(max=max_new_tokens)
    bias = Bias(as_array(list(biases), np.int32), as_array(list(biases.values()), np.float32))
    prompts = _prompts(tokens, lengths, limits, stops, sampler, bias, shape.text)
    method = decoder.method
    masks = None if constraint is None else device_masks_for(method, model, constraint, stop_tokens, len(tokens), n)
    state = _begin(decoder, prompts, memory, masks, layout)
    return DecodeState(method, decoder.head, state, max_new_tokens, model.routing_spec)


def step(model: PagedModel, state: DecodeState) -> DecodeState:
    """Runs one pass. Rows that have ended stay as they are. Jit it with the state donated, so that the cache is reused.

    Args:
        model: The one that `init` was given.
        state: What `init` or `step` returned.

    Returns:
        The next state.

    Raises:
        SettingError: `state` is anything else.
    """
    if not isinstance(state, DecodeState):
        raise SettingError(f"step takes the state that pdecode.init returns, not {type(state).__name__}.")
    return state.replace(state=_step(Decoder(model_of(model).located(), state.head, state.method), state.state))


def decode(model: PagedModel, tokens: Any, lengths: Any, key: Any = 0, **options: Any) -> Decoded:
    """Decodes to the end in one loop on the device. It is a pure function, and works inside `jax.jit`.

    Args:
        model: What `load` returns, its `model`, or a `Model` of your own.
        tokens: [B, n] holds the prompts, padded on the right.
        lengths: [B] holds their lengths.
        key: A seed, a JAX key, or a key for each row.
        **options: Those of `init`.

    Returns:
        The new tokens, with a status for each row.

    Raises:
        PdecodeError: As for `init`.
    """
    if unknown := options.keys() - inspect.signature(init).parameters.keys():
        raise SettingError(f"decode has no option {min(unknown)!r}. Its options are those of pdecode.init.")
    started = init(model, tokens, lengths, key, **options)
    decoder = Decoder(model_of(model).located(), started.head, started.method)
    return _trim(_finish(decoder, started.state)[0], started.max_new_tokens)


def as_array(value: Any, dtype: Any = None) -> Array:
    """Leaves the host's values on the host, since each operation on a device's would compile a program of its own."""
    if any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)):
        return jnp.asarray(value, dtype)
    if (given := np.asarray(value)).dtype.kind in "OSU":
        raise TypeError(f"their type is {given.dtype}")
    converted = np.asarray(given, dtype)
    if given.dtype.kind in "iu" and converted.dtype.kind == "i" and (converted != given).any():
        raise OverflowError(f"they must fit in {8 * converted.itemsize} bits")
    return converted  # type: ignore[return-value]


def check_tokens(tokens: Any, lengths: Any) -> tuple[Array, Array]:
    with failures_named(PromptError, "tokens and lengths must be integer arrays, the tokens padded on the right"):
        given = [as_array(tokens), as_array(lengths)]
        tokens, lengths = (as_array(x, np.int32) for x in given)
    whole = all(jnp.issubdtype(x.dtype, jnp.integer) for x in given)
    if not whole or tokens.ndim != 2 or 0 in tokens.shape or lengths.shape != tokens.shape[:1]:
        found = " and ".join(f"{x.dtype}{list(x.shape)}" for x in given)
        raise PromptError(f"tokens and lengths must be integer arrays of shapes [rows, n] and [rows], not {found}.")
    return tokens, lengths


@stored_jit(static_argnums=6)
def _prompts(
    tokens: Array, lengths: Array, limits: Array, stops: Array, sampler: Sampler, bias: Bias, room: int
) -> Prompts:
    """Gives each row its prompt, in a text of so much `room`, and the lists that all rows share."""
    batch, width, samples = len(limits), tokens.shape[1], len(limits) // len(tokens)
    return Prompts(
        text=jnp.repeat(jnp.pad(tokens, [(0, 0), (0, room - width)]), samples, 0),
        lengths=jnp.repeat(jnp.where(lengths > width, 0, lengths), samples),
        limits=limits,
        stop_tokens=jnp.tile(jnp.pad(stops, (0, -len(stops) % 8 if len(stops) else 8), constant_values=-1), (batch, 1)),
        sampler=sampler,
        bias=Bias(*(jnp.tile(x, (batch, 1)) for x in bias)),
    )


def on_any_axes(function: Any) -> Any:
    """Lets a function of a model or a decoder follow explicit mesh axes as well."""

    @functools.wraps(function)
    def wrapped(owner: Decoder | PagedModel, *args: Any, **static: Any) -> Any:
        weight = jax.tree.leaves(owner)[0]
        return sharding.with_automatic_axes(functools.partial(function, **static), weight)(owner, *args)

    return wrapped


@stored_jit(static_argnums=4)
def _begin(decoder: Decoder, prompts: Prompts, memory: Any, masks: DeviceMasks | None, layout: Layout) -> State:
    return _start(decoder, prompts, memory, masks, layout=layout)


@on_any_axes
def _start(decoder: Decoder, prompts: Prompts, memory: Any, masks: DeviceMasks | None, *, layout: Layout) -> State:
    model, stale = decoder.model, ~decoder.head.fits(decoder.model)
    # A method that learns nothing hands on an empty memory, which is as good as none.
    memory = decoder.method.recalled(memory) if jax.tree.leaves(memory) else decoder.method.new_memory(model)
    prompts = prompts._replace(limits=jnp.where(stale, 0, prompts.limits))
    state = begin(decoder, prompts, memory, masks, layout)
    return state.replace(rows=state.rows.replace(status=jnp.where(stale, Status.STALE_HEAD, state.rows.status)))


_step = Program(on_any_axes(Decoder.step))


@TunedLoop
@on_any_axes
def _finish(decoder: Decoder, state: State) -> tuple[Decoded, State]:
    state = decoder.run(state)
    # The state is returned so that its donated buffers have somewhere to go.
    return _result(state, decoder.model.routing_spec), state


def _result(state: State, spec: RoutingSpec | None) -> Decoded:
    rows, outputs = state.rows, state.rows.outputs
    tokens = jnp.where(jnp.arange(outputs) < rows.produced[:, None], rows.read(rows.prompt_lengths, outputs), 0)
    cached, logprobs = jnp.minimum(state.cache.lengths, rows.lengths - 1), rows.scores[..., 0]
    routing = None if spec is None else spec.of_rows(state.cache.pools[0], cached)
    return Decoded(tokens, rows.produced, logprobs, rows.status, rows.passes, rows.commits, state.memory, routing)


def _trim(decoded: Decoded, size: int) -> Decoded:
    by_token = {name: getattr(decoded, name) for name in ("tokens", "logprobs", "commits")}
    return decoded._replace(**_first_columns(by_token, size))


@stored_jit(static_argnums=1)
def _first_columns(arrays: dict[str, Array], size: int) -> dict[str, Array]:
    return {name: x[:, :size] for name, x in arrays.items()}
