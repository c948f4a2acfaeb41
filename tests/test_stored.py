"""Files that earlier releases stored must still open. `scripts/make_stored_samples.py` wrote the archives."""

import fcntl
import json
import tarfile
from pathlib import Path

import pytest
from support import ON_A_MAC, ROOT, invoke, reported

import mlx_kimi
from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import quantized_trunk
from mlx_kimi.checkpoint.hub import address
from mlx_kimi.checkpoint.hub.download import Download
from mlx_kimi.kernels import metal_kernels, tuning
from mlx_kimi.memplan import claims
from mlx_kimi.quants import VQ, ExpertLayout
from mlx_kimi.utils import user_cache

ARCHIVES = sorted(ROOT.glob("tests/data/stored-*.tar.xz"))
REPLY = ["generate", "-p", "rain", "--no-thinking", "--temp", "1", "--seed", "1", "-m", "6", "--model"]


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def wanted(request, tmp_path, monkeypatch):
    """Unpacks an archive into the working folder, and returns the tokens that each model in it must generate."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return json.loads(Path("wanted.json").read_text())


def test_models_and_their_copies(wanted):
    for name, tokens in wanted.items():
        assert reported(*REPLY, name)["tokens"] == tokens
    assert reported("verify", "--model", "container", "--source", "release")["checksums"]["trunk"]
    mirrored = reported(*REPLY, "release", "--mirror", "mirror", "--mirror", "share", "--expert-cache", "min")
    assert mirrored["tokens"] == wanted["release"] and not any(drive["dropped"] for drive in mirrored["drives"])
    assert checkpoint.open_path(Path("share")).share == (1, 2)
    assert quantized_trunk.saved_for(checkpoint.open_path(Path("release"))) == {4: Path("trunk")}


def test_unfinished_work(wanted):
    assert "config.json" in Download("owner/name", Path("release")).files
    assert checkpoint.files.reclaimed(Path("consumed"))
    finish = "convert --model release --out unfinished --experts mxfp4 --trunk-bits stored"
    assert reported(*finish.split(), "--dry-run")["steps_done"] == 1 and reported(*finish.split())["finished"]
    assert reported(*REPLY, "unfinished")["tokens"] == wanted["own-container"]
    reply = reported("generate", "--model", "release", "-o", "reply", "--resume", "-m", "6")
    assert reply["tokens"] == wanted["release"]
    replies = Path("replies").read_text()
    Path("replies").write_text("")
    done = invoke("generate", "--model", "release", "--batch-file", "batch", "-o", "replies", "--resume")
    assert "0 new tokens" in done.stderr
    tokens = [
        [json.loads(line)["tokens"] for line in text.splitlines()] for text in (replies, Path("replies").read_text())
    ]
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("wanted", ARCHIVES[1:], ids=lambda path: path.name, indirect=True)
def test_where_a_named_build_is(wanted, monkeypatch):
    monkeypatch.setattr(address, "downloads_folder", lambda: Path("hub"))
    assert reported(*REPLY, "owner/name:build")["tokens"] == wanted["release"]


def test_states_conversations_and_traces(wanted, load):
    backend = "ops" if ON_A_MAC else "auto"  # Metal's arithmetic has changed since the state was saved.
    reply = reported(*REPLY, "release", "--prompt-cache-file", "state", "--backend", backend)
    assert reply["tokens"] == wanted["release"] and reply["cached_tokens"] == reply["prompt_tokens"]
    model, tokenizer = load("release", backend=backend)
    chat = mlx_kimi.Chat(model, tokenizer, max_tokens=3)
    chat.load("chat")
    assert model.prefix_cache.entries
    assert chat.resume() == mlx_kimi.generate(*load("release"), chat.messages[:1], 6, thinking=False)
    assert "trace" in mlx_kimi.plan("release", ram="8GB", expert_cache="min", trace="trace").forecast.hit_rate_source


def test_a_stored_prompt_cache_file_keeps_its_prompt_beside_a_new_one(wanted):
    flags = ["release", "--prompt-cache-file", "state", "--backend", "ops" if ON_A_MAC else "auto"]
    assert "None of state was used" in invoke(*REPLY, *flags, "--ignore-chat-template").stderr
    reply = reported(*REPLY, *flags)
    assert reply["tokens"] == wanted["release"] and reply["cached_tokens"] == reply["prompt_tokens"]


def test_a_state_from_earlier_metal_kernels_is_computed_again(wanted, metal):
    first, second = (invoke(*REPLY, "release", "--prompt-cache-file", "state", "--json") for _ in range(2))
    assert "other arithmetic" in first.stderr and "arithmetic" not in second.stderr
    first, second = json.loads(first.stdout), json.loads(second.stdout)
    assert first["tokens"] == second["tokens"] == wanted["release"]
    assert (first["cached_tokens"], second["cached_tokens"]) == (0, second["prompt_tokens"])


def test_the_users_cache(wanted, monkeypatch):
    with Path("claim.json").rename(user_cache.folder() / "claims/stored.json").open() as claim:
        fcntl.flock(claim, fcntl.LOCK_EX)
        assert [held.model for held in claims.current()] == ["release"]
    path = user_cache.folder() / "tuning.json"
    before = json.loads(path.read_text())["choices"]
    monkeypatch.setattr(tuning, "passes_self_check", lambda designs, layout: designs.decode == "table")
    monkeypatch.setattr(tuning, "process_choices", {})
    chosen = tuning.fastest_designs(metal_kernels(), ExpertLayout.uniform(64, 64, VQ()), 1, 0).decode
    after = json.loads(path.read_text())["choices"]
    assert before and before.items() <= after.items()  # The old choices stay.
    assert chosen == ("codebook" if after == before else "table")  # The stored one is for its version of the kernels.
