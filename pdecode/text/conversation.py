"""`pdecode.Conversation`: a chat that is kept as tokens, so that what was sampled is what is trained on."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from pdecode.checks import check_choice
from pdecode.errors import PromptError, SettingError
from pdecode.loading.language_model import LanguageModel, check_loaded
from pdecode.options import Options, with_trait
from pdecode.reuse import PromptCache
from pdecode.text.chat.messages import Message, as_data, is_message, read_messages
from pdecode.text.prompts import read_prompt
from pdecode.text.results import Result
from pdecode.text.seams import Seams

NOT_SAMPLED = -1  # It stands for the weights' version of a token that the model did not choose.


class Conversation:
    """A chat whose sampled ids stay as they are from turn to turn. It is a prompt for `generate` and for an `Engine`.

    Only the messages that you append go through the chat template and the tokenizer. So each turn's prompt begins with
    the last one's tokens, and only the rest is computed. Earlier thoughts stay, even if the template drops them.
    Its results have log-probabilities without your asking.

    Args:
        lm: What `load` returns. It must have a chat template.
        messages: A string, or the messages that it begins with.
        **options: `tools`, `system`, `thinking`, `reasoning_effort`, `template_args` and `date`, for all its turns.

    Raises:
        PromptError: The messages cannot be read.
        SettingError: An option is not one of those.
    """

    def __init__(self, lm: LanguageModel, messages: str | Sequence[Any], **options: Any) -> None:
        check_loaded(lm)
        for name in options:
            check_choice("An option of a conversation", name, list(with_trait("chat")))
        self.options = Options(**options)
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        tokens, checked, _ = read_prompt(lm, messages, self.options)
        if checked is None:
            raise PromptError("A conversation begins with a string or a list of chat messages.")
        self._seams, self._messages = Seams(lm, self.options), tuple(map(as_data, messages))
        self._history: tuple[Message, ...] = tuple(checked)  # The seams' stand-ins take the place of sampled turns.
        self._turns: tuple[Result, ...] = ()
        self._tokens = tuple(tokens)
        self.cache: PromptCache | None = None  # Calls outside an engine keep its KV cache here.

    @property
    def tokens(self) -> list[int]:
        """All its ids. After a message, they end with the template's opening of the assistant's turn."""
        return list(self._tokens)

    @property
    def mask(self) -> list[int]:
        """For each token, 1 if the model chose it and otherwise 0."""
        return self._where_sampled([[1] * len(turn.tokens) for turn in self._turns], 0)

    @property
    def logprobs(self) -> list[float]:
        """For each token, its log-probability when it was sampled, or 0. They line up with those of `score`."""
        if any(turn.logprobs is None for turn in self._turns):
            raise SettingError("A result in this conversation has no logprobs. Give the conversation as the prompt.")
        return self._where_sampled([turn.logprobs for turn in self._turns], 0.0)

    @property
    def weight_versions(self) -> list[int]:
        """For each token, the version of the engine's weights that made it, or -1."""
        return self._where_sampled([turn.weight_versions for turn in self._turns], NOT_SAMPLED)

    @property
    def routing(self) -> np.ndarray | None:
        """As for a `Result`, up to the end of the last one. Each token has the experts that it got first."""
        known: Any = None
        for turn in self._turns:
            if turn.routing is None:
                return None
            known = turn.routing if known is None else np.concatenate([known, turn.routing[len(known) :]])
        return known

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The chat as text, for a judge or a log."""
        return copy.deepcopy(list(self._messages))

    def append(self, *items: Any) -> None:
        """Adds results of its own and chat messages, in order. If one is refused, none is added.

        A turn that was cut is closed when a message follows it. If a result follows instead, the turn goes on.

        Args:
            *items: Each is a `Result` whose prompt was the conversation as it stands, or a message, such as a tool's.

        Raises:
            PromptError: A result answers another prompt, or the chat template cannot show a message in this place.
        """
        longer = self.copy()
        for item in items:
            if isinstance(item, Result):
                longer._add_result(item)
            elif is_message(item):
                longer._add_message(item)
            else:
                raise PromptError(f"A conversation takes a Result or a chat message, not {item!r:.60}.")
        vars(self).update(vars(longer))

    def copy(self) -> Self:
        """Returns a conversation that can go another way from here, as each sample of a group does."""
        return copy.copy(self)

    def __deepcopy__(self, _: object) -> Self:
        return self.copy()

    def __repr__(self) -> str:
        return f"Conversation({len(self._messages)} messages, {len(self._tokens)} tokens, {sum(self.mask)} sampled)"

    def as_prompt(self, given: Options) -> tuple[list[int], bool, Options]:
        """Returns its tokens, whether they end inside the assistant's text, and a call's options with its own."""
        if given.skeleton is not None or given.raw:
            raise SettingError("A conversation cannot be combined with a skeleton, or with raw=True.")
        is_continued = self._history[-1].role == "assistant"
        if is_continued and (self._history[-1].calls or self._seams.has_ended(self._tokens)):
            raise PromptError("The conversation ends with a whole answer. Append a message before you ask for more.")
        own = {name: getattr(self.options, name) for name in with_trait("chat")}
        if other := [name for name, value in own.items() if getattr(given, name) not in (None, value)]:
            raise SettingError(f"A conversation has its own {other[0]}. Give it as Conversation(..., {other[0]}=...).")
        options = given.replace(**own, logprobs=given.logprobs or True)
        return self.tokens, is_continued, options

    def _where_sampled(self, by_turn: Sequence[Any], otherwise: Any) -> list[Any]:
        """The tokens that a grammar wrote to close a text in time were settled by no pass."""
        values = [otherwise] * len(self._tokens)
        for turn, own in zip(self._turns, by_turn):
            for at, (value, commit) in enumerate(zip(own, turn.commits), len(turn.prompt_ids)):
                values[at] = value if commit else otherwise
        return values

    def _add_result(self, result: Result) -> None:
        if tuple(result.prompt_ids) != self._tokens or result.points:
            raise PromptError("That result does not answer this conversation as it stands. Append its `message`.")
        message = result.message
        if self._history[-1].role == "assistant":
            *earlier, begun = self._messages
            [said] = read_messages([begun])
            thought = said.thought + (result.reasoning or "")
            message |= {"content": said.text + result.text} | ({"reasoning_content": thought} if thought else {})
            self._messages, self._history = tuple(earlier), self._history[:-1]
        self._messages += (message,)
        self._history += (self._seams.stand_in(read_messages([message])[0], len(self._messages)),)
        self._turns, self._tokens = (*self._turns, result), (*self._tokens, *result.tokens)

    def _add_message(self, message: Any) -> None:
        self._history += (read_messages([message], first=len(self._messages) + 1)[0],)
        self._messages += (as_data(message),)
        sampled = [*self._turns[-1].prompt_ids, *self._turns[-1].tokens] if self._turns else []
        self._tokens = (*sampled, *self._seams.after(sampled, self._history))


def with_its_tools(prompts: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    """Returns a call's options with its conversations' tools, against which its `tool_choice` is checked."""
    talk = next((prompt for prompt in prompts if isinstance(prompt, Conversation)), None)
    return {"tools": talk.options.tools} | options if talk and "tool_choice" in options else options
