"""Mirrors add their speed to the model's drive, and a faulty mirror never changes a reply."""

import errno
import os
import resource
import shutil
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import synthetic_gguf
from gguf_models import TINY, cut
from support import IDS, logits, patch_bytes, refusal, reported
from throttle import throttled

import mlx_kimi
from mlx_kimi.experts import gauge
from mlx_kimi.experts.methods import DirectFile

CHUNKS = [9, 1, 1, 1, 4, 1]


def fill(model, out, *flags):
    return reported("mirror", "--model", model, "--out", out, *flags)


@pytest.mark.parametrize("name", ["k3", "k3-misaligned", "k3-vq3r", "gguf"])
def test_logits_are_bit_identical_with_full_and_partial_mirrors(name, tiny, tmp_path, load):
    if name == "gguf":
        folder = cut(synthetic_gguf.write(tmp_path / "model/a.gguf", synthetic_gguf.antirez(TINY)), 300_001)[0].parent
    else:
        folder = tiny(name)
    whole = fill(folder, tmp_path / "whole")
    size = whole["expert_bytes"] // 2
    half = fill(folder, tmp_path / "a half", "--size", size)
    assert whole["experts"] == whole["all_experts"] and 0 < half["expert_bytes"] <= size
    mirrors = [tmp_path / "whole", tmp_path / "a half", shutil.copytree(folder, tmp_path / "plain")]
    model, _ = load(folder, mirror=mirrors, expert_cache="min")
    assert np.array_equal(logits(model, IDS, CHUNKS), logits(load(folder)[0], IDS, CHUNKS))
    assert all(drive.bytes_read and not drive.dropped for drive in model.drives)
    assert model.plan.lines["mirrors"] > 0


def test_filling_goes_on_and_complements(tiny, tmp_path):
    folder = tiny("k3-vq3r")
    record = (folder / "experts-L1.bin").stat().st_size // 12

    def held(name):
        manifest = mlx_kimi.checkpoint.copies.Manifest.read(tmp_path / name)
        return [set(experts) for experts in manifest.checksums.values()]

    assert fill(folder, tmp_path / "a", "--size", 7 * record)["experts"] == 7 and list(map(len, held("a"))) == [3, 2, 2]
    result = fill(folder, tmp_path / "a", "--size", 18 * record)
    assert result["experts"] == 18 and result["disk_bytes"] <= 18 * record + 2**14  # its files have no holes
    fill(folder, tmp_path / "b", "--size", 18 * record, "--beside", tmp_path / "a")
    assert all(a | b == set(range(12)) for a, b in zip(held("a"), held("b"), strict=True))
    (tmp_path / "b/experts-L2.bin").unlink()
    patch_bytes(tmp_path / "b/experts-L1.bin", 11 * record + 99, b"rot")
    assert fill(folder, tmp_path / "b")["experts"] == 36
    assert all(path.read_bytes() == (tmp_path / "b" / path.name).read_bytes() for path in folder.glob("experts-*"))
    assert "another model" in refusal("mirror", "--model", tiny("k3"), "--out", tmp_path / "a")
    assert "not empty" in refusal("mirror", "--model", folder, "--out", tmp_path)
    assert "Give it as --mirror" in refusal("generate", "--model", tmp_path / "a", "-p", "hi")


def test_reads_are_divided_by_speed(tiny, tmp_path, load):
    folder = tiny("k3-vq3r")
    mirrors = [shutil.copytree(folder, tmp_path / name) for name in "ab"]
    model, _ = load(folder, mirror=mirrors, expert_cache=12 * 16384, io="direct")
    with throttled({folder: 8e5, **dict.fromkeys(mirrors, 4e5)}):
        logits(model, IDS * 8, [42])
    shares = np.array([drive.bytes_read for drive in model.drives]) / model.stats.bytes_read
    # This is the fraction of the drives' combined speed that such a division of the reads achieves.
    assert (np.array([0.5, 0.25, 0.25]) / shares).min() >= 0.85


