"""Conversations: in Python, through a real pseudo-terminal, and replies that outlive their process."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import pexpect
import pytest
import tiny_k3
from PIL import Image
from rich.console import Console
from rich.live import Live
from support import invoke, passes, refusal, reported, scripted

import mlx_kimi
from mlx_kimi.cli.terminal import Screen
from mlx_kimi.utils.awake import awake

LONG = ["generate", "--ignore-chat-template", "--temp", "1", "--context", "4096"]


def test_resume_retry_save_and_load(tiny, load, tmp_path, capsys):
    model, tokenizer = load(tiny("k3"))
    sampling = {"thinking": False, "temp": 1.0, "seed": 2}
    wanted = mlx_kimi.generate(*load(tiny("k3")), [{"role": "user", "content": "hi"}], 30, **sampling)
    chat = mlx_kimi.Chat(model, tokenizer, max_tokens=10, **sampling)
    assert chat("hi").cut_by == "max_tokens" and "max_tokens" in capsys.readouterr().err
    with passes(model) as rows:
        chat.resume()
    chat.save(tmp_path / "a chat")
    model, _ = load(tiny("k3"))
    chat = mlx_kimi.Chat(model, tokenizer, max_tokens=10, **sampling)
    chat.load(tmp_path / "a chat")
    with passes(model) as more:
        assert chat.resume() == wanted == chat.messages[-1]["content"]
        assert chat.retry(seed=3, max_tokens=30) != wanted
    assert rows + more == [1] * (10 + 10 + 29) and len(chat.messages) == 2
    with pytest.raises(mlx_kimi.InputError, match="temp"):
        chat("refused", temp=-1)
    assert len(chat.messages) == 2
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(mlx_kimi.InputError, match="not a saved conversation"):
        chat.save(tmp_path / "notes")
    with pytest.warns(UserWarning, match="another model"):
        mlx_kimi.Chat(*load(tiny("brief"))).load(tmp_path / "a chat")


def test_a_tool_call_makes_the_round_trip_without_recomputing(tiny, load):
    model, tokenizer = load(tiny("linear"))
    call = '<|tool_calls_section_begin|><|tool_call_begin|>functions.now:0<|tool_call_argument_begin|>{"a":1}'
    script = scripted(tokenizer, f"ok{call}<|tool_call_end|><|tool_calls_section_end|>")
    chat = mlx_kimi.Chat(model, tokenizer, tools=[{"type": "function", "function": {"name": "now"}}])
    reply = chat("hi", logits_processors=[script])
    assert reply == "ok"
    assert [made["function"] for made in reply.tool_calls] == [{"name": "now", "arguments": '{"a":1}'}]
    with passes(model) as rows:
        chat.send_results("noon", max_tokens=1)
    assert rows == [1 + len(tokenizer.apply_chat_template(chat.messages[2:3]))]


@pytest.fixture
def terminal():
    """A function that starts `mlx_kimi chat` in a pseudo-terminal."""
    children = []

    def restore_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def spawn(*flags):
        line = ["-m", "mlx_kimi", "chat", *map(str, flags)]
        environment = os.environ | {"TERM": "xterm-256color"}
        children.append(
            pexpect.spawn(sys.executable, line, 60, env=environment, encoding="utf-8", preexec_fn=restore_sigint)
        )
        return children[-1]

    yield spawn
    for child in children:
        child.close(force=True)


def say(child, keys, *expected):
    """Types a line at the chat's next prompt, then waits for each expected pattern."""
    child.expect(r"\x1b\[\?2004h")  # the line editor is ready for a paste
    child.send(keys + "\r")
    for pattern in expected:
        child.expect(pattern)


def contents_of(path):
    return [message["content"] for message in json.loads(path.read_text())["messages"]]


def test_the_terminal(terminal, tmp_path):
    child = terminal("--max-tokens", "4")
    file = tmp_path / "my chat"
    say(child, "hat is a rivx\x7fer?\x01W", r"tok/s, \d+% hit rate, disk", "Cut by --max-tokens")
    say(child, "/continue", r"\[8 tokens")
    say(child, "/retry", r"\[4 tokens.* (\d+) of \1 prompt tokens cached")
    say(child, "\x1b[200~one\r/two\x1b[201~", r"\[4 tokens")
    say(child, "\x1b[A" * 5, r"\[4 tokens")  # two lines of the paste, two commands, and then the first message
    say(child, "/image absent.png", "takes no images")
    say(child, "/oops", "not a command")
    say(child, f"/save '{file}'", "Saved 6")
    assert contents_of(file)[::2] == ["What is a river?", "one\n/two", "What is a river?"]
    say(child, "/reset", "forgotten")
    say(child, "/retry", "no reply")
    say(child, f"/load {file}", "Loaded 6")
    say(child, "\x04", pexpect.EOF)
    assert child.wait() == 0


