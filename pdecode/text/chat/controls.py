"""Keeps a message's text from becoming a control token, however it is spelled.

While the template is rendered, a message's spellings are replaced by aliases. Then spellings and aliases trade places,
and a copy of the tokenizer that knows its control tokens only by their aliases encodes the whole text in one piece.
"""

import functools
import json
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Any

from tokenizers import Tokenizer

from pdecode.tokenizer import FrozenTokenizer

_BRACKETED = re.compile(r"<.+>|\[.+\]")
# Gemma's vocabulary adds these as ordinary words.
_MARKUP = re.compile(
    "</?(a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup|table"
    "|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


class Controls:
    def __init__(self, tokenizer: FrozenTokenizer, only_special: bool = False) -> None:
        def marks_something(text: str) -> bool:
            return not only_special and bool(_BRACKETED.fullmatch(text)) and not _MARKUP.fullmatch(text)

        added, stem = tokenizer.added.items(), secrets.token_hex(8)
        self._tokenizer, self._stem = tokenizer, stem
        self._aliases = {x.content: f"{stem}{token}z" for token, x in added if x.special or marks_something(x.content)}
        self._spelling = _any_of(self._aliases)

    def hide(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A message, or any other JSON, with an alias for each spelling but those to `keep`."""
        if isinstance(value, str):
            return self._spelling.sub(lambda match: match[0] if match[0] in keep else self._aliases[match[0]], value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item, keep) for key, item in value.items()}
        return [self.hide(item, keep) for item in value] if isinstance(value, list | tuple | Set) else value

    def hidden_in(self, rendered: str) -> list[str]:
        """Returns the spellings for which a rendered text holds aliases."""
        if self._stem not in rendered:
            return []
        found = set(re.findall(rf"{self._stem}\d+z", rendered))
        return sorted(spelling for spelling, alias in self._aliases.items() if alias in found)

    def revealed(self, rendered: str) -> str:
        """Returns a rendered text with the spellings in place of their aliases."""
        spellings = {alias: spelling for spelling, alias in self._aliases.items()}
        return re.sub(rf"{self._stem}\d+z", lambda match: spellings[match[0]], rendered)

    def encode(self, rendered: str) -> list[int]:
        if self._stem not in rendered:
            return self._tokenizer.encode(rendered)
        swaps = self._aliases | {alias: spelling for spelling, alias in self._aliases.items()}
        swapped = re.sub(rf"{self._stem}\d+z|{self._spelling.pattern}", lambda match: swaps[match[0]], rendered)
        return self._renamed.encode(swapped, add_special_tokens=False).ids

    @functools.cached_property
    def _renamed(self) -> Tokenizer:
        def alias(text: str) -> str:
            return self._aliases.get(text, text)

        parts = json.loads(self._tokenizer.backend.to_str())
        model = parts["model"]
        parts["added_tokens"] = [token | {"content": alias(token["content"])} for token in parts["added_tokens"]]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {alias(piece): token for piece, token in model["vocab"].items()}
        else:
            model["vocab"] = [[alias(piece), score] for piece, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [x for x in model["merges"] if self._aliases.keys().isdisjoint([*x, "".join(x)])]
        if model.get("unk_token"):
            model["unk_token"] = alias(model["unk_token"])
        return Tokenizer.from_str(json.dumps(parts | {"post_processor": None}))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


controls_of = functools.lru_cache(maxsize=4)(Controls)
