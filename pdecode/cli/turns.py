"""A conversation in the terminal. It runs on an engine, whose prefix cache holds the earlier turns."""

import contextlib
from typing import Any, Self

from pdecode.cli import display
from pdecode.engine.engine import Engine
from pdecode.errors import ContextLengthError, SettingError
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options, with_trait
from pdecode.progress import working
from pdecode.text.prompts import encode_prompt
from pdecode.text.results import Result

_ROOM_FOR_AN_ANSWER = 1024  # tokens, or a quarter of a shorter context


class Turns:
    """Without a `max_new_tokens` among the `options`, an answer may fill the context."""

    def __init__(self, lm: LanguageModel, options: dict[str, Any]) -> None:
        if not getattr(lm.tokenizer, "chat_template", None):
            raise SettingError(f"{lm.name} has no chat template. For a plain completion, use `pdecode generate`.")
        self._lm, self._options = lm, options
        self._engine = Engine(lm, 1, **{name: options.get(name) for name in with_trait("shared")})
        self._turns: list[list[dict[str, Any]]] = []  # each question with its answer

    def __enter__(self) -> Self:
        with working("Warming up"):
            self._engine.submit([0], max_new_tokens=1).result()
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.close()

    def reset(self) -> None:
        self._turns = []

    def answer(self, text: str) -> None:
        """Shows the answer as it comes. After Ctrl-C, the part that was written stays in the conversation."""
        question = {"role": "user", "content": text}
        messages, room = self._fitting(question)
        usual = room if self._lm.model.config.causal else Options.max_new_tokens
        limit = min(self._options.get("max_new_tokens", usual), room)
        options: dict[str, Any] = self._options | {"max_new_tokens": limit}
        request = self._engine.submit(messages, **options)
        try:
            display.show_stream(request.stream())
        except KeyboardInterrupt:
            display.show("\n")
        finally:
            request.cancel()
        result = request.result()
        if result.text:
            self._turns.append([question, result.message])
        display.note("\n".join([*result.notes, _speed(result)]))

    def _fitting(self, question: dict[str, Any]) -> tuple[list[dict[str, Any]], int]:
        """Returns the conversation and the tokens that it leaves. The oldest turns make room for an answer."""
        options, longest = Options(**self._options), self._engine.max_model_len
        wanted = min(_ROOM_FOR_AN_ANSWER, longest // 4, self._options.get("max_new_tokens", longest))
        for dropped in range(len(self._turns) + 1):
            messages = [*(message for turn in self._turns[dropped:] for message in turn), question]
            is_alone = len(messages) == 1
            with contextlib.suppress(() if is_alone else ContextLengthError):  # type: ignore[arg-type]
                room = longest - len(encode_prompt(self._lm, messages, options))
                if room >= wanted or is_alone:
                    break
        if dropped:
            display.note(f"The context is full, so the model no longer sees the first {dropped} of the turns so far.")
            del self._turns[:dropped]
        return messages, max(room, 1)


def _speed(result: Result) -> str:
    stats = result.stats
    rate = (stats.new_tokens - 1) / stats.decode_seconds if stats.new_tokens > 1 and stats.decode_seconds else 0
    ending = {"cancelled": " | stopped", "length": " | cut at the limit"}.get(result.finish_reason, "")
    return (
        f"[{stats.new_tokens} tokens at {rate:.1f} tokens/s, {stats.tokens_per_pass:.2f} per pass | prompt "
        f"{stats.prompt_tokens} tokens, {stats.cached_tokens} cached, {stats.prefill_seconds:.2f} s{ending}]"
    )
