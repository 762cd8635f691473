"""`pdecode serve` as a process, and `pdecode chat`."""

import io
import re
import signal
import subprocess
import sys

import httpx
import pytest
from engines import METHOD
from servers import CHAT, ENDLESS

import pdecode
from pdecode.cli import display, main

FLAGS = ["--method", "recycling:width=4"]


@pytest.fixture
def chat(monkeypatch, capsys, folder):
    def call(typed, *flags):
        monkeypatch.setattr(sys, "argv", ["pdecode", "chat", "--model", str(folder), *FLAGS, *flags])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == 0, err
        return out, err, [tuple(map(int, own)) for own in re.findall(r"prompt (\d+) tokens, (\d+) cached", err)]

    return call


def test_a_chat_remembers_its_turns_and_computes_only_what_is_new(chat, lm):
    out, err, prompts = chat("hi\n\nand \\\nnow\n/reset\nhi\n/exit\nunread\n", "--max-new-tokens", "6")
    first = pdecode.generate(lm, "hi", method=METHOD, max_new_tokens=6)
    messages = [{"role": "user", "content": "hi"}, first.message, {"role": "user", "content": "and \nnow"}]
    second = pdecode.generate(lm, messages, method=METHOD, max_new_tokens=6)
    assert out == "".join(result.text + "\n" for result in (first, second, first)) and err.count("tokens/s") == 3
    assert [size for size, _ in prompts] == [len(x.prompt_ids) for x in (first, second, first)]
    assert prompts[1][1] >= len(first.prompt_ids)


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(chat, monkeypatch):
    def interrupted(pieces):
        next(pieces)
        monkeypatch.setattr(display, "show_stream", show_stream)
        raise KeyboardInterrupt

    show_stream = display.show_stream
    monkeypatch.setattr(display, "show_stream", interrupted)
    _, err, prompts = chat("hi\n/reset\nhi\n", "--logit-bias", "70=100")
    assert re.findall("stopped|cut at the limit", err) == ["stopped", "cut at the limit"] and len(prompts) == 2


def test_a_full_context_drops_the_oldest_turns_and_a_question_that_is_too_long_is_refused(chat):
    _, err, prompts = chat(
        "".join(x * size + "\n" for x, size in zip("xyzw", (600, 600, 2000, 1))), "--max-new-tokens", "6"
    )
    assert err.count("no longer sees the first 1") == 1 and "leaves no room" in err
    assert prompts[1][0] == prompts[0][0] < prompts[2][0]


def test_serve_refuses_an_open_address_before_it_loads_a_model(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pdecode", "serve", "--host", "0.0.0.0", "--model", "/nowhere"])
    monkeypatch.delenv("PDECODE_API_KEY", raising=False)
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 2 and "needs an API key" in capsys.readouterr().err


@pytest.mark.full
def test_sigterm_finishes_what_is_running(folder):
    command = [sys.executable, "-m", "pdecode", "serve", "--model", folder, "--port", "0", "--api-key", "k", *FLAGS]
    with subprocess.Popen([*command, "--batch-size", "1"], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r" at (http\S+)/v1", line)))
            body, headers = ENDLESS | {"stream": True, "n": 8, "model": str(folder)}, {"authorization": "Bearer k"}
            with httpx.stream("POST", url + CHAT, json=body, headers=headers, trust_env=False, timeout=60) as response:
                process.send_signal(signal.SIGTERM)
                text = response.read().decode()
            assert text.count('"finish_reason":"length"') == 8 and text.endswith("[DONE]\n\n")
            assert process.wait(60) == 0
        finally:
            process.kill()