def test_a_mirror_of_another_model_is_refused(tiny, tmp_path, load):
    other = mlx_kimi.checkpoint.DEMO
    fill(tiny("brief-other"), tmp_path / "filled")
    for name, mirror in [
        ("brief", tiny("brief-other")),
        ("brief", tmp_path / "filled"),
        ("k3-vq3r", tiny("k3-vq4p")),
        ("k3-vq3r", other),
        ("k3", other),
    ]:
        with pytest.raises(mlx_kimi.InputError, match="another model"):
            load(tiny(name), mirror=mirror)
    for mirror, cause in [(tmp_path / "none", "does not exist"), (tiny("k3"), "own folder"), (3, "must be a folder")]:
        with pytest.raises(mlx_kimi.InputError, match=cause):
            load(tiny("k3"), mirror=mirror)


@pytest.mark.parametrize("fault", ["rot", "rot in a plain copy", "unplugged", "short", "slow", "stuck"])
def test_a_faulty_mirror_is_dropped_and_the_reply_goes_on(fault, tiny, tmp_path, load, monkeypatch):
    folder = tiny("k3" if fault == "rot" else "k3-vq3r")
    mirror = tmp_path / "mirror"
    if "plain" in fault:
        shutil.copytree(folder, mirror)
    else:
        fill(folder, mirror)
    wanted = mlx_kimi.generate(*load(folder), IDS, 24)
    model, tokenizer = load(folder, mirror=mirror, expert_cache="min", io="direct")
    read = DirectFile.read
    failing = []
    freed = threading.Event()

    def faulty(file, extent, blocks):
        is_mirror = extent.path.is_relative_to(mirror)
        if failing and is_mirror and fault == "unplugged":
            raise OSError(errno.ENXIO, "Device not configured")
        if failing and is_mirror and fault in ("slow", "stuck"):
            freed.wait(0.15 if fault == "slow" else 60)
        if not is_mirror:
            time.sleep(0.004)  # so that the mirror is in demand
        read(file, extent, blocks)

    monkeypatch.setattr(DirectFile, "read", faulty)
    monkeypatch.setattr(gauge, "STALL_SECONDS", 0.3 if fault == "stuck" else 60)
    steps = mlx_kimi.stream_generate(model, tokenizer, IDS, 24)
    text = next(steps).text + next(steps).text
    failing.append(True)
    for path in (path for path in mirror.iterdir() if path.suffix in (".bin", ".safetensors")):
        if "rot" in fault:
            for offset in range(100, path.stat().st_size, 1024):
                patch_bytes(path, offset, b"\x01\x02")
        if fault == "short":
            os.truncate(path, 100)
    cause = {"unplugged": "not configured", "short": "too short", "slow": "slowed", "stuck": "not answered"}
    with pytest.warns(UserWarning, match=f"mirror .* no longer used.*{cause.get(fault, 'checksum')}") as warned:
        text += "".join(step.text for step in steps)
    freed.set()
    assert text == wanted and len(warned) == 1 and model.drives[1].dropped


def test_a_drive_is_not_written_off(monkeypatch):
    """On a simulated clock, the drive wakes slowly, has one slow read, and is later left idle for a while."""
    now = [0.0]
    drive = gauge.Gauge()
    monkeypatch.setattr(gauge, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    for seconds in (0.5, 0.002, 0.002, 0.002, 0.002, 0.4, 0.002):
        began = drive.begin()
        now[0] += seconds
        drive.end(began, 1000)
    assert drive.seconds_for(1) == pytest.approx(0.002) and not drive.detect_fault()
    now[0] += 2
    assert drive.seconds_for(1) == 0 < drive.seconds_for(2)


def test_more_files_than_a_mac_lets_a_process_open(tiny, load):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    load(tiny("brief"))
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 96 * 4
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_saved_trunk_has_its_sources_mirrors_and_shares(tiny, tmp_path, load):
    trunk = tmp_path / "trunk"
    reported("convert", "--model", tiny("k3-vq4p"), "--out", trunk, "--trunk-only")
    fill(tiny("k3-vq4p"), tmp_path / "mirror")
    assert len(load(trunk, mirror=tmp_path / "mirror")[0].drives) == 2
    fill(trunk, tmp_path / "share", "--share", "0/2")
    assert (tmp_path / "share/trunk.bin").read_bytes() == (tiny("k3-vq4p") / "trunk.bin").read_bytes()
