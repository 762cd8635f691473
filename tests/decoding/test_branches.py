"""Lookahead parallelism, on simulated devices."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny

import pdecode
from pdecode import Jacobi, Lookahead, Recycling, SetBlock, Speculative, Tree
from pdecode.decoding.loop import Decoder
from pdecode.engine import programs
from pdecode.engine.batch import Batch

FULL = pytest.mark.full
TOKENS = np.random.default_rng(0).integers(36, 62, (2, 6)).astype(np.int32)
PROMPTS = TOKENS, [6, 3], 3
OPTIONS = {"sampling": pdecode.Sampling(np.float32([0, 1.5]), top_p=0.9), "max_new_tokens": 20, "stop_tokens": []}


def assert_as_on_one_device(folder, mesh, method, **loading):
    alone, split = (
        jax.device_get(pdecode.decode(lm.model, *PROMPTS, method=method, **OPTIONS))
        for lm in (pdecode.load(folder, mesh=m, **loading) for m in (None, mesh))
    )
    np.testing.assert_array_equal(split.tokens, alone.tokens)
    assert split.forward_passes.sum() <= alone.forward_passes.sum() + 2 and alone.forward_passes.sum() < 38


@pytest.mark.parametrize(
    "mesh, method",
    [
        pytest.param("tree=4", Recycling(14), marks=FULL),
        pytest.param("data=2,tree=3", Lookahead(5, 4, 5), marks=FULL),
        pytest.param("tree=4", SetBlock(branches=3), marks=FULL),
        pytest.param("tree=8", Jacobi(4), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_tokens_of_one_device(block_folder, mesh, method):
    assert_as_on_one_device(block_folder, mesh, method)


@FULL
def test_a_drafter_that_reads_the_models_states(block_folder, trained_drafter):
    assert_as_on_one_device(block_folder, "tree=2", Speculative(7), draft=trained_drafter("eagle3"))


@FULL
def test_recurrent_layers(tmp_path):
    folder = tiny.write(tmp_path, "qwen3_5", tokenizer=False)
    assert_as_on_one_device(folder, "tree=2", Speculative(6), draft=folder)


@FULL
def test_the_engine_with_a_constraint_and_a_certified_head(block_folder, block_lm):
    lm = pdecode.load(block_folder, mesh="tree=2")
    options = {"constraint": pdecode.Regex("[A-Z]{3} and [A-Z]{6}"), "max_new_tokens": 24}
    split = pdecode.generate(lm, "go C", method=Recycling(6), head=pdecode.certified_head(lm, measure=False), **options)
    assert split.tokens == pdecode.generate(block_lm, "go C", method=pdecode.Autoregressive(), **options).tokens


@FULL
def test_a_chain_that_no_share_can_hold_is_accepted_whole(folder):
    right = oracle.greedy([5, 6], 24)

    @dataclasses.dataclass(frozen=True)
    class Knowing(pdecode.Drafter):
        def propose(self, state):
            return Tree.chain(jnp.array([right[:23]]))

    model = pdecode.load(folder, mesh="tree=4").model
    out = pdecode.decode(model, [[5, 6]], [2], method=Knowing(), max_new_tokens=24, stop_tokens=[])
    assert (out.tokens[0].tolist(), out.forward_passes.tolist()) == (right, [2])


@FULL
@pytest.mark.parametrize("method", [Recycling(30), Lookahead(5, 4, 5)], ids=str)
def test_only_tokens_and_one_nodes_state_at_a_time_cross(folder, method):
    model = pdecode.load(folder, mesh="tree=4").model
    state = pdecode.init(model, TOKENS[:1], [6], method=method, max_new_tokens=12).state
    decoder = Decoder.assemble(model, method, None, 1)
    text = programs.run.lower(decoder, state, Batch(None, np.int32([15])), 9).compile().as_text()
    results = " ".join(re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\(", text))
    shapes = {tuple(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", results)}
    layers, _, heads, _, size = state.cache.pools[0].keys.shape
    assert {shape for shape in shapes if len(shape) > 3} == {(layers, 1, heads, size)}
    assert max(map(np.prod, shapes)) <= 32 * 8 < model.config.vocab_size  # the likeliest tokens after each node


def test_depth_first_order_against_a_recursion():
    rng = np.random.default_rng(0)
    parents = (rng.random((20, 12)) * np.arange(12)).astype(np.int32)
    ordered = jax.jit(Tree.by_branch)(Tree(np.tile(np.arange(12), (20, 1)), parents))
    for old, tokens, new in zip(parents, np.asarray(ordered.tokens), np.asarray(ordered.parents)):

        def walk(node, old=old):
            return [node] + [x for child in range(1, 12) if old[child] == node for x in walk(child)]

        assert tokens.tolist() == walk(0) and tokens[new].tolist() == old[tokens].tolist()


def test_a_tree_needs_the_whole_model(folder):
    for mesh in ("tree=2,model=2", jax.make_mesh((2, 2), ("model", "tree"), devices=jax.devices()[:4])):
        with pytest.raises(pdecode.SettingError, match="whole model on each device"):
            pdecode.load(folder, mesh=mesh)
