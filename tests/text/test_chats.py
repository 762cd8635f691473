"""Whatever a message holds reaches the model. Each template here is our own, with the habits of a published one."""

import json
import re

import numpy as np
import pytest
import tiny

import pdecode
from pdecode import Training
from pdecode.training.data import read_examples

_END = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
_CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
TEMPLATES = {
    "takes everything": _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text | trim }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}<tool_call>" + _CALL + "</tool_call>{% endfor %}<|im_end|>{% endfor %}" + _END,
    "strict about roles": _TOOLS + "{% for m in messages %}"
    "{{ raise_exception('Unexpected role') if m.role not in ('user', 'assistant', 'tool', 'system') }}"
    "{{ raise_exception('System first') if m.role == 'system' and not loop.first }}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls %}<tool_call>" + _CALL + "{% endfor %}<|im_end|>"
    "{% endfor %}" + _END,
    "turns alternate": "{% for m in messages %}{{ raise_exception('Alternate') if m.role != ('user', 'assistant')"
    "[loop.index0 % 2] }}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{% endfor %}" + _END,
    "one call and no text": _TOOLS + "{# <|start_header_id|> parameters #}{% for m in messages %}<|im_start|>"
    "{% if 'tool_calls' in m %}{{ raise_exception('One call') if m.tool_calls | length != 1 }}"
    "{% set c = m.tool_calls[0] %}" + _CALL + "{% elif m.role == 'tool' %}result {{ m.content | tojson }}"
    "{% else %}{{ m.role }} {{ m.content }}{% endif %}<|im_end|>{% endfor %}" + _END,
    "calls between turns": _TOOLS + "{% set seen = namespace(n=0) %}{% set first = messages[0] %}"
    "{% for m in messages[(first.role == 'system') | int:] %}"
    "{% if m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}"
    "{{ raise_exception('Ids') if c.id | length != 9 }}" + _CALL + "{% endfor %}{% elif m.role == 'tool' %}"
    "[RESULT]{{ m.tool_call_id }} {{ m.content }}{% else %}"
    "{{ raise_exception('Alternate') if m.role != ('user', 'assistant')[seen.n % 2] }}{% set seen.n = seen.n + 1 %}"
    "{{ first.content if first.role == 'system' and loop.last and m.role == 'user' }} {{ m.content }}<|im_end|>"
    "{% endif %}{% endfor %}",
    "a thought or text": _TOOLS + "{# <tool_call> arguments #}{% for m in messages %}{% if m.tool_calls %}"
    "{{ raise_exception('Not both') if m.content and m.thinking }}"
    "{% if not messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}"
    "{{ m.content or m.thinking }}{% endif %}{% set c = m.tool_calls[0] %}" + _CALL + "{% elif m.role != 'system' or "
    "loop.first %}{{ m.content if m.role != 'developer' }}{% endif %}<|im_end|>{% endfor %}" + _END,
    "arguments as text": _TOOLS + "{% for m in messages %}{{ m.role + m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function.name + c.function.arguments }}{% endfor %}<|im_end|>{% endfor %}" + _END,
    "parts only": "{% for m in messages %}{{ m.role }}{% for p in m.content %}{{ p['text'] }}{% endfor %}<|im_end|>"
    "{% endfor %}" + _END,
}
TOOLS = [
    {"type": "function", "function": {"name": x, "description": "", "parameters": {"type": "object"}}} for x in "fg"
]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*names, content="", spell=dict, **fields):
    calls = [
        {"id": f"{x}" * 9, "type": "function", "function": {"name": x, "arguments": spell(a=f"T{x}")}} for x in names
    ]
    return said("assistant", content, tool_calls=calls, **fields)


def result(name, content=None):
    return said("tool", f"TR{name}" if content is None else content, tool_call_id=name * 9)


def as_json(**arguments):
    return json.dumps(arguments)


ASK, AGAIN, REPLY, SYSTEM = said("user", "Ta"), said("user", "Tb"), said("assistant", "Tc"), said("system", "Td")
CHATS = {
    "instructions": [SYSTEM, said("developer", "Te"), ASK, REPLY, said("system", "Th"), AGAIN],
    "neighbours": [REPLY, ASK, AGAIN, said("assistant", "Te"), said("assistant", "Th")],
    "parts and names": [said("user", [{"type": "text", "text": x} for x in ("Ta ", "Tb")], name="Tn")],
    "one part": [said("user", [{"type": "text", "text": "Ta"}])],
    "an old thought, and no calls": [ASK, REPLY | {"reasoning_content": "old", "tool_calls": []}, AGAIN],
    "a call": [SYSTEM, ASK, calling("f"), result("f")],
    "as OpenAI's clients write it": [ASK, calling("f", content=None, spell=as_json, refusal=None), result("f")],
    "a thought and text before calls": [ASK, calling("f", "g", content="Te", reasoning="Th"), result("f"), result("g")],
    "two rounds": [ASK, calling("f", content="Te"), result("f"), calling("g", content="Th"), result("g"), REPLY, AGAIN],
    "JSON": [ASK, calling("f", "g"), result("f", {"a": "Te"}), result("g", [{"text": "Th", "type": "Tn"}])],
    "a function": [
        ASK,
        said("assistant", None, function_call={"name": "f", "arguments": '{"a": "Tf"}'}),
        said("function", "Te", name="f"),
    ],
}


def under(lm, template):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return lm.replace(tokenizer=tokenizer)


def shown(lm, chat, **options):
    return lm.tokenizer.decode(pdecode.encode(lm, [chat], **options)[0][0])


