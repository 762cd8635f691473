import gc
import os
import uuid
import warnings
from importlib import metadata
from pathlib import Path
from unittest import mock

# Tests run tiny models, so compiling is what takes the time. The notebook runs with XLA's defaults.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0 "
    "--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false"
    * metadata.version("jaxlib").startswith("0.10.")
)
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_DATASETS_OFFLINE"] = "1"  # or it would report each local file that it loads
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    # Each worker keeps to its share of the cores. Waking a thread on another core costs more than a tiny model's work.
    _worker, _cores = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, _cores[_worker % len(_cores) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])])

import filelock
import jax
import pytest
import tiny

import pdecode
from pdecode import native
from pdecode.program_cache import entries

native.available()  # The first process builds the kernels on all cores, before its workers would each do so on one.
gc.freeze()
gc.set_threshold(100_000)  # tracing makes many small objects, and collecting them often is slow


@pytest.fixture(scope="session", autouse=True)
def shared(tmp_path_factory):
    """A folder that all workers of this run see, or with TEST_FOLDER several runs. It holds models and programs."""
    base = tmp_path_factory.getbasetemp()
    folder = Path(os.environ.get("TEST_FOLDER") or (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder / "programs"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache")  # another worker is writing it
    return folder


@pytest.fixture(scope="session", autouse=True)
def no_stored_programs():
    """Tests patch what is traced, which no key can know of. So only the processes that they start store programs."""
    with mock.patch.multiple(entries, read=lambda key: None, write=lambda *_: None, save=lambda *_: None):
        yield


@pytest.fixture(scope="module", autouse=True)
def release_programs():
    """Each compiled program maps memory, and a process may only have so many mappings."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def made(shared):
    """`made(name, make)` calls `make(folder)` once in the whole run, and returns the folder."""

    def once(name, make):
        with filelock.FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                make(shared / name)
        return shared / name

    return once


@pytest.fixture(scope="session")
def folder(made):
    return made("llama", lambda path: tiny.write(path, "llama"))


@pytest.fixture(scope="session")
def lm(folder):
    """A Llama with random weights."""
    return pdecode.load(folder)


@pytest.fixture(scope="session")
def long_folder(made):
    return made("long", lambda path: tiny.write(path, "llama", max_position_embeddings=8192))


@pytest.fixture(scope="session")
def block_folder(made, lm):
    settings = {"steps": 600, "batch_size": 8, "rank": 0, "learning_rate": 6e-3, "validation": 0}
    settings |= {"block_size": 4, "block_sizes": (2, 6), "copies": 2, "all_masked": 0.3}
    return made("blocks", lambda path: pdecode.train(lm, tiny.alphabet_rows(), path, save_every=1000, **settings))


@pytest.fixture(scope="session")
def block_lm(block_folder):
    """The same Llama, trained for set blocks on reciting the alphabet."""
    return pdecode.load(block_folder)


@pytest.fixture(scope="session")
def trained_drafter(made, block_lm):
    """`trained_drafter(kind)` is the folder of one that has learned the recitals of `block_lm`."""
    rows = [{"prompt": row["prompt"]} for row in tiny.alphabet_rows()]
    settings = {
        "steps": 150,
        "batch_size": 8,
        "block_size": 4,
        "draft_vocab": 64,
        "answer_tokens": 16,
        "validation": 0.1,
    }
    return lambda kind: made(kind, lambda path: pdecode.train(block_lm, rows, path, drafter=kind, **settings))


@pytest.fixture(scope="session")
def diffusion_folder(made):
    return made("dream", lambda path: tiny.write(path, "dream"))


@pytest.fixture(scope="session")
def diffusion_lm(diffusion_folder):
    return pdecode.load(diffusion_folder)


@pytest.fixture(scope="session")
def smol():
    return pdecode.load(tiny.SMOL, dtype="float32")


@pytest.fixture
def s3(monkeypatch):
    """The URL of an empty bucket, on a local mock."""
    import fsspec
    from moto.server import ThreadedMotoServer

    server, name = ThreadedMotoServer("127.0.0.1", 0, verbose=False), uuid.uuid4().hex
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "test", "secret": "test"})
    try:
        fsspec.filesystem("s3").mkdir(name)
        yield f"s3://{name}"
    finally:
        server.stop()
