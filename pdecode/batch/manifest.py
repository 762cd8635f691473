"""What makes two runs the same job: everything that decides the tokens, and nothing that decides only the speed."""

import base64
import copy
import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Container
from datetime import datetime
from typing import Any

import jax
import numpy as np

from pdecode.batch.inputs import ROW_DIGEST_BYTES, JobInputs, Survey
from pdecode.batch.openai_files import OpenAIInputs
from pdecode.batch.sink import Sink
from pdecode.batch.terms import VERSION, Terms
from pdecode.decoding.method import Drafter, Method
from pdecode.decoding.methods.set_block import SetBlock
from pdecode.decoding.methods.unverified_blocks import SlidingBlocks
from pdecode.errors import DataError
from pdecode.head import CertifiedHead
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.stored.description import has_groups, is_quantised_by_us, matrix_type
from pdecode.models import Rope
from pdecode.models.placement import has_fp8_inputs
from pdecode.options import Options, with_trait
from pdecode.sampling import Sampling
from pdecode.skeleton import Skeleton
from pdecode.tokenizer import FrozenTokenizer, frozen

FORMAT = "batch output"
_APART = {"method", "sampling", "head", "constraint", "skeleton", "seed", "date"}  # the others are stored as they are
_APART |= {"tools", "tool_choice", "parallel_tool_calls"}
_PLAIN = [field.name for field in dataclasses.fields(Options) if field.name not in {*_APART, *with_trait("speed")}]
# These settings are named only where they are set, so a manifest that lacks one had it unset.
_LATER = {"frequency_penalty", "logit_bias", "top_logprobs", "prompt_logprobs", "min_new_tokens", "banned"}
_LATER |= {"n", "column of samples", "order", "file format", "tools", "column of tool calls", "reasoning_effort"}
_LATER |= {"fp8 cache", "fp8 activations", "blocks that slide", "adapter", "set of adapters"}
_FIRST_ROPE = "theta scaling factor trained_context slow_turns fast_turns magnitude query_growth".split()
# The digests of a skeleton's default prompts in format versions 1 and 2. A job that had those goes on with today's.
_FIRST_PROMPTS = {"d9c531ead01a05ce3d0d90fcb42f2a7c", "f94e2cfd9a76e7c4ed10bbdfa17afe99"}
_FIRST_PROMPTS |= {"3440139fb724df53ab6134b8fce3894a", "a31a37ff67efe2e694bdb83bd3b9e3fb"}
_PROBE = " Tides,\n\n  écumes 1234567 潮汐's\t"  # shows how a tokenizer cuts and normalises

Manifest = dict[str, Any]


