"""Tool calls in each family's format. The templates here are our own, with the marks and layouts of the real ones."""

import enum
import json
from typing import Literal

import jsonschema
import pydantic
import pytest
import tiny
from marks import long, slow

import pdecode
from pdecode import Options, Sampling, generate, generate_batch
from pdecode.engine.request_state import RequestState, make_guide
from pdecode.engine.step import StepOutput
from pdecode.engine.tickets import Ticket
from pdecode.text.query import make_query
from pdecode.text.transcript import Transcript

METHOD = pdecode.Recycling(6)
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 9},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
        "exact": {"type": "boolean"},
        "unit": {"enum": ["C", "F", None]},
    },
    "required": ["city", "days"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}, {"name": "weather_now"}]
FIRST, SECOND = ("weather", {"city": "1 <é>", "days": 2, "exact": True}), ("weather_now", {})
ARGUMENTS = json.dumps(FIRST[1], ensure_ascii=False)
AS_JSON = f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "weather_now", "arguments": {}}'
TAGS = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in FIRST[1].items())
HARMONY = "<|start|> <|channel|> <|message|> <|end|> <|return|> <|call|> <|constrain|>"
THOUGHT = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
FORMATS = {  # its added tokens, what marks its template, a turn, and the text and calls of that turn
    "qwen": (
        "<tool_call> </tool_call>",
        "<tool_call> arguments",
        "Ok\n" + "\n".join(f"<tool_call>\n{x}\n</tool_call>" for x in AS_JSON),
        "Ok",
        2,
    ),
    "qwen, in plain text": (
        "",
        "<tool_call> arguments",
        f"a <tool\n<tool_call>\n{AS_JSON[0]}\n</tool_call>",
        "a <tool",
        1,
    ),
    "qwen3.5": (
        "<tool_call> </tool_call>",
        "<tool_call> <function= <parameter=",
        f"<tool_call>\n<function=weather>\n{TAGS}</function>\n</tool_call>\n<tool_call>\n<function=weather_now>\n</function>\n</tool_call>",
        "",
        2,
    ),
    "llama": (
        "<|python_tag|>",
        "<|start_header_id|> parameters",
        f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}',
        "",
        1,
    ),
    "mistral nemo": (
        "[TOOL_CALLS]",
        "[TOOL_CALLS]",
        f'[TOOL_CALLS][{AS_JSON[0][:-1]}, "id": "abcdefghi"}}, {AS_JSON[1]}]',
        "",
        2,
    ),
    "mistral": (
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
        "[TOOL_CALLS] [ARGS]",
        f"Ok[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather_now[CALL_ID]abcdefghi[ARGS]{{}}",
        "Ok",
        2,
    ),
    "granite": ("<|tool_call|>", "<|tool_call|>", f"<|tool_call|>[{AS_JSON[0]}]", "", 1),
    "granite, with a tag": ("<|tool_call|>", "<|tool_call|>", f"<tool_call>[{AS_JSON[0]}]", "", 1),
    "gemma": (
        '<|tool_call> <tool_call|> <|"|> <|tool_response>',
        "<|tool_call> call:",
        'Ok<|tool_call>call:weather{city:<|"|>1 <é><|"|>,days:2,exact:true}<tool_call|>'
        "<|tool_call>call:weather_now{}<tool_call|>",
        "Ok",
        2,
    ),
    "lfm": (
        "<|tool_call_start|> <|tool_call_end|>",
        "List of tools",
        "Ok<|tool_call_start|>[weather(days=2, city='1 <é>', exact=True), weather_now()]<|tool_call_end|>",
        "Ok",
        2,
    ),
    "olmo": (
        "<function_calls> </function_calls>",
        "<function_calls>",
        '<function_calls>weather(city="1 <é>", days=2, exact=true)\nweather_now()</function_calls>',
        "",
        2,
    ),
    "gpt-oss, from its analysis": (
        HARMONY,
        "<|channel|> functions.",
        f"{THOUGHT}<|channel|>analysis to=functions.weather code<|message|>{ARGUMENTS}",
        "",
        1,
    ),
    "gpt-oss": (
        HARMONY,
        "<|channel|> functions.",
        f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        "",
        1,
    ),
    "gpt-oss, as its template": (
        HARMONY,
        "<|channel|> functions.",
        f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}",
        "",
        1,
    ),
}
TEMPLATE = (
    "{# SIGNS #}{{ tools | map(attribute='function.name') | join(' ') }}"
    "{% for m in messages %}<|im_start|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ m.tool_call_id or '' }}<|im_end|>{% endfor %}"
)


