"""`pdecode bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import pdecode
from pdecode.cli import flags
from pdecode.cli.shared import model_options, takes

_COLUMNS = {
    "tokens/pass": "{tokens_per_pass:.2f}",
    "before loops": "{tokens_per_pass_before_loops:.2f}",
    "tokens/s": "{tokens_per_second:.1f}",
    "first token": "{first_token_seconds:.3f} s",
    "compile": "{compile_seconds:.1f} s",
    "peak memory": "{peak_gigabytes:.2f} GB",
    "tokens matched": "{matched}/{prompts}",
}
_FIGURES = {
    "error": "failed. {}",
    "skipped": "skipped. {}",
    "device": "{}",
    "bandwidth_gigabytes": "{:.0f} GB/s",
    "seconds": "{:.2f} s",
    "pass_milliseconds": "{:.2f} ms a pass",
    "floor_milliseconds": "floor {:.2f} ms",
    "tokens_per_second": "{:,.0f} tokens/s",
}


@takes(model_options)
def bench(
    prompts: Annotated[str | None, Option(help="A file of prompts. By default, six built-in ones.")] = None,
    method: Annotated[list[str] | None, Option(help=f"{flags.METHOD_HELP} May be repeated.")] = None,
    head: Annotated[str, Option(help="With certified, each method is timed with both heads.")] = "auto",
    max_new_tokens: flags.MaxNewTokens = 96,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    raw: flags.Raw = False,
    shape: Annotated[
        str | None,
        Option(help="Time passes and kernels on random weights: qwen3-8b, qwen3-30b-a3b, llama-3.1-8b, ..."),
    ] = None,
    width: Annotated[list[int] | None, Option(min=1, help="With --shape.  [default: 1, 4, 16, 64]")] = None,
    context: Annotated[list[int] | None, Option(min=1, help="With --shape.  [default: 512, 4096]")] = None,
    report: Annotated[
        Path | None, Option(help="Time what users call on random weights, in under eight minutes, and write it here.")
    ] = None,
    size: Annotated[str, Option(help="With --report: full, small or toy. auto is small on a CPU.")] = "auto",
    papers: Annotated[
        bool, Option("--papers", help="Give each paper's headline figure beside ours, in passes and in time.")
    ] = False,
    as_json: flags.Json = False,
    encoding: flags.Encoding = None,
    **given: Any,
) -> None:
    """Time the methods side by side on this model and device."""
    if report is not None:
        others = (
            prompts,
            method,
            papers,
            shape,
            width,
            context,
            given["adapter"],
            given["draft"],
            given["mesh"],
            given["invariant"] is not None,
        )
        usual = all(given[name] == "auto" for name in ("dtype", "weights", "activations", "cache_dtype", "kernels"))
        if any(others) or not usual or given["model"] != flags.DEFAULT_MODEL or as_json:
            raise pdecode.SettingError("--report makes its own models and prompts, and takes only --size.")
        return _report(report, size)
    import jax

    from pdecode.bench.methods import PROMPTS, read_prompts
    from pdecode.cli.display import note, show_table

    kernels = pdecode.kernels(given["kernels"])
    note(f"{jax.devices()[0].device_kind}; kernels: " + ", ".join(f"{name} {kind}" for name, kind in kernels.items()))
    if papers:
        if any((method, head != "auto", temperature, top_k, top_p, raw, shape, width, context)):
            raise pdecode.SettingError("--papers chooses its own methods and settings. It takes a model and --prompts.")
        results, tables = _papers(
            PROMPTS if prompts is None else read_prompts(prompts, encoding), max_new_tokens, given
        )
    elif shape is not None:
        results = _steps(shape, width or [1, 4, 16, 64], context or [512, 4096], given)
        tables = [_table(rows) for rows in results.values()]
    else:
        sampling = flags.sampling_of({"temperature": temperature, "top_k": top_k, "top_p": top_p})
        texts = PROMPTS if prompts is None else read_prompts(prompts, encoding)
        rows = _methods(texts, method, head, given, max_new_tokens=max_new_tokens, sampling=sampling, raw=raw, seed=0)
        cells = [{**row, "peak_gigabytes": row["peak_bytes"] / 1e9} for row in rows]
        table = [[row["name"], *(form.format(**row) for form in _COLUMNS.values())] for row in cells]
        results, tables = {"rows": rows}, [(["method", *_COLUMNS], table)]
    if as_json:
        print(json.dumps({"kernels": kernels, **results}, indent=2))
    else:
        for headings, table in tables:
            show_table(headings, table)


def _report(path: Path, size: str) -> None:
    from pdecode.bench.cases import CASES, SIZES
    from pdecode.bench.report import write_report
    from pdecode.checks import check_choice
    from pdecode.cli.display import note, show

    check_choice("--size", size, ("auto", *SIZES))
    for figures in write_report(path, CASES, size):
        parts = [form.format(figures[name]) for name, form in _FIGURES.items() if name in figures]
        parts += [f"{kernel['share']:.0%} in {kernel['name']}" for kernel in figures.get("kernels", [])[:2]]
        show(f"{figures['case']}: {', '.join(parts)}", end="\n")
        for warning in figures.get("warnings", []):
            note(warning)


def _table(rows: list[dict]) -> tuple[list[str], list[list[str]]]:
    cells = [[f"{x:.2f}" if isinstance(x, float) else str(x or "") for x in row.values()] for row in rows]
    return [name.replace("_", " ") for name in rows[0]], cells


def _methods(prompts: Any, names: list[str] | None, head: str, given: dict[str, Any], **options: Any) -> list[dict]:
    from pdecode.bench.methods import Entrant, compare
    from pdecode.decoding.method import runnable_methods

    methods, head_arguments = {name: flags.parse_method(name) for name in names or []}, flags.parse_head(head)
    lm = flags.load_model(given)
    runnable = [name for name, kind in flags.METHODS.items() if kind in runnable_methods(lm.model)]
    # The first runnable method is the reference that tokens are matched against.
    methods = {name: flags.parse_method(name) for name in (runnable[:1] if names else [*runnable, "auto"])} | methods
    heads = {"": flags.plain_head(head if head_arguments is None else "dense")}
    heads |= {} if head_arguments is None else {", certified": flags.certified(lm, head_arguments)}
    entrants = {a + b: Entrant(lm, method=m, head=h, **options) for a, m in methods.items() for b, h in heads.items()}
    rows = compare(entrants, prompts)
    labels = (x.replace("auto", f"auto: {rows[x]['method']}") if x.split(",")[0] == "auto" else x for x in rows)
    return [{"name": name, **row} for name, row in zip(labels, rows.values())]


def _papers(prompts: Any, limit: int, given: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Set blocks run on the demo adapter, unless the model has masks of its own."""
    from pdecode.bench.papers import findings

    lm = flags.load_model(given)
    blocks = lm if lm.model.config.block_size else pdecode.load(pdecode.shipped("demo-adapter"))
    found = list(findings(lm, blocks, prompts, limit))
    headings = ["method", "the paper's figure", "fewer passes", "speed", "same outputs", "where the settings differ"]
    table = [[f"{x:.2f}x" if isinstance(x, float) else x for x in finding] for finding in found]
    return {"rows": [finding._asdict() for finding in found]}, [(headings, table)]


