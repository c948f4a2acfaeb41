"""A real server process, and the official client for it."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import openai


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def serving(*flags, scripted=False, key="none"):
    start = [Path(__file__).with_name("scripted_server.py")] if scripted else ["-m", "mlx_kimi"]
    line = [sys.executable, *start, "server", "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(line, stderr=file) as process:
        log = Path(file.name).read_text
        try:
            until(lambda: "Serving at" in log() or process.poll() is not None)
            assert process.poll() is None, log()
            port = int(re.search(r":(\d+)/v1", log())[1])
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0) as client:
                yield SimpleNamespace(client=client, port=port, log=log, process=process)
        finally:
            process.terminate()
            process.wait(30)


def user(content):
    return [{"role": "user", "content": content}]


def ask(server, content="What is a river?", client=None, **options):
    messages = user(content) if isinstance(content, str) else content
    return (client or server.client).chat.completions.create(model="demo", messages=messages, **options)


def said(server, *arguments, **options):
    return ask(server, *arguments, **options).choices[0].message.content
