"""Finds the tokens that a chat template puts between a sampled turn and the next prompt's end.

Sampled text cannot be rendered again: the template may rewrite it, and the tokenizer may cut it otherwise. So the chat
is rendered with a marker in place of each sampled turn, and only what follows the last marker is used.
"""

import re
import secrets
from collections.abc import Sequence

from pdecode.errors import PromptError
from pdecode.loading.language_model import LanguageModel
from pdecode.options import Options
from pdecode.text.chat.controls import controls_of
from pdecode.text.chat.messages import Call, Message
from pdecode.text.chat.rendering import render
from pdecode.text.chat.template import template_of
from pdecode.text.formats import format_of
from pdecode.text.prompts import check_text
from pdecode.tokenizer import frozen

_SAMPLED, _APPENDED = (f"marker{secrets.token_hex(8)}" for _ in range(2))
_OTHER_ENDS = ("<|end|>",)  # Harmony's template closes with this an answer that the model ended with <|return|>.
_OPENS_A_RESULT = "<|tool_response>"  # Gemma 4 ends its calls with this, but no other end token can stand for it.


class Seams:
    def __init__(self, lm: LanguageModel, options: Options) -> None:
        """It keeps no weights, so a conversation outlives them at no cost."""
        self._tokenizer, self._options, self._context = lm.tokenizer, options, lm.model.config.max_model_len
        tokenizer = frozen(lm.tokenizer)
        self._controls = controls_of(tokenizer)
        of_calls = format_of(template_of(lm.tokenizer, options)).end_marks if options.tools else ()
        marks = (*of_calls, *_OTHER_ENDS, lm.tokenizer.eos_token)
        ends = {*lm.model.config.end_tokens, *(tokenizer.added_ids.get(mark) for mark in marks)}
        self._ends = {token: added.content for token, added in tokenizer.added.items() if token in ends}
        self._any_end = re.compile("|".join(map(re.escape, self._ends.values())) or "(?!)")

    def has_ended(self, tokens: Sequence[int]) -> bool:
        return tokens[-1] in self._ends

    @staticmethod
    def stand_in(sampled: Message, number: int) -> Message:
        """Returns a message of the same form, which ends with the marker. Results can still name its calls."""
        calls = tuple(Call(call.name, {"key": _SAMPLED}, call.id) for call in sampled.calls)
        return Message("assistant", "" if calls else _SAMPLED, calls=calls, number=number)

    def after(self, sampled: Sequence[int], history: Sequence[Message]) -> list[int]:
        """Returns the tokens that follow the `sampled` ones, which end with the last stand-in of the `history`."""
        if not sampled:
            return self._controls.encode(self._rendered(history))
        last = max(at for at, message in enumerate(history) if _is_a_stand_in(message))
        room = self._room_after(history[: last + 1], history[last + 1 :])
        rest = self._rendered(history).rpartition(_SAMPLED)[2]
        closing = self._any_end.search(rest, 0, room)
        if not self.has_ended(sampled):  # The model has written the rest of a call itself.
            return self._controls.encode(rest[closing.start() :] if closing and history[last].calls else rest)
        end = self._ends[sampled[-1]]
        if closing:
            rest = rest[closing.start() if end != closing[0] == _OPENS_A_RESULT else closing.end() :]
        # Some tokenizers add a space at the start of a text, so the end token is encoded along and then dropped.
        return self._controls.encode(end + rest)[1:]

    def _rendered(self, messages: Sequence[Message]) -> str:
        check_text("".join(message.text for message in messages), self._context)
        check_text(text := render(self._tokenizer, list(messages), self._options, self._controls), self._context)
        return text

    def _room_after(self, earlier: Sequence[Message], appended: Sequence[Message]) -> int:
        """Returns how many characters the template writes between the last marker and the first appended text.

        It refuses a message that would have to stand earlier, as a system message may.
        """
        before, marker, rest = self._rendered([*earlier, *(x.saying(_APPENDED) for x in appended)]).rpartition(_SAMPLED)
        if _APPENDED in before or not marker:
            raise PromptError(
                f"The chat template would put message {appended[-1].number} (role {appended[-1].role!r:.40}) before "
                "tokens that have been sampled. Give it at the start, or as the user's."
            )
        return len(rest.partition(_APPENDED)[0])


def _is_a_stand_in(message: Message) -> bool:
    return message.text == _SAMPLED or any(call.arguments == {"key": _SAMPLED} for call in message.calls)
