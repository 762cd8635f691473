"""An accelerator's wide forms of drafting and verifying against a CPU's serial ones, both run on this device."""

import argparse
import dataclasses
import functools

import jax
import report

import pdecode
from pdecode.bench.methods import Entrant, compare, read_prompts
from pdecode.bench.steps import best_seconds
from pdecode.decoding.methods import growth
from pdecode.decoding.methods.guesses import SUFFIX
from pdecode.text.prompts import encode_prompt


def growth_microseconds(lm: pdecode.LanguageModel, tokens: list[int], width: int) -> str:
    state = pdecode.init(lm.model, [tokens], [len(tokens)], method=pdecode.Recycling(width), max_new_tokens=16).state
    operands = jax.tree.map(lambda x: x[0], state.rows), state.rows.newest(SUFFIX)[0], state.memory, width
    forms = (jax.jit(form, static_argnums=3) for form in (growth.node_by_node, growth.level_by_level))
    return " / ".join(f"{1e6 * best_seconds(functools.partial(form, *operands), 200):.0f}" for form in forms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--model", default=report.SMALL)
    args = parser.parse_args()
    report.print_machine()
    lm, prompts = pdecode.load(args.model), read_prompts(args.prompts)
    forms = {
        name: lm.replace(model=lm.model.replace(target=dataclasses.replace(lm.model.device, wide=name == "wide")))
        for name in ("serial", "wide")
    }
    rows = []
    for temperature in (0.0, 1.0):
        options = {"method": pdecode.Recycling(32), "sampling": pdecode.Sampling(temperature), "max_new_tokens": 96}
        entrants = {name: Entrant(form, seed=0, **options) for name, form in forms.items()}
        for name, row in compare(entrants, prompts).items():
            figures = (row[key] for key in ("tokens_per_pass", "tokens_per_pass_before_loops", "tokens_per_second"))
            rows.append((temperature, name, *(f"{x:.3f}" for x in figures), f"{row['matched']}/{row['prompts']}"))
    report.print_table(["temperature", "form", "tokens per pass", "before loops", "tokens/s", "same tokens"], rows)

    text, widths = [t for prompt in prompts for t in encode_prompt(lm, prompt, pdecode.Options())], (4, 32, 64, 256)
    rows = [(size, *(growth_microseconds(lm, text[:size], width) for width in widths)) for size in (100, 1000)]
    report.print_table(["tokens of text", *(f"width {width}: serial / wide, microseconds" for width in widths)], rows)


if __name__ == "__main__":
    main()
