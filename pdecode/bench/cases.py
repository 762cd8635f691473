"""The cases of `pdecode bench --report`. Each times what users call, on random weights, and returns its figures.

A case takes a `Rig`. Its floor is the time in which the measured bandwidth would read the weights and the cache that a
pass needs. Random weights soon repeat themselves, so a drafted case tells the cost of a pass and not the gain.
"""

import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any, NamedTuple

import jax
import numpy as np

from pdecode.api import generate
from pdecode.bench import models
from pdecode.bench.profile import busiest_kernels
from pdecode.bench.steps import bandwidth_probe, best_seconds, bytes_per_pass
from pdecode.decoding.methods.autoregressive import Autoregressive
from pdecode.decoding.methods.recycling import Recycling
from pdecode.decoding.pure import decode
from pdecode.devices import Device
from pdecode.engine.engine import Engine
from pdecode.grammar import Regex
from pdecode.loading.families import read_config
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.placement import choose_placement, for_checkpoint
from pdecode.models import Placement, random_model
from pdecode.ops.backend import kernels

Figures = dict[str, Any]


class Size(NamedTuple):
    changes: dict[str, Any]  # to the config.json of each shape
    tokens: int  # that a case decodes
    prompt: int  # tokens of a long prompt
    context: int  # tokens of a long context


_SMALL = {"hidden_size": 512, "intermediate_size": 1536, "moe_intermediate_size": 256, "num_experts": 32}
_SMALL |= {"head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 49_152}
_TOY = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 32, "num_experts": 16}
_TOY |= {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512}
SIZES = {
    "full": Size({"num_hidden_layers": 4}, 128, 2048, 16_384),
    "small": Size({"num_hidden_layers": 4, **_SMALL, "linear_num_value_heads": 16}, 32, 512, 4096),
    "toy": Size({"num_hidden_layers": 1, **_TOY, "linear_num_key_heads": 1, "linear_num_value_heads": 1}, 8, 40, 100),
}
_DENSE, _SHORT_PROMPT = "qwen3-8b", 16
_PATTERN = r'(\{"[a-z]{3,8}":[0-9]{1,4}\},)+x{1000}'


@dataclasses.dataclass
class Rig:
    """What the cases share within one process."""

    size_name: str

    def __post_init__(self) -> None:
        self.size_name = self.size_name.replace("auto", "small" if Device.default().platform == "cpu" else "full")
        self.size, self._rng = SIZES[self.size_name], np.random.default_rng(0)

    def json(self, shape: str) -> dict[str, Any]:
        own = {**models.shape_json(shape), **self.size.changes}
        return own | {"num_hidden_layers": max(own["num_hidden_layers"], 4)} if shape == "qwen3.5-9b" else own

    def placement(self, weights: str = "auto") -> Placement:
        return for_checkpoint(choose_placement("auto", weights, "auto", None), "bfloat16")

    def language_model(self, shape: str = _DENSE, weights: str = "auto") -> LanguageModel:
        """`weights` is a value that `load` takes, or else a checkpoint's format."""
        config = read_config(self.json(shape), {"eos_token_id": 0})
        if weights in ("auto", "int8", "int4"):
            return LanguageModel(random_model(config, self.placement(weights)), self.tokenizer)
        return LanguageModel(models.in_format(config, self.placement(), weights), self.tokenizer)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return models.made_up_tokenizer(self.json(_DENSE)["vocab_size"])

    @functools.cached_property
    def dense(self) -> LanguageModel:
        return self.language_model()

    @functools.cached_property
    def bandwidth(self) -> float:
        return bandwidth_probe()()

    def prompts(self, rows: int, length: int = _SHORT_PROMPT) -> np.ndarray:
        """They are new each time, so that no prefix cache has them."""
        return self._rng.integers(1, self.json(_DENSE)["vocab_size"], (rows, length))

    def figures(self, lm: LanguageModel, seconds: float, passes: float, rows: int = 1, context: int = 0) -> Figures:
        """Returns those of so many passes, which took `seconds` in all and gave each row one token each."""
        layout = lm.model.cache_layout
        floor = (bytes_per_pass(lm.model) + rows * layout.size(layout.held(context))) / self.bandwidth
        figures = {"pass_milliseconds": 1e3 * seconds / passes, "floor_milliseconds": 1e3 * floor}
        return figures | {"share_of_bandwidth": floor * passes / seconds, "tokens_per_second": rows * passes / seconds}

    def one_row(self, lm: LanguageModel, context: int = _SHORT_PROMPT, **options: Any) -> Figures:
        """Times `generate` after its first token."""
        options = {"method": Autoregressive(), "stop_tokens": [], "max_new_tokens": self.size.tokens, **options}

        def run() -> Any:
            return generate(lm, self.prompts(1, context)[0].tolist(), **options).stats

        stats = min([run() for _ in range(3)][1:], key=lambda x: x.decode_seconds / max(x.forward_passes - 1, 1))
        figures = self.figures(lm, stats.decode_seconds, stats.forward_passes - 1, context=context)
        figures["tokens_per_second"] = (stats.new_tokens - 1) / stats.decode_seconds
        return figures | {"kernels": busiest_kernels(run)}