def is_whole(text, chat):
    garbled = re.search(r"""\\"|': '|"type": "text\"""", text)
    return not garbled and all(text.count(word) == 1 for word in re.findall(r"\bT[a-zR]+", json.dumps(chat)))


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_text_appears_once_and_as_transformers_has_it_where_that_loses_nothing(lm, name):
    own, compared = under(lm, name), 0
    for chat in CHATS.values():
        for tools in (None, TOOLS) if "tools" in TEMPLATES[name] else (None,):
            text, continued = shown(own, chat, tools=tools), chat[-1]["role"] == "assistant"
            assert is_whole(text, chat), text
            try:
                ending = {"add_generation_prompt": not continued, "continue_final_message": continued}
                theirs = own.tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, **ending)
            except Exception:
                continue
            if is_whole(theirs, chat):
                assert text == theirs
                compared += 1
    assert compared


def test_each_result_stands_with_its_own_call(lm):
    chat = [ASK, calling("f", "g"), result("g"), result("f")]
    for name, order in (
        ("takes everything", "Tf Tg TRf TRg"),
        ("one call and no text", "Tf TRf Tg TRg"),
        ("calls between turns", "Tf Tg TRg TRf"),  # which prints the ids
    ):
        assert re.findall(r"TR?[fg]", shown(under(lm, name), chat)) == order.split()
    unanswered = shown(under(lm, "one call and no text"), [ASK, calling("f", "g"), result("g")])
    assert re.findall(r"TR?[fg]", unanswered) == ["Tf", "Tg", "TRg"]


@pytest.mark.parametrize("name", ["takes everything", "one call and no text"])
@pytest.mark.parametrize(
    "value", [{"a": "é"}, [{"text": "a", "page": 1}], [{"type": "text", "text": "a", "n": 1}], [], 0]
)
def test_a_result_that_is_json_is_encoded_once(lm, name, value):
    text = shown(under(lm, name), [ASK, calling("f"), result("f", value)])
    assert re.search(r"(?:tool \n|result )(.*?)<\|im_end", text)[1] == json.dumps(value, ensure_ascii=False)


def test_a_thought_goes_back_in_the_models_marks(lm):
    own = under(lm, "{# <think> #}{% for m in messages %}{{ m.content }}|{% endfor %}")
    chat = [ASK, REPLY | {"reasoning_content": "old"}, AGAIN, calling("f", thinking="Th"), result("f")]
    assert shown(own, chat).startswith("Ta|Tc|Tb|<think>\nTh\n</think>\n\n<tool_call>\n")


def test_objects_and_arrays_are_read_as_their_plain_forms(lm):
    pytest.importorskip("openai")
    from openai.types.chat import ChatCompletionMessage

    own, message = under(lm, "takes everything"), calling("f", content=None, spell=as_json, reasoning_content="Th")
    expected = shown(own, [ASK, message, result("f")])
    for given in (
        ChatCompletionMessage(**message),
        message | {"tool_calls": np.array(message["tool_calls"]), "id": "x"},
    ):
        assert shown(own, [ASK, given, result("f")]) == expected


@pytest.mark.parametrize(
    "message, cause",
    [
        (said("user", [{"type": "image_url", "image_url": {"url": "a"}}]), "Message 2 holds an image"),
        (said("tool", [{"type": "image", "data": "a"}]), "Message 2 holds an image"),
        (said("user", "a", images=["a"]), "Message 2 holds an image"),
        (said("user", [{"type": "input_audio", "input_audio": {}}]), "Message 2 holds audio"),
        (said("user", [{"type": "tool_result", "content": "a"}]), "part of type 'tool_result'"),
        (said("user", "a", context="Lost"), "'context' of message 2"),
        (said("narrator", "Lost"), r"leaves out the text, 'Lost', of message 2 \(role 'narrator'\)"),
        (said("judge", "Lost"), "refused message 2.*Lost.*No judges"),
        (said("user", "a", reasoning_content="b"), "only the assistant's"),
        (calling("f"), "Add their results"),
        (calling("f", spell=lambda **_: "{"), "call in message 2 needs"),
        ({"role": "user"}, "Message 2 needs a 'content'"),
    ],
    ids=range(12),
)
def test_what_would_be_lost_is_refused_by_name(lm, message, cause):
    template = "{% for m in messages if m.role != 'narrator' %}{{ raise_exception('No judges') if m.role == 'judge' }}"
    with pytest.raises(pdecode.PromptError, match=cause):
        shown(under(lm, template + "{{ m.content }}{% endfor %}"), [ASK, message])


def test_a_training_row_keeps_its_last_thought_and_call(lm):
    own, chat = under(lm, TEMPLATES["takes everything"].replace(" {{ m.name }}\n", "{{ '\\n' }}")), [ASK, calling("f")]
    rows = [{"messages": [ASK, calling("f", reasoning_content="Th")], "tools": TOOLS}]
    rows.append({"messages": [ASK, REPLY | {"reasoning_content": "Th"}]})
    called, answered = read_examples(own, rows, Training(max_length=512))
    call = '<tool_call>{"name": "f", "arguments": {"a": "Tf"}}</tool_call>'
    assert own.tokenizer.decode(called.answer) == f"<think>Th</think>{call}<|im_end|>"
    assert own.tokenizer.decode(called.prompt) == shown(own, chat[:1], tools=TOOLS)
    assert own.tokenizer.decode(answered.answer) == "<think>Th</think>Tc<|im_end|>"


def test_a_run_that_an_earlier_release_began_keeps_its_examples(lm):
    own, chat = under(lm, "a thought or text"), [said("developer", "Te"), ASK, REPLY]
    [then], [now] = (read_examples(own, [{"messages": chat}], Training(), version=version) for version in (2, 3))
    assert then.prompt == own.tokenizer.apply_chat_template(chat[:2], add_generation_prompt=True, return_dict=False)
    assert then.answer == now.answer and "Te" in own.tokenizer.decode(now.prompt)