def describe(
    lm: LanguageModel, options: Options, method: Method, inputs: JobInputs, survey: Survey, ordered: bool
) -> dict[str, Any]:
    """A manifest is compared on the settings that both runs name, so that settings can be added."""
    sampling, config = options.sampling or Sampling(), lm.model.config.stored()
    skeleton = options.skeleton and {name: getattr(x, "__qualname__", x) for name, x in vars(options.skeleton).items()}
    lossy = options.head if isinstance(options.head, CertifiedHead) and options.head.epsilon else None
    ends = config.pop("end_tokens")
    del config["block_size"]  # which a lossy method names itself
    config["ropes"] = [rope and _where_set(rope) for rope in config["ropes"]]
    tokenizer, templated = lm.tokenizer, not options.raw or "raw" in survey.settings
    quantised = is_quantised_by_us(lm.model)
    cut = not {"top_k", "top_p", "min_p"}.isdisjoint(survey.settings)
    settings = {
        "template": inputs.template and inputs.template.text,
        "keep": list(inputs.keep),
        "model": [lm.identity, lm.adapter_identity],
        "dtype": lm.model.dtype,
        "fp8 cache": lm.model.fp8_cache,
        "fp8 activations": has_fp8_inputs(lm.model),
        "weights": matrix_type(lm.model) if quantised else "auto",
        **({"grouping of scales": has_groups(lm.model)} if quantised else {}),
        "method": "lossless" if isinstance(method, Drafter) else dataclasses.asdict(method),  # type: ignore[call-overload]
        "blocks that slide": isinstance(method, SlidingBlocks),
        "epsilon": float(lossy.epsilon) if lossy else 0.0,
        **{name: float(getattr(sampling, name)) for name in Sampling.numbers},
        **{name: getattr(options, name) for name in _PLAIN},
        "logit_bias": sorted((sampling.logit_bias or {}).items()),
        "n": inputs.n > 1 and inputs.n,
        "column of samples": "samples" in inputs.extra_fields,
        "order": ordered,
        "tools": options.tools and [_digest(options.tools), options.tool_choice, options.parallel_tool_calls],
        "column of tool calls": "tool_calls" in inputs.extra_fields and not isinstance(inputs, OpenAIInputs),
        "file format": isinstance(inputs, OpenAIInputs) and ["openai", options.sampling is None],
        "constraint": options.constraint and repr(options.constraint),
        "skeleton": skeleton,
        **{f"model's {name}": value for name, value in (config | {"gated": lm.model.gated}).items()},
        "set of end tokens": sorted(set(ends)) if options.stop_tokens is None else None,
        "tokenizer": None if tokenizer is None else _tokenizer_digest(frozen(tokenizer)),
        "chat template": _template_digest(tokenizer) if templated and tokenizer is not None else None,
        "start rule": getattr(options.constraint, "start", None),
        "head": lossy and [lossy.budget, [x.shape for x in jax.tree.leaves(lossy.bound)]],
        **({"temperature under a row's cut-off": float(sampling.updated(top_k=1).temperature)} if cut else {}),
    }
    settings = {name: value for name, value in settings.items() if value or name not in _LATER}
    return json.loads(json.dumps(settings, default=lambda value: getattr(value, "__qualname__", str(value))))


def _where_set(rope: dict[str, Any]) -> dict[str, Any]:
    """Stored jobs lack its later fields, so those count only where they are set."""
    return {name: x for name, x in rope.items() if name in _FIRST_ROPE or x != getattr(Rope, name)}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


@functools.lru_cache(1)
def _tokenizer_digest(tokenizer: FrozenTokenizer) -> str:
    return _digest([tokenizer.backend.get_vocab(), tokenizer.encode(_PROBE, True)])


def _template_digest(tokenizer: Any) -> str:
    return _digest([tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token])


def as_it_began(lm: LanguageModel, terms: Terms) -> LanguageModel:
    """Versions 1 and 2 missed a template that stood only in chat_template.json. A job that began so goes on so."""
    if terms.version > 2 or not getattr(lm.tokenizer, "chat_template", None):
        return lm
    tokenizer = copy.copy(lm.tokenizer)
    tokenizer.chat_template = None
    if terms.template_digest != _template_digest(tokenizer):
        return lm
    warnings.warn("This job began without the model's chat template, and goes on without it.", stacklevel=3)
    return lm.replace(tokenizer=tokenizer)


def with_first_methods(lm: LanguageModel, options: Options, terms: Terms) -> Options:
    """In versions 1 and 2, unverified blocks had one size, and every question got a skeleton by default."""
    method, skeleton = options.method, options.skeleton
    if terms.version > 2:
        return options
    if isinstance(method, SetBlock) and not method.verify:
        method = dataclasses.replace(method, block_size=method.block_size or lm.model.config.block_size)
    if skeleton is not None and (terms.router, skeleton.router) == ("always", Skeleton.router):
        skeleton = dataclasses.replace(skeleton, router="always")
    return options.replace(method=method, skeleton=skeleton)


def shared_seed(settings: dict[str, Any], survey: Survey) -> int:
    """Hosts that start together cannot agree on a drawn seed, so they derive one from the job."""
    return int(_digest([settings, survey.digest])[:13], 16)


def read(sink: Sink, output: str) -> Manifest | None:
    if (stored := sink.read_note("manifest")) is None:
        return None
    whole = isinstance(stored, dict) and isinstance(stored.get("settings"), dict) and type(stored.get("seed")) is int
    if not whole or stored.get("format") != FORMAT:
        raise DataError(f"The manifest of {output} is damaged, or is not pdecode's.")
    if stored.get("version") not in range(1, VERSION + 1):
        raise DataError(f"{output} has format version {stored.get('version')!r}. Upgrade pdecode to read it.")
    if stored["version"] > 2 and not (isinstance(stored.get("defaults"), dict) and "setting columns" in stored):
        raise DataError(f"The manifest of {output} is damaged: it lacks the terms on which the job began.")
    return stored


