"""Builds the CPU kernels on first use and registers them with XLA.

They are compiled against the installed jaxlib's headers, for the vector instructions of the processor that is
running, and cached. So the wheel is pure Python and no library meets headers of another version.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jaxlib
from numpy._core._multiarray_umath import __cpu_features__

from pdecode.checks import check_choice
from pdecode.disk_cache import own_file, private_folder
from pdecode.errors import SettingError
from pdecode.filesystem import replacing
from pdecode.progress import working

_SOURCES = Path(__file__).parent
_TARGETS = (
    "matmul banked_lora sketch_product chosen_rows take_rows set_rows top_k totals contenders "
    "attention mix feed_forward experts delta_rule delta_commit"
)
_FLAGS = ("-std=c++17", "-ffp-contract=fast", "-ftree-vectorize", "-fPIC", "-fvisibility=hidden", "-w")
# Each unit is compiled by itself, and has to read the same headers. So there are few.
_UNITS = {"products.cc": "-O2", "attention.cc search.cc delta.cc": "-O2", "handlers.cc": "-O1"}
_X86 = "-mfma", "-mf16c"
# For each instruction set, the best first: the features that NumPy must report, and the compiler's flags.
_INSTRUCTIONS = {
    "avx512-vnni": (("AVX512BW", "AVX512VNNI"), ("-mavx512bw", "-mavx512vnni", *_X86)),
    "avx512": (("AVX512BW",), ("-mavx512bw", *_X86)),
    "avx2": (("AVX2", "FMA3"), ("-mavx2", *_X86)),
    "neon-dot": (("ASIMDDP",), ("-march=armv8.2-a+dotprod", "-fsigned-char")),
    "neon": (("ASIMD",), ("-fsigned-char",)),
}
_FOLDER = "kernels"
_loading = threading.Lock()


class BuildStatus(NamedTuple):
    available: bool
    detail: str  # the instruction set in use, or why there is none
    build: str = "none"  # tells one build of the kernels from another


class _UnavailableError(Exception):
    pass


def available() -> bool:
    return status().available


def status() -> BuildStatus:
    """Loads the kernels, once. `PDECODE_CPU_KERNEL` is `auto`, `off`, or an instruction set that then must work."""
    with _loading:
        return _status()


@functools.cache
def _status() -> BuildStatus:
    wanted = os.environ.get("PDECODE_CPU_KERNEL", "auto")
    check_choice("PDECODE_CPU_KERNEL", wanted, ("auto", "off", *_INSTRUCTIONS))
    if wanted == "off":
        return BuildStatus(False, "PDECODE_CPU_KERNEL is off")
    try:
        instructions = _instructions(wanted)
        library = _library(instructions)
    except (_UnavailableError, OSError) as error:
        if wanted != "auto":
            raise SettingError(f"PDECODE_CPU_KERNEL={wanted} cannot be used: {error}.") from None
        return BuildStatus(False, str(error))
    jax.devices()  # a handler registered before the back end exists can take all of JAX down with it
    for target in (f"pdecode_{name}" for name in _TARGETS.split()):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)), platform="cpu")
    return BuildStatus(True, instructions, _build_name(instructions))


def _instructions(wanted: str) -> str:
    for name, (features, _) in _INSTRUCTIONS.items():
        if wanted in ("auto", name) and all(map(__cpu_features__.get, features)):
            return name
    raise _UnavailableError(
        f"this {platform.machine()} processor lacks {'AVX2 and NEON' if wanted == 'auto' else wanted}"
    )


def _build_name(instructions: str) -> str:
    digest = hashlib.sha256(repr((jaxlib.__version__, platform.libc_ver(), _FLAGS, _UNITS)).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cc")]):
        digest.update(source.read_bytes())
    return f"{instructions}-{digest.hexdigest()[:16]}"


def _library(instructions: str) -> ctypes.CDLL:
    name = f"{_build_name(instructions)}.so"
    with contextlib.suppress(OSError):  # It is not built yet, or damaged, or someone else's.
        return ctypes.CDLL(str(own_file(_FOLDER, name)))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / name
        with working("Building the CPU kernels"):
            _compile(instructions, built)
        # A read-only home costs a build per process.
        with contextlib.suppress(OSError), replacing(private_folder(_FOLDER) / name, 0o700) as partial:
            shutil.copyfile(built, partial)
        return ctypes.CDLL(str(built))


def _compile(instructions: str, output: Path) -> None:
    candidates = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        raise _UnavailableError("no C++ compiler was found")
    options = [*_FLAGS, *_INSTRUCTIONS[instructions][1], "-I", jax.ffi.include_dir()]

    def make(target: Path, *arguments: str | Path) -> Path:
        run = subprocess.run([*compiler, *arguments, "-o", target], capture_output=True, text=True)
        if run.returncode:
            raise _UnavailableError(f"{compiler[0]} failed: {run.stderr.strip()[-300:]}")
        return target

    def unit(names: str) -> Path:
        *included, last = (_SOURCES / name for name in names.split())
        includes = [part for path in included for part in ("-include", path)]
        return make(output.with_name(f"{last.stem}.o"), *options, _UNITS[names], *includes, "-c", last)

    with ThreadPoolExecutor(len(_UNITS)) as threads:
        make(output, "-shared", *threads.map(unit, _UNITS))
