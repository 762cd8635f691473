"""What the TPU's compiler is known to punish, looked for in whole decodes lowered for a v5e. They are not compiled."""

import dataclasses
import math
import re

import drafts_at_size
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from kernel_checks import absent, lowered
from marks import slow

import pdecode
from pallas_kernels.embedding import tpu as tpu_embedding
from pdecode.bench.models import shape_config
from pdecode.decoding.drafting import successors
from pdecode.models import Placement, abstract_model
from pdecode.models.cache import kv

LAYERS, CONTEXT = 3, 4096
CONFIG = shape_config("qwen3-8b")
CONFIG = dataclasses.replace(CONFIG, windows=CONFIG.windows[:LAYERS], ropes=CONFIG.ropes[:LAYERS])


def program(method, batch=1, chips=1, draft=None):
    mesh = absent("tpu", "TPU v5 lite", model=chips)
    model = abstract_model(CONFIG, Placement("bfloat16", "int8", mesh=mesh))
    model = model.replace(draft=draft and drafts_at_size.plan(draft, model))

    def run(model, tokens, lengths):
        sampling = pdecode.Sampling(top_p=0.9)
        return pdecode.decode(model, tokens, lengths, method=method, sampling=sampling, max_new_tokens=CONTEXT // 2)

    shapes = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((batch, CONTEXT // 2), (batch,)))
    return lowered(run, "tpu", model, *shapes, mesh=mesh)


def dimensions(text):
    return [tuple(map(int, sizes.split("x")[:-1])) for sizes in re.findall(r"tensor<((?:\d+x)+)\w+>", text)]


def cache_writes(text, elements):
    """The shape and the window's axes of every scatter into an array of this size."""
    scatters = re.findall(r'"stablehlo.scatter".*?<\{(.*?)\}>.*?\}\) : \((tensor<\w+>)', text, re.S)
    found = [(dimensions(kind)[0], re.search(r"update_window_dims = \[(.*?)\]", how)) for how, kind in scatters]
    return {(shape, window and window[1]) for shape, window in found if math.prod(shape) == elements}


def moved(text, elements):
    lines = re.findall(r"stablehlo\.(?:transpose|pad|concatenate|gather)\b.*", text)
    return [line for line in lines if elements in map(math.prod, dimensions(line))]


def short_last_axes(text):
    """Large arrays that live through a loop, or that a kernel takes, and that padding would more than double."""
    lines = re.findall(r"stablehlo\.(?:while|custom_call)\b.*", text)
    return {shape for line in lines for shape in dimensions(line) if math.prod(shape) >= 2**16 and shape[-1] < 64}


@pytest.mark.parametrize(
    "method, batch, chips",
    [(pdecode.Autoregressive(), 1, 1), (pdecode.Recycling(32), 8, 1), (pdecode.Lookahead(5, 4, 5), 1, 4)],
    ids=["plain", "recycling", "lookahead"],
)
def test_the_cache_and_the_embedding_stay_where_they_are(method, batch, chips):
    text, slots = program(method, batch, chips), LAYERS * batch * CONFIG.attention.num_kv_heads // chips * CONTEXT
    assert "block_masked_attention" in text and "take_rows" in text
    assert cache_writes(text, slots * 128) == {((slots, 128), "1")}
    assert not moved(text, slots * 128) and not moved(text, CONFIG.vocab_size // chips * CONFIG.hidden_size)
    assert not short_last_axes(text)


@pytest.mark.parametrize("draft", ["EAGLE-3", *slow("DSpark")])
def test_so_does_a_drafts_cache(draft):
    text, layers = program(pdecode.Speculative(16), 3, draft=draft), 1 if draft == "EAGLE-3" else drafts_at_size.LAYERS
    slots = layers * 3 * CONFIG.attention.num_kv_heads * CONTEXT
    assert cache_writes(text, slots * 128) == {((slots, 128), "1")}
    assert not moved(text, slots * 128) and not short_last_axes(text)


def test_each_check_sees_its_fault(monkeypatch):
    def windows_on_both_sides(stored, new, pages, slots, **_):
        numbers = lax.ScatterDimensionNumbers((0, 3, 4), (1, 3), (1, 3))
        return lax.scatter(stored, jnp.stack([pages, slots], -1), new, numbers, mode="drop")

    @dataclasses.dataclass(frozen=True)
    class Narrow(pdecode.Drafter):
        def new_memory(self, model):
            return jnp.zeros((3 * 2**16, successors.SUCCESSORS), jnp.int32)

        def observe(self, state, verdict):
            return state.replace(memory=state.memory.at[state.rows.newest()].add(1))

    monkeypatch.setattr(kv, "_write", windows_on_both_sides)
    monkeypatch.setattr(tpu_embedding, "MAX_ROWS", 0)
    text, shape = program(Narrow()), (LAYERS, CONTEXT // 128, CONFIG.attention.num_kv_heads, 128, 128)
    assert cache_writes(text, math.prod(shape)) == {(shape, "0, 3, 4")}
    assert moved(text, CONFIG.vocab_size * CONFIG.hidden_size) and short_last_axes(text) == {(196_608, 8)}