def speaking(lm, name, template=TEMPLATE, thinking=False):
    marks, signs, *_ = FORMATS[name]
    tokenizer = tiny.make_tokenizer(thinking)
    tokenizer.add_tokens(marks.split(), special_tokens="qwen" not in name)
    tokenizer.chat_template = template.replace("SIGNS", signs) + "<|start|>assistant" * ("gpt" in name)
    return lm.replace(tokenizer=tokenizer)


def followed(lm, text, **options):
    """What a stream shows and the calls, if the constraint allows the text."""
    query = make_query(lm, "a", Options(tools=TOOLS, **options))
    guide, transcript, shown = make_guide(lm, query), Transcript(query), ""
    for token in [*lm.tokenizer.encode(text, add_special_tokens=False), tiny.END]:
        if not guide.cursor.push(token):
            return None
        transcript.read([token])
        shown += transcript.news().text
    transcript.finish()
    assert (query.answer or guide.chart().complete) and shown + transcript.news().text == transcript.text
    return transcript.text, query.calls.read(guide.cursor.text(), True)[0]


@pytest.mark.parametrize("name", FORMATS)
def test_a_stream_has_each_call_once_it_is_whole(lm, name):
    own, (*_, turn, _, count), events = speaking(lm, name), FORMATS[name], []
    request = RequestState(
        own, 0, make_query(own, "a", Options(tools=TOOLS)), events.append, Ticket(events.append, True)
    )
    *tokens, end = *own.tokenizer.encode(turn, add_special_tokens=False), tiny.END
    for passes, token in enumerate(tokens, 1):
        request.update(StepOutput(pdecode.Status.RUNNING, passes, 0, [token], None, [passes], [0] * 3))
    early = [call for piece in events for call in piece.tool_calls]
    if not request.ended:
        request.update(StepOutput(pdecode.Status.STOP, passes + 1, 0, [end], None, [passes + 1], [0] * 3))
    request.conclude("", 0)
    *pieces, result = events
    assert [call for piece in pieces for call in piece.tool_calls] == result.tool_calls
    assert len(result.tool_calls) == count and len(early) >= count - 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_turn_as_the_model_would_write_it(lm, name):
    own, (*_, turn, text, count) = speaking(lm, name), FORMATS[name]
    words = (f"{THOUGHT}<|channel|>final<|message|>" if "gpt" in name else "") + 'So {"a": 1} <tool_\n'
    assert followed(own, turn) == (text, [FIRST, SECOND][:count])
    assert followed(own, words) == followed(own, words, tool_choice="none") == ('So {"a": 1} <tool_\n', [])
    assert followed(own, turn.replace("2", "9")) is None and followed(own, turn.replace("weather", "other")) is None
    assert followed(own, turn, tool_choice="none") is None and followed(own, words, tool_choice="required") is None
    assert followed(own, turn, tool_choice="weather_now") is None
    assert (followed(own, turn, parallel_tool_calls=False) is None) == (count == 2)


@pytest.mark.parametrize("name", FORMATS)
def test_a_turn_is_calls_or_an_answer_that_fits_its_schema(lm, name):
    own, (*_, turn, text, count) = speaking(lm, name), FORMATS[name]
    before, schema = (
        f"{THOUGHT}<|channel|>final<|message|>" * ("gpt" in name),
        pdecode.JsonSchema({"required": ["name"]}),
    )
    assert followed(own, turn.removeprefix(text), constraint=schema) == ("", [FIRST, SECOND][:count])
    for answer in ('{"name": "weather"}', '{"name": "other", "parameters": 1}', "1"):
        assert followed(own, before + answer, constraint=schema) == (answer, [])
        assert followed(own, before + answer, constraint=schema, tool_choice="required") is None
    assert followed(own, before + "{}", constraint=schema) is followed(own, before + "So", constraint=schema) is None
    assert followed(own, turn.removeprefix(text), constraint=schema, tool_choice="none") is None or name == "llama"
    assert not text or followed(own, turn, constraint=schema) is None


