"""Compiles whole decodes for H100s and other cards that are not here, with the real compiler."""

import dataclasses
import functools
import itertools
import re
import tempfile
from typing import NamedTuple
from unittest import mock

import drafts_at_size
import jax
import jax.numpy as jnp
import numpy as np
import ptxas
import pytest
import tiny
from hlo import Program
from jax._src import xla_bridge
from jax.experimental import topologies

import pdecode
from pallas_kernels.samples import FORMATS
from pdecode.bench.models import shape_config
from pdecode.decoding.footprint import Footprint
from pdecode.decoding.loop import Decoder, Shape
from pdecode.decoding.prefill import Pieces
from pdecode.decoding.tuning import full_cache, run_passes
from pdecode.devices import Device
from pdecode.engine import programs
from pdecode.engine.batch import Batch
from pdecode.loading.families import read_config
from pdecode.models import Placement, abstract_model
from pdecode.models.adapter import Adaptation
from pdecode.models.bank import empty_banks, with_banks
from pdecode.models.names import named_linears
from pdecode.models.placement import with_fp8_inputs
from pdecode.models.spelling import Spelling
from pdecode.ops import QuantizationConfig

CONFIG, CONTEXT = shape_config("qwen3-8b"), 4096
PER_LAYER = 11  # launches at most
# Tests that share programs share a group, so that each is compiled by one worker.
ONE_CARD, FOUR_CARDS = pytest.mark.xdist_group("one card"), pytest.mark.xdist_group("four cards")
GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "vocab_size": 201_088}
GPT_OSS |= {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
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
_CARDS = {  # the name, the compute capability, and the sizes that differ from an H100's
    "h100": ("NVIDIA H100 80GB HBM3", "major: 9 feature_extension: ACCELERATED_FEATURES", {}),
    "b200": ("NVIDIA H100 80GB HBM3", "major: 10 feature_extension: ACCELERATED_FEATURES", {}),
    "a100": (
        "NVIDIA A100-SXM4-80GB",
        "major: 8",
        {"core_count": 108, "shared_memory_per_block_optin": 163 * 1024, "shared_memory_per_core": 164 * 1024},
    ),
    "t4": (
        "Tesla T4",
        "major: 7 minor: 5",
        {"core_count": 40, "threads_per_core_limit": 1024, "l2_cache_size": 4 * 2**20, "memory_bandwidth": 320 * 10**9}
        | dict.fromkeys(["shared_memory_per_block_optin", "shared_memory_per_core"], 64 * 1024),
    ),
}
_KERNELS = tempfile.TemporaryDirectory()  # most of XLA's own kernels recur from job to job, and are built once


@dataclasses.dataclass(frozen=True)
class Job:
    method: object = pdecode.Autoregressive()
    cards: int = 1  # along `model`
    data: int = 1
    tree: int = 1
    batch: int = 1
    layers: int = 3
    weights: str = "bfloat16"  # one of `samples.FORMATS`
    fp8_cache: bool = False
    fp8_inputs: bool = False
    invariant: bool = False
    card: str = "h100"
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
        return [x for kind in ("bf16", "f8e4m3fn", "s8") for x in self.program.copies(kind, elements)] + own

    @property
    def greedy_pass(self):
        """Its launches."""
        return list(self.program.launched(self.program.loop("jit(_finish)")))

    def launches_in_a_layer(self):
        """It counts from one layer's attention kernel to the next."""
        places = [at for at, x in enumerate(self.greedy_pass) if "/block_masked_attention/" in x.rest]
        return max(b - a for a, b in itertools.pairwise(places))

    def written(self):
        """The bytes of the results of a greedy pass's launches, less the cache's."""
        results = (pair for x in self.greedy_pass for pair in x.arrays if pair[1] != self.pools[0][0])
        return sum(size * (1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) / 8) for kind, size in results)


def within_memory(result):
    return result.temporaries <= result.foreseen["cache"] + result.foreseen["scratch"]


