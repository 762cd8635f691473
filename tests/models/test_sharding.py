"""Eight simulated devices, and two real processes, against one device."""

import json
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import oracle
import pytest
import tiny
from marks import long, slow

import pdecode
from pdecode.decoding.loop import Decoder
from pdecode.engine import programs
from pdecode.engine.batch import Batch
from pdecode.models import bytes_per_device, named_arrays

FULL = pytest.mark.full
BOTH_AXES, ONE_AXIS = "data=2,model=4", ["data=8", "model=8"]
METHODS = [
    "Autoregressive()",
    "Jacobi(3)",
    "Lookahead(3, 3, 2)",
    "Recycling(6)",
    "SetBlock()",
    "SetBlock(verify=False)",
]
METHODS += ["MaskedDiffusion(4, steps=2, prefix_cache=True)"]
TOKENS = np.random.default_rng(0).integers(36, 62, (8, 6)).astype(np.int32)
LENGTHS = np.int32([6, 1, 3, 6, 2, 5, 4, 6])


def decoded(model, method, **options):
    sampling = pdecode.Sampling(temperature=np.arange(8) % 2 * 1.5, top_p=0.9)
    return pdecode.decode(model, TOKENS, LENGTHS, 3, method=method, sampling=sampling, max_new_tokens=12, **options)


def on_meshes(method):
    """CI has each method on both axes at once, and recycling on each alone too."""
    both, one = ((), FULL) if "Recycling" in method else (FULL, pytest.mark.long)
    return [pytest.param(BOTH_AXES, method, marks=both), *(pytest.param(x, method, marks=one) for x in ONE_AXIS)]


@pytest.mark.parametrize("mesh, method", [case for method in METHODS for case in on_meshes(method)])
def test_tokens_of_one_device(block_folder, diffusion_folder, mesh, method):
    folder, method = diffusion_folder if "Diffusion" in method else block_folder, eval(f"pdecode.{method}")
    alone, sharded = (decoded(pdecode.load(folder, mesh=m).model, method) for m in (None, mesh))
    np.testing.assert_array_equal(sharded.tokens, alone.tokens)


@pytest.mark.parametrize("mesh", [*slow(BOTH_AXES), *long(*ONE_AXIS)])
def test_nothing_large_is_gathered(tmp_path, mesh):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 8, "hidden_size": 256, "intermediate_size": 512}
    tensors = {n: x.astype("bfloat16") for n, x in tiny.weights("llama", **sizes).items()}
    folder = tiny.write(tmp_path, "llama", tensors, tokenizer=False, **sizes)
    lm, whole = pdecode.load(folder, mesh=mesh), pdecode.load(folder)
    share = bytes_per_device(lm.model) / bytes_per_device(whole.model)
    assert share == pytest.approx(1 / lm.model.mesh.shape["model"], rel=0.03)

    head, method = pdecode.certified_head(lm, measure=False), pdecode.Jacobi(1)
    state = pdecode.init(lm.model, TOKENS, LENGTHS, method=method, head=head, max_new_tokens=12).state
    assert bytes_per_device(state.cache.pools[0].keys) * 8 == state.cache.pools[0].keys.nbytes
    ring = {name: getattr(state.rows, name)[:, :9] for name in ("scores", "commits")}  # which the host is sent
    state = state.replace(rows=state.rows.replace(**ring))
    text = programs.run.lower(Decoder(lm.model, head, method), state, Batch(None, LENGTHS + 9), 9).compile().as_text()
    moved = re.findall(r"\[([\d,]+)\]\S* all-(?:gather|to-all)\(", text)
    smallest = min(x.size for x in named_arrays(lm.model).values() if x.ndim == 2)
    assert moved and max(np.prod(eval(shape)) for shape in moved) < smallest / 4
    certified = decoded(lm.model, method, head=head)
    np.testing.assert_array_equal(certified.tokens, decoded(whole.model, method).tokens)


@pytest.mark.parametrize(
    "kernels, mesh", [("auto", "model=4"), ("tpu-interpret", "data=2,model=2"), ("gpu-interpret", "data=2")]
)
@FULL
def test_heads_and_a_vocabulary_that_do_not_divide(tmp_path, kernels, mesh):
    folder = tiny.write(tmp_path, "gpt2", tokenizer=False)  # 3 heads, 323 tokens
    lm, method = pdecode.load(folder, mesh=mesh, kernels=kernels), pdecode.Autoregressive()
    head = pdecode.certified_head(lm, measure=False) if kernels == "auto" else None
    np.testing.assert_array_equal(
        decoded(lm.model, method, head=head).tokens, decoded(pdecode.load(folder).model, method).tokens
    )