def _steps(shape: str, widths: list[int], contexts: list[int], given: dict[str, Any]) -> dict[str, list[dict]]:
    from pdecode.bench.kernels import time_kernels
    from pdecode.bench.models import SHAPES, shape_config
    from pdecode.bench.steps import bandwidth_probe, time_steps
    from pdecode.checks import check_choice
    from pdecode.decoding.invariance import with_invariance
    from pdecode.loading.placement import check_room, choose_placement, for_checkpoint
    from pdecode.models import abstract_model, random_model
    from pdecode.sharding import make_mesh

    check_choice("--shape", shape, SHAPES)
    if given["draft"] is not None or given["activations"] != "auto":
        raise pdecode.SettingError("--shape times passes on random weights, and so takes no --draft or --activations.")
    placement = choose_placement(
        given["dtype"], given["weights"], given["kernels"], make_mesh(given["mesh"]), None, given["cache_dtype"]
    )
    placement = for_checkpoint(placement, "bfloat16")
    check_room(abstract_model(shape_config(shape), placement))
    config, sizes = shape_config(shape), (widths, contexts, bandwidth_probe()())
    rows = list(time_steps(with_invariance(random_model(config, placement), given["invariant"]), *sizes))
    return {"rows": rows, "kernel_rows": list(time_kernels(config, placement.dtype, *sizes))}
