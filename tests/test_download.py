"""Tests `mlx_kimi.download` against a local server that misbehaves."""

import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from fake_hub import COMMIT, REPO, serving
from support import command, contents, patch_bytes

from mlx_kimi import InputError
from mlx_kimi.checkpoint import hashes
from mlx_kimi.checkpoint.gguf.names import choose_build

SHARD = "model-00002-of-000004.safetensors"


@pytest.fixture
def hub(scratch_copy, tmp_path):
    folder = scratch_copy("brief")
    (folder / "figures").mkdir()
    (folder / "figures/an unlisted näme.txt").write_text("x")
    (folder / "empty").touch()
    with serving(folder, tmp_path / "cache") as server:
        server.out = tmp_path / "my drive/k3"
        yield server


def download(hub, *flags):
    return command("download", "--model", REPO, "--out", hub.out, *flags, env=hub.environment)


def arrived(hub):
    return {name: data for name, data in contents(hub.out).items() if name != ".download.json"}


def test_through_drops_refusals_and_wrong_bytes(hub, tmp_path):
    hub.trouble = {SHARD: [429, "drop", 503, "drop", "no ranges"], "config.json": ["wrong"], "/tree/": [429]}
    hub.trouble["00003"] = ["drop", "wrong", "drop"]
    assert json.loads(download(hub, "--json").stdout)["commit"] == COMMIT
    assert arrived(hub) == contents(hub.folder) and not any(hub.trouble.values())
    assert not (tmp_path / "cache/hub").exists()


def test_a_kill_loses_no_bytes_and_the_commit_stays(hub):
    hub.trouble = {SHARD: ["stall"]}
    size = (hub.folder / SHARD).stat().st_size
    line = [sys.executable, "-m", "mlx_kimi", "download", "--model", REPO, "--out", hub.out]
    draft = hub.out / f"{SHARD}.part"
    with subprocess.Popen(line, env=hub.environment) as process:
        while process.poll() is None and not (draft.exists() and draft.stat().st_size == size // 2):
            time.sleep(0.02)
        assert "already using" in download(hub).stderr
        process.kill()
    held = sum(len(data) for name, data in arrived(hub).items() if not name.startswith("."))
    hub.commit = "b" * 40
    hub.bytes_sent = 0
    hub.requests.clear()
    assert download(hub).returncode == 0
    assert arrived(hub) == contents(hub.folder)
    assert hub.bytes_sent == sum(map(len, contents(hub.folder).values())) - held
    assert all(COMMIT in path for _, path in hub.requests)
    assert COMMIT in download(hub, "--revision", hub.commit).stderr


def test_a_large_file_comes_over_several_connections(hub):
    (hub.folder / "large.bin").write_bytes(np.random.default_rng(0).bytes(9 * 2**20 + 5))
    together = threading.Barrier(4)
    hub.trouble = {"large.bin": [None, *[together] * 4, "drop", 503]}
    assert download(hub).returncode == 0
    assert arrived(hub) == contents(hub.folder) and not together.broken and not hub.trouble["large.bin"]


def test_wrong_bytes_never_get_the_name(hub):
    hub.trouble = {SHARD: ["wrong"] * 3}
    done = download(hub)
    assert done.returncode == 1 and SHARD in done.stderr and "wrong hash" in done.stderr
    assert not list(hub.out.glob(f"{SHARD}*"))


def test_our_damaged_file_is_mended_and_a_strangers_is_kept(hub):
    hub.out.mkdir(parents=True)
    (hub.out / "config.json").write_text("mine")
    assert "Move it away" in download(hub).stderr and (hub.out / "config.json").read_text() == "mine"
    (hub.out / "config.json").unlink()
    download(hub)
    patch_bytes(hub.out / SHARD, 90000, b"rot")
    assert SHARD in command("verify", "--model", hub.out).stdout
    assert download(hub).returncode == 0 and arrived(hub) == contents(hub.folder)
    (hub.out / "config.json").write_text("my edit")
    assert "has changed" in download(hub).stderr and (hub.out / "config.json").read_text() == "my edit"


def test_a_subfolders_hashes_are_found(hub):
    download(hub)
    assert list(hashes.published(hub.out / "figures")) == ["an unlisted näme.txt"]


def test_space_is_checked_first(hub):
    hub.claimed_sizes[SHARD] = 10**15
    assert "1000.0 TB" in download(hub).stderr
    assert not hub.out.exists() and not any("/resolve/" in path for _, path in hub.requests)


def test_choosing_a_build():
    shared = ["README.md", "mmproj-BF16.gguf", "K3-imatrix.gguf"]
    builds = {
        "UD-IQ1_S": [f"UD-IQ1_S/K3-UD-IQ1_S-0000{i}-of-00002.gguf" for i in (1, 2)],
        "q2_k": ["K3-Q2_K.gguf.part-aa", "K3-Q2_K.gguf.part-ab"],
        "Q2_K_XL": ["K3-Q2_K_XL.gguf.part1of2", "K3-Q2_K_XL.gguf.part2of2"],
    }
    names = shared + [name for build_files in builds.values() for name in build_files]
    for build, build_files in builds.items():
        assert choose_build(names, build, REPO) == shared + build_files
    for build in (None, "Q8", "K3"):
        with pytest.raises(InputError, match="K3-Q2_K, K3-Q2_K_XL, UD-IQ1_S"):
            choose_build(names, build, REPO)


def test_converting_from_the_hub_holds_one_shard_at_a_time(hub, tmp_path):
    def convert(model, out, *flags):
        return command("convert", "--model", model, "--out", out, "--effort", "0", *flags, env=hub.environment)

    assert "would take" in convert(REPO, hub.out, "--dry-run").stdout and not hub.out.exists()
    hub.trouble = {"00003": [None] * 2 + [403]}  # The shard's header arrives, but its weights are refused.
    assert "Cannot fetch" in convert(REPO, hub.out, "--reclaim", "on").stderr
    assert (hub.out / "experts-L1.bin").exists() and not list(hub.out.rglob("*.safetensors"))
    hub.requests.clear()
    assert convert(REPO, hub.out, "--reclaim", "on").returncode == 0
    assert not any(SHARD in path for _, path in hub.requests) and not list(tmp_path.glob("[mc]*/**/*.safetensors"))
    convert(hub.folder, tmp_path / "local")
    assert {k: v for k, v in contents(hub.out).items() if "/source/" not in k} == contents(tmp_path / "local")