@pytest.mark.parametrize("axis, kind", [("model", "Explicit"), ("tp", "Auto")])
def test_decode_follows_weights_that_the_caller_sharded(lm, axis, kind):
    mesh = jax.make_mesh((2,), (axis,), (jax.sharding.AxisType[kind],), devices=jax.devices()[:2])
    model = jax.device_put(lm.model, jax.NamedSharding(mesh, jax.P(axis)))
    run = jax.jit(lambda model: pdecode.decode(model, [[5, 6]], [2], method=pdecode.Jacobi(2), max_new_tokens=8).tokens)
    assert np.asarray(run(model))[0].tolist() == oracle.greedy([5, 6], 8)


@FULL
@pytest.mark.parametrize("rank", [2, 0])
def test_training_equals_one_devices(folder, tmp_path, rank):
    def trained(mesh):
        settings = {"steps": 2, "batch_size": 2, "rank": rank, "validation": 0, "learning_rate": 1e-3}
        return pdecode.train(pdecode.load(folder, mesh=mesh), tiny.alphabet_rows(), tmp_path / str(mesh), **settings)

    alone, sharded = trained(None), trained(jax.make_mesh((2, 4), ("data", "model")))
    assert sharded.history[0]["training"] == pytest.approx(alone.history[0]["training"], abs=1e-4)
    for a, b in zip(jax.tree.leaves(alone.lm.model), jax.tree.leaves(sharded.lm.model)):
        assert np.abs(np.float32(a) - np.float32(b)).mean() < 2e-5  # the steps moved them by about 1e-3


@pytest.mark.parametrize(
    "mesh, cause", [("data=3,model=4", "needs 12 devices"), ("rows=2", "data=2,model=4"), ("data=0", "look like")]
)
def test_bad_meshes(folder, mesh, cause):
    with pytest.raises(pdecode.SettingError, match=cause):
        pdecode.load(folder, mesh=mesh)


HOST = """
import json, sys, jax
address, host, scratch, blocks, diffusion, *methods = sys.argv[1:]
local_only = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
jax.distributed.initialize(address, 2, int(host), **local_only)
import pdecode
models = [pdecode.load(folder, mesh="data=2,model=2") for folder in (blocks, diffusion)]
pdecode.save(models[0], scratch + "/saved")
models[0] = pdecode.load(scratch + "/saved", mesh="data=2,model=2")
options = dict(sampling=pdecode.Sampling(1.5), max_new_tokens=12, seed=4)
tokens = []
for text in methods:
    lm, method = models["Diffusion" in text], eval(f"pdecode.{text}")
    tokens.append([r.tokens for r in pdecode.generate_batch(lm, ["go C", "K"], method=method, **options)])
pdecode.run_batch(models[0], scratch + "/in.txt", scratch + "/together.jsonl", **options)
local = pdecode.load(blocks)
pdecode.run_batch(local, scratch + "/in.txt", scratch + "/shares", **options)
if host == "1":  # alone, on its own devices
    pdecode.generate(pdecode.load(blocks, mesh="model=2"), "K", max_new_tokens=2)
print(json.dumps([tokens, pdecode.generate(models[0], "K", max_new_tokens=2).seed]))
"""


@pytest.mark.parametrize("methods", [*slow(["Recycling(6)"]), *long(METHODS)], ids=["recycling", "every method"])
def test_two_processes(block_folder, diffusion_folder, block_lm, diffusion_lm, tmp_path, methods):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    (tmp_path / "in.txt").write_text("go C\nK\nfrom M\n")
    environment = os.environ | {"XLA_FLAGS": os.environ["XLA_FLAGS"].replace("count=8", "count=2")}
    environment.pop("JAX_COMPILATION_CACHE_DIR")
    command = [sys.executable, "-c", HOST, address]
    arguments = [tmp_path, block_folder, diffusion_folder, *methods]
    hosts = [subprocess.Popen([*command, host, *arguments], env=environment, stdout=subprocess.PIPE) for host in "01"]
    try:
        first, second = (json.loads(host.communicate(timeout=600)[0].splitlines()[-1]) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert first == second
    options = {"sampling": pdecode.Sampling(1.5), "max_new_tokens": 12, "seed": 4}
    for method, tokens in zip(methods, first[0], strict=True):
        lm, method = diffusion_lm if "Diffusion" in method else block_lm, eval(f"pdecode.{method}")
        assert tokens == [r.tokens for r in pdecode.generate_batch(lm, ["go C", "K"], method=method, **options)]
    expected = [r.tokens for r in pdecode.generate_batch(block_lm, ["go C", "K", "from M"], **options)]
    for output in ("together.jsonl", "shares"):
        assert sorted((r["row"], r["tokens"]) for r in pdecode.read_records(tmp_path / output)) == list(
            enumerate(expected)
        )
