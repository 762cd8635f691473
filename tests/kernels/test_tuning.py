"""Tuning on first use, on a CPU that is told that it is an accelerator."""

import dataclasses
import math
import socket
import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import pdecode
from pallas_kernels import samples
from pallas_kernels.attention import Store
from pallas_kernels.samples import FORMATS
from pdecode.decoding import tuning as passes
from pdecode.decoding.methods.choice import choose_method
from pdecode.devices import Device, tuning
from pdecode.ops import Backend, ForwardContext, Norm, Stream, attention, heads, linear, matmul, moe, residual
from pdecode.ops import sparse_head as head
from pdecode.ops.operation import Kernel, Operation
from pdecode.ops.trial import Trial

PROMPT = list(range(10, 50))
array = jax.ShapeDtypeStruct


def forget():
    """Does to the timings what a new process would."""
    tuning._known.clear()


def present(card):
    return dataclasses.replace(Device.named(card), present=True)


@pytest.fixture(autouse=True)
def untuned(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning.disk_cache, "cache_folder", lambda: tmp_path)
    forget()
    yield
    forget()


def doubling(**kernels):
    """An operation whose back ends take so many milliseconds, after which they spoil their result or do not."""
    calls = []

    def run(backend, x):
        milliseconds, spoil = kernels.get(backend.asked, (5, None))

        def on_host(x):
            calls.append(backend.asked)
            time.sleep(milliseconds / 1000)
            return 2 * x

        result = jax.pure_callback(on_host, array(x.shape, x.dtype), x)
        return spoil(result) if spoil else result

    operation = Operation(lambda backend, rows: Trial(f"doubling {rows}", run, lambda: (jnp.ones((rows, 4)),), 1e-3))
    operation.kernels.update({name: Kernel(run) for name in kernels})
    return lambda rows=2: operation.choose(Backend("auto", present("v5e")), None, rows), calls


@pytest.fixture
def by_the_calls(monkeypatch):
    """Takes the clock out of the tests: a run lasts as long as it asked to sleep."""
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(tuning, "time", type("Clock", (), {"perf_counter": staticmethod(lambda: sum(slept))}))


@pytest.mark.parametrize("ours, theirs, chosen", [(1, 2, ["tpu"]), (2, 1, ["jax-tpu"]), (6, 9, [])])
def test_the_fastest_is_kept_even_if_it_is_plain_jax(ours, theirs, chosen, by_the_calls):
    assert doubling(**{"tpu": (ours, None), "jax-tpu": (theirs, None)})[0]() == chosen


def test_a_later_process_reads_the_result_unless_it_is_damaged_or_of_another_version(
    by_the_calls, tmp_path, monkeypatch
):
    choose, calls = doubling(tpu=(1, None))

    def is_measured(*rows):
        calls.clear()
        forget()
        assert choose(*rows) == ["tpu"]
        return bool(calls)

    assert [is_measured(), is_measured()] == [True, False]
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert [is_measured(), is_measured(), is_measured(3)] == [True, False, True]
    monkeypatch.setattr(tuning, "_versions", lambda: ("a later JAX", ""))
    assert is_measured()


@pytest.mark.parametrize(
    "spoil, why",
    [
        (lambda x: x * 1.01, "away from"),
        (lambda x: x.at[-1, -1].set(np.nan), "away from"),
        (lambda x: 1 / 0, "ZeroDiv"),
    ],
    ids=["1%", "NaN", "an error"],
)
def test_a_fast_kernel_that_is_wrong_is_not_used_and_its_failure_is_not_kept(spoil, why, by_the_calls, tmp_path):
    choose, _ = doubling(**{"tpu": (1, spoil), "jax-tpu": (2, None)})
    with pytest.warns(RuntimeWarning, match=f"The tpu kernel for doubling 2 failed its check.*{why}") as said:
        assert choose() == choose() == ["jax-tpu"]
    assert len(said) == 1 and not list(tmp_path.iterdir())


def traced(model):
    def run(model):
        options = {"method": pdecode.Autoregressive(), "head": pdecode.certified_head(model), "max_new_tokens": 3}
        return pdecode.decode(model, [PROMPT], [40], **options).tokens

    return jax.jit(run).trace(model)


