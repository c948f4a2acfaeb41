"""Tests of conversions that are killed, run out of disk space, or delete their source as they go."""

import errno
import hashlib
import itertools
import os
import shutil
import threading
from unittest import mock

import pytest
from support import contents, invoke, patch_bytes, refusal, reported

import mlx_kimi
from mlx_kimi.convert import journal
from mlx_kimi.utils import durable

SHARDS = [f"model-0000{i}-of-000004.safetensors" for i in (1, 2, 3, 4)]


class Killed(BaseException):
    pass


def command(source, out, *flags):
    return "convert", "--model", source, "--out", out, "--effort", "0", *flags


def shards(folder):
    return sorted(path.name for path in folder.glob("*.safetensors"))


@pytest.fixture(scope="module")
def wanted(tiny, tmp_path_factory):
    """The files that an uninterrupted conversion writes."""
    out = tmp_path_factory.mktemp("clean")
    reported(*command(tiny("brief"), out))
    return contents(out)


@pytest.fixture
def source(scratch_copy):
    return scratch_copy("brief")


def as_hub_cache(source, cache):
    """Copy a model into the layout of the Hub's cache, and return its snapshot folder.

    The first shard goes into the store that repositories share. A second revision also links to the second shard.
    """
    snapshot, blobs = cache / "models--a--b/snapshots/1", cache / "models--a--b/blobs"
    for folder in (snapshot, snapshot.with_name("2"), blobs, cache / "blobs/ab"):
        folder.mkdir(parents=True)
    for path in source.iterdir():
        blob = blobs / hashlib.sha256(path.read_bytes()).hexdigest()
        shutil.copy(path, blob)
        revisions = ["1", "2"] if path.name == SHARDS[1] else ["1"]
        for revision in revisions:
            (snapshot.with_name(revision) / path.name).symlink_to(f"../../blobs/{blob.name}")
        if path.name == SHARDS[0]:
            blob.rename(cache / "blobs/ab/abc")
            blob.symlink_to("../../blobs/ab/abc")
    return snapshot


def run_until_fault(arguments, names, number):
    """Run a command, and simulate a kill at its `number`th call of the `os` functions in `names`.

    That call and every later write, rename or deletion fails. Returns whether the command got as far as that call.
    """
    calls = itertools.count()

    def faulty(name):
        real = getattr(os, name)

        def call(*values, **options):
            nonlocal dead
            if not dead and name in names and next(calls) == number:
                dead = True
                if name == "pwrite":
                    real(values[0], values[1][: len(values[1]) // 2], values[2])
            if dead:
                raise Killed
            return real(*values, **options)

        return call

    dead = False
    with mock.patch.multiple(os, **{name: faulty(name) for name in ("pwrite", "fsync", "replace", "unlink", "rmdir")}):
        try:
            assert invoke(*arguments).exit_code == 0
        except Killed:
            return True
    return False


@pytest.mark.parametrize(
    ("names", "stride"),
    [
        (("replace", "unlink"), 3),
        pytest.param(("replace", "unlink"), 1, marks=pytest.mark.slow),
        (("pwrite", "fsync"), 23),
        pytest.param(("pwrite", "fsync"), 1, marks=pytest.mark.slow),
    ],
)
def test_a_fault_at_each_write_rename_and_deletion(names, stride, tiny, wanted, tmp_path):
    for number in itertools.count(0, stride):
        snapshot = as_hub_cache(tiny("brief"), tmp_path / f"cache{number}")
        out = tmp_path / f"out{number}"
        arguments = command(snapshot, out, "--reclaim", "on")
        if not run_until_fault(arguments, names, number):
            break
        gone = {name for name in SHARDS if not (snapshot / name).exists()}
        assert not gone or gone <= set((snapshot / ".reclaimed").read_text().split())
        if not (out / "manifest.json").exists():
            with pytest.raises(mlx_kimi.CheckpointError):
                mlx_kimi.load(out)
        finished = {path: path.stat().st_mtime_ns for path in out.glob("experts-*.bin")}
        reported(*arguments)
        assert contents(out) == wanted and not shards(snapshot), number
        assert finished == {path: path.stat().st_mtime_ns for path in finished}
        blobs = [path.read_bytes() for path in snapshot.parents[2].rglob("blobs/**/*") if path.is_file()]
        assert [name for name in SHARDS if (tiny("brief") / name).read_bytes() in blobs] == [SHARDS[1]]
    assert number > 25


def test_a_full_disk(source, wanted, tmp_path):
    out = tmp_path / "out"
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10**5)):
        assert "has 100.0 kB free" in refusal(*command(source, out, "--reclaim", "on"))
    with mock.patch("os.pwrite", side_effect=full):
        assert "Free some space" in refusal(*command(source, out, "--reclaim", "on"))
    assert shards(source) == SHARDS
    assert reported(*command(source, out, "--reclaim", "dry"))["reclaimable"] == shards(source) == SHARDS
    assert contents(out) == wanted
    assert reported(*command(source, out, "--reclaim", "on"))["reclaimed"] == SHARDS and not shards(source)
    assert "consumed by an earlier conversion" in refusal(*command(source, tmp_path / "second"))


