"""The generate command, as a user runs it."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, command

import mlx_kimi

RAW = ["--prompt", "the rain", "--ignore-chat-template", "--max-tokens", "6"]


def test_json(tiny, load):
    result = json.loads(command("generate", "--model", tiny("k3-vq3r"), *RAW, "--budget", "1GB", "--json").stdout)
    model, tokenizer = load(tiny("k3-vq3r"))
    assert result["tokens"] == [step.token for step in mlx_kimi.stream_generate(model, tokenizer, "the rain", 6)]
    assert (result["text"], result["finish_reason"]) == (tokenizer.decode(result["tokens"]), "length")
    assert (result["prompt_tokens"], result["backend"]) == (len(tokenizer.encode("the rain")), model.backend)
    assert min(result["prompt_tps"], result["generation_tps"], result["experts"]["bytes_read"]) > 0
    assert set(result["experts"]) == {"reused", "prefetched", "missed", "bytes_read"}
    assert result["peak_memory_bytes"] <= result["plan"]["peak_bytes"] <= result["plan"]["budget_bytes"] == 10**9


@pytest.mark.parametrize(
    "start",
    [[sys.executable, "-m", "mlx_kimi.generate"], [Path(sys.executable).with_name("mlx_kimi.generate")]],
)
def test_stdout_has_only_the_answer(start, tiny, load):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "hi"}]
    wanted = mlx_kimi.generate(*load(tiny("k3")), chat, 20, thinking=False, temp=0.8, seed=3)
    flags = ["-p", "hi", "--system-prompt", "s", "--no-thinking", "-m", "20", "--temp", "0.8", "--seed", "3"]
    done = subprocess.run([*start, "--model", tiny("k3"), *flags], capture_output=True, check=True)
    assert wanted and done.stdout.decode() == wanted + "\n"
    assert b"tok/s" in done.stderr and b"Warning" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--budget", "46"], "46GiB"),
        (["--budget", "20MB"], "does not fit"),
        (["--trunk-bits", "3"], "ruins"),
        (["--context", "2"], "context is 2"),
        (["--io", "fast"], "mmap"),
        (["--dtype", "int8"], "bfloat16"),
        (["--backend", "cuda"], "metal"),
        (["--top-p", "95"], "top_p"),
    ],
)
def test_a_failure_is_one_message(flags, cause, tiny):
    done = command("generate", "--model", tiny("k3"), *RAW, *flags)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr


def test_ctrl_c_keeps_the_text(scratch_copy):
    flags = ["--model", scratch_copy("k3"), "-p", "the rain", "--ignore-chat-template"]
    line = [sys.executable, "-m", "mlx_kimi", "generate", *flags]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=_default_sigint) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=30)
    assert (process.returncode, errors.strip()) == (130, b"Interrupted.")


def _default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell ignores it for a suite that runs in the background


def test_the_example(tiny):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/stream.py", tiny("k3"), "hi"], capture_output=True, check=True
    )
    assert b"Budget" in done.stdout and b"bytes_read" in done.stdout