def write(
    sink: Sink, stored: Manifest | None, terms: Terms, settings: dict[str, Any], survey: Survey, options: Options
) -> Manifest:
    """Brings the notes up to date, after `check_same_job`. The terms, the seed and the date of a job never change."""
    current = {
        "format": FORMAT,
        "version": VERSION,
        **json.loads(json.dumps(terms.for_manifest())),
        "seed": options.seed if stored is None else stored["seed"],
        "date": (stored or {}).get("date") or (options.date or datetime.now()).isoformat(),
        "settings": {"input": survey.digest, **settings},
    }
    if current != stored:
        sink.write_note("rows", base64.b64encode(survey.rows).decode())
        sink.write_note("manifest", current)
    return current


def with_identity(stored: Manifest, sample_hash: str | None, identity: str) -> Manifest:
    """Returns the manifest with a model's identity in place of its sample hash, by which versions 1 and 2 knew it."""
    model = [identity if part == sample_hash else part for part in stored["settings"].get("model", ())]
    return stored | {"settings": stored["settings"] | {"model": model}} if stored["version"] <= 2 else stored


def check_same_job(
    stored: Manifest, settings: dict[str, Any], given: dict[str, Any], output: str, retries: bool = False
) -> None:
    """Compares all but the input. `given` holds the caller's own options. A run that `retries` may raise the limit."""
    before, now = (_comparable(each) for each in (stored["settings"], settings))
    # Versions 1 and 2 stored NumPy's integers as text.
    before |= {name: int(x) for name, x in before.items() if type(now.get(name)) is int and str(x).isdecimal()}
    changed = [name for name, value in before.items() if now.get(name, value) != value]
    changed += ["seed"] if given.get("seed") not in (None, stored["seed"]) else []
    changed += ["date"] if given.get("date") and stored.get("date") not in (None, given["date"].isoformat()) else []
    if changed == ["max_new_tokens"] and now["max_new_tokens"] > before["max_new_tokens"]:
        if not retries:
            raise _another(output, "max_new_tokens, which only --retry-failed (retry_failed=True) may raise")
    elif changed:
        raise _another(output, ", ".join(changed))


def check_same_input(sink: Sink, stored: Manifest, survey: Survey, mendable: Container[int], output: str) -> None:
    """Only the `mendable` rows may have changed, and cells that the job does not use."""
    if stored["settings"].get("input") == survey.digest:
        return
    if not isinstance(note := sink.read_note("rows"), str):
        raise _another(output, "input")
    before, now = (np.frombuffer(x, f"u{ROW_DIGEST_BYTES}") for x in (base64.b64decode(note), survey.rows))
    if len(before) != len(now):
        raise _another(output, f"input, of {len(before)} rows and not {len(now)}")
    if changed := [row for row in np.flatnonzero(before != now).tolist() if row not in mendable]:
        raise _another(output, f"input: row {changed[0]} has changed, and only rows that failed or are retried may")


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """A method's setting that is off equals one that is absent, so that a method can gain settings."""
    if isinstance(method := settings.get("method"), dict):
        method = {name: x for name, x in method.items() if x is not None and x is not False}
    if isinstance(skeleton := settings.get("skeleton"), dict):
        today = json.loads(json.dumps(vars(Skeleton())))
        skeleton = {name: today[name] if _digest(x) in _FIRST_PROMPTS else x for name, x in skeleton.items()}
    keep = settings.get("keep") or []  # format version 1 stored it as it was given
    keep = sorted({keep} if isinstance(keep, str) else {*keep})
    return dict.fromkeys(sorted(_LATER)) | settings | {"method": method, "skeleton": skeleton, "keep": keep}


def _another(output: str, what: str) -> DataError:
    advice = "Repeat that job's command to resume it, or choose another output."
    return DataError(f"{output} belongs to a job with another {what}. {advice}")
