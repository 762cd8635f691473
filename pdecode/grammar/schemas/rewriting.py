"""Rewrites a schema into the keywords that llguidance takes, so that it admits only what every validator accepts.

The meaning stays. Where it cannot, that is an error; or else the part is left out, which only ever widens the schema.
"""

import contextlib
import math
import re
from typing import Any

from pdecode.errors import ConstraintError
from pdecode.grammar import patterns
from pdecode.grammar.schemas import logic
from pdecode.grammar.schemas.formats import FORMATS
from pdecode.grammar.schemas.logic import BOUNDS, DEFINED, ROOT, Logic, Schema, all_of, any_of, with_subschemas
from pdecode.grammar.schemas.negation import Unsayable, without_any
from pdecode.grammar.schemas.tags import with_rivals

LONGEST_SPACE = 20  # bounded, or a model that likes whitespace would never get on
# ROUGH also leaves out what llguidance takes only in some combinations, and OUTLINE all but the root's type.
EXACT, WIDER, ROUGH, OUTLINE = LOOSENESS = range(4)
_APPLICATORS = "$ref", "allOf", "anyOf", "oneOf", "not"
_IDLE: list[tuple[str, Any]] = [("additionalProperties", True), ("items", True), ("properties", {}), ("required", [])]
_LIMITS = dict.fromkeys(("minLength", "minItems", "maxItems", "minProperties", "maxProperties"), 10_000)
_LIMITS["maxLength"] = 2**31 - 1
_MARGIN = 1e-12  # 0.99999999999999999 is below 1 as text, but not as a double
_WHOLE_FROM = 1e10  # where the margin would reach the digits before the point
_LARGEST = 2**63 - 1024  # llguidance reads a bound as a double, and then caps it as an int64


