"""A command as a process: full drives, signals, closed streams and forks. And what a model leaves behind in one."""

import json
import random
import signal
import subprocess
import sys
import threading
import time
import warnings

import mlx.core as mx
import pytest
from PIL import Image
from serving import serving, until
from test_vision import RGB, saved

import mlx_kimi
from mlx_kimi.engine.stop_strings import Stops
from mlx_kimi.server.guard import allowed_hosts, allowed_origins
from mlx_kimi.text.images import Preprocessor
from mlx_kimi.utils import macos

GENERATE = [sys.executable, "-m", "mlx_kimi", "generate"]
ENDLESS = ["-p", "a", "--ignore-chat-template", "--logit-bias", '{"97": 100}']
FORKED = """
import os, sys, threading, mlx_kimi
model, tokenizer = mlx_kimi.load("demo")
steps = mlx_kimi.stream_generate(model, tokenizer, "A river", 3)
next(steps)
thread = threading.Thread(target=model.lock.acquire)  # It is held during the fork.
thread.start()
thread.join()
if os.fork() == 0:
    calls = [lambda: mlx_kimi.generate(model, tokenizer, "a", 1), model.close, lambda: mlx_kimi.load("demo")]
    for call in [*calls, lambda: next(steps), lambda: model.next_logits([1], [])]:
        try:
            call()
        except mlx_kimi.Error as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
os._exit(0)
"""


