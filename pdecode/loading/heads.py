"""`pdecode.certified_head`: builds a head's index, or restores a stored one."""

import functools
import warnings
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.launch import round_up
from pdecode import disk_cache
from pdecode.checks import check_choice, check_integer, check_number
from pdecode.devices import tracing
from pdecode.errors import CheckpointError, SettingError
from pdecode.head import CertifiedHead
from pdecode.head.bounds import Bound, Clusters, Sketch
from pdecode.head.coarse import build_coarse, can_be_staged
from pdecode.head.index import Progress, build_clusters, build_sketch, fingerprint, shard_bound
from pdecode.head.timing import speed_ratio
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.storage import MANIFEST, Folder, Location, folder_at
from pdecode.loading.stored import folders
from pdecode.models import PagedModel, Placement, model_of, named_arrays
from pdecode.progress import track

_BUDGET_SHARE = {"int8": 64, "int4": 16, "clusters": 16}  # one row in this many may be scored before falling back
_PROGRESS = functools.partial(track, description="Building the head's index")
_COARSE = "coarse."  # begins the stored names of the int4 stage's arrays
_SKETCH_LAYOUT = 2  # of those in the cache folder; a new one makes them anew


def certified_head(
    lm: LanguageModel | PagedModel,
    bound: str = "int8",
    epsilon: float = 0.0,
    *,
    budget: int | None = None,
    index: Location | None = None,
    measure: bool = True,
) -> CertifiedHead:
    """Builds an output head that scores few rows, and proves that its token is the dense head's (arXiv 2511.21702).

    The head's `top_k(model, hidden, k)` and `softmax(model, hidden, temperature)` give its two certificates directly.

    Args:
        lm: What `load` returns, or its `model`. Given traced weights, the index is built inside the caller's program.
        bound: "int8" or "int4" bounds each row by a low-precision copy of it. On a CPU, "int8" also gets a first stage
            in int4 where that pays. "clusters" uses the paper's k-means centroids and radii.
        epsilon: 0 is exact. Above 0, a sampled step may also pass when the unscored tokens hold at most this much
            probability, which is then the most total variation lost before any cut-off.
        budget: The most rows to score. The default is 1/64 of the vocabulary for "int8", and otherwise 1/16.
        index: A folder. The index is read from it if it exists, and stored there if not.
        measure: Times this head against the dense one, and warns if it is not faster here.

    Returns:
        A pytree to pass as `head=`.

    Raises:
        SettingError: An argument is out of range, or the model is your own.
        CheckpointError: The stored index is damaged, or was built for other weights or another bound.
    """
    model = model_of(lm)
    check_choice("bound", bound, _BUDGET_SHARE)
    check_number("epsilon", epsilon, 0, 1)
    if np.ndim(epsilon):
        raise SettingError("epsilon must be one number.")
    vocab = model.config.vocab_size
    budget = _usual_budget(vocab, bound) if budget is None else budget
    budget = check_integer("budget", budget, 1)
    if bound == "int4" and model.config.hidden_size % 2:
        raise SettingError("The int4 sketch packs pairs of weights, so it needs a model of even width.")
    traced = isinstance(model.output.weight, jax.core.Tracer)
    if traced and index is not None:
        raise SettingError("An index cannot be read or stored for traced weights. Leave index out.")

    stamp, folder = fingerprint(model), None if index is None else folder_at(index)
    if folder and MANIFEST in folder.names():
        built, coarse = _restore(folder.fetch(), bound, model, np.asarray(stamp))
    else:
        if folder:
            folder.check_free()
        built = _build(model, bound, iter if traced else _PROGRESS)
        staged = bound == "int8" and not tracing()
        coarse = build_coarse(model.located(), cast(Sketch, built), _PROGRESS) if staged else None
        if folder:
            _store(folder, bound, built, coarse, np.asarray(stamp))
    head = CertifiedHead(shard_bound(built, model), stamp, jnp.float32(epsilon), min(budget, vocab), coarse)
    if measure and not tracing() and model.config.autoregressive and (ratio := speed_ratio(model, head)) <= 1:
        message = f"The certified head is not faster here: it runs at {ratio:.2f}x the speed of the dense head."
        warnings.warn(message, stacklevel=2)
    return head