class Rewritten:
    def __init__(self, proofs: Logic, looseness: int) -> None:
        self._proofs, self._looseness = proofs, looseness
        self.left_out: list[str] = []
        self._mixes_keys = False  # whether some object has both free keys and keys with a schema of their own
        self._wanted: dict[str, bool] = {}  # references, and whether anything may satisfy them
        self._todo: list[str] = []
        if self._reference(ROOT["$ref"]) is False:
            raise ConstraintError("Unsatisfiable schema: No text at all satisfies this constraint.")
        if looseness == OUTLINE:
            self.definitions: dict[str, Schema] = {"0": {"type": sorted(logic.types_of(proofs.certain([ROOT])))}}
        else:
            self.definitions = {x.removeprefix(DEFINED): self._rewrite(proofs.target(x), []) for x in self._todo}

    def for_llguidance(self) -> dict[str, Any]:
        """It would take the key "\\u0061" for another key than "a"."""
        options: dict[str, Any] = {"whitespace_pattern": rf"[ \t\r\n]{{1,{LONGEST_SPACE}}}"}
        options["json_allow_general_unicode_escapes"] = not self._mixes_keys
        options |= {"json_allowed_escapes": 'nrbtf\\"'} if self._mixes_keys else {}
        return {**ROOT, "$defs": {k: portable(x) for k, x in self.definitions.items()}, "x-guidance": options}

    def _give_up(self, keyword: str, schema: dict[str, Any], why: str = "is not supported") -> None:
        what = f"{keyword!r} at {schema.get('$comment', 'a negated part')}"
        if self._looseness == EXACT:
            raise ConstraintError(f"The keyword {what} {why}. With strict=False it is checked after decoding.")
        self.left_out.append(what)

    def _reference(self, reference: str) -> Schema:
        if reference not in self._wanted:
            self._wanted[reference] = not self._proofs.empty([self._proofs.target(reference)])
            self._todo += [reference] * self._wanted[reference]
        return self._wanted[reference] and {"$ref": reference}

    def _rewrite(self, schema: Schema, context: list[Schema]) -> Schema:
        """The `context` holds for the same value. Parts keep their order, which is that of the properties."""
        if isinstance(schema, bool):
            return schema
        own = {keyword: value for keyword, value in schema.items() if keyword not in _APPLICATORS}
        parts, last, context = list[Schema](), list[Schema](), [*context, own]
        place = next((k for k in schema if k in ("properties", "additionalProperties")), next(iter(schema), None))
        for keyword, value in schema.items():
            beside = [{k: schema[k] for k in ("$ref", "allOf") if k in schema and k != keyword}]
            others = context + self._plain(beside) if keyword in _APPLICATORS else context
            if keyword == place and not self._is_implied(own, schema):
                parts.append(self._own(own, schema))
            if keyword == "$ref":
                parts.append(self._reference(value))
            elif keyword == "allOf":
                together = others + self._plain(value)
                parts += [self._rewrite(part, together) for part in value]
            elif keyword == "anyOf":
                parts.append(self._either(value, others))
            elif keyword == "oneOf":
                named = any(logic.every(self._proofs.certain([branch]), "properties") for branch in value)
                (parts if named else last).append(self._either(self._apart(schema, others), others))
            elif keyword == "not":
                last.append(self._negated(schema, others))
        if self._looseness == ROUGH and "$ref" in schema:
            return self._reference(schema["$ref"])
        return all_of(parts + last)

    def _plain(self, schemas: list[Any]) -> list[Schema]:
        """Returns what they say of the value itself, whichever branches are taken.

        A proof that split them would be slow.
        """
        parts = ({k: x for k, x in part.items() if k not in _APPLICATORS} for part in self._proofs.certain(schemas))
        return [part for part in parts if part.keys() - {"$comment"}]

    def _is_implied(self, own: dict[str, Any], schema: dict[str, Any]) -> bool:
        """Returns whether it only repeats the type of every branch.

        llguidance cannot add that to a branch that recurs.
        """
        referred = {key: schema[key] for key in ("$ref", "allOf") if key in schema}
        branches = schema.get("anyOf") or schema.get("oneOf") or [referred]
        said = {keyword for keyword, value in own.items() if keyword != "$comment" and (keyword, value) not in _IDLE}
        return said == {"type"} and all(
            logic.types_of(self._proofs.certain([branch])) <= logic.types_of([own]) for branch in branches
        )

    def _either(self, branches: list[Schema], context: list[Schema]) -> Schema:
        return any_of([self._rewrite(x, context) for x in branches if not self._proofs.empty([*context, x])])

    def _negated(self, schema: dict[str, Any], context: list[Schema]) -> Schema:
        with contextlib.suppress(Unsayable):
            if self._looseness != ROUGH:
                return self._either(without_any(self._proofs, context, [schema["not"]]), context)
        self._give_up("not", schema, "is too intricate to be enforced")
        return True

    def _apart(self, schema: dict[str, Any], context: list[Schema]) -> list[Schema]:
        """Returns the branches of its `oneOf`, each without the values of the others."""
        branches = schema["oneOf"]
        with contextlib.suppress(Unsayable):
            if self._looseness != ROUGH:
                contests = with_rivals(self._proofs, context, branches)
                return [all_of([x, any_of(without_any(self._proofs, [*context, x], rivals))]) for x, rivals in contests]
        self._give_up("oneOf", schema, "has branches that cannot be told apart")
        return branches

    def _own(self, own: dict[str, Any], whole: dict[str, Any]) -> Schema:
        """Returns the keywords that concern the value itself."""
        schema = {keyword: value for keyword, value in own.items() if keyword != "$comment"}
        for keyword, plain in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
            if (rest := schema.pop(keyword, True)) is not True and plain not in schema:
                if whole.keys() & {*_APPLICATORS, "contains"}:
                    self._give_up(keyword, own, "is not supported beside other subschemas")
                else:
                    schema[plain] = rest
        if schema.pop("format", None):  # no grammar can tell a regular expression, yet few texts are none
            self.left_out.append(f"the format 'regex' at {own.get('$comment')}")
        if schema.pop("uniqueItems", False) and schema.get("maxItems", 2) > 1:
            self._give_up("uniqueItems", own)
        ends = schema.pop("minContains", 1), schema.pop("maxContains", None)
        if schema.pop("contains", None) is not None and ends != (0, None):
            self._give_up("contains", own)
        if (names := schema.pop("propertyNames", True)) is not True:
            try:
                schema = self._with_names(schema, names)
            except Unsayable:
                self._give_up("propertyNames", own)
        for keyword, why in self._beyond_llguidance(schema).items():
            self._give_up(keyword, own, why)
            del schema[keyword]
            if keyword == "patternProperties":
                schema.pop("additionalProperties", None)
        if schema.get("additionalProperties") is not False or "patternProperties" in schema:
            self._mixes_keys |= bool(schema.keys() & {"properties", "patternProperties", "required"})
        schema = with_subschemas(schema, lambda part, *_: self._rewrite(part, []))
        if schema.get("type") == [] or schema.get("enum") == []:
            return False
        return _with_sound_bounds(schema) or True

    def _beyond_llguidance(self, schema: dict[str, Any]) -> dict[str, str]:
        found = {k: f"is past the limit of {most:,}" for k, most in _LIMITS.items() if schema.get(k, 0) > most}
        free = schema.get("additionalProperties") is not False or "patternProperties" in schema
        if free and schema.get("minProperties", 0) > max(len(schema.get("required", ())), 1):
            found["minProperties"] = "is not supported with free keys, which may repeat"
        if any(type(x) is int and abs(x) > 2**53 for x in logic.listed(schema) or ()):
            found["const" if "const" in schema else "enum"] = "holds an integer that a double cannot"
        for keyword in ("pattern", "patternProperties"):
            sources = schema.get(keyword, ())
            if any(re.search(r"\(\?<?[=!]|\\[1-9]", x) and not _parses(x) for x in _as_list(sources)):
                found[keyword] = "uses lookaround or a backreference, which is not supported"
        if self._looseness == ROUGH:
            rough = ("pattern", "patternProperties", "minProperties", "maxProperties", "maxItems", "multipleOf")
            found |= {keyword: "" for keyword in rough if keyword in schema}
        return found

    def _with_names(self, schema: dict[str, Any], names: Schema) -> dict[str, Any]:
        """Returns `propertyNames`, as a pattern for the free keys."""
        schema, holds = dict(schema), self._proofs.holds
        if not all(holds(names, name) for name in schema.get("required", ())):
            return {"type": [kind for kind in logic.TYPES if kind in logic.types_of([schema]) - {"object"}]}
        if "properties" in schema:
            schema["properties"] = {k: x if holds(names, k) else False for k, x in schema["properties"].items()}
        rest, case = schema.get("additionalProperties", True), self._proofs.certain([names, {"type": "string"}])
        if rest is False and "patternProperties" not in schema:
            return schema
        keywords = {keyword for part in case for keyword in part} - {"$comment", "$ref", "allOf", "type"}
        if (values := self._proofs.values(case)) is not None or not logic.types_of(case):
            chosen = "|".join(re.escape(x) for x in values or () if holds(names, x))
            pattern = f"^(?:{chosen})$" if values else r"[^\s\S]"
        elif keywords == {"pattern"} and len(logic.every(case, "pattern")) == 1:
            [pattern] = logic.every(case, "pattern")
        elif keywords <= {"minLength", "maxLength"}:
            least, most = logic.counts(case, "Length")
            pattern = rf"^[\s\S]{{{least},{'' if most is None else most}}}$"
        else:
            raise Unsayable
        if "patternProperties" in schema or (rest is not True and schema.get("properties")):
            raise Unsayable  # a pattern would also apply to the named keys
        return schema | {"patternProperties": {pattern: rest}, "additionalProperties": False}


