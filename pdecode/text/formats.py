"""Tells from a chat template in which format its model writes tool calls."""

from typing import TYPE_CHECKING, Any

from pdecode.errors import SettingError
from pdecode.text.chat.template import QUESTION, Template

if TYPE_CHECKING:
    from pdecode.grammar.calls.formats import Format

_SIGNS = (  # of each format, in a template
    ("Harmony", ("<|channel|>", "functions.")),
    ("Tagged", ("<tool_call>", "<function=", "<parameter=")),
    ("Hermes", ("<tool_call>", "arguments")),
    ("Mistral", ("[TOOL_CALLS]", "[ARGS]")),
    ("Listed", ("[TOOL_CALLS]",)),
    ("Granite", ("<|tool_call|>",)),
    ("Gemma", ("<|tool_call>", "call:")),
    ("Lfm", ("<|tool_call_start|>",)),
    ("Lfm", ("<|tool_list_start|>",)),
    ("Olmo", ("<function_calls>",)),
    ("Llama", ("<|start_header_id|>", "parameters")),
)


def format_of(template: Template) -> "type[Format]":
    """Raises `SettingError` if the template does not show tools, or if its format is not one of ours."""
    if template.probe([QUESTION]) == template.probe([QUESTION], tools=None) != "":
        raise SettingError("This model's chat template has no tools, so it cannot be given any.")
    if (kind := _known_format(template)) is None:
        raise SettingError(
            "This model's format for tool calls is not one of Qwen's, Llama 3's, Mistral's, Granite's, Gemma 4's, "
            "LFM2's, OLMo 3's or gpt-oss's. template_args={'tools': ...} still shows it the tools, and leaves its "
            "calls in the text."
        )
    return kind


def written_calls(template: Template, calls: list[tuple[str, Any]]) -> str:
    """Returns earlier calls as the model would write them, or in a common way if it has no format."""
    from pdecode.grammar.calls.formats import Format

    return (_known_format(template) or Format)().written(calls)


def _known_format(template: Template) -> "type[Format] | None":
    from pdecode.grammar.calls import formats

    name = next((name for name, signs in _SIGNS if all(sign in template.source for sign in signs)), None)
    if name is None and template.tokenizer.backend_tokenizer.token_to_id(formats.Lfm.marks[0]) is not None:
        name = "Lfm"  # some of its templates name no mark at all
    return None if name is None or "<arg_key>" in template.source else getattr(formats, name)