def test_ctrl_c_ends_the_reply_and_keeps_the_conversation(terminal, tiny, tmp_path):
    child = terminal("--model", tiny("odd"), "--no-thinking", "--backend", "ops", "--temp", "0.01", "--seed", "1")
    say(child, "hi", "3 tokens, ")
    child.sendintr()
    child.expect("Interrupted")
    say(child, f"/save {tmp_path / 'chat'}", "Saved 2")
    assert len(json.loads((tmp_path / "chat").read_text())["tokens"]) >= 3


def test_changing_settings_and_taking_turns_back(tiny, load, tmp_path):
    def talk(*lines):
        typed = "\n".join([*lines, f"/save {tmp_path / 'chat'}", "Q", "never sent", f"/save {tmp_path / 'chat'}\n"])
        done = invoke("chat", "--model", tiny("k3"), "-m", "6", "--seed", "1", "--temp", "0", input=typed)
        return json.loads((tmp_path / "chat").read_text())["messages"], done.stderr

    def reply(messages, **options):
        return mlx_kimi.generate(*load(tiny("k3")), messages, 6, **options)

    system, hi = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}
    messages, _ = talk("oops", "/undo", "/system Be brief.", "/THINKING off", "/temp 0,9", "hi")
    assert messages[:2] == [system, hi] and len(messages) == 3
    assert messages[2]["content"] == reply([system, hi], thinking=False, temp=0.9, seed=1) != ""
    greedy = reply([hi], thinking=False)
    once, twice = (talk("/thinking off", "hi", *["/retry"] * count)[0][1]["content"] for count in (1, 2))
    assert len({greedy, once, twice}) == 3
    messages, errors = talk("/undo", "/temp hot", "/temp -1", "/thinking maybe", "/system x", "/system")
    assert messages == [] and all(text in errors for text in ("no message", "needs a number", "on, off"))


def test_the_screen_renders_markdown_and_wraps_at_words():
    reply = "## Title\n\nSome **bold** words, <b>raw</b> and [red]tags[/red] " + "that wrap nicely " * 4
    reply += "\n\n- one\n- two\n\n```\nx = 1\n\ny = 2\n```\nThe end."

    def shown(piece_size):
        console = Console(file=io.StringIO(), width=30)
        screen = Screen(Live(console=console))
        for start in range(0, len(reply), piece_size):
            screen.write(reply[start : start + piece_size])
        screen.end_line()
        return [line.strip() for line in console.file.getvalue().splitlines() if line.strip()]

    lines = shown(1)
    assert lines == shown(7) == shown(len(reply)) and max(map(len, lines)) <= 30
    assert " ".join(lines).split() == reply.replace("- ", "• ").translate({ord(c): None for c in "#*`"}).split()


def test_an_image_in_the_chat(tmp_path):
    Image.new("RGB", (30, 30)).save(tmp_path / "a.png")
    lines = f"/image {tmp_path / 'b.png'}\n/image {tmp_path / 'a.png'}\nwhat?\nand?\n/save {tmp_path / 'chat'}\n"
    assert "Cannot read the image" in invoke("chat", "--model", tiny_k3.write(tmp_path), "-m", "2", input=lines).stderr
    first, _, second, _ = contents_of(tmp_path / "chat")
    assert ([part["type"] for part in first], second) == (["image", "text"], "and?")


def test_a_prompt_from_a_file_or_from_stdin(tiny, tmp_path):
    flags = ["generate", "--model", tiny("k3"), "-m", "4", "--no-thinking"]
    text = "é one\ntwo"
    (tmp_path / "prompt").write_bytes(f"{text}\n".replace("\n", "\r\n").encode("utf-16"))
    wanted = invoke(*flags, "-p", text).stdout
    assert invoke(*flags, "--prompt-file", tmp_path / "prompt").stdout == invoke(*flags, input=text).stdout == wanted
    assert "no prompt" in refusal(*flags)


