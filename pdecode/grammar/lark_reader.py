"""Reads a grammar in Lark's syntax. lark parses the text; repeats and options are expanded here, in linear size."""

import re
from typing import Any

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.cfg import MAX_DEPTH, MAX_SYMBOLS, Builder, Cfg
from pdecode.grammar.patterns import Either, Pattern, Repeat

# lark's own versions of these use lazy repeats and lookbehind, which no automaton has.
_REGULAR = {"ESCAPED_STRING": r'"([^"\\\n]|\\.)*"', "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/"}
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


class Unread(ConstraintError):
    """Not in the part of Lark's syntax that is read here. It may be in llguidance's."""


def read_lark(text: str, start: str) -> Cfg:
    from lark import exceptions, load_grammar

    for number, line in enumerate(text.splitlines(), 1):
        if re.match(r"\s*%import\s*(?!common\b|unicode\b)\S", line):
            raise ConstraintError(f"Line {number} of the grammar: only `common` and `unicode` can be imported.")
    try:
        _check_terminal_sizes(text)
        loaded = load_grammar.load_grammar(text, "<grammar>", [_regular_common], False)[0]
    except RecursionError:
        raise ConstraintError(f"The grammar is nested more than {MAX_DEPTH} deep.") from None
    except (exceptions.LarkError, OSError) as error:
        cause = " ".join(str(error).split("\n\n")[0].split())
        where = "" if " line " in cause else _locate(text, *re.findall(r"'(\w+)'|: (\w+)$", cause)[:1])
        raise Unread(f"{where}The grammar is broken: {cause}") from None
    return _Reader(text, loaded).read(start)


def _regular_common(base: Any, path: str) -> tuple[Any, str]:
    """Loads imports for lark: its own library, with `_REGULAR` in it."""
    from lark import load_grammar

    name, text = load_grammar.stdlib_loader(base, path)
    for terminal, pattern in _REGULAR.items():
        text = re.sub(rf"(?m)^{terminal}\s*:.*", f"{terminal}: /{pattern}/".replace("\\", "\\\\"), text)
    return name, text


def _check_terminal_sizes(text: str) -> None:
    """lark writes terminals out inside each other, which takes exponential time if each uses the last one twice."""
    from lark import load_grammar

    definitions = load_grammar._parse_grammar(text, "<grammar>").find_data("term")
    uses = {
        str(term.children[0]): [x.name for x in term.children[-1].scan_values(lambda x: hasattr(x, "is_term"))]
        for term in definitions
    }
    sizes = dict.fromkeys(uses, 1)
    for _ in range(MAX_DEPTH):
        before, sizes = sizes, {name: 1 + sum(sizes.get(used, 1) for used in uses[name]) for name in uses}
        if sum(sizes.values()) > MAX_SYMBOLS:
            raise ConstraintError(f"The grammar is too large: written out, it has more than {MAX_SYMBOLS:,} symbols.")
        if sizes == before:
            return


def _locate(text: str, names: tuple[str, ...] = ()) -> str:
    name = "".join(names)
    lines = [number for number, line in enumerate(text.splitlines(), 1) if name and re.search(rf"\b{name}\b", line)]
    return f"Line {lines[0]}: " if lines else ""


class _Reader:
    def __init__(self, text: str, loaded: Any) -> None:
        self._text, self._loaded, self._builder = text, loaded, Builder()
        self._terminals = {str(name): tree for name, (tree, _) in loaded.term_defs}
        self._rules = {str(name): self._builder.rule() for name, *_ in loaded.rule_defs}

    def read(self, start: str) -> Cfg:
        if start not in self._rules:
            raise ConstraintError(f"The grammar has no rule {start!r} to start from.")
        for name, parameters, tree, _ in self._loaded.rule_defs:
            try:
                if parameters or tree is None:
                    raise ConstraintError("Templates and %declare are not supported.")
                self._builder.add(self._rules[name], self._symbol(tree, 0))
            except ConstraintError as error:
                where = f"Line {name.line}, in" if getattr(name, "line", None) else "In"
                kind = ConstraintError if re.search("too large|nested", str(error)) else Unread
                raise kind(f"{where} the rule {str(name)!r}: {error}") from None
        ignored = tuple(self._named(name, 0) for name in self._loaded.ignore)
        self._builder.ignored = Either(ignored) if ignored else None
        return self._builder.finish(self._rules[start])

    def _symbol(self, tree: Any, depth: int) -> int:
        builder = self._builder
        if not hasattr(tree, "data"):
            return builder.terminal(self._named(tree.name, depth)) if tree.is_term else self._rules[tree.name]
        if tree.data in ("literal", "range"):
            return builder.terminal(self._pattern(tree, depth))
        parts = [self._symbol(part, self._deeper(tree, depth)) for part in _operands(tree)]
        if tree.data in ("expr", "maybe"):
            return builder.repeat(parts[0], *_counts(tree))
        if len(parts) == 1:
            return parts[0]
        return builder.rule(*zip(parts)) if tree.data == "expansions" else builder.rule(tuple(parts))

    def _named(self, name: str, depth: int) -> Pattern:
        if self._terminals[name] is None:
            raise ConstraintError(f"The terminal {name} has no pattern.")
        return self._pattern(self._terminals[name], depth)

    def _pattern(self, tree: Any, depth: int) -> Pattern:
        from lark import exceptions, load_grammar

        self._builder.spend(1)
        if tree.data in ("literal", "range"):
            try:
                source = load_grammar.PrepareLiterals().transform(tree).children[0].to_regexp()
            except exceptions.LarkError as error:
                raise ConstraintError(str(error).strip().splitlines()[-1]) from None
            return patterns.parse(source, lazy=False)
        parts = [self._pattern(part, self._deeper(tree, depth)) for part in _operands(tree)]
        if tree.data in ("expr", "maybe"):
            return Repeat(parts[0], *_counts(tree))
        return Either(tuple(parts)) if tree.data == "expansions" and len(parts) > 1 else patterns.concat(parts)

    def _deeper(self, tree: Any, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ConstraintError(f"The grammar is nested more than {MAX_DEPTH} deep.")
        return depth + (tree.data == "expansions")


def _operands(tree: Any) -> list[Any]:
    if tree.data == "template_usage":
        raise ConstraintError("Templates are not supported.")
    return tree.children[:1] if tree.data in ("expr", "alias") else tree.children


def _counts(tree: Any) -> tuple[int, int | None]:
    operator, *numbers = ["?"] if tree.data == "maybe" else tree.children[1:]
    if operator != "~":
        return _COUNTS[operator]
    if not 0 <= int(numbers[0]) <= int(numbers[-1]):
        raise ConstraintError(f"The repeat ~{'..'.join(numbers)} is not a range.")
    return int(numbers[0]), int(numbers[-1])
