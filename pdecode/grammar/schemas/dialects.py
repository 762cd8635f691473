"""Reads a schema of any draft into one dialect of draft 2020-12, with the same meaning.

Annotations are gone, a format is a pattern unless it is `regex`, and conditions and dependencies are `anyOf` and `not`.
Every reference names an entry of one flat `$defs`, whose first is the root. A `$comment` says where a part stood.
"""

import contextlib
import difflib
import functools
import math
import re
from typing import Any

import jsonschema
import jsonschema_specifications
from referencing import jsonschema as specifications

from pdecode.errors import ConstraintError
from pdecode.grammar.schemas.ecma import as_python
from pdecode.grammar.schemas.formats import ANY_TEXT, FORMATS
from pdecode.grammar.schemas.logic import BOUNDS, DEFINED, KEYWORDS, TYPES, Schema, with_subschemas

_DRAFTS = {"3": "3", "4": "4", "6": "6", "7": "7", "2019-09": "201909", "2020-12": "202012"}
_KEYWORDS_OF = {name: set(getattr(jsonschema, f"Draft{x}Validator").VALIDATORS) for name, x in _DRAFTS.items()}
_PARTS = {"then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum", "required"}
_ALWAYS = _PARTS | {"const", "dependencies", "allOf", "anyOf", "oneOf"}  # are written under drafts that lack them
_OF_DRAFT_3 = {"extends", "disallow", "divisibleBy"}
_ALL = _PARTS.union(*_KEYWORDS_OF.values())
_ANNOTATIONS = set(
    "id title description default examples deprecated readOnly writeOnly definitions contentEncoding contentMediaType "
    "contentSchema".split()
)
_TYPE_NAMES = {*TYPES, "str", "int", "float", "bool", "list", "dict"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_DEPENDENCIES = "dependencies", "dependentRequired", "dependentSchemas"
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"), list),
    **dict.fromkeys(("properties", "patternProperties", *_DEPENDENCIES), dict),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format"), str),
    **dict.fromkeys((*BOUNDS, *_COUNTS, "multipleOf"), int | float),
    "type": str | list,
}
_TYPE_OF = {keyword: kind for kind, keywords in KEYWORDS.items() for keyword in keywords}
_TYPE_OF |= {"additionalItems": "array"}


def unwrapped(schema: Any) -> tuple[Any, bool]:
    """Returns the schema inside OpenAI's `response_format` or its `json_schema`, and whether that may be strict."""
    if isinstance(schema, dict) and schema.get("type") == "json_schema":
        schema = schema.get("json_schema", {key: value for key, value in schema.items() if key != "type"})
    wraps = isinstance(_get(schema, "schema"), dict) and schema.keys() <= {"name", "description", "strict", "schema"}
    return (schema["schema"], schema.get("strict") is not False) if wraps else (schema, True)


def check_is_a_schema(schema: Any) -> None:
    """Refuses an object that only sketches its fields. The standard would pass them over, and allow any value."""
    if not isinstance(schema, dict):
        return
    keywords = schema.keys() & _ALL
    others = {key: value for key, value in schema.items() if key not in keywords and not key.startswith(("$", "x-"))}
    fields = [key for key, value in others.items() if str(_get(value, "type") or value) in _TYPE_NAMES]
    if keywords:  # which may themselves be fields, but only the commonest are taken so
        mistaken = [key for key in fields if key not in _ANNOTATIONS] if keywords <= {"type", "required"} else []
    else:
        mistaken = [x for x in others if x not in _ANNOTATIONS or (x in fields and isinstance(others[x], str))]
    if mistaken:
        raise ConstraintError(
            f"This is not a JSON Schema: {mistaken[0]!r:.60} constrains nothing. Fields go under 'properties', as in "
            '{"type": "object", "properties": {"age": {"type": "integer"}}}.'
        )


