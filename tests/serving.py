"""A real server process, and the official clients for it."""

import base64
import http.client
import io
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import anthropic
import openai
from PIL import Image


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
            url, options = f"http://127.0.0.1:{port}", {"api_key": key, "max_retries": 0}
            with (
                openai.OpenAI(base_url=f"{url}/v1", **options) as client,
                anthropic.Anthropic(base_url=url, **options) as claude,
            ):
                yield SimpleNamespace(client=client, anthropic=claude, url=url, port=port, log=log, process=process)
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


def raw(server, method="POST", path="/v1/chat/completions", body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.read(), response.headers


def idle(server):
    until(lambda: json.loads(raw(server, "GET", "/health")[1]) == {"status": "ok", "busy": False, "waiting": 0})


def picture(size=(40, 30)):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    return image_at(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")


def image_at(url):
    return {"type": "image_url", "image_url": {"url": url}}
