"""What only runs on a Mac, with the platform faked and the GPU emulated."""

import ctypes
import errno
import fcntl
import json
import os
import platform
import runpy
import sys
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest
import reference
from conftest import ON_A_MAC
from support import IDS, ROOT, TOLERANCE, error, invoke, logits, reported

import mlx_kimi
from mlx_kimi import durable, memory
from mlx_kimi.experts import methods
from mlx_kimi.memplan import paging
from mlx_kimi.units import GB, MiB

pytestmark = pytest.mark.skipif(ON_A_MAC, reason="the rest of the suite takes these paths there")


def test_macos_calls(tiny, load, metal, monkeypatch):
    wanted, calls, libc = reference.logits(*reference.read(tiny("k3")), IDS), [], memory.libc

    class MacLibrary:
        madvise, mprotect = libc.madvise, libc.mprotect

        def proc_pid_rusage(self, pid, flavor, usage):
            usage[9], usage[30] = 100 * MiB, 200 * MiB

        def sysctlbyname(self, name, value, *_):
            calls.append(name)
            ctypes.cast(value, ctypes.POINTER(ctypes.c_uint64))[0] = 5

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(memory, "libc", MacLibrary())
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, *request: calls.append(request))
    monkeypatch.setattr(
        mx, "device_info", lambda: {"device_name": "Apple M5", "max_recommended_working_set_size": 2 * GB}
    )
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: calls.append(("wired", size)))
    monkeypatch.setattr(mx, "set_cache_limit", lambda size: calls.append(("cache", size)))
    model, _ = load(tiny("k3"))
    assert error(logits(model, IDS), wanted) <= TOLERANCE
    assert (model.backend, model.experts.store.method, model.plan.budget_bytes) == ("metal", "direct", 2 * GB)
    assert set(calls) == {
        (48, 1),
        ("wired", 2 * GB),
        ("cache", 16 * MiB),
        b"vm.compressor_bytes_used",
    }  # 48 is F_NOCACHE
    assert (memory.held(), memory.peak()) == (100 * MiB, 200 * MiB)


def refuse(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_macs_network_drive(tiny, tmp_path, load, monkeypatch):
    """It has no uncached reads, no full flush and no locks. This Mac has no caffeinate either."""
    wanted, flushed = reported("generate", "--model", tiny("brief"), "-p", "a", "-m", "3")["tokens"], []
    model, _ = load(tiny("brief"), io="mmap")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(memory, "_mac_usage", lambda pid: [100 * MiB] * 64)
    monkeypatch.setattr(paging, "paged_out", int)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2 * GB})
    monkeypatch.setattr(mx, "set_wired_limit", int)
    monkeypatch.setattr(fcntl, "fcntl", refuse(errno.ENOTSUP))
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOTSUP))
    monkeypatch.setattr(os, "fsync", flushed.append)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not methods.can_populate() and logits(model, IDS).any()
    assert reported("mirror", "--model", tiny("brief"), "--out", tmp_path / "mirror")["experts"] == 8 and flushed
    flags = ["generate", "--model", tiny("brief"), "-p", "a", "-m", "3", "--mirror", tmp_path / "mirror"]
    monkeypatch.setattr(platform, "mac_ver", lambda: ("14.7", (), ""))
    done = invoke(*flags, "-o", tmp_path / "out", "--json")
    assert json.loads(done.stdout)["tokens"] == wanted and "macOS 15" in done.stderr
    monkeypatch.setattr(fcntl, "fcntl", refuse(errno.EIO))
    with pytest.raises(mlx_kimi.WriteError, match="Input/output"):
        durable.write(tmp_path / "file", b"")


def test_the_compressor_counts_as_paging(monkeypatch):
    def sysctlbyname(name, value, *_):
        ctypes.cast(value, ctypes.POINTER(ctypes.c_uint64))[0] = 7 * GB

    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(used=GB))
    monkeypatch.setattr(memory, "libc", SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert paging.paged_out() == 8 * GB
    memory.trim()  # with no malloc_trim


def test_a_mac_builds_no_c(monkeypatch):
    calls = []
    fake = SimpleNamespace(Extension=lambda *_, **__: None, setup=lambda **options: calls.append(options))
    monkeypatch.setitem(sys.modules, "setuptools", fake)
    monkeypatch.setattr(sys, "platform", "darwin")
    runpy.run_path(ROOT / "setup.py")
    assert calls == [{}]