def test_a_killed_reply_resumes_to_the_same_end(tiny, tmp_path):
    out = tmp_path / "night.txt"
    flags = [*LONG, "--model", tiny("odd"), "-m", "60"]
    slow_flags = [*flags, "--backend", "ops", "-p", "the rain", "--seed", "4", "-o", out]
    wanted = reported(*flags, "-p", "the rain", "--seed", "4")
    with subprocess.Popen(
        [sys.executable, "-m", "mlx_kimi", *map(str, slow_flags)], stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size > 9):
            time.sleep(0.005)
        process.kill()
    assert 9 < out.stat().st_size < len(wanted["text"].encode())
    with out.with_name("night.txt.resume").open("ab") as record:
        record.write(b"12")  # a line that was cut short
    assert "--resume" in refusal(*flags, "-p", "the rain", "-o", out)
    assert "another --prompt" in refusal(*flags, "-p", "the sun", "-o", out, "--resume")
    assert "another model" in refusal(*LONG, "-o", out, "--resume")
    assert "another kv_bits" in refusal(*flags, "--kv-bits", "16", "-o", out, "--resume")
    for max_tokens in (50, 60):
        result = reported(*flags, "-m", max_tokens, "-o", out, "--resume")
    assert result["tokens"] == wanted["tokens"] and out.read_bytes().decode() == wanted["text"]
    out.write_text("my edit")
    assert "edited" in refusal(*flags, "-m", "61", "-o", out, "--resume") and out.read_text() == "my edit"


def test_a_mac_stays_awake_only_within_the_block(tmp_path, monkeypatch):
    (tmp_path / "caffeinate").write_text(
        f'#!/bin/sh\necho $$ "$@" > {tmp_path}/a; mv {tmp_path}/a {tmp_path}/b; exec sleep 60'
    )
    (tmp_path / "caffeinate").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "platform", "darwin")
    with awake():
        for _ in range(1000):
            if (tmp_path / "b").exists():
                break
            time.sleep(0.01)
        pid, *flags = (tmp_path / "b").read_text().split()
        assert flags == ["-i", "-w", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_a_saved_chat_holds_its_state_and_resumes_with_its_original_options(tiny, load, tmp_path):
    model, tokenizer = load(tiny("k3"))
    file = tmp_path / "chat"
    chat = mlx_kimi.Chat(model, tokenizer, max_tokens=3, thinking_effort="low")
    wanted = chat("hi", max_tokens=6).reasoning
    chat.retry(max_tokens=3)
    mlx_kimi.generate(model, tokenizer, "another prompt", 2)
    chat.save(file)
    fresh, _ = load(tiny("k3"))
    other = mlx_kimi.Chat(fresh, tokenizer, max_tokens=3, thinking=False)
    other.load(file)
    with pytest.raises(mlx_kimi.InputError, match="thinking cannot change"):
        other.resume(thinking=False)
    with passes(fresh) as rows:
        assert other.resume().reasoning == wanted
    assert rows == [1, 1, 1]
    chat.reset()
    chat.save(file)
    assert not file.with_suffix(".state").exists()
    (tmp_path / "mine.state").write_text("mine")
    for name, cause in (("mine", "mine.state exists"), ("x" * 300, "too long")):
        with pytest.raises(mlx_kimi.Error, match=cause):
            chat.save(tmp_path / name)


def test_an_interrupted_retry_keeps_the_reply(load):
    chat = mlx_kimi.Chat(*load("demo"))
    reply = chat("What is a river?")
    with pytest.raises(KeyboardInterrupt):
        chat.retry(logits_processors=[Mock(side_effect=KeyboardInterrupt)])
    assert chat.messages[-1]["content"] == reply != ""


def test_the_files_of_a_reply(tmp_path):
    state = ["generate", "-p", "What is a river?", "--prompt-cache-file", tmp_path / "state"]
    assert "file of their own" in refusal(*state, "-o", tmp_path / "state")
    assert "cannot be a file" in refusal(*state, "-o", "~nobody of this name/answer")
    assert reported(*state, "-m", "0")["prompt_tokens"] == reported(*state, "-m", "1")["cached_tokens"] > 0
