"""A fake Hugging Face Hub on the loopback interface, which serves one folder as one model."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPO, COMMIT = "tiny/model", "a" * 40


def _listed(name, data, size):
    """Returns a file's entry in the Hub's listing of a repository."""
    entry = {"type": "file", "path": name, "size": size, "oid": hashlib.sha1(b"blob %d\0" % size + data).hexdigest()}
    large = {"oid": hashlib.sha256(data).hexdigest(), "size": size, "pointerSize": 130}
    return entry | ({"lfs": large} if name.endswith((".safetensors", ".gguf")) else {})


class Handler(BaseHTTPRequestHandler):
    """Answers the Hub's API and download requests, with the faults that a test has queued.

    The server's `trouble` maps a substring of a URL path to a list of faults, one for each matching request: an HTTP
    status, "drop" or "stall" (after half of the body), "wrong" (reversed bytes), "no ranges", None for no fault, or a
    barrier, which holds the reply until other requests have come.
    """

    def do_GET(self):
        hub = self.server
        path = unquote(self.path.split("?")[0])
        hub.requests.append((self.command, path))
        files = {
            file.relative_to(hub.folder).as_posix(): file.read_bytes()
            for file in hub.folder.rglob("*")
            if file.is_file()
        }
        listed = {name: _listed(name, data, hub.claimed_sizes.get(name, len(data))) for name, data in files.items()}
        trouble = next((queue.pop(0) for part, queue in hub.trouble.items() if part in path and queue), None)
        status, headers = 200, {}
        if isinstance(trouble, int):
            status, body, headers = trouble, b"", {"Retry-After": 0}
        elif hub.repo not in path:
            status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in path:
            name = path.split("/", 5)[5]
            etag = listed[name].get("lfs", listed[name])["oid"]
            body, headers = files[name], {"ETag": f'"{etag}"', "X-Repo-Commit": hub.commit}
            if trouble != "no ranges" and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        elif "/tree/" in path:
            body = json.dumps(list(listed.values())).encode()
        else:
            body = json.dumps(
                {"id": hub.repo, "sha": path.partition("/revision/")[2].removeprefix("main") or hub.commit}
            ).encode()
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if trouble in ("drop", "stall"):
            body = body[: len(body) // 2]
        elif isinstance(trouble, threading.Barrier):
            trouble.wait(20)
        elif trouble == "wrong":
            body = body[::-1]
        if self.command == "GET":
            hub.bytes_sent += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body)
                if trouble == "stall":
                    self.rfile.read(1)  # Blocks until the client disconnects.

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, cache, repo=REPO):
    """Yields a running fake Hub. Its `environment` points a subprocess at it, with `cache` as the Hub's cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.folder = folder
        hub.repo = repo
        hub.commit = COMMIT
        hub.claimed_sizes = {}  # file name -> a false size for the listing
        hub.trouble = {}
        hub.requests = []
        hub.bytes_sent = 0
        kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        hub.environment = kept | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(cache)}
        hub.environment |= {
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