def shell(redirections, *arguments, before=""):
    line = ["sh", "-c", f'{before} exec "$@" {redirections}', "sh", *GENERATE, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr
    return done


def test_side_files_that_cannot_be_written_do_not_lose_the_reply(tmp_path):
    flags = [*ENDLESS, "--prompt-cache-file", tmp_path / "state", "--json"]
    done = shell("", *flags, "-m", 4, "--trace", tmp_path / "trace", before="ulimit -f 0;")
    assert done.returncode == 0 and json.loads(done.stdout)["tokens"] == [97] * 4
    assert "Warning: The trace" in done.stderr and "Warning: The model's state is not saved" in done.stderr
    assert not list(tmp_path.glob("state*"))
    prepared = shell("", *flags, "-m", 0, before="ulimit -f 0;")
    assert prepared.returncode == 1 and "Cannot write" in prepared.stderr


def test_a_trace_that_is_cut_short_has_whole_lines(tmp_path):
    assert shell("", *ENDLESS, "-m", 40, "--trace", tmp_path / "trace", before="ulimit -f 1;").stdout == "a" * 40 + "\n"
    assert 0 < len([json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]) < 40


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_keeps_what_ctrl_c_keeps(number, tmp_path):
    output, state = tmp_path / "reply", tmp_path / "state"
    line = [*GENERATE, *ENDLESS, "--json", "-o", output, "--prompt-cache-file", state]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        until(lambda: output.exists() and output.stat().st_size > 3)
        process.send_signal(number)
        result = json.loads(process.communicate()[0])
    assert (process.returncode, result["finish_reason"]) == (128 + number, "error")
    assert result["text"].startswith("aaa") and number.name in result["error"] and state.exists()


def test_a_chat_ends_on_sigterm():
    line = [*GENERATE[:-1], "chat"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        next(text for text in process.stderr if b"/help" in text)
        time.sleep(0.1)
        process.terminate()
        assert process.wait(30) == 143


@pytest.mark.slow
def test_a_server_stops_gracefully_on_sighup():
    with serving() as server:
        server.client.models.list()
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(30) == 0 and "Traceback" not in server.log()


def test_closed_and_full_streams():
    assert "There is no prompt" in shell("<&-").stderr
    closed = shell(">&-", *ENDLESS, "-m", 2)
    assert closed.returncode == 1 and closed.stderr.endswith("Error: Cannot write to standard output: it is closed.\n")
    assert shell("2>&- <&-", *ENDLESS, "-m", 2).stdout == "aa\n"
    assert shell("| head -c 2", *ENDLESS).stdout == "aa"
    if sys.platform == "linux":
        full = shell(">/dev/full", "--help")
        assert full.returncode == 1 and "No space left" in full.stderr


@pytest.mark.parametrize("count", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_an_early_ctrl_c_gives_no_traceback(count):
    """The interrupt comes as a module is imported, so it does not depend on this machine's speed."""
    start = "import os, sys, runpy, itertools; n = itertools.count()"
    for index in range(count):
        hook = f"lambda event, _: event == 'import' and next(n) == {12 + 7 * index} and os.kill(os.getpid(), 2)"
        code = f"{start}; sys.addaudithook({hook}); runpy.run_module('mlx_kimi.generate', run_name='__main__')"
        done = subprocess.run([sys.executable, "-c", code, *ENDLESS, "-m", "2000"], capture_output=True, text=True)
        assert "Traceback" not in done.stderr and done.returncode in (0, 1, 130, -2), (index, done.stderr)


def test_a_forked_child_is_told_the_way_out():
    done = subprocess.run([sys.executable, "-c", FORKED], capture_output=True, text=True, timeout=120)
    assert done.stdout.count('get_context("spawn")') == 5, done.stderr


def test_the_last_model_to_close_restores_mlxs_limits(tiny, monkeypatch):
    limits = {"cache": 123, "wired": 456}

    def set_limit(name, size):
        previous, limits[name] = limits[name], size
        return previous

    monkeypatch.setattr("mlx_kimi.utils.mlx_limits._holders", {})  # Other tests may have left a model open.
    monkeypatch.setattr("mlx_kimi.utils.mlx_limits._original", [])
    monkeypatch.setattr(mx, "set_cache_limit", lambda size: set_limit("cache", size))
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: set_limit("wired", size))
    monkeypatch.setattr(macos, "wire_memory", lambda: set_limit("wired", 999))
    first, second = (mlx_kimi.load(tiny("brief"))[0] for _ in range(2))
    first.close()
    first.close()
    assert limits == {"cache": second.plan.buffer_cache_bytes, "wired": 999}
    second.close()
    assert limits == {"cache": 123, "wired": 456}
    with pytest.raises(ZeroDivisionError):
        mlx_kimi.load(tiny("brief"), progress=lambda *_: 1 / 0)
    assert limits == {"cache": 123, "wired": 456}


def test_decoding_an_image_silences_no_other_thread(monkeypatch):
    def open_while_another_warns(*arguments, **options):
        (thread := threading.Thread(target=warnings.warn, args=["from a thread"])).start()
        thread.join()
        return open_image(*arguments, **options)

    open_image = Image.open
    monkeypatch.setattr(Image, "open", open_while_another_warns)
    with pytest.warns(UserWarning, match="from a thread"):
        assert Preprocessor()(saved(RGB, "PNG")).pixels.any()


def test_hosts_and_origins_as_people_type_them():
    typed = ["Mac.local:8080", "http://studio/v1, [FE80::1]:80", "bücher.example"]
    assert allowed_hosts(typed) == {"mac.local", "studio", "[fe80::1]", "xn--bcher-kva.example"}
    typed = ["HTTPS://Example.com:443/", "localhost:3000", "app://obsidian.md", "*"]
    wanted = {"https://example.com", "http://localhost:3000", "https://localhost:3000", "app://obsidian.md", "*"}
    assert allowed_origins(typed) == wanted
    assert allowed_origins(["app://.", "safari-web-extension://3E9F"]) >= {"app://.", "safari-web-extension://3E9F"}
    for value in ("*.example.com", "example.com/chat", "name:port", "http://"):
        for parse in (allowed_hosts, allowed_origins):
            with pytest.raises(mlx_kimi.InputError, match="could never match"):
                parse([value])


def test_stop_strings_agree_with_a_plain_search():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab", k=rng.randint(1, longest)))

    for _ in range(2000):
        strings = [word(9) for _ in range(rng.randint(1, 3))]
        stops, text, shown = Stops(strings), "", ""
        while not stops.found and len(text) < 40:
            text += (piece := word(3))
            shown += stops.add(piece)
            starts = [text.find(string) for string in strings if string in text]
            partial = (at for at in range(len(text) + 1) if any(string.startswith(text[at:]) for string in strings))
            assert shown == text[: min(starts or partial)] and bool(stops.found) == bool(starts)
        assert stops.found or shown + stops.add("", last=True) + stops.add("c") == text + "c"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("try: hang_up()\n    finally: hang_up(); print('saved')", 129, "saved"),
        ("try: signal.raise_signal(2)\n    except KeyboardInterrupt: time.sleep(1.1); 1 / 0", 1, "ZeroDivisionError"),
    ],
)
def test_a_second_hangup_spares_the_save_and_an_old_ctrl_c_hides_no_crash(body, status, words):
    start = "import signal, time\nfrom mlx_kimi.__main__ import run\nhang_up = lambda: signal.raise_signal(1)"
    line = [sys.executable, "-c", f"{start}\n@run\ndef command():\n    {body}"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == status and words in done.stdout + done.stderr
