"""Compiles whole decodes for H100s that are not here, with the real compiler."""

import dataclasses
import functools
import tempfile
from typing import NamedTuple
from unittest import mock

import drafts_at_size
import jax
import numpy as np
import ptxas
import tiny
from hlo import Program
from jax._src import xla_bridge
from jax.experimental import topologies

import pdecode
from pdecode.bench.steps import shape_config
from pdecode.decoding.footprint import Footprint
from pdecode.decoding.loop import Decoder, Shape
from pdecode.decoding.prefill import Pieces
from pdecode.engine import programs
from pdecode.engine.batch import Batch
from pdecode.models import Placement, abstract_model
from pdecode.models.adapter import Adaptation
from pdecode.models.spelling import Spelling

CONFIG, CONTEXT = shape_config("qwen3-8b"), 4096
_SIZES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{name}: {size}' for name, size in _SIZES.items())} "
    "cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES } } "
    'device_description_str: "NVIDIA H100 80GB HBM3" platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 }'
)
_KERNELS = tempfile.TemporaryDirectory()  # most of XLA's own kernels recur from job to job, and are built once


@dataclasses.dataclass(frozen=True)
class Job:
    method: object = pdecode.Autoregressive()
    cards: int = 1  # along `model`
    data: int = 1
    tree: int = 1
    batch: int = 1
    layers: int = 3
    weights: str = "bfloat16"
    certified: bool = False
    wide: bool = True  # False: with the forms that suit a CPU
    draft: str | None = None  # see `drafts_at_size`
    kernels: str = "auto"
    shape: str = "qwen3-8b"
    pattern: str | None = None


class Compiled(NamedTuple):
    program: Program
    temporaries: int  # bytes on each card, the cache included
    foreseen: dict  # by `Footprint`
    pools: list  # the elements of each pool's keys on each card, and their last axis
    built: list  # Mosaic's kernels

    def launches(self, branch):
        """In one pass. Settings are traced, so `min` is greedy decoding, and `max` has every cut-off and fallback."""
        return self.program.trip(self.program.loop("jit(_finish)"), branch)

    def cache_copies(self):
        """A draft's pools are as large as some activations, and are told from those by their last axis."""
        (elements, _), *drafts = self.pools
        own = [x for count, last in drafts for x in self.program.copies("bf16", count) if f",{last}]" in x.result]
        return self.program.copies("bf16", elements) + own


def compile_for(mesh, function, *shapes, donated=(), **options):
    canonical = xla_bridge.canonicalize_platform  # JAX's own, which looks for a GPU back end that is running
    with (
        mock.patch.object(xla_bridge, "canonicalize_platform", lambda x: "cuda" if x == "gpu" else canonical(x)),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        return jax.jit(function, donate_argnums=donated).lower(*shapes).compile(options)


def mesh_of(data, model, generation=9, tree=1):
    jax.devices()  # loads the plug-ins
    target = _TARGET.replace("capability { major: 9", f"capability {{ major: {generation}")
    sizes = {"data": data, "model": model} | ({"tree": tree} if tree > 1 else {})
    host = topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{data * model * tree}")
    return jax.sharding.Mesh(np.reshape(host.devices, [*sizes.values()]), tuple(sizes))


def model_of(job, mesh):
    config = shape_config(job.shape)
    config = config.replace(windows=config.windows[: job.layers], ropes=config.ropes[: job.layers])
    config = config.replace(recurrence={"layers": tuple(x for x in config.recurrence.layers if x < job.layers)})
    model = abstract_model(
        config, Placement("bfloat16", job.weights, job.kernels, mesh=mesh, grouped=job.weights == "int4")
    )
    if isinstance(job.method, pdecode.SetBlock):
        model = Adaptation(8).attach(model)
    if job.draft:
        model = model.replace(draft=drafts_at_size.plan(job.draft, model))
    if job.pattern:
        config = config.replace(end_tokens=(tiny.END,))
        model = model.replace(config=config, spelling=Spelling(tiny.make_tokenizer()))
    if not job.wide:
        model = model.replace(target=dataclasses.replace(model.device, wide=False))
    return model


@functools.cache
def compiled(job):
    model = model_of(job, mesh := mesh_of(job.data, job.cards, tree=job.tree))
    config = model.config

    def array(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))

    head = None
    if job.certified:
        head = jax.eval_shape(pdecode.certified_head, model)
        head = jax.tree.map(lambda x: array(x.shape, x.dtype, *["model"] * (x.shape[:1] == (config.vocab_size,))), head)

    def run(model, head, sampling, tokens, lengths):
        options = {"method": job.method, "head": head, "sampling": sampling, "max_new_tokens": CONTEXT // 2}
        return pdecode.decode(model, tokens, lengths, constraint=job.pattern and pdecode.Regex(job.pattern), **options)

    sampling = jax.tree.map(lambda _: array((), "float32"), pdecode.Sampling())
    prompts = array((job.batch, CONTEXT // 2), "int32"), array((job.batch,), "int32")
    with ptxas.watching() as built:
        result = compile_for(
            mesh, run, model, head, sampling, *prompts, xla_gpu_kernel_cache_file=f"{_KERNELS.name}/built"
        )
    footprint = Footprint.of(Decoder.assemble(model, job.method, head, job.batch), together=True)
    foreseen = footprint.parts(job.batch, Shape(CONTEXT, CONTEXT))
    pages = job.batch // job.data * footprint.layout.pages(CONTEXT)
    pools = [
        (pages * layout.page_bytes // 4, pool.spec.head_dim)
        for layout, pool in zip(footprint.layout.pools, model.pools)
        if not layout.recurrent
    ]
    return Compiled(Program(result.as_text()), result.memory_analysis().temp_size_in_bytes, foreseen, pools, built)


def mixed_step(job, budget):
    """An engine's pass for all its rows and for so many tokens of prompts, on one card."""
    model = model_of(job, mesh := mesh_of(1, 1))
    decoder, shape = Decoder.assemble(model, job.method, None, job.batch), Shape(CONTEXT, CONTEXT)
    sizes = programs.Sizes(job.batch, shape, (job.batch * decoder.cache_layout.pages(CONTEXT),))
    state = jax.eval_shape(lambda decoder: programs.vacant(decoder, sizes, None, 1), decoder)
    rows = np.zeros((job.batch, job.method.pass_width), np.int32)
    operands = state, Batch(None, rows[:, 0]), pdecode.Tree(rows, rows), Pieces(*[rows[None, :, 0]] * 3)
    operands = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())), operands
    )
    step = functools.partial(programs.run_pass_beside_prefill, size=budget, run=model.device.run_size(False))
    with ptxas.watching() as built:
        result = compile_for(mesh, step, decoder, *operands, donated=(1,))
    foreseen = dataclasses.replace(Footprint.of(decoder), open_ended=True).parts(*sizes)
    pools = [(state.cache.pools[0].keys.size, CONFIG.attention.head_dim)]
    return Compiled(Program(result.as_text()), result.memory_analysis().temp_size_in_bytes, foreseen, pools, built)