def compile_for(mesh, function, *shapes, donated=(), **options):
    canonical = xla_bridge.canonicalize_platform  # JAX's own, which looks for a GPU back end that is running
    with (
        mock.patch.object(xla_bridge, "canonicalize_platform", lambda x: "cuda" if x == "gpu" else canonical(x)),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        return jax.jit(function, donate_argnums=donated).lower(*shapes).compile(options)


def mesh_of(data, model, card="h100", tree=1):
    jax.devices()  # loads the plug-ins
    name, capability, own = _CARDS[card]
    target = (
        f"gpu_device_info {{ {' '.join(f'{key}: {size}' for key, size in (_SIZES | own).items())} "
        f"cuda_compute_capability {{ {capability} }} }} "
        f'device_description_str: "{name}" platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }}'
    )
    sizes = {"data": data, "model": model} | ({"tree": tree} if tree > 1 else {})
    host = topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{data * model * tree}")
    return jax.sharding.Mesh(np.reshape(host.devices, [*sizes.values()]), tuple(sizes))


def model_of(job, mesh):
    config = read_config(GPT_OSS, {}) if job.shape == "gpt-oss-20b" else shape_config(job.shape)
    config = config.replace(windows=config.windows[: job.layers], ropes=config.ropes[: job.layers])
    config = config.replace(recurrence={"layers": tuple(x for x in config.recurrence.layers if x < job.layers)})
    own, dtype = job.weights in ("int8", "int4"), Device.named(job.card).dtype
    placement = Placement(dtype, job.weights if own else dtype, job.kernels, mesh, None, job.weights == "int4")
    model = abstract_model(config, dataclasses.replace(placement, fp8_cache=job.fp8_cache))
    if not own and job.weights != "bfloat16":  # as a checkpoint has it
        form = QuantizationConfig(**{"group": 0} | FORMATS[job.weights])
        axes = ["experts"] if config.moe.num_experts else ["heads", "key_heads", "mlp", "width"]
        names = [name for name, linear in named_linears(model).items() if linear.axes[0] in axes]
        model = placement.with_quantization(model, dict.fromkeys(names, form))
    model = model.replace(invariant=job.invariant)
    model = with_fp8_inputs(model) if job.fp8_inputs else model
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
    model = model_of(job, mesh := mesh_of(job.data, job.cards, job.card, job.tree))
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
            mesh, run, model, head, sampling, *prompts, xla_gpu_kernel_cache_file=f"{_KERNELS.name}/{job.card}"
        )
    footprint = Footprint.of(Decoder.assemble(model, job.method, head, job.batch), together=True)
    foreseen = footprint.parts(job.batch, Shape(CONTEXT, CONTEXT))
    pages = job.batch // job.data * footprint.layout.pages(CONTEXT)
    pools = [
        (
            pages * layout.page_bytes // 2 // (1 if job.fp8_cache else jnp.dtype(model.dtype).itemsize),
            pool.spec.head_dim,
        )
        for layout, pool in zip(footprint.layout.pools, model.pools)
        if not layout.recurrent
    ]
    return Compiled(Program(result.as_text()), result.memory_analysis().temp_size_in_bytes, foreseen, pools, built)


def one_pass(job, tokens):
    """A loop of passes with so many tokens, which compiles much faster than a whole decode."""
    model, where = model_of(job, mesh := mesh_of(1, 1)).located(), jax.NamedSharding(mesh, jax.P())
    cache = jax.eval_shape(lambda model: full_cache(model, CONTEXT // 2, CONTEXT), model)
    operands = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), (cache, np.int32([[0] * tokens]))
    )

    def _finish(*operands):
        return run_passes(*operands)

    with ptxas.watching() as built:
        result = compile_for(mesh, _finish, model, *operands, donated=(1,))
    return Compiled(Program(result.as_text()), 0, {}, [(cache.pools[0].keys.size, 0)], built)


def mixed_step(job, budget, adapters=None):
    """An engine's pass for all its rows and for so many tokens of prompts, on one card."""
    model = model_of(job, mesh := mesh_of(1, 1))
    if adapters:
        banks = jax.eval_shape(lambda model: empty_banks(model, adapters), model)
        model = with_banks(model, jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P())), banks))
    decoder, shape = Decoder.assemble(model, job.method, None, job.batch), Shape(CONTEXT, CONTEXT)
    sizes = programs.Sizes(job.batch, shape, (job.batch * decoder.cache_layout.pages(CONTEXT),))
    state = jax.eval_shape(lambda decoder: programs.vacant(decoder, sizes, None, 1), decoder)
    rows = np.zeros((job.batch, job.method.pass_width), np.int32)
    operands = state, Batch(None, rows[:, 0]), pdecode.Tree(rows, rows), Pieces(*[rows[None, :, 0]] * 3)
    operands = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())), operands
    )

    def step(*operands):
        return programs.run_pass_beside_prefill(*operands, budget, model.device.run_size(False))

    with ptxas.watching() as built:
        result = compile_for(mesh, step, decoder, *operands, donated=(1,))
    foreseen = dataclasses.replace(Footprint.of(decoder), open_ended=True).parts(*sizes)
    pools = [(state.cache.pools[0].keys.size, CONFIG.attention.head_dim)]
    return Compiled(Program(result.as_text()), result.memory_analysis().temp_size_in_bytes, foreseen, pools, built)
