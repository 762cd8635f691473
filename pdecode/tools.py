"""The tools that a model may call, from any of the ways in which users write them."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pdecode.checks import check_choice
from pdecode.errors import SettingError, failures_named

_MOST_TOOLS = 512
_MODES = "auto", "required", "none"

Choice = str | Mapping[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: str  # a JSON Schema, as text

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": json.loads(self.parameters)}
        return {"type": "function", "function": function}


def checked_tools(given: Any) -> tuple[Tool, ...]:
    if not isinstance(given, list | tuple | None) or len(given or ()) > _MOST_TOOLS:
        raise SettingError(f"tools must be a list of up to {_MOST_TOOLS} schemas or functions, not {given!r:.60}.")
    tools = tuple(tool if isinstance(tool, Tool) else _tool(tool) for tool in given or ())
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise SettingError(f"Two tools are named {max(names, key=names.count)!r}.")
    return tools


def checked_choice(given: Any, tools: tuple[Tool, ...]) -> Choice:
    """OpenAI's ways to name one tool, or a few that are allowed, are taken too."""
    choice = "auto" if given is None else given
    if isinstance(given, Mapping) and given.get("type") == "allowed_tools":
        return _checked_allowed(given.get("allowed_tools", given), tools)
    if isinstance(given, Mapping):
        choice = _name_in(given)
    if not isinstance(choice, str):
        raise SettingError(f"tool_choice must be auto, required, none or a tool's name, not {given!r:.60}.")
    if choice not in ("auto", "none") and not tools:
        raise SettingError(f"tool_choice={given!r:.60} needs tools.")
    if choice not in (allowed := [*_MODES, *(tool.name for tool in tools)]):
        raise SettingError(f"tool_choice must be one of {', '.join(allowed):.200}, not {given!r:.60}.")
    return choice


def offered_tools(choice: Choice, tools: tuple[Tool, ...]) -> tuple[tuple[Tool, ...], str]:
    """Returns the tools that a checked choice lets the model call, and its mode: one of the three, or "named"."""
    if isinstance(choice, Mapping):
        return tuple(tool for tool in tools if tool.name in choice["tools"]), choice["mode"]
    if choice in _MODES:
        return () if choice == "none" else tools, choice
    return tuple(tool for tool in tools if tool.name == choice), "named"


def _name_in(given: Any) -> Any:
    named = given.get("function", given) if isinstance(given, Mapping) else given
    return named.get("name") if isinstance(named, Mapping) else named


def _checked_allowed(given: Any, tools: tuple[Tool, ...]) -> Choice:
    if not isinstance(given, Mapping) or not isinstance(given.get("tools"), list | tuple):
        raise SettingError(f"allowed_tools needs a mode and a list of tools, not {given!r:.60}.")
    check_choice("The mode of allowed_tools", mode := given.get("mode", "auto"), _MODES[:2])
    names = list(map(_name_in, given["tools"]))
    if unknown := [name for name in names if name not in [tool.name for tool in tools]]:
        raise SettingError(f"allowed_tools names {unknown[0]!r:.60}, which is not among the tools.")
    if mode == "required" and not names:
        raise SettingError("allowed_tools requires a call, and allows no tool.")
    return {"type": "allowed_tools", "mode": mode, "tools": sorted(set(names))}


def _tool(given: Any) -> Tool:
    spec = _described(given) if callable(given) else given
    spec = spec.get("function", spec) if isinstance(spec, Mapping) else None
    if isinstance(spec, Mapping) and "name" not in spec and "title" in spec:  # a bare schema
        spec = {"name": spec["title"], "description": spec.get("description"), "parameters": spec}
    if not isinstance(spec, Mapping) or not isinstance(name := spec.get("name"), str):
        raise SettingError(f"A tool is a function, or a dict with its name and parameters, not {given!r:.80}.")
    if not re.fullmatch(r"[\w.:-]{1,128}", name):
        raise SettingError(f"A tool's name holds only letters, digits and `_.:-`, unlike {name!r:.80}.")
    parameters = spec.get("parameters", spec.get("input_schema")) or {"type": "object", "properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise SettingError(f"The parameters of the tool {name!r} must be the JSON Schema of an object.")
    with failures_named(SettingError, f"The parameters of the tool {name!r} are not JSON"):
        return Tool(name, str(spec.get("description") or ""), json.dumps(parameters, allow_nan=False))


def _described(function: Any) -> dict[str, Any]:
    """Pydantic reads the types, and transformers a docstring in Google's style."""
    import pydantic
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    name = getattr(function, "__name__", None)
    with failures_named(SettingError, f"The parameters of the tool {name or function!r} cannot be described"):
        schema = pydantic.TypeAdapter(function).json_schema()
        description, meanings, _ = parse_google_format_docstring(inspect.cleandoc(function.__doc__ or ""))
    for key, parameter in schema.get("properties", {}).items():
        parameter.pop("title", None)
        parameter |= {"description": meanings[key]} if key in meanings and "description" not in parameter else {}
    parameters = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return {"name": name, "description": description, "parameters": parameters}
