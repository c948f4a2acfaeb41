"""A Hub on the loopback interface, which serves one folder as the model tiny/model."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO, COMMIT = "tiny/model", "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        hub.requests.append((self.command, path))
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        status, headers = 200, {}
        if REPO not in path:
            status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in path:
            name = path.rsplit("/", 1)[1]
            body, headers = files[name], {"ETag": f'"{digests[name]}"', "X-Repo-Commit": COMMIT}
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        elif "/tree/" in path:
            sizes = {name: len(data) for name, data in files.items()} | hub.claimed_sizes
            body = json.dumps(
                [{"type": "file", "path": n, "size": sizes[n], "oid": digests[n]} for n in files]
            ).encode()
        else:
            body = json.dumps({"id": REPO, "sha": COMMIT}).encode()
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            hub.bytes_sent += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, cache):
    """The server. Its `environment` points a process at it, with `cache` as the Hub's cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.folder, hub.requests, hub.claimed_sizes, hub.bytes_sent = folder, [], {}, 0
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
