"""All that depends on Mosaic GPU's interface, which changes with each release of JAX. No other file imports it.

A program is one warpgroup, so its steps are in order. It overlaps copies with arithmetic by `pipeline`, and a
multiprocessor that holds two programs overlaps one's products with the other's softmax.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.launch import Interpret, pad_to

ROWS = 64  # of the left operand of a product
TILE_ROWS = 8  # an array that is copied in tiles has at most so many rows, or a multiple
_SWIZZLE = 128  # bytes
_LANES, _WARPS = 32, 4
_PEERS = "peer"

Carry = TypeVar("Carry")


class Chip(NamedTuple):
    capability: float  # CUDA's
    cores: int  # multiprocessors
    peers: int = 8  # the most programs in a cluster
    imagined: bool = False  # by the interpreter

    def multiplies(self, dtype: Any) -> bool:
        """Returns whether the tensor cores can multiply this type exactly. They would round float32."""
        return jnp.dtype(dtype) == jnp.bfloat16 or self.imagined

    @property
    def has_wgmma(self) -> bool:
        """Hopper's own products. Later cards take `mma`, which came before."""
        return self.capability < 10

    @property
    def shared_memory(self) -> int:
        """The most bytes for one program."""
        return 1024 * (227 if self.capability < 12 else 99)


H100 = Chip(9.0, 132)
# The interpreter runs one cluster after another. It hangs unless XLA has more CPU threads than a cluster has programs.
IMAGINED = Chip(9.0, 2, peers=1, imagined=True)


def lacks(interpreted: bool = False) -> str | None:
    """Returns the JAX that is needed, if this one is too old.

    Before 0.12.1 the interpreter could not carry an accumulator.
    """
    oldest = (0, 12, 1) if interpreted else (0, 11, 2)
    if jax.__version_info__[:3] >= oldest:
        return None
    return f"JAX {'.'.join(map(str, oldest))} or later, on Python 3.12; this is JAX {jax.__version__}"


def _gpu() -> Any:
    """Imports Mosaic GPU. That is done late, since most devices have no use for it."""
    return importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def launch(
    body: Callable[..., None],
    name: str,
    results: Any,
    grid: Sequence[int],
    scratch: Sequence[Any] = (),
    peers: int = 1,
    interpret: Interpret = False,
) -> Callable:
    """Calls `body(at, *operands, *results, *scratch)` for each index `at` of the grid.

    With `peers`, there is a cluster of so many programs at each index, and `peer` tells them apart.
    """
    gpu, names = _gpu(), tuple(f"grid{axis}" for axis in range(len(grid)))
    return gpu.kernel(
        lambda *refs: body([lax.axis_index(axis) for axis in names], *refs),
        out_type=results,
        scratch_types=list(scratch),
        grid=tuple(grid),
        grid_names=names,
        cluster=(peers,) if peers > 1 else (),
        cluster_names=(_PEERS,) if peers > 1 else (),
        compiler_params=gpu.CompilerParams(approx_math=True, lowering_semantics=gpu.LoweringSemantics.Warpgroup),
        interpret=gpu.InterpretGPUParams() if interpret is True else interpret or None,
        kernel_name=name,
    )


def peer(peers: int) -> Array | int:
    return lax.axis_index(_PEERS) if peers > 1 else 0


def unravel(index: Array, *sizes: int) -> list[Array]:
    """Returns the index along a first axis of any length, and along axes of these sizes."""
    if not sizes:
        return [index]
    last = jnp.int32(sizes[-1])
    return [*unravel(lax.div(index, last), *sizes[:-1]), lax.rem(index, last)]


