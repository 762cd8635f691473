"""Turns the arguments of a call for many prompts into a prompt and options for each result."""

from collections.abc import Sequence
from typing import Any

from jax.experimental import multihost_utils

from pdecode.checks import check_samples, plain
from pdecode.errors import PromptError, SettingError
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.options import Options, with_trait
from pdecode.sampling.noise import resolve_seed, row_seed, seed_of, seed_words
from pdecode.text.chat.messages import is_messages
from pdecode.text.prompts import Prompt


def listed_prompts(prompts: Any, complaint: str) -> list[Prompt]:
    if isinstance(prompts, str | bytes | dict) or is_messages(prompts) or not hasattr(prompts, "__iter__"):
        raise PromptError(complaint)
    return list(prompts)


def shared_options(lm: LanguageModel, given: dict[str, Any]) -> Options:
    check_loaded(lm)
    options = Options.of(**given)
    seed = resolve_seed(options.seed)
    if options.seed is None and not lm.model.anchor.is_fully_addressable:
        seed = seed_of(multihost_utils.broadcast_one_to_all(seed_words(seed)))  # hosts must draw alike
    return options.with_seed(seed)


def samples_of(
    lm: LanguageModel, prompts: list[Prompt], seeds: Any, n: int, options: dict[str, Any]
) -> tuple[Options, list[tuple[Prompt, Options]]]:
    """Returns the options that all share, and each result's prompt and options. See `generate_batch`."""
    n = check_samples(n, len(prompts))
    options |= {name: plain(options[name]) for name in with_trait("per_prompt").keys() & options.keys()}
    lists = {x: options.pop(x) for x in with_trait("per_prompt") if isinstance(options.get(x), list | tuple)}
    for name, values in lists.items():
        if len(values) != len(prompts):
            raise SettingError(f"{name} has {len(values)} entries for {len(prompts)} prompts.")
    if "infill" in lists and None in lists["infill"]:
        raise SettingError("infill needs a template for every prompt.")
    if seeds is not None and options.get("seed") is not None:
        raise SettingError("Give seed or seeds, not both.")
    if "max_new_tokens" in lists and "min_new_tokens" in options:  # it is checked against each prompt's own
        lists["min_new_tokens"] = [options.pop("min_new_tokens")] * len(prompts)
    shared, total = shared_options(lm, options), len(prompts) * n
    seeds = plain(seeds)  # a data frame's column is taken by position, whatever its index
    if seeds is not None and (not isinstance(seeds, Sequence) or len(seeds) not in (len(prompts), total)):
        raise SettingError(f"seeds must be a list with one seed for each of the {len(prompts)} prompts, or per result.")

    own = [shared.replace(**dict(zip(lists, values))) for values in zip(*lists.values())] or [shared] * len(prompts)

    def sample(row: int) -> tuple[Prompt, Options]:
        if seeds is None:
            seed = row_seed(resolve_seed(shared.seed), row)
        else:
            seed = seeds[row] if len(seeds) == total else row_seed(resolve_seed(seeds[row // n]), row % n)
        return prompts[row // n], own[row // n].with_seed(resolve_seed(seed))

    return shared, list(map(sample, range(total)))
