"""How real chat templates and real configurations fare, beside transformers."""

import collections
import dataclasses
import json
import re
from typing import Any

from harness import Bench, benchmark, print_table
from tokenizers import AddedToken

import pdecode
from pdecode.devices import Device
from pdecode.loading.checkpoint.judging import Judged, judge_model
from pdecode.loading.checkpoint.tensors import Tensor
from pdecode.loading.checkpoint.weights import match_model
from pdecode.loading.families import family_of
from pdecode.loading.placement import choose_placement

TEXT = re.compile(r"T\d\dq")  # each text of a conversation is such a word, and an earlier turn's thought is another
MARK = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response|\w+_of_turn)>")  # noqa: RUF001
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells it.", "parameters": PARAMETERS}}
    for name in ("tide", "wind")
]


def said(role: str, content: Any, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def calling(*calls: tuple[str, str], content: str | None = "", as_text: bool = False, **fields: Any) -> dict[str, Any]:
    arguments = [json.dumps({"port": port}) if as_text else {"port": port} for _, port in calls]
    functions = [{"name": name, "arguments": own} for (name, _), own in zip(calls, arguments)]
    made = [{"id": f"{x['name']}00001", "type": "function", "function": x} for x in functions]
    return said("assistant", content, tool_calls=made, **fields)


def result(name: str, content: Any) -> dict[str, Any]:
    return said("tool", content, tool_call_id=f"{name}00001")


ASK, AGAIN, REPLY = said("user", "T01q"), said("user", "T02q"), said("assistant", "T03q")
CALL, RESULT = ("tide", "T04q"), result("tide", "T05q")
PARTS = [{"type": "text", "text": "T06q "}, {"type": "text", "text": "T07q"}]
SHAPES: dict[str, tuple[list[dict[str, Any]], bool]] = {  # each with whether it offers tools
    "a question": ([ASK], False),
    "a system message": ([said("system", "T10q"), ASK, REPLY, AGAIN], False),
    "a developer message": ([said("developer", "T10q"), ASK], False),
    "two instructions": ([said("system", "T10q"), said("developer", "T11q"), ASK], False),
    "a late instruction": ([said("system", "T10q"), ASK, REPLY, said("system", "T11q"), AGAIN], False),
    "two questions in a row": ([ASK, AGAIN], False),
    "the assistant first": ([REPLY, ASK], False),
    "content parts": ([said("system", PARTS), said("user", [{"type": "text", "text": "T01q"}])], False),
    "a named speaker": ([ASK | {"name": "T12q"}], False),
    "a continued answer": ([ASK, REPLY], False),
    "an old thought": ([ASK, REPLY | {"reasoning_content": "old"}, AGAIN], False),
    "no calls": ([ASK, REPLY | {"tool_calls": []}, AGAIN], False),
    "a call": ([ASK, calling(CALL), RESULT], True),
    "a system message and a call": ([said("system", "T10q"), ASK, calling(CALL), RESULT], True),
    "a call as OpenAI's": ([ASK, calling(CALL, content=None, as_text=True), RESULT], True),
    "a call, and no tools": ([ASK, calling(CALL, as_text=True), RESULT, REPLY, AGAIN], False),
    "a thought and a call": ([ASK, calling(CALL, reasoning_content="T13q"), RESULT], True),
    "a thought, text and a call": ([ASK, calling(CALL, content="T14q", reasoning_content="T13q"), RESULT], True),
    "text and a call, answered": ([ASK, calling(CALL, content="T14q"), RESULT, REPLY, AGAIN], True),
    "two calls": ([ASK, calling(CALL, ("wind", "T15q")), RESULT, result("wind", "T16q")], True),
    "a dict as a result": ([ASK, calling(CALL), result("tide", {"height": "T17q"})], True),
    "records as a result": ([ASK, calling(CALL), result("tide", [{"text": "T17q", "page": "T18q"}])], True),
}


def with_template(lm: pdecode.LanguageModel, template: str) -> pdecode.LanguageModel:
    """Returns the model with this template, and with a special token for each mark that the template spells."""
    tokenizer = type(lm.tokenizer)(tokenizer_object=lm.tokenizer.backend_tokenizer, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens([AddedToken(mark, special=True) for mark in sorted(set(MARK.findall(template)))])
    tokenizer.chat_template = template
    config = lm.model.config.replace(vocab_size=len(tokenizer))
    return lm.replace(tokenizer=tokenizer, model=lm.model.replace(config=config))


def counts_in(text: str, chat: list[dict[str, Any]]) -> set[int]:
    return {text.count(word) for word in TEXT.findall(json.dumps(chat))}


def theirs(lm: pdecode.LanguageModel, chat: list[dict[str, Any]], tools: Any) -> list[int] | None:
    """Returns transformers' ids if it shows each text once, encodes no JSON twice, and prints no Python value."""
    continued = chat[-1]["role"] == "assistant"
    try:
        ending = {"add_generation_prompt": not continued, "continue_final_message": continued}
        ids = lm.tokenizer.apply_chat_template(chat, tools=tools, return_dict=False, **ending)
    except Exception:
        return None
    text = lm.tokenizer.decode(ids)
    garbled = re.search(r"""\\"T\d\dq|': 'T\d\dq|"type": "text"|\{\{"port|None(?![a-z])""", text)
    return ids if counts_in(text, chat) == {1} and not garbled else None


def outcome(lm: pdecode.LanguageModel, chat: list[dict[str, Any]], tools: Any) -> tuple[str, str]:
    expected = theirs(lm, chat, tools)
    try:
        try:
            [ids], _ = pdecode.encode(lm, [chat], tools=tools)
        except pdecode.SettingError:  # its format of calls is not one of ours, or it has none
            given = {"tools": tools} if re.search(r"\btools\b", lm.tokenizer.chat_template) else None
            [ids], _ = pdecode.encode(lm, [chat], template_args=given)
    except pdecode.PromptError as error:
        named = re.search(r"message \d", str(error)) and expected is None
        return "refused by name" if named else "wrong", str(error)
    text = lm.tokenizer.decode(ids)
    if expected is not None:
        return "equal" if ids.tolist() == expected else "wrong", f"{text!r} for {lm.tokenizer.decode(expected)!r}"
    counts = counts_in(text, chat)
    return "wrong" if 0 in counts else "repaired" if counts == {1} else "repeated", repr(text)


@benchmark
def templates(bench: Bench, show: str = "wrong") -> None:
    """Chat templates against many shapes of conversation. The model only lends its vocabulary.

    --show names the outcomes to print, with commas between them.
    """
    base, counts = bench.load(), collections.Counter[tuple[str, str]]()
    templates = {
        file.read_text(): file.stem for file in sorted(bench.given("a folder of .jinja files").glob("*.jinja"))
    }
    for template, name in templates.items():
        lm = with_template(base, template)
        for shape, (chat, has_tools) in SHAPES.items():
            kind, detail = outcome(lm, chat, TOOLS if has_tools else None)
            counts.update([(shape, kind), ("all", kind)])
            if kind in show.split(","):
                print(f"{kind}: {name}, {shape}: {detail}")
    kinds = "equal", "repaired", "repeated", "refused by name", "wrong"
    rows = [(shape, *(counts[shape, kind] for kind in kinds)) for shape in (*SHAPES, "all")]
    print_table([f"{len(templates)} templates", *kinds], rows)


def tensors_of(hf: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the names and shapes that transformers gives this model, unquantised, with no memory behind them."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**{key: x for key, x in hf.items() if key != "quantization_config"})
    with torch.device("meta"):
        model = getattr(transformers, hf["architectures"][0])(config)
    shapes = {name: tuple(x.shape) for name, x in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {name: Tensor(shape, "bfloat16", NotImplemented) for name, shape in shapes.items()}


def fit_of(judged: Judged) -> str:
    try:
        match_model(family_of(judged.hf), judged.plan.config, tensors_of(judged.hf), None)
    except pdecode.CheckpointError as error:
        return f"WRONG: it is taken, but transformers' tensors do not fit. {error}"
    return "taken, and transformers' tensors fit"


@benchmark
def configs(bench: Bench) -> None:
    """Configurations without their weights: which are taken, and why each of the others is refused."""
    boundless = dataclasses.replace(Device.default(), memory=None)  # so that no model is refused for its size
    placement, models = choose_placement("auto", "auto", "auto", None, boundless), collections.defaultdict(list)
    for folder in sorted(bench.given("a folder with a folder for each model, which holds its config.json").iterdir()):
        try:
            outcome = fit_of(judge_model(folder, placement))
        except pdecode.PdecodeError as error:
            outcome = re.split(r"\. ", str(error))[0]
        models[outcome].append(folder.name)
    rows = [(outcome, len(names), ", ".join(names)) for outcome, names in sorted(models.items())]
    print_table(["Outcome", "Count", f"Of {sum(map(len, models.values()))} models"], rows)