@pytest.mark.parametrize("marks_are_tokens", [True, False])
@pytest.mark.parametrize("name", [name for name in FORMATS if "gpt" not in name])
def test_a_call_follows_a_thought_or_ends_it(lm, name, marks_are_tokens):
    own, (*_, turn, text, count) = speaking(lm, name, "{# <think> #}" + TEMPLATE, marks_are_tokens), FORMATS[name]
    turn, calls = turn.removeprefix(text).lstrip(), [FIRST, SECOND][:count]
    for choice in ("auto", "required"):
        assert followed(own, f"<think>a <tool_call> tag</think>\n\n{turn}", tool_choice=choice) == ("", calls)
        assert followed(own, f"<think>hm\n{turn}", tool_choice=choice) == ("", calls)
    schema = pdecode.JsonSchema({"type": "integer"})
    assert followed(own, "<think>hm</think>\n\n12", constraint=schema) == ("12", [])


def test_only_the_allowed_tools_may_be_called(lm):
    own, turn = speaking(lm, "qwen"), "<tool_call>\n{}\n</tool_call>".format

    def choice(mode):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "weather_now"}}]}
        return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    assert followed(own, "\n".join([turn(AS_JSON[1])] * 2), **choice("required")) == ("", [SECOND] * 2)
    assert followed(own, turn(AS_JSON[0]), **choice("auto")) is followed(own, "So", **choice("required")) is None
    assert followed(own, "So", **choice("auto")) == ("So", [])


def test_gemmas_turn_of_calls_ends_where_it_asks_for_the_results(lm):
    own = speaking(lm, "gemma")
    assert own.tokenizer.vocab["<|tool_response>"] in make_query(own, "a", Options(tools=TOOLS)).stop_tokens


def test_an_answer_may_be_closed_in_time_and_a_call_may_not(lm):
    own, schema = (
        speaking(lm, "qwen"),
        pdecode.JsonSchema({"type": "array", "items": {"const": 1}, "uniqueItems": False}),
    )
    options = {"tools": TOOLS, "constraint": schema, "close_in_time": True, "method": METHOD, "max_new_tokens": 12}
    answer, call = (
        generate(own, "a", sampling=Sampling(logit_bias={own.tokenizer.vocab[x]: 99.0 for x in liked}), **options)
        for liked in ("[1,", ["<tool_call>"])
    )
    assert answer.valid and answer.closing_text and set(json.loads(answer.text)) == {1} and answer.tool_calls == []
    assert (call.valid, call.text, call.tool_calls, call.closing_text) == (False, "", [], "")


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in FORMATS if "," not in name or "plain" in name])
def test_a_hostile_model_makes_valid_calls(lm, name):
    own, options = speaking(lm, name), {"tools": TOOLS, "sampling": Sampling(4.0), "max_new_tokens": 480}
    results = generate_batch(own, ["a"], n=8, tool_choice="required", method=METHOD, seed=0, batch_size=8, **options)
    for result in results:
        assert result.text == "" and (result.finish_reason == "length" or (result.valid and result.tool_calls))
        assert result.tool_calls or name == "gpt-oss"  # whose thought may take all the tokens
        for call in result.tool_calls:
            jsonschema.validate(call.arguments, WEATHER if call.name == "weather" else {"maxProperties": 0})
    assert {call.name for result in results for call in result.tool_calls} == {"weather", "weather_now"}
    options |= {"tool_choice": "required", "seed": results[0].seed, "method": pdecode.Autoregressive()}
    *pieces, last = pdecode.stream(own, "a", **options)
    assert last.result.tool_calls == results[0].tool_calls and not any(piece.text for piece in pieces)
    assert [call for piece in pieces for call in piece.tool_calls] == results[0].tool_calls


def terse(lm, temperature=4.0):
    """Under these settings a hostile model likes to end a string, and has no taste for spaces."""
    spaces = [token for token in range(len(lm.tokenizer)) if lm.tokenizer.decode([token]).isspace()]
    return Sampling(temperature, logit_bias=dict.fromkeys(spaces, -40.0) | {lm.tokenizer.vocab['"']: 16.0})


@pytest.mark.parametrize("name", [*slow("qwen", "qwen3.5", "gpt-oss"), *long("mistral", "llama")])
def test_a_call_is_whole_or_it_is_not_returned(lm, name):
    """The path may end after any of its parts, so a grammar could close it early."""
    path = {"type": "string", "pattern": "^/data(/[a-z]){0,4}$"}
    tools = [{"name": "rm", "parameters": {"properties": {"path": path}, "required": ["path"]}}]
    eager = terse(lm, 0.0).updated(logit_bias={**terse(lm).logit_bias, lm.tokenizer.vocab["/"]: 99.0})
    options = {"tools": tools, "tool_choice": "rm", "sampling": eager, "method": METHOD, "thinking": False}
    own, limits = speaking(lm, name), list(range(1, 100))
    for closes in (False, True):
        *cut, whole = generate_batch(
            own, ["a"] * 99, max_new_tokens=limits, batch_size=8, close_in_time=closes, **options
        )
        [call] = whole.tool_calls
        assert whole.valid and call.arguments["path"].count("/") == 5
        assert {len(result.tool_calls) for result in cut} == {0, 1}
        for result in cut:
            assert result.tokens == whole.tokens[: len(result.tokens)] and (result.tool_calls or not result.valid)
            assert [x.arguments for x in result.tool_calls] in ([], [call.arguments])