class Document:
    def __init__(self, schema: Any, source: str) -> None:
        named = re.search(r"draft-0([3467])|(2019-09|2020-12)", str(_get(schema, "$schema")))
        self._draft = named and (named[1] or named[2])
        self._known = _KEYWORDS_OF[self._draft] | _ALWAYS if self._draft else _ALL - _OF_DRAFT_3
        self._specification = getattr(specifications, f"DRAFT{_DRAFTS[self._draft or '2020-12']}")
        self._anchors = source.count('"$dynamicAnchor"') + source.count('"$recursiveAnchor"')
        self.definitions: dict[str, Schema] = {}
        self.notes: dict[str, None] = {}
        self._names: dict[int, str] = {}
        self._todo: list[tuple[str, Any, Any, str]] = []
        base = _get(schema, "id" if self._draft in ("3", "4") else "$id")
        base = base.partition("#")[0] if isinstance(base, str) else ""
        registry = jsonschema_specifications.REGISTRY.with_resource(base, self._specification.create_resource(schema))
        self._root = registry.resolver(base)
        self._defined(schema, self._root, "#")
        for name, part, resolver, path in self._todo:
            self.definitions[name] = self._read(part, resolver, path)

    def _defined(self, schema: Any, resolver: Any, path: str) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = name = str(len(self._names))
            self._todo.append((name, schema, resolver, path))
        return DEFINED + self._names[id(schema)]

    def _reference(self, target: str, resolver: Any, path: str) -> str:
        """Many schemas give a part an id, and still point from the root."""
        for scope in (resolver, self._root):
            with contextlib.suppress(Exception):  # the library takes every part that it passes to be well formed
                found = scope.lookup(target)
                return self._defined(found.contents, found.resolver, target)
        if target.startswith("#"):
            raise ConstraintError(f"The '$ref' at {path} points to {target!r:.120}, which does not exist.")
        raise ConstraintError(
            f"The '$ref' at {path} points outside the schema, to {target!r:.120}. Nothing is fetched."
        )

    def _read(self, given: Any, resolver: Any, path: str) -> Schema:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise ConstraintError(f"The schema at {path} must be an object or a boolean.")

        def part(sub: Any, *steps: Any) -> Schema:
            own = _get(sub, "id" if self._draft in ("3", "4") else "$id")
            scope = resolver
            with contextlib.suppress(ValueError):  # an id that is no URL
                if isinstance(own, str) and not own.startswith("#"):
                    scope = resolver.in_subresource(self._specification.create_resource(sub))
            return self._read(sub, scope, "/".join(map(str, (path, *steps))))

        schema = _checked(self._respelled(self._meaningful(given, path)), path)
        condition = [part(schema.pop(keyword, True), keyword) for keyword in ("if", "then", "else")]
        needs = [(key, need, word) for word in _DEPENDENCIES for key, need in schema.pop(word, {}).items()]
        schema, later = with_subschemas(schema, part), list[Schema]()
        if "pattern" in schema:
            schema["pattern"] = as_python(schema["pattern"])
        if "patternProperties" in schema:
            schema["patternProperties"] = {as_python(key): x for key, x in schema["patternProperties"].items()}
        if (name := schema.pop("format", "text")) in FORMATS:
            if schema.setdefault("pattern", FORMATS[name]) != FORMATS[name]:
                later.append({"pattern": FORMATS[name]})
        elif name == "regex":
            schema["format"] = name
        elif name not in ANY_TEXT:
            self.notes[f"The schema's format {name!r:.60} is not enforced."] = None
        if "$ref" in schema:
            schema["$ref"] = self._reference(schema["$ref"], resolver, path)
        for keyword in {"$dynamicRef", "$recursiveRef"} & schema.keys():
            if self._anchors > 1:
                raise ConstraintError(f"The keyword {keyword!r} at {path} is not supported with several anchors.")
            later.append({"$ref": self._reference(schema.pop(keyword), resolver, path)})
        if "if" in given and "if" in self._known:
            test, then, otherwise = condition
            fails = {"not": test, "$comment": f"{path}/if"}
            later.append({"anyOf": [{"allOf": [test, then]}, {"allOf": [fails, otherwise]}]})
        for key, need, word in needs:
            needed = part({"required": [need] if isinstance(need, str) else need} if _lists(need) else need, word, key)
            present = {"allOf": [{"type": "object", "required": [key]}, needed]}
            later.append({"anyOf": [{"properties": {key: False}}, present]})
        schema |= {"$comment": path} if schema else {}
        return {"allOf": [schema, *later]} if later and not _gathers(schema) else _with_all(schema, later) or True

    def _meaningful(self, schema: dict[str, Any], path: str) -> dict[str, Any]:
        """Returns the schema without what the standard says to pass over, and what concerns only other types."""
        if "$ref" in schema and self._draft in ("3", "4", "6", "7"):
            for keyword in sorted(schema.keys() & _ALL - {"$ref", "type"}):
                self.notes[f"Under this schema's draft, {keyword!r} beside the '$ref' at {path} has no effect."] = None
            return {"$ref": schema["$ref"]}
        for keyword in (keyword for keyword in schema if keyword not in self._known):
            if keyword in _ALL - _OF_DRAFT_3:
                self.notes[f"The keyword {keyword!r} is not in this schema's draft, and has no effect."] = None
            elif meant := _looks_like(keyword):
                self.notes[f"The schema's {keyword!r} at {path} has no effect. Is it meant to be {meant!r}?"] = None
        only = schema.get("type") if schema.get("type") in TYPES else None
        only = "number" if only == "integer" else only
        return {k: x for k, x in schema.items() if k in self._known and (not only or _TYPE_OF.get(k, only) == only)}

    def _respelled(self, schema: dict[str, Any]) -> dict[str, Any]:
        for strict, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(schema.get(strict), bool) and schema.pop(strict) and bound in schema:
                schema[strict] = schema.pop(bound)
        rest = schema.pop("additionalItems", True)
        if isinstance(schema.get("items"), list):
            schema["prefixItems"], schema["items"] = schema["items"], rest
        if isinstance(schema.get("required"), bool):
            del schema["required"]
        if self._draft in ("3", None) and isinstance(named := schema.get("properties"), dict):
            marked = [name for name, part in named.items() if _get(part, "required") is True]
            if marked and isinstance(schema.get("required", []), list):
                schema["required"] = [*schema.get("required", []), *marked]
        if "divisibleBy" in schema:
            schema["multipleOf"] = schema.pop("divisibleBy")
        if "extends" in schema:
            schema["allOf"] = _listed(schema.pop("extends"))
        if "disallow" in schema:
            schema["not"] = {"type": schema.pop("disallow")}
        kinds = _listed(schema.get("type", []))
        if "any" in kinds:
            del schema["type"]
        elif self._draft == "3" and any(isinstance(kind, dict) for kind in kinds):
            schema["anyOf"] = [x if isinstance(x, dict) else {"type": x} for x in schema.pop("type")]
        return schema


