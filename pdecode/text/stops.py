"""Cuts a growing text: before the first stop string, or out of the tags around it."""

from collections.abc import Sequence


class Stops:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.found: str | None = None  # the string that has ended the text
        self._longest = max(map(len, strings), default=0)
        self._held = ""  # the end of the text, as far as it could begin a stop string
        self._seen: list[bool] = []  # for each of its characters, whether it is shown

    def add(self, text: str, visible: bool = True, may_end: bool = True) -> str:
        """Returns what can be shown now. Text that is not `visible`, such as a special token's, can only be matched.

        Unless it `may_end` the text, a stop string that it completes is passed over.
        """
        if self.found or not self._strings:
            return text if visible and not self.found else ""
        known, held = len(self._held), self._held + text
        self._held = held
        self._seen += [visible] * len(text)
        matches = [(at, x) for x in self._strings if (at := held.find(x, max(known + 1 - len(x), 0))) >= 0]
        if matches and may_end:
            start, self.found = min(matches)
            return self._release(start)
        tail = range(max(len(held) - self._longest, 0), len(held))
        begun = (at for at in tail if any(string.startswith(held[at:]) for string in self._strings))
        return self._release(next(begun, len(held)))

    def flush(self) -> str:
        return "" if self.found else self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(char for char, seen in zip(self._held[:count], self._seen) if seen)
        self._held, self._seen = self._held[count:], self._seen[count:]
        return text


class Affixes:
    """Drops a prefix from a growing text; and if that was there, a suffix with the space around it."""

    def __init__(self, prefix: str, suffix: str = "") -> None:
        self._prefix, self._suffix, self._held = prefix, suffix, ""

    def add(self, text: str) -> str:
        """Returns what can be shown now."""
        text, self._held = self._held + text, ""
        if self._prefix:
            if not text.startswith(self._prefix) and self._prefix.startswith(text):
                self._held = text
                return ""
            self._suffix *= text.startswith(self._prefix)
            text, self._prefix = text.removeprefix(self._prefix), ""
        at = text.rfind(self._suffix[0]) if self._suffix else -1
        if at >= 0 and self._suffix.startswith(text[at:].rstrip()):
            text, self._held = text[:at], text[at:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self._suffix and held.rstrip() == self._suffix else held