def test_a_call_that_fails_its_schema_is_not_returned(lm):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    tools = [{"name": "f", "parameters": {"properties": {"a": twins}, "required": ["a"]}}]
    options = {"tool_choice": "f", "sampling": terse(lm), "method": METHOD, "max_new_tokens": 110}
    result = generate(speaking(lm, "qwen"), "a", tools=tools, seed=0, **options)
    assert (result.tool_calls, result.valid, result.finish_reason) == ([], False, "invalid")
    assert "non-unique" in result.notes[-1] and '{"a": [1, 1]}' in result.notes[-1]


def test_text_is_free_and_may_be_stopped(lm):
    own, options = speaking(lm, "qwen"), {"tools": TOOLS, "method": METHOD, "max_new_tokens": 30}
    options["sampling"] = Sampling(logit_bias=dict.fromkeys(lm.tokenizer.convert_tokens_to_ids(list("abcdefgh")), 50.0))
    result = generate(own, "a", **options)
    free = generate(own, pdecode.encode(own, ["a"], tools=TOOLS)[0][0], **options | {"tools": None})
    assert (result.text, result.tool_calls, free.tool_calls) == (free.text, [], None) and len(free.text) == 30
    stopped = generate(own, "a", stop=free.text[9:12], **options)
    assert (stopped.text, stopped.finish_reason) == (free.text.partition(free.text[9:12])[0], "stop")


class Unit(enum.Enum):
    CELSIUS = "C"


class Place(pydantic.BaseModel, extra="forbid"):
    city: str


def forecast(place: Place, days: int = 1, unit: Unit = Unit.CELSIUS, mode: Literal["a", "b"] | None = None):
    """Tells the weather.

    Args:
        days: How far ahead.
    """


def test_a_typed_function_is_a_tool(lm):
    [tool] = Options(tools=[forecast]).tools
    schema = json.loads(tool.parameters)
    assert (tool.name, tool.description, schema["required"]) == ("forecast", "Tells the weather.", ["place"])
    assert schema["properties"]["days"] == {"type": "integer", "default": 1, "description": "How far ahead."}
    for name in ("qwen", "qwen3.5"):
        options = {"tool_choice": "forecast", "method": METHOD, "max_new_tokens": 180, "sampling": terse(lm)}
        [call] = generate(speaking(lm, name), "a", tools=[forecast], seed=0, **options).tool_calls
        pydantic.validate_call(forecast)(**call.arguments)


def test_calls_and_results_go_back_as_messages(lm):
    def rendered(own, *messages):
        chat = [{"role": "user", "content": "q"}, *messages]
        return own.tokenizer.decode(pdecode.encode(own, [chat], tools=TOOLS)[0][0]).partition("q<|im_end|>")[2]

    own = speaking(lm, "mistral")
    result = generate(own, "a", tools=TOOLS, tool_choice="weather_now", method=METHOD, max_new_tokens=110)
    [call] = result.tool_calls
    answer = {"role": "tool", "tool_call_id": call.id, "content": {"t": "[ARGS]"}}
    expected = f'<|im_start|>{call.id}{{}}<|im_end|><|im_start|>{{"t": "[ARGS]"}}{call.id}<|im_end|>'
    as_openai = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": "{}"}}
    for said in (
        result.message,
        *({"role": "assistant", "content": None, "tool_calls": [x]} for x in (call, as_openai)),
    ):
        assert rendered(own, said, answer) == expected
    renamed = rendered(
        own, result.message | {"tool_calls": [as_openai | {"id": "call_1"}]}, answer | {"tool_call_id": "call_1"}
    )
    assert len(renamed) == len(expected) and renamed.count(renamed[12:21]) == 2

    forgetful = speaking(
        lm, "qwen", "{# SIGNS #}{{ tools[0].type }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    assert rendered(forgetful, result.message, answer).startswith(f"<tool_call>\n{AS_JSON[1]}\n</tool_call><|im_end|>")


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [TOOLS[1]] * 2}, "Two tools"),
        ({"tools": [{"name": "a b"}]}, "only letters"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "of an object"),
        ({"tools": [{"name": "a", "parameters": {"$ref": "#/b"}}]}, "The tool 'a'.*does not exist"),
        ({"tools": TOOLS, "tool_choice": "other"}, "one of auto, required, none, weather"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "raw": True}, "chat template"),
        ({"tools": TOOLS, "template_args": {"tools": TOOLS}}, "cannot be combined"),
        ({"tools": TOOLS, "template_args": {"chat_template": tiny.TEMPLATE}}, "template has no tools"),
        ({"tools": TOOLS, "template_args": {"chat_template": "{{ tools }}"}}, "not one of Qwen's"),
        ({"tools": [{"name": "a", "parameters": {"path": "string"}}]}, "The tool 'a'.*not a JSON Schema"),
    ],
    ids=range(12),
)
def test_refusals(lm, options, cause):
    with pytest.raises(pdecode.PdecodeError, match=cause):
        generate(speaking(lm, "qwen"), "a", **options)