def _build(model: PagedModel, bound: str, progress: Progress) -> Bound:
    return build_clusters(model, progress) if bound == "clusters" else build_sketch(model, int(bound[3:]), progress)


def stored_head(lm: LanguageModel) -> CertifiedHead | None:
    """Returns the default certified head, for a model on one device, if the cache folder has its index."""
    stored = disk_cache.read(_sketch_path(lm))
    if stored is None or not np.array_equal(stored.pop("fingerprint"), lm.head_fingerprint):
        return None
    return _default_head(lm, Sketch(**stored), lm.head_fingerprint)


def build_default_head(lm: LanguageModel) -> CertifiedHead:
    """Builds that head. The cache folder keeps the last index of each checkpoint."""
    arrays = jax.device_get(named_arrays(_build(lm.model, "int8", _PROGRESS)))
    disk_cache.write(_sketch_path(lm), {"fingerprint": lm.head_fingerprint, **arrays})
    return _default_head(lm, Sketch(**arrays), lm.head_fingerprint)


def blank_head(lm: LanguageModel) -> CertifiedHead:
    """Returns a head of zeros with the default one's shapes, and so its programs. It must be marked as stale."""
    vocab, width = lm.model.output.weight.shape
    by_row, by_column = np.zeros(vocab, np.float32), np.zeros(width, np.float32)
    arrays: Any = np.zeros((vocab, width), np.int8), by_row, by_column, by_column, by_row, by_row
    return _default_head(lm, Sketch(*arrays), np.zeros(2, np.uint32))


def _default_head(lm: LanguageModel, sketch: Sketch, stamp: Any) -> CertifiedHead:
    vocab = lm.model.config.vocab_size
    head = CertifiedHead(sketch, stamp, np.float32(0), min(_usual_budget(vocab, "int8"), vocab))  # type: ignore[arg-type]
    return jax.device_put(head, lm.model.output.weight.sharding)


def _sketch_path(lm: LanguageModel) -> Path:
    return disk_cache.path_of("sketch", _SKETCH_LAYOUT, lm.source.sample_hash)


def _usual_budget(vocab: int, bound: str) -> int:
    return round_up(max(vocab // _BUDGET_SHARE[bound], 1), 128)


def _store(folder: Folder, bound: str, built: Bound, coarse: Sketch | None, stamp: np.ndarray) -> None:
    arrays = named_arrays(built) | {_COARSE + name: x for name, x in named_arrays(coarse or {}).items()}
    layout = {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in arrays.items()}
    facts = {"bound": bound, "fingerprint": stamp.tolist(), "arrays": layout}
    try:
        with folder.writing() as staging:
            folders.write(staging, "head index", facts, arrays)
    except CheckpointError:
        if MANIFEST not in folder.names():  # otherwise another host of the job was quicker
            raise


def _restore(folder: Path, bound: str, model: PagedModel, stamp: np.ndarray) -> tuple[Bound, Sketch | None]:
    folders.verify(folder, "head index")
    with folders.reading(folder, "head index") as manifest:
        if manifest["fingerprint"] != stamp.tolist():
            raise CheckpointError(f"The index in {folder} is stale: it was built for other weights. Build a new one.")
        if manifest["bound"] != bound:
            raise CheckpointError(f"The index in {folder} holds the {manifest['bound']} bound, not the {bound} one.")
        everywhere = Placement.of(model, "float32").array(()).sharding or model.anchor.sharding
        targets = {name: jax.ShapeDtypeStruct(**x, sharding=everywhere) for name, x in manifest["arrays"].items()}
        arrays = folders.read_arrays(folder, targets)
        coarse = {name.removeprefix(_COARSE): arrays.pop(name) for name in targets if name.startswith(_COARSE)}
        built = (Clusters if bound == "clusters" else Sketch)(**arrays)
        return built, Sketch(**coarse) if coarse and can_be_staged(model.located()) else None
