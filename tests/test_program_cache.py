"""Programs that outlast a process. In most tests `jax.clear_caches` stands for a new one."""

import dataclasses
import json
import os
import secrets
import shutil
import stat
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import pdecode
from pdecode import disk_cache, native
from pdecode.devices import tuning
from pdecode.program_cache import Program, entries, keys

STORING = {name: getattr(entries, name) for name in ("read", "write", "save")}  # before conftest.py puts a stop to it
X = np.arange(4.0, dtype=np.float32)


@pytest.fixture
def stored(monkeypatch, tmp_path):
    """Turns the store on, and returns its folder."""
    native.available()  # which is built in the usual place
    monkeypatch.setenv("PDECODE_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_known", {})
    monkeypatch.setattr(entries, "ahead", entries.Ahead())
    for name, function in STORING.items():
        monkeypatch.setattr(entries, name, function)
    return tmp_path / "executables"


class Scaling:
    """A program that JAX's own cache has never seen, and that counts its traces."""

    def __init__(self, seen_before=False):
        self.traces, fixed = 0, secrets.randbits(31)

        def scale(x, factor):
            self.traces += 1
            tuning.timings("a choice", None)
            return {
                "scaled": x * getattr(factor, "value", factor),
                "mark": jnp.int32(fixed + self.traces * (not seen_before)),
            }

        self.program = Program(scale, static_argnums=1)

    def anew(self, x=X, factor=2):
        """Returns whether a new process would trace it."""
        jax.clear_caches()
        tuning._known.clear()
        before = self.traces
        np.testing.assert_array_equal(self.program(x, factor)["scaled"], x * getattr(factor, "value", factor))
        return self.traces > before


def test_a_program_is_traced_once_for_all_that_shapes_it(stored, monkeypatch):
    own = Scaling()
    assert [own.anew(), own.anew(), own.anew(X + 1)] == [True, False, False]
    assert own.anew(factor=3) and own.anew(X[:3]) and own.anew(np.int32(X))
    assert own.anew(jax.device_put(X, jax.devices()[1])) and own.anew(jax.device_put(X, jax.devices()[2]))
    with jax.default_matmul_precision("highest"):
        assert own.anew()
    for change in (
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda patch: patch.setattr(keys, "_code", lambda: "another version"),
        lambda patch: patch.setattr(native, "status", lambda: native.build.BuildStatus(True, "", "other kernels")),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert own.anew()
    assert not own.anew()
    tuning.timings("a choice", lambda: {"one": 1.0})
    assert [own.anew(), own.anew()] == [True, False]


def test_a_users_own_class_is_never_stored(stored):
    factor = dataclasses.make_dataclass("Factor", ["value"], frozen=True)
    factor.__module__, own = "theirs", Scaling()
    assert own.anew(factor=factor(2)) and own.anew(factor=factor(2)) and not any(stored.glob("*"))


def test_a_damaged_entry_is_rebuilt(stored):
    own = Scaling()
    own.anew(factor=3)
    [other] = stored.iterdir()
    own.anew()
    [file] = set(stored.iterdir()) - {other}
    whole = file.read_bytes()
    for damaged in (b"", whole[:-1], whole[:900] + bytes([whole[900] ^ 1]) + whole[901:], other.read_bytes()):
        file.write_bytes(damaged)
        assert [own.anew(), own.anew()] == [True, False]


def test_only_the_owner_can_write_an_entry_and_no_other_is_read(stored, monkeypatch):
    own = Scaling()
    own.anew()
    [file] = stored.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (stored, file)] == [0o700, 0o600]
    file.chmod(0o666)
    assert [own.anew(), own.anew()] == [True, False]
    monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    assert own.anew()


def test_the_folder_keeps_to_its_limit_and_drops_what_went_unused_longest(stored, monkeypatch):
    monkeypatch.setenv("PDECODE_PROGRAM_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        entries.write(key, bytes(300_000))
        os.utime(stored / key, (age, age))
    assert entries.read("a") == bytes(300_000)
    entries.write("d", bytes(300_000))
    assert sorted(path.name for path in stored.iterdir()) == ["a", "c", "d"]
    monkeypatch.setenv("PDECODE_PROGRAM_CACHE_MB", "0")
    own = Scaling()
    assert own.anew() and own.anew() and len([*stored.iterdir()]) == 3
    monkeypatch.setenv("PDECODE_PROGRAM_CACHE_MB", "1 GB")
    with pytest.raises(pdecode.SettingError, match="PDECODE_PROGRAM_CACHE_MB"):
        own.anew()


def test_a_folder_that_cannot_be_written_only_costs_the_time(stored):
    stored.write_text("A file is in the way.")
    own = Scaling()
    assert own.anew() and own.anew()


def test_what_came_from_jaxs_own_cache_is_not_stored_without_its_code(stored):
    own = Scaling(seen_before=True)
    own.anew()
    shutil.rmtree(stored)
    assert own.anew() and own.anew() and not any(stored.glob("*"))


NEWCOMER = """
import json, sys, jax, pdecode
from pdecode import progress
progress.PATIENCE_SECONDS, events, settings = 0, [], dict(jax.config.values)
def listen(event, start, end, fun_name=None):
    if event.startswith("/jax/core/compile/"):
        events.append(fun_name)
jax.monitoring.register_event_time_span_listener(listen)
lm = pdecode.load(sys.argv[1])
tokens = pdecode.generate(lm, [5, 6], max_new_tokens=8, stop_tokens=[]).tokens
list(pdecode.stream(lm, "Hello", max_new_tokens=8, sampling=pdecode.Sampling(0.5)))
pdecode.decode(lm, [[5, 6]], [2], method=pdecode.Autoregressive(), max_new_tokens=3)
pdecode.score(lm, [[5, 6]], [2])
unwanted = {"torch", "optax", "orbax", "pdecode.batch"} & sys.modules.keys()
print(json.dumps([tokens, type(lm.tokenizer).__name__, sorted(unwanted), settings == jax.config.values, events]))
"""


@pytest.mark.full
def test_a_second_process_neither_traces_nor_compiles_and_imports_no_pytorch(folder, tmp_path):
    from transformers import AutoTokenizer

    shutil.copytree(disk_cache.private_folder("kernels"), tmp_path / "kernels")
    environment = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    command, environment = [sys.executable, "-c", NEWCOMER, folder], environment | {"PDECODE_CACHE": str(tmp_path)}
    first, second = (subprocess.run(command, env=environment, capture_output=True, check=True) for _ in range(2))
    (*found, compiled), (*again, compiled_again) = json.loads(first.stdout), json.loads(second.stdout)
    kind = type(AutoTokenizer.from_pretrained(folder)).__name__
    assert found == again == [oracle.greedy([5, 6], 8), kind, [], True]
    assert compiled and compiled_again == []
    assert first.stderr.count(b"pdecode: Compiling.") == 1 and b"pdecode" not in second.stderr
