"""Runs several ranks as real processes on this machine, over MLX's ring back end."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from support import TOLERANCE, error, refusal, reported

FLAGS = ["-p", "the rain", "-m", "8", "--expert-cache", "min", "--no-thinking", "--json"]
COMMAND = [sys.executable, "-m", "mlx_kimi"]


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def ranks(tmp_path, *lines):
    """Starts a rank for each command line, as mlx.launch would. That tool is not used, since it kills any survivors."""
    hosts = tmp_path / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(len(lines))]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        started = []
        for rank, line in enumerate(lines):
            env = os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hosts)}
            started.append(stack.enter_context(subprocess.Popen(list(map(str, line)), env=env, **pipes)))
            stack.callback(started[-1].kill)
        yield started


def test_two_under_mlx_launch(tiny):
    launch = [Path(sys.executable).with_name("mlx.launch"), "-n", "2", "-p", str(free_ports(1)[0]), "--"]
    line = [*launch, *COMMAND, "generate", "--model", tiny("k3"), *FLAGS]
    done = subprocess.run(line, stdin=subprocess.PIPE, capture_output=True, text=True, timeout=120)
    got = json.loads(done.stdout)
    wanted = reported("generate", "--model", tiny("k3"), *FLAGS)
    assert got["tokens"] == wanted["tokens"] and "Rank 1 has finished" in done.stderr and "WARN" not in done.stderr
    needed = [sum(stats.values()) - stats["bytes_read"] for stats in (wanted["experts"], *got["experts_by_rank"])]
    assert needed[0] == needed[1] + needed[2] and min(needed) > needed[0] / 4


SCRIPT = """
import dataclasses, sys, mlx.core as mx, numpy as np, mlx_kimi
model, tokenizer = mlx_kimi.load(sys.argv[1], expert_cache="min")
np.save(sys.argv[2], model(mx.arange(30)[None]))
model.governor.adopt(dataclasses.replace(model.plan, block_rows=8))
np.save(sys.argv[2] + " in a sweep", model(mx.arange(30)[None]))
print(mlx_kimi.batch_generate(model, tokenizer, ["a", "the rain"], 5).token_ids)
"""


def test_three_that_have_only_their_shares(tiny, tmp_path):
    """Reading another rank's expert would find a hole, and fail."""
    shares = [tmp_path / f"share {rank}" for rank in range(3)]
    for rank, share in enumerate(shares):
        result = reported("mirror", "--model", tiny("k3-vq3r"), "--out", share, "--share", f"{rank}/3")
        assert result["experts"] == result["all_experts"] / 3
    bank = (shares[1] / "experts-L1.bin").read_bytes()
    assert not any(bank[: len(bank) // 3]) and any(bank)
    with ranks(tmp_path, *([sys.executable, "-c", SCRIPT, share, tmp_path / "three"] for share in shares)) as started:
        alone = subprocess.run([sys.executable, "-c", SCRIPT, tiny("k3-vq3r"), tmp_path / "one"], capture_output=True)
        outputs = [process.communicate(timeout=120) for process in started]
    assert [process.returncode for process in started] == [0] * 3, outputs
    assert [out for out, _ in outputs] == [alone.stdout.decode(), "", ""]
    assert (tmp_path / "three.npy").read_bytes() == (tmp_path / "one.npy").read_bytes()
    assert error(np.load(tmp_path / "three in a sweep.npy"), np.load(tmp_path / "one.npy")) <= TOLERANCE
    for command in (["generate", "-p", "hi"], ["verify"]):
        assert "share of rank 1 of 3" in refusal(*command, "--model", shares[1])


@pytest.mark.parametrize(("other", "cause"), [(["brief-other"], "model"), (["brief", "--dtype", "float16"], "--dtype")])
def test_ranks_that_differ_refuse_to_start(other, cause, tiny, tmp_path):
    lines = [[*COMMAND, "generate", *FLAGS, "--model", tiny(name), *flags] for name, *flags in (["brief"], other)]
    with ranks(tmp_path, *lines) as started:
        for process in started:
            out, err = process.communicate(timeout=120)
            assert (process.returncode, out) == (1, "") and f"Ranks 0 and 1 differ in their {cause}" in err


@pytest.mark.parametrize(("victim", "how"), [(0, signal.SIGKILL), (2, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_rank_that_dies_ends_the_others(victim, how, tiny, tmp_path):
    """A stopped process closes no socket, like a Mac whose cable is pulled."""
    impatient = "from mlx_kimi.ranks import link; link.join(); link.TIMEOUT_SECONDS = 4; "
    impatient += "from mlx_kimi.cli import main; main()"
    line = [sys.executable, "-c", impatient, "generate", "--model", tiny("brief"), "-p", "a", "--ignore-chat-template"]
    num_ranks = 3 if victim == 2 else 2
    with ranks(tmp_path, *[line] * num_ranks) as started:
        assert started[0].stdout.read(1)
        started.pop(victim).send_signal(how)
        for process in started:
            _, err = process.communicate(timeout=60)
            assert process.returncode == 1 and "has lost another rank" in err and "Traceback" not in err


def test_rank_0_alone_needs_the_users_files_and_ends_even_when_idle(tiny, tmp_path):
    hasty = "from mlx_kimi.cli import main, ranks; ranks.GRACE_SECONDS = 0; main()"
    line = [sys.executable, "-c", hasty, "chat", "--model", tiny("brief"), "--prompt-cache-file"]
    with ranks(tmp_path, [*line, tmp_path / "state"], [*line, tmp_path / "absent/state"]) as (first, second):
        assert "Budget" in first.stderr.readline()
        second.kill()
        assert first.wait(60) == 1 and "has lost another rank" in first.stderr.read()


def test_a_saved_states_settings_need_only_rank_0(tiny, tmp_path):
    line = [*COMMAND, "generate", "--model", tiny("brief"), "-p", "a", "-m", "1", "--json"]
    line += ["--prompt-cache-file", tmp_path / "state"]
    reported(*line[len(COMMAND) : -3], *line[-2:], "--trunk-bits", "5")
    with ranks(tmp_path, line, line) as (first, second):
        result = json.loads(first.communicate(timeout=120)[0])
        second.communicate(timeout=120)
    assert result["cached_tokens"] == result["prompt_tokens"] and second.returncode == 0