@pytest.mark.full
def test_a_model_decodes_where_no_kernel_can_run(lm):
    model = lm.model.replace(target=present("v5e"))
    with pytest.warns(RuntimeWarning, match="kernel for .* failed its check here") as said:
        program = traced(model)
    assert {str(each.message).split()[4] for each in said} >= {"attention", "products", "chosen", "sketch"}
    assert "pallas_call" not in str(program.jaxpr)
    assert program.lower().compile()(model).tolist() == [oracle.greedy(PROMPT, 3)]


def test_a_named_kernel_is_not_tried_or_replaced(lm):
    program = traced(lm.model.replace(target=present("v5e"), kernels="tpu"))
    with pytest.raises(ValueError, match="interpret"):
        program.lower()
    assert not tuning._known


def weights(form, outs, width=128):
    return samples.matrix(0, outs, width, **FORMATS[form], bias=True)


def attention_inputs(tokens, runs, stored):
    layout = array((1, tokens, tokens), bool), array((1, tokens), "int32"), array((), "int32")
    store = Store(*[array((1, 4, 1, 32, 64), stored)] * 2, array((1, runs, 4), "int32"), array((1, runs), "int32"))
    return attention.outline((2, 1, 64), "bfloat16", *layout, store)


NORM, X = Norm(array((64,), "float32"), None, 1e-6), array((1, 128), "bfloat16")
TURN = heads.Rotation(*[array((1, 1, 1, size), "float32") for size in (32, 32, 1)])
HEADS = [array((2, 1, 1, size), "float32") for size in (128, 64, 64)], (NORM, NORM), TURN
TRIALS = {  # A trial, and the back end that is to pass it.
    "products": (lambda b: matmul.MATMUL.trial(b, X, [weights("AWQ", 64)] * 2, gating=moe.Gating()), "gpu"),
    "experts": (lambda b: moe.MOE.trial(b, "bfloat16", 2, [weights("MXFP4", 512)] * 3, count=4), "tpu"),
    "attention": (
        lambda b: attention.ATTENTION.trial(b, attention_inputs(1, 1, "float8_e4m3fn"), attention.Scoring()),
        "gpu",
    ),
    "packed": (
        lambda b: attention.ATTENTION.trial(b, attention_inputs(32, 2, "bfloat16"), attention.Scoring(40, True)),
        "tpu",
    ),
    "embedding": (lambda b: linear.EMBEDDING.trial(b, array((99, 128), "int8"), array((1, 1), "int32")), "tpu"),
    "sketch": (lambda b: head.SKETCH_PRODUCT.trial(b, X, array((99, 128), "int8"), (99, 128)), "gpu"),
    "rows": (lambda b: head.CHOSEN_ROWS.trial(b, X, array((99, 128), "bfloat16"), (16, 128)), "gpu"),
    "norms": (
        lambda b: residual.ADD_AND_NORM.trial(b, Stream(*samples.like(HEADS[0][1:])), NORM, "bfloat16"),
        "mosaic",
    ),
    "heads": (lambda b: heads.HEADS.trial(b, *HEADS, heads.HeadSettings(64, 0.1, "bfloat16")), "mosaic"),
}


@pytest.mark.parametrize("name", TRIALS)
def test_a_sound_kernel_passes_its_operations_trial(name):
    make, kernels = TRIALS[name]
    if kernels == "mosaic" and jax.__version_info__ < (0, 12, 1):
        pytest.skip("this JAX's interpreter is too old")
    device, results = Device.default(), []
    trial = make(Backend("xla", device))
    operands = trial.sample()
    for asked in (f"{kernels}-interpret", "xla"):
        program = jax.jit(lambda *given, asked=asked: trial.run(Backend(asked, device), *given))
        assert any(x in str(program.trace(*operands).jaxpr) for x in ("pallas_call", "mpmd_map")) == (asked != "xla")
        results.append([np.float32(x) for x in jax.tree.leaves(program(*operands))])
    assert trial.fault(*results) is None and all(np.abs(x).max() > 10 * trial.tolerance for x in results[1])