@pytest.mark.full
@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_in_a_batch_job(lm, tmp_path, output):
    own, options = speaking(lm, "qwen"), {"method": METHOD, "max_new_tokens": 110, "seed": 0, "ordered": True}
    options["sampling"] = terse(lm)
    rows = [{"prompt": "a", "tool_choice": "weather"}, {"prompt": "b", "tools": json.dumps(TOOLS[1:])}]
    pdecode.run_batch(own, rows, tmp_path / output, tools=TOOLS, tool_choice="required", **options)
    [first], [second, *_] = (record["tool_calls"] for record in pdecode.read_records(tmp_path / output))
    jsonschema.validate(first["arguments"], WEATHER)
    assert (second["name"], second["arguments"]) == SECOND
    with pytest.raises(pdecode.PdecodeError, match="tools"):
        pdecode.run_batch(own, rows, tmp_path / output, tools=TOOLS[:1], tool_choice="required", **options)


@pytest.mark.full
def test_in_openai_batch_files(lm, tmp_path):
    from openai.types.chat import ChatCompletion

    named = {"type": "function", "function": {"name": "weather_now"}}
    body = {"messages": [{"role": "user", "content": "a"}], "tools": TOOLS, "tool_choice": named}
    wider = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    loose = {"messages": body["messages"], "response_format": {"type": "json_schema", "json_schema": {"schema": wider}}}
    rows = [
        {"custom_id": str(n), "method": "POST", "url": "/v1/chat/completions", "body": x}
        for n, x in enumerate((body, loose))
    ]
    pdecode.run_batch(
        speaking(lm, "qwen"), rows, tmp_path / "o.jsonl", file_format="openai", method=METHOD, ordered=True
    )
    called, invalid = (
        ChatCompletion.model_validate(x["response"]["body"]).choices[0]
        for x in pdecode.read_records(tmp_path / "o.jsonl")
    )
    [call] = called.message.tool_calls
    assert (called.finish_reason, called.message.content, call.function.arguments) == ("tool_calls", None, "{}")
    assert invalid.finish_reason == "content_filter" and "non-unique" in invalid.notes[-1]


@pytest.mark.long
def test_a_real_loop_of_three_turns_with_thinking():
    def find_port(ship: str) -> dict:
        """Tells in which port a ship lies."""
        return {"port": "Brest"}

    def high_tide(port: str) -> dict:
        """Tells the time of the next high tide in a port."""
        return {"time": "17:42"}

    lm, tools = pdecode.load("HuggingFaceTB/SmolLM3-3B"), {x.__name__: x for x in (find_port, high_tide)}
    system = "/think Think briefly. Call one tool at a time. Results come back as JSON. Then answer in words."
    chat, calls = [{"role": "user", "content": "When is the next high tide where the ship Aurora lies?"}], []
    cache = pdecode.PromptCache()
    for _ in range(3):
        options = {"tools": list(tools.values()), "thinking": True, "system": system, "parallel_tool_calls": False}
        result = generate(lm, chat, max_new_tokens=900, cache=cache, **options)
        print(result.reasoning, result.text, result.tool_calls)
        assert result.reasoning and result.valid
        calls += [(call.name, call.arguments) for call in result.tool_calls]
        chat.append(result.message)
        chat += [
            {"role": "tool", "tool_call_id": x.id, "content": tools[x.name](**x.arguments)} for x in result.tool_calls
        ]
    assert calls == [("find_port", {"ship": "Aurora"}), ("high_tide", {"port": "Brest"})] and "17:42" in result.text