def tiled(shape: Sequence[int], dtype: Any, rows: int = TILE_ROWS) -> Any:
    """Returns shared memory, in the layout that tensor cores read. Tiles of fewer `rows` serve only `read_operand`."""
    gpu, bits = _gpu(), jax.dtypes.itemsize_bits(dtype)
    swizzle = min(_SWIZZLE, shape[-1] * bits // 8)
    transforms = gpu.TilingTransform((rows, 8 * swizzle // bits)), gpu.SwizzleTransform(swizzle)
    return gpu.SMEM(tuple(shape), dtype, transforms=transforms)


def shared(shape: Sequence[int], dtype: Any) -> Any:
    """Returns shared memory whose layout Mosaic chooses."""
    return _gpu().SMEM(tuple(shape), dtype)


def in_tiles(x: Array, axis: int) -> Array:
    """Pads an array's rows, if they could not be copied in tiles otherwise."""
    return x if x.shape[axis] < TILE_ROWS else pad_to(x, axis, TILE_ROWS)


def any_rows(rows: Any, count: int) -> Any:
    """Returns the same slice of an array of `count` rows, for a copy that must work even if tiles do not divide those.

    Mosaic chooses no tiles for a copy if it cannot tell where the slice starts.
    """
    return rows if count < TILE_ROWS or count % TILE_ROWS == 0 else pl.ds(lax.div(2 * rows.start, 2), rows.size)


def barrier() -> Any:
    return _gpu().Barrier()


def fetch(source: Any, target: Any, arrived: Any, peers: int = 1) -> None:
    """Starts a copy to shared memory; what lies past the source's end reads as zero. `peers` share one read."""
    _gpu().copy_gmem_to_smem(source, target, arrived, collective_axes=_PEERS if peers > 1 else None)


def wait(arrived: Any) -> None:
    _gpu().barrier_wait(arrived)


def publish() -> None:
    """Lets products and copies see what was written to shared memory."""
    _gpu().commit_smem()


def send(source: Any, target: Any) -> None:
    """Copies from shared memory, and drops what lies past the target's end."""
    publish()
    _gpu().copy_smem_to_gmem(source, target)
    _gpu().wait_smem_to_gmem(0)


def pipeline_barriers(stages: int, copies: int, peers: int = 1) -> list[Any]:
    """Returns the barriers that `pipeline` needs if each step makes so many `copies`."""
    gpu = _gpu()
    freed = [gpu.ClusterBarrier(collective_axes=(_PEERS,), num_barriers=stages)] if peers > 1 else []
    return [gpu.Barrier(num_arrivals=copies, num_barriers=stages), *freed]


def pipeline(
    steps: Array | int,
    start: Callable[[Array, Array, Any], None],
    use: Callable[[Array, Array, Carry], Carry],
    carry: Carry,
    barriers: Sequence[Any],
) -> Carry:
    """`start(step, stage, barrier)` fetches into a stage of shared memory, well before `use(step, stage, carry)`.

    Peers must take the same number of steps: a stage is filled again only when all have used it.
    """
    arrived, *freed = barriers
    stages, steps = arrived.shape[0], jnp.int32(steps)

    def step(index: Array, carry: Carry) -> Carry:
        stage = lax.rem(index, jnp.int32(stages))
        wait(arrived.at[stage])
        carry = use(index, stage, carry)

        @pl.when(index + stages < steps)
        def _() -> None:
            for everyone in freed:
                _gpu().barrier_arrive(everyone.at[stage])
                wait(everyone.at[stage])
            start(index + stages, stage, arrived.at[stage])

        return carry

    pl.loop(jnp.int32(0), jnp.minimum(steps, stages))(lambda index: start(index, index, arrived.at[index]))
    return lax.fori_loop(jnp.int32(0), steps, step, carry)


def matrix(x: Array) -> Array:
    """Spreads [64 n, 8 m] over the registers as products do."""
    return _gpu().layout_cast(x, _gpu().Layout.WGMMA)


def column(x: Array) -> Array:
    """Lays out one value for each row of a `matrix`."""
    return _gpu().layout_cast(x, _gpu().Layout.WGMMA.reduce(1))


def row(x: Array) -> Array:
    return _gpu().layout_cast(x, _gpu().Layout.WGMMA.reduce(0))


def across(x: Array, shape: Sequence[int], axis: int = 0) -> Array:
    """Repeats a `column`, or for axis 1 a `row`, over a matrix."""
    return lax.broadcast_in_dim(x, shape, [axis])


def indices(shape: Sequence[int], axis: int) -> Array:
    return matrix(lax.broadcasted_iota(jnp.int32, shape, axis))


def read(ref: Any, spread: Callable[[Array], Array]) -> Array:
    """Returns a small array, straight from global memory."""
    return spread(_gpu().load(ref, optimized=False))


def vector(x: Array) -> Array:
    """Spreads [32 n] over the threads. Where there are too few elements for all, each warp holds them all."""
    gpu, together = _gpu(), math.gcd(len(x) // _LANES, 2)
    if len(x) % (_LANES * _WARPS) == 0:
        return x
    tiling = gpu.Tiling(((together * _LANES,), (together,)))
    return gpu.layout_cast(x, gpu.Layout.TILED(tiling, (gpu.Replicated(_WARPS),), (-2,), -1))


def _operand_layout(dtype: Any, chip: Chip) -> Any:
    return _gpu().Layout.WGMMA if chip.has_wgmma else _gpu().Layout.MMA_LHS(dtype)


def read_operand(ref: Any, dtype: Any, chip: Chip) -> Array:
    """Reads shared memory as the left operand of a product in `dtype`."""
    gpu = _gpu()
    if ref.dtype == jnp.int4 and chip.has_wgmma:  # Each thread reads whole words, and then trades with its neighbours.
        return matrix(gpu.load(ref, layout=gpu.Layout.WGMMA_UPCAST_4X, optimized=False))
    return gpu.load(ref, layout=_operand_layout(dtype, chip), optimized=False)


def operand_column(x: Array, dtype: Any, chip: Chip) -> Array:
    """Lays out one value for each row of a left operand."""
    return _gpu().layout_cast(x, _operand_layout(dtype, chip).reduce(1))


def write_transposed(ref: Any, x: Array) -> None:
    """Writes the transpose of a `matrix` to shared memory."""
    ref.transpose((1, 0))[...] = _gpu().layout_cast(x, _gpu().Layout.WGMMA_TRANSPOSED)


def held_operand(ref: Any, chip: Chip) -> Any:
    """Returns a left operand that needs no conversion, which `wgmma` reads where it is."""
    return ref if chip.has_wgmma else read_operand(ref, ref.dtype, chip)


def as_operand(x: Array, chip: Chip) -> Array:
    """Turns a `matrix` into the left operand of a product.

    Without `wgmma`, Mosaic gets it there only through memory.
    """

    def through(ref: Any) -> Array:
        ref[...] = x
        return read_operand(ref, x.dtype, chip)

    return x if chip.has_wgmma else pl.run_scoped(through, tiled(x.shape, x.dtype))


def multiply_add(total: Array, left: Any, right: Any, chip: Chip, transposed: bool = False) -> Array:
    """Returns `total + left @ right`, with `right.T` if it is `transposed`.

    `right` is in shared memory, and `left` is an operand.
    """
    gpu, right = _gpu(), right.transpose((1, 0)) if transposed else right
    if chip.has_wgmma:
        return pl.run_state(lambda total: gpu.wgmma(total, left, right))(gpu.ACC.init(total))
    return gpu.mma(total, left, gpu.load(right, optimized=False))