def _with_sound_bounds(schema: dict[str, Any]) -> dict[str, Any]:
    for keyword in BOUNDS.keys() & schema.keys():
        bound, inward = schema[keyword], 1 if keyword.lower().endswith("minimum") else -1
        if keyword.startswith("exclusive") and abs(bound) < _WHOLE_FROM and schema.get("type") != "integer":
            schema[keyword] = float(f"{bound + inward * _MARGIN * 10 ** len(str(int(abs(bound)))):.15g}")
        elif abs(bound) < _LARGEST and (float(bound) - bound or int(float(bound)) - int(bound)) * inward < 0:
            schema[keyword] = math.nextafter(bound, inward * math.inf)
    bounds = {keyword: value for keyword, value in schema.items() if keyword in BOUNDS}
    if schema.get("type") != "number" or schema.keys() - bounds.keys() != {"type"}:
        return schema
    # llguidance misses the numbers that a bound's digits begin with: under a maximum of 0.75 it refuses 0.7.
    spellings = [repr(bound) for bound in bounds.values() if re.fullmatch(r"-?\d+\.\d+", repr(bound))]
    starts = {float(text[:end]) for text in spellings for end in range(text.index(".") + 2, len(text))}
    missed = sorted(x for x in starts if all(BOUNDS[keyword](x, bound) for keyword, bound in bounds.items()))
    return {"anyOf": [schema, {"enum": missed}]} if missed else schema


def portable(schema: Schema, *_: Any) -> Schema:
    """Returns the schema with its patterns in llguidance's syntax."""
    if isinstance(schema, bool):
        return schema
    schema = with_subschemas(schema, portable)
    if "pattern" in schema:
        schema["pattern"] = _for_rust(schema["pattern"])
    if "patternProperties" in schema:
        schema["patternProperties"] = {_for_rust(key): part for key, part in schema["patternProperties"].items()}
    return schema


def _for_rust(pattern: str) -> str:
    """Rewrites a pattern with classes that hold in both ECMAScript and Python. What we cannot read, llguidance may."""
    if pattern in FORMATS.values() or not _parses(pattern):
        return pattern
    return f"^(?:{patterns.to_rust(patterns.parse(pattern, search=True))})$"


def _parses(pattern: str) -> bool:
    with contextlib.suppress(ConstraintError):
        return bool(patterns.parse(pattern, search=True))
    return False


def _as_list(sources: Any) -> list[str]:
    return [sources] if isinstance(sources, str) else list(sources)
