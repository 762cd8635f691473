"""A model for EleutherAI's lm-evaluation-harness, which knows it as "pdecode" once this module is imported."""

import inspect
import json
import logging
from collections import defaultdict
from typing import Any

import lm_eval.models  # noqa: F401 (its own models register only while the registry is empty)
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import maybe_truncate, normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pdecode.api import generate_batch
from pdecode.checks import check_choice, check_integer
from pdecode.decoding.method import Method
from pdecode.errors import PromptError, SettingError
from pdecode.likelihood import loglikelihood, opening_token
from pdecode.loading.language_model import LanguageModel
from pdecode.loading.load import load
from pdecode.options import Options
from pdecode.reuse import DraftMemory
from pdecode.sampling import Sampling
from pdecode.sampling.noise import row_seed
from pdecode.text.chat.controls import controls_of
from pdecode.text.chat.messages import read_messages
from pdecode.text.chat.rendering import render
from pdecode.tokenizer import frozen

_LOG = logging.getLogger("lm_eval.models.pdecode")  # among the harness's own, whose settings it follows
_BATCH_SIZE = 32
_NEUTRAL = {"num_beams": 1, "n": 1, "use_cache": True, "skip_special_tokens": True}  # of other engines' settings
_OPTIONS = {"min_new_tokens": "min_new_tokens", "min_tokens": "min_new_tokens", "bad_words": "banned"}

Pair = tuple[list[int], list[int]]


@register_model("pdecode")
class PdecodeLM(TemplateLM):
    """`pretrained` is what `pdecode.load` returns, or what it takes, followed by its other arguments.

    Texts longer than `max_length`, by default the model's context, lose their beginning, with a warning in the
    harness's log. `thinking` is as in `generate`. `seed` serves tasks that sample. `add_bos_token` says whether every
    text begins with the start token; by default the tokenizer decides.
    """

    def __init__(
        self,
        pretrained: Any,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,  # the harness always names one; JAX has its own
        max_length: int | None = None,
        method: Method | None = None,
        thinking: bool | None = None,
        seed: int = 0,
        add_bos_token: bool | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        if unknown := loading.keys() - inspect.signature(load).parameters.keys():
            raise SettingError(f"{min(unknown)} is an argument of neither PdecodeLM nor pdecode.load.")
        check_choice("add_bos_token", add_bos_token, (None, True, False))
        if isinstance(pretrained, LanguageModel) and loading:
            raise SettingError(f"{min(loading)} is an argument of pdecode.load, and this model is loaded already.")
        self.lm = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **loading)
        if self.lm.tokenizer is None:
            raise SettingError("An evaluation needs a tokenizer, and this checkpoint has none.")
        automatic, context = str(batch_size).startswith("auto"), self.lm.model.config.max_model_len
        self.batch_size = min(_BATCH_SIZE, max_batch_size or _BATCH_SIZE) if automatic else int(batch_size)
        self.tokenizer, self.max_length = self.lm.tokenizer, context if max_length is None else max_length
        check_integer("max_length", self.max_length, 2, context)
        if add_bos_token and self.tokenizer.bos_token_id is None:
            raise SettingError("add_bos_token=True cannot be honoured: this tokenizer has no start token.")
        self._method, self._chat_options, self._memory = method, Options(thinking=thinking), DraftMemory()
        self._add_bos_token = add_bos_token
        self._seed, self._drawn = seed, 0

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return opening_token(self.lm)

    @property
    def tokenizer_name(self) -> str:
        return self.lm.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = frozen(self.tokenizer)
        if add_special_tokens is not None:
            return tokenizer.encode(string, add_special_tokens)
        if self._add_bos_token is None:
            return tokenizer.encode(string, not string.startswith(tokenizer.decode([self.prefix_token_id])))
        tokens, start = tokenizer.encode(string), [self.tokenizer.bos_token_id]
        return start + tokens if self._add_bos_token and tokens[:1] != start else tokens

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The harness asks for no generation prompt just where the assistant's last message is to be continued."""
        controls = controls_of(frozen(self.tokenizer))
        return controls.revealed(render(self.tokenizer, read_messages(chat_history), self._chat_options, controls))

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        answers = self._likelihoods([(context, continuation) for _, context, continuation in requests])
        for request, answer in zip(requests, answers):
            self.cache_hook.add_partial("loglikelihood", request[0], answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Pair]:
            rolling = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return list(map(make_disjoint_window, rolling))

        texts = [windows(*request.args) for request in requests]
        answers = iter(self._likelihoods([pair for text in texts for pair in text]))
        totals = [sum(next(answers)[0] for _ in text) for text in texts]
        for request, total in zip(requests, totals):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        groups, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True, default=str)].append(index)
        for group in groups.values():
            options = _options(requests[group[0]].args[1])
            if (limit := options["max_new_tokens"]) >= self.max_length:
                raise SettingError(f"The task's max_gen_toks leaves no room for a prompt in {self.max_length} tokens.")
            prompts = [self.tok_encode(requests[index].args[0]) or [self.prefix_token_id] for index in group]
            prompts = [maybe_truncate(prompt, limit, self.max_length)[0] for prompt in prompts]  # which warns
            seeds = [row_seed(self._seed, self._drawn + index) for index in group]
            options |= {"method": self._method, "memory": self._memory, "batch_size": self.batch_size}
            for index, result in zip(group, generate_batch(self.lm, prompts, seeds=seeds, **options)):
                texts[index] = result.text
                self.cache_hook.add_partial("generate_until", requests[index].args, result.text)
        self._drawn += len(requests)
        return texts

    def _likelihoods(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        if (longest := max((len(continuation) for _, continuation in pairs), default=0)) > self.max_length:
            raise PromptError(f"A continuation has {longest} tokens, past the max_length of {self.max_length}.")
        if cut := sum(len(context) + len(continuation) > self.max_length + 1 for context, continuation in pairs):
            _LOG.warning(
                f"In {cut} of {len(pairs)} requests, the combined length of context and continuation exceeds the "
                f"model's maximum length ({self.max_length}). Truncating them from the left."
            )
        contexts = [context[len(continuation) - self.max_length - 1 :] for context, continuation in pairs]
        found = loglikelihood(self.lm, contexts, [pair[1] for pair in pairs], batch_size=self.batch_size)
        return [(logprob, is_greedy) for logprob, is_greedy in found]


def _options(asked: dict[str, Any]) -> dict[str, Any]:
    """Returns the options of `generate` for a task's `generation_kwargs`."""
    given = dict(normalize_gen_kwargs(asked))
    samples = given.pop("do_sample")
    options = {"stop": [text for text in given.pop("until") if text], "max_new_tokens": given.pop("max_gen_toks")}
    options |= {ours: given.pop(theirs) for theirs, ours in _OPTIONS.items() if theirs in given}
    numbers = {name: given.pop(name) for name in Sampling.traced if name in given}
    if unknown := sorted(name for name, value in given.items() if value not in (None, _NEUTRAL.get(name))):
        raise SettingError(f"The task's generation_kwargs set {unknown[0]}, which pdecode cannot honour.")
    return options | {"sampling": Sampling(**{**numbers, "temperature": numbers.get("temperature", 1.0) * samples})}