def _device(rig: Rig) -> Figures:
    versions = {name: metadata.version(name) for name in ("pdecode", "jax", "jaxlib")}
    device = {"device": jax.devices()[0].device_kind, "first_choices": kernels(), "dtype": rig.placement().dtype}
    return device | {"versions": versions, "size": rig.size_name, "bandwidth_gigabytes": rig.bandwidth / 1e9}


def _first_call(rig: Rig) -> Figures:
    """It includes compiling, and any tuning that is not on disk yet."""
    lm, start = jax.block_until_ready(rig.dense), time.perf_counter()
    generate(lm, rig.prompts(1)[0].tolist(), max_new_tokens=rig.size.tokens, stop_tokens=[])
    return {"seconds": time.perf_counter() - start}


def _rows(rig: Rig, rows: int) -> Figures:
    """Times pure `decode`. The time of a run that ends after its first token is taken off."""
    lm, prompts, tokens = rig.dense, rig.prompts(rows), rig.size.tokens
    options: Any = {"method": Autoregressive(), "max_new_tokens": tokens, "stop_tokens": [], "logprobs": False}

    def run(limit: int = tokens) -> Any:
        return decode(lm.model, prompts, [_SHORT_PROMPT] * rows, limits=limit, **options).tokens

    seconds = best_seconds(run, 2) - best_seconds(functools.partial(run, 1), 2)
    return rig.figures(lm, seconds, tokens - 1, rows, _SHORT_PROMPT + tokens // 2) | {"kernels": busiest_kernels(run)}


def _streams(rig: Rig, rows: int = 32) -> Figures:
    """Times an engine whose streams are each read by a thread, from the submission to the last piece."""
    tokens = rig.size.tokens
    with Engine(rig.dense, batch_size=rows, method=Autoregressive()) as engine, ThreadPoolExecutor(rows) as readers:

        def run() -> None:
            requests = [engine.submit(x, max_new_tokens=tokens, stop_tokens=[]) for x in rig.prompts(rows).tolist()]
            list(readers.map(lambda request: list(request.stream()), requests))

        return rig.figures(rig.dense, best_seconds(run, 2), tokens, rows, _SHORT_PROMPT + tokens // 2)


def _prefill(rig: Rig) -> Figures:
    def run() -> Any:
        return generate(
            rig.dense, rig.prompts(1, rig.size.prompt)[0].tolist(), method=Autoregressive(), max_new_tokens=1
        )

    seconds = best_seconds(run, 2)
    return {"seconds": seconds, "tokens_per_second": rig.size.prompt / seconds, "kernels": busiest_kernels(run)}


def _transformers(rig: Rig) -> Figures:
    """Times the same shape in transformers, with a static cache and a compiled pass. The prefill is taken off."""
    if importlib.util.find_spec("torch") is None:
        return {"skipped": "PyTorch is not installed."}
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig

    device, tokens = "cuda" if Device.default().platform == "gpu" else "cpu", rig.size.tokens
    if Device.default().platform == "tpu" or (device == "cuda" and not torch.cuda.is_available()):
        return {"skipped": "PyTorch cannot use this device."}
    with torch.device(device):
        config, prompt = AutoConfig.for_model(**rig.json(_DENSE)), torch.tensor(rig.prompts(1))
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, rig.placement().dtype)).eval()
    compiling = CompileConfig()
    compiling._compile_all_devices = True  # It would otherwise leave a CPU's pass as it is.
    options = {"do_sample": False, "cache_implementation": "static", "compile_config": compiling, "pad_token_id": 0}

    def run(count: int) -> Any:
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **options).tolist()

    seconds = best_seconds(functools.partial(run, tokens), 2) - best_seconds(functools.partial(run, 1), 2)
    return {"pass_milliseconds": 1e3 * seconds / (tokens - 1), "tokens_per_second": (tokens - 1) / seconds}


def _one_row(rig: Rig, shape: str = _DENSE, weights: str = "auto", **options: Any) -> Figures:
    return rig.one_row(
        rig.dense if (shape, weights) == (_DENSE, "auto") else rig.language_model(shape, weights), **options
    )


def _long_context(rig: Rig) -> Figures:
    return rig.one_row(rig.dense, rig.size.context)


def _grammar(rig: Rig) -> Figures:
    return rig.one_row(rig.dense, constraint=Regex(_PATTERN), stop_tokens=None)


CASES: dict[str, Callable[[Rig], Figures]] = {  # Those that tell the most come first, since time may run out.
    "device": _device,
    "first call": _first_call,
    "one row": _one_row,
    "one row, drafted": functools.partial(_one_row, method=Recycling(32)),
    "int4": functools.partial(_one_row, weights="int4"),
    "32 rows": functools.partial(_rows, rows=32),
    "prefill": _prefill,
    "long context": _long_context,
    "grammar": _grammar,
    "256 rows": functools.partial(_rows, rows=256),
    "32 streams": _streams,
    "experts": functools.partial(_one_row, shape="qwen3-30b-a3b"),
    "hybrid": functools.partial(_one_row, shape="qwen3.5-9b"),
    **{name: functools.partial(_one_row, weights=name) for name in ("int8", "fp8", "block fp8", "AWQ", "MXFP4")},
    "transformers, compiled": _transformers,
}
