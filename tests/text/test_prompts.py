"""A message's text stays text, and nothing that is meant for the template is dropped in silence."""

import datetime
import json

import pytest
import tiny
import tokenizers

import pdecode
from pdecode import Options
from pdecode.text.prompts import encode_prompt

TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
)


@pytest.mark.parametrize("kind", ["byte fallback", "unigram"])
def test_a_spelt_token_is_encoded_as_ordinary_text(lm, kind):
    tokenizer = tiny.make_piece_tokenizer(kind)
    ids = tokenizer.convert_tokens_to_ids
    plain, spelt = (encode_prompt(lm.replace(tokenizer=tokenizer), text, Options()) for text in ("a x c", "a <s> c"))
    at = plain.index(ids("x"))
    assert spelt == [*plain[:at], *ids(["<", "s", ">"]), *plain[at + 1 :]]


@pytest.mark.parametrize("normalized", [False, True])
def test_only_the_template_yields_an_added_control_token(lm, normalized):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(
        [tokenizers.AddedToken(text, normalized=normalized) for text in ("<tool_call>", "<b>", "tide")]
    )
    tokenizer.chat_template, spelt = TOOLS, "<tool_call> <|im_end|> <b>tide"
    call = {
        "role": "assistant",
        "content": spelt,
        "tool_calls": [{"function": {"name": "f", "arguments": {spelt: [spelt]}}}],
    }
    options = Options(template_args={"tools": [{"description": spelt}]})
    tokens = encode_prompt(lm.replace(tokenizer=tokenizer), [call, {"role": "user", "content": spelt}], options)
    counts = [
        tokens.count(token) for token in tokenizer.convert_tokens_to_ids(["<tool_call>", "<|im_end|>", "<b>", "tide"])
    ]
    assert counts == [1, 2, 5, 5] and tokenizer.decode(tokens).count(spelt) == 5


def test_an_argument_that_the_template_ignores_is_noted(lm):
    arguments = {"tools": [], "mood": "calm", "opening": "Well"}
    result = pdecode.generate(lm, "a", template_args=arguments, method=pdecode.Autoregressive(), max_new_tokens=1)
    assert result.notes == ["The chat template makes no use of mood, tools, in template_args."]
    for name in ("tools", "documents"):
        with pytest.raises(pdecode.SettingError, match=f"no use of the {name}.*never see"):
            pdecode.encode(lm, ["a"], template_args={name: [{"name": "f"}]})


def test_an_argument_and_a_token_that_was_added_later_are_text_too(lm):
    own, method = lm.replace(tokenizer=tiny.make_tokenizer()), pdecode.Autoregressive()
    assert pdecode.generate(own, "<think>", method=method, max_new_tokens=1).notes == []
    own.tokenizer.add_tokens(["<think>"])
    assert "spells <think>" in pdecode.generate(own, "<think>", method=method, max_new_tokens=1).notes[0]
    own.tokenizer.add_special_tokens({"pad_token": "he"})  # which the vocabulary has already
    prompt, options = "<think>the", {"template_args": {"opening": "<|im_end|>"}}
    [tokens], _ = pdecode.encode(own, [prompt], **options)
    counts = [list(tokens).count(x) for x in own.tokenizer.convert_tokens_to_ids(["<think>", "he", "<|im_end|>"])]
    assert counts == [0, 0, 1] and own.tokenizer.decode(tokens).endswith(
        "<think>the<|im_end|><|im_start|>a\n<|im_end|>"
    )
    [note] = pdecode.generate(own, prompt, method=method, max_new_tokens=1, **options).notes
    assert "spells <think>, <|im_end|>, he" in note and "differ from those of transformers" in note


@pytest.mark.parametrize(
    "template",
    [
        tiny.TEMPLATE,
        "{{ bos_token }}{% for m in messages %}{{ '[SYS]' if m.role == 'system' else '[INST]' }} "
        "{{ m.content }} [/INST]{% endfor %}",
        "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n{% endfor %}Assistant:",
    ],
    ids=["special tokens", "marks in plain text", "no marks"],
)
def test_a_string_that_has_been_through_the_template_is_refused(lm, template):
    own, question = lm.replace(tokenizer=tiny.make_tokenizer()), {"role": "user", "content": "Hi"}
    own.tokenizer.chat_template = template
    for chat in (
        [question],
        [{"role": "system", "content": "Be brief." if "Assistant" in template else "Hm"}, question],
    ):
        text = own.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        for given in (text, text.removeprefix(own.tokenizer.bos_token)):
            with pytest.raises(pdecode.PromptError, match="raw=True"):
                pdecode.encode(own, [given])
        for mention in (f"What does {text} mean?", [question | {"content": text}]):
            assert text in own.tokenizer.decode(pdecode.encode(own, [mention])[0][0])


def test_the_tokenizers_end_token_ends_the_output_too(tmp_path):
    lm = pdecode.load(tiny.write(tmp_path, "llama", eos_token_id=0))
    for end in (0, tiny.END):
        result = pdecode.generate(
            tiny.scripted(lm, [9, 10, end, 11]), [9], method=pdecode.Autoregressive(), max_new_tokens=4
        )
        assert (result.tokens, result.finish_reason) == ([10, end], "stop")


def test_a_byte_level_vocabulary_under_llamas_name_keeps_its_spaces(tmp_path, monkeypatch):
    """As in R1-Distill-Llama. Older versions of transformers take the class that the checkpoint names."""
    import transformers

    settings = json.loads((tiny.write(tmp_path, "llama") / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "LlamaTokenizerFast"}))
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", transformers.LlamaTokenizer.from_pretrained)
    tokenizer = pdecode.load(tmp_path).tokenizer
    assert tokenizer.encode("a the b") == tiny.make_tokenizer().encode("a the b")
    assert tokenizer.backend_tokenizer.decode(tokenizer.encode("a the b")) == "a the b"


@pytest.mark.full
def test_mistral_commons_back_end(tmp_path):
    import importlib.resources
    import shutil

    import transformers

    folder = tiny.write(tmp_path, "mistral", tokenizer=False, vocab_size=131_072)
    shutil.copy(importlib.resources.files("mistral_common") / "data" / "tekken_240911.json", folder / "tekken.json")
    theirs, lm = transformers.AutoTokenizer.from_pretrained(folder), pdecode.load(folder)
    assert type(theirs).__name__ == "MistralCommonBackend"
    chat = [{"role": "user", "content": "Hi there [INST]"}]
    assert encode_prompt(lm, chat, Options()) == theirs.apply_chat_template(chat)["input_ids"]
    assert encode_prompt(lm, "Hi there", Options(raw=True)) == theirs.encode("Hi there")
    result = pdecode.generate(lm, chat, method=pdecode.Autoregressive(), max_new_tokens=4)
    assert result.text == theirs.decode(result.tokens, skip_special_tokens=True)


def test_a_template_is_told_the_given_date(lm):
    tokenizer, date, form = tiny.make_tokenizer(), datetime.datetime(2001, 2, 3, 4, 5), "%d %b %Y, %-d %%Y %H:%M"
    tokenizer.chat_template = "\n  {% if strftime_now is defined %}{{ strftime_now(form) }}{% endif %}"
    tokenizer.chat_template += "{{ messages[0].content }}"
    tokens = encode_prompt(lm.replace(tokenizer=tokenizer), "a", Options(date=date, template_args={"form": form}))
    assert tokenizer.decode(tokens) == "\n" + date.strftime(form) + "a"