def _checked(schema: dict[str, Any], path: str) -> dict[str, Any]:
    for keyword, value in schema.items():
        sound = isinstance(value, _KINDS.get(keyword, object)) and not (keyword in _KINDS and isinstance(value, bool))
        if sound and keyword in _COUNTS:
            if not math.isfinite(value) or value < 0 or value != int(value):
                raise ConstraintError(f"The keyword {keyword!r} at {path} must be a whole number.")
            schema[keyword] = int(value)
        elif sound and keyword in ("type", "required"):
            sound = all(x in TYPES if keyword == "type" else isinstance(x, str) for x in _listed(value))
        if not sound or (keyword == "multipleOf" and value <= 0):
            raise ConstraintError(f"The keyword {keyword!r} at {path} is malformed: {value!r:.60}.")
    return schema


def _gathers(schema: dict[str, Any]) -> bool:
    """Whether it must see its conditions. Otherwise they go last, and leave the order of its properties alone."""
    return "allOf" not in schema or bool(schema.keys() & {"unevaluatedProperties", "unevaluatedItems"})


def _with_all(schema: dict[str, Any], parts: list[Schema]) -> dict[str, Any]:
    return schema | {"allOf": [*schema.get("allOf", []), *parts]} if parts else schema


@functools.lru_cache(maxsize=1024)
def _looks_like(word: str) -> str | None:
    keywords = {keyword.lower(): keyword for keyword in _ALL - _OF_DRAFT_3}
    close = difflib.get_close_matches(word[:40].lower(), keywords, 1, 0.82)
    return keywords[close[0]] if close and not word.startswith("x-") else None


def _get(schema: Any, keyword: str) -> Any:
    return schema.get(keyword) if isinstance(schema, dict) else None


def _lists(need: Any) -> bool:
    return isinstance(need, str | list)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
