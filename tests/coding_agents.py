"""Runs a real coding agent against the scripted server: `python coding_agents.py claude|codex BIN_FOLDER SCRATCH`.

`test_clients.py` starts this in a network namespace of its own, in which there is nothing but the loopback interface.
"""

import fcntl
import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

from serving import serving

_SET_INTERFACE_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41
THOUGHT = "I will look.<|close|>think<|sep|><|open|>response<|sep|>"
CODEX_SETTINGS = """
model = "k3"
model_provider = "mlx_kimi"
check_for_update_on_startup = false
analytics.enabled = false
[model_providers.mlx_kimi]
name = "mlx_kimi"
base_url = "{url}/v1"
env_key = "MLX_KIMI_API_KEY"
"""


def call(tool, key, value):
    return (
        f'<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="{tool}" index="1"<|sep|>'
        f'<|open|>argument key="{key}" type="string"<|sep|>{value}<|close|>argument<|sep|><|close|>call<|sep|>'
        "<|close|>tools<|sep|><|close|>message<|sep|>"
    )


def run_agent(agent, server, prompt):
    environment = {"PATH": os.environ["PATH"], "HOME": str(scratch / "home")}
    if agent == "claude":
        environment |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "dummy"}
        environment |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
        line = [programs / "claude", "-p", prompt]
    else:
        (scratch / "home/.codex/config.toml").write_text(CODEX_SETTINGS.format(url=server.url))
        environment["MLX_KIMI_API_KEY"] = "dummy"
        line = [programs / "codex", "exec", "--skip-git-repo-check", prompt]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = subprocess.run(line, cwd=scratch / "work", env=environment, timeout=500, **options).stdout
    print(output[-1500:], server.log())
    return output


agent, programs, scratch = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
assert [name for _, name in socket.if_nameindex()] == ["lo"]
with socket.socket() as control:
    fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", _UP_AND_RUNNING))
(scratch / "home/.codex").mkdir(parents=True)
(scratch / "work").mkdir()
(scratch / "work/note").write_text(f"[[{THOUGHT}The note says 4711.]]")
reading = call("Bash", "command", "cat note") if agent == "claude" else call("exec_command", "cmd", "cat note")

with serving("--context", "64k", "--api-key", "dummy", "--thinking", scripted=True) as server:
    assert (
        "The note says 4711." in run_agent(agent, server, f"Read the note. [[{THOUGHT}{reading}]]").rpartition("]]")[2]
    )
    counts = re.findall(r"([\d,]+) prompt tokens, ([\d,]+) cached", server.log())
    (first, _), (_, cached) = ([int(count.replace(",", "")) for count in pair] for pair in counts)
    assert cached > first and "Refused" not in server.log()  # the first prompt, and its reply too
with serving("--context", "1k", scripted=True) as server:
    recognized = "Prompt is too long" if agent == "claude" else "ran out of room in the model's context window"
    assert recognized in run_agent(agent, server, "Hello") and "the context is 1,024" in server.log()
