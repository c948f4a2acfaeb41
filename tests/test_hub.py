"""Tests loading a model by its Hub id, against a local server."""

import socket
import subprocess

import pytest
from fake_hub import REPO, serving
from support import command

SHARD = "model-00002-of-000005.safetensors"


@pytest.fixture
def hub(scratch_copy, tmp_path):
    folder = scratch_copy("k3")
    (folder / "modeling_kimi.py").write_text("raise SystemExit")
    with serving(folder, tmp_path / "cache") as server:
        yield server


def generate(hub, model=REPO, *flags):
    flags = ["--model", model, "-p", "hi", "-m", "4", "--ignore-chat-template", *flags]
    return command("generate", *flags, env=hub.environment, stdin=subprocess.DEVNULL)


def test_download_then_run_from_the_cache_without_the_hub(hub, tmp_path):
    wanted = generate(hub, hub.folder).stdout
    assert generate(hub).stdout == wanted != ""
    assert not any(path.endswith(".py") for _, path in hub.requests)
    hub.requests.clear()
    assert (generate(hub).stdout, hub.requests) == (wanted, [])
    next(tmp_path.glob(f"cache/**/snapshots/*/{SHARD}")).unlink()  # as after an interrupted download
    assert generate(hub).stdout == wanted


def test_a_silent_hub_and_a_cache_that_lacks_only_a_spare_file(hub, tmp_path):
    (hub.folder / "notes.txt").write_text("not needed")
    wanted = generate(hub).stdout
    next(tmp_path.glob("cache/**/snapshots/*/notes.txt")).unlink()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert generate(hub).stdout == wanted != ""


def test_a_large_download_needs_consent(hub):
    hub.claimed_sizes[SHARD] = 10**15
    done = generate(hub)
    assert done.returncode == 1 and "1000.0 TB" in done.stderr and "--yes" in done.stderr
    assert "larger drive" in generate(hub, REPO, "--yes").stderr
    assert not any("/resolve/" in path for _, path in hub.requests)


def test_an_unknown_id(hub):
    done = generate(hub, "tiny/absent")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "tiny/absent is not a folder here" in done.stderr