def test_a_failed_write_leaves_no_encoding_thread_behind(source, tmp_path):
    def fail_after_one_expert(path, offset, chunks, temporary):
        next(chunks)
        raise Killed

    before = set(threading.enumerate())
    with mock.patch("mlx_kimi.convert.expert_steps.write_piece", fail_after_one_expert), pytest.raises(Killed) as kept:
        invoke(*command(source, tmp_path / "out"))
    # A notebook keeps the last traceback, as `kept` does, so the garbage collector cannot end the threads.
    left = [thread.name for thread in set(threading.enumerate()) - before if "ThreadPoolExecutor" in thread.name]
    assert kept.traceback and not left


def test_reclaiming_needs_less_space(source, tmp_path):
    off, on = (reported(*command(source, tmp_path / "out", "--dry-run", "--reclaim", how)) for how in ("off", "on"))
    assert on["space_needed_bytes"] < off["space_needed_bytes"] == off["bytes"]
    assert shards(source) == SHARDS and not (tmp_path / "out").exists()


def test_only_the_same_conversion_continues(source, tiny, wanted, tmp_path):
    out = tmp_path / "out"
    assert not reported(*command(source, out, "--layers", "2"))["finished"]
    with pytest.raises(mlx_kimi.CheckpointError, match="unfinished"):
        mlx_kimi.load(out)
    before = contents(out)
    message = refusal(*command(source, out, "--trunk-bits", "8"))
    assert message.strip().endswith("4, not 8. Repeat those, or choose another --out.")
    assert "another source" in refusal(*command(tiny("brief-other"), out))
    with durable.locked(out, ""):
        assert "already using" in refusal(*command(source, out))
    assert contents(out) == before
    reported(*command(tiny("brief"), out))
    assert contents(out) == wanted


def test_what_does_not_read_back_keeps_its_shard(source, wanted, tmp_path):
    out = tmp_path / "out"
    reported(*command(source, out, "--layers", "1"))
    patch_bytes(out / "experts-L1.bin", 5000, b"rot")
    assert "does not read back" in refusal(*command(source, out, "--reclaim", "on"))
    assert shards(source) == SHARDS[1:]
    reported(*command(source, out, "--reclaim", "on"))
    assert contents(out) == wanted


@pytest.mark.parametrize("damage", ["short", "absent", "zeros", "partial", "unlisted", "hash", "inside", "tokenizer"])
def test_every_refusal_comes_before_the_first_deletion(damage, source, tmp_path):
    last = source / SHARDS[-1]
    out = tmp_path / "out"
    if damage == "hash":
        source = as_hub_cache(source, tmp_path / "cache")
    act, cause = {
        "short": (lambda: os.truncate(last, 9000), "too short"),
        "absent": (last.unlink, "missing"),
        "zeros": (lambda: patch_bytes(last, 2000, bytes(last.stat().st_size - 2000)), "all zeros"),
        "partial": ((source / "x.aria2").touch, "x.aria2"),
        "unlisted": (lambda: (source / ".download-state").write_text("\n".join(SHARDS[:-1])), "does not name"),
        "hash": (lambda: patch_bytes(source / last.name, 9000, b"rot"), "Hub's hash"),
        "tokenizer": ((source / "tiktoken.model").unlink, "no tokenizer"),
        "inside": (lambda: None, "inside the output"),
    }[damage]
    act()
    assert cause in refusal(*command(source, tmp_path if damage == "inside" else out, "--reclaim", "on"))
    assert shards(source)[:3] == SHARDS[:3] and not out.exists()


def test_a_mac_flushes_to_the_device(tmp_path):
    with mock.patch("sys.platform", "darwin"), mock.patch("fcntl.fcntl") as control, mock.patch("os.fsync") as fsync:
        journal.write_piece(tmp_path / "bank", 0, [b"abc"])
    assert [call.args[1] for call in control.call_args_list] == [48, 51] and not fsync.called  # F_NOCACHE, F_FULLFSYNC