def test_the_widths_follow_the_measured_cost_of_a_pass(lm, monkeypatch):
    model = lm.model.replace(target=present("v5e"), kernels="xla")
    calculated = choose_method(jax.eval_shape(lambda: model), 1)
    assert calculated.width >= 16 and not any(
        tuning.consulted().values()
    )  # Without its weights, a model cannot be timed.
    monkeypatch.setattr(passes, "_time_widths", lambda _: {"1": 1.0, "32": 32.0, "128": 30.0, "512": 512.0})
    assert choose_method(model, 1) == pdecode.Autoregressive()
    assert [passes.pass_cost(model, n) for n in (1, 16, 128, 1024)] == [1, 16, 32, 1024]
    forget()
    assert choose_method(jax.eval_shape(lambda: model), 1) == pdecode.Autoregressive()


@pytest.mark.full
def test_passes_and_cuda_graphs_are_timed_and_the_loop_gets_the_best_options(lm, monkeypatch):
    model, jit, used = lm.model.replace(target=present("t4")), jax.jit, []
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        options = pdecode.tune(model)
    widths, graphs = tuning._known.values()
    assert list(widths) == ["1", "32", "128", "512"] and list(graphs) == list(passes.GRAPH_OPTIONS)
    assert all(0 < x < math.inf for x in (*widths.values(), *graphs.values()))
    assert options == passes.GRAPH_OPTIONS[min(graphs, key=graphs.get)]

    graphs["with loops"] = 0
    monkeypatch.setattr(jax, "jit", lambda f, **x: jit(lambda *y: (used.append(x["compiler_options"]), f(*y))[1], **x))
    loop, decoder = passes.TunedLoop(lambda _, x: x + 1), pdecode.decoding.loop.Decoder.assemble(model, None, None, 1)
    assert loop(decoder, 1) == jit(lambda x: loop(decoder, x))(1) == 2
    assert used == [passes.GRAPH_OPTIONS["with loops"], None]


HOST = """
import sys, jax
address, host = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate")
from pdecode import disk_cache
from pdecode.devices import tuning
if host:
    disk_cache.write(tuning._path("stored by one"), {"a": 7.0, "b": 8.0})
own = lambda: {"a": 1.0 + host, "b": 2.0 - host}
print([sorted(tuning.timings(title, own).items()) for title in ("measured by both", "stored by one")])
tuning.timings(f"needed by host {host} alone", own)
"""


@pytest.mark.full
def test_hosts_agree_though_their_clocks_and_their_disks_do_not(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = []
    for host in "01":
        monkeypatch.setenv("PDECODE_CACHE", str(tmp_path / host))
        hosts.append(subprocess.Popen([sys.executable, "-c", HOST, address, host], stdout=subprocess.PIPE, text=True))
    first, second = (host.communicate(timeout=120)[0].splitlines()[-1] for host in hosts)
    assert first == second and "'a'" in first and [host.returncode for host in hosts] == [0, 0]


@pytest.mark.parametrize("card, tokens, chosen", [("v3", 2**17, ["tpu"]), ("v3", 2**18, []), ("v5e", 2**20, ["tpu"])])
def test_a_page_table_that_scalar_memory_cannot_hold_goes_to_plain_jax(card, tokens, chosen):
    layout = array((256, 1, 1), bool), array((256, 1), "int32"), array((), "int32")
    pages = array((1, 9, 8, 128, 128), "bfloat16")
    store = Store(pages, pages, array((256, 1, tokens // 128), "int32"), array((256, 1), "int32"))
    inputs, scoring = attention.outline((32, 8, 128), "bfloat16", *layout, store), attention.Scoring()
    assert attention.ATTENTION.choose(Backend("auto", Device.named(card)), None, inputs, scoring=scoring) == chosen
    if not chosen:
        with pytest.raises(pdecode.SettingError, match="cannot run"):
            attention.plan(ForwardContext("bfloat16", Backend("tpu", Device.named(card)), None), inputs, scoring)
