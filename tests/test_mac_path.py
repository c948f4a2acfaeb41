"""Tests the code that runs only on a Mac, by faking the platform and emulating the GPU."""

import ctypes
import errno
import fcntl
import io
import itertools
import json
import mmap
import os
import platform
import runpy
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import psutil
import pytest
import reference
from support import IDS, ON_A_MAC, ROOT, TOLERANCE, error, invoke, logits, reported

import mlx_kimi
from mlx_kimi.checkpoint import Extent, files
from mlx_kimi.checkpoint.hub.transfer import UncachedAppender
from mlx_kimi.experts import methods
from mlx_kimi.memplan import machine, paging
from mlx_kimi.model.kimi import moe
from mlx_kimi.utils import durable, memory
from mlx_kimi.utils.units import GB, GiB, MiB

pytestmark = pytest.mark.skipif(ON_A_MAC, reason="the rest of the suite takes these paths there")


def test_macos_calls(tiny, load, metal, monkeypatch):
    wanted = reference.logits(*reference.read(tiny("k3")), IDS)
    calls = []
    libc = memory.libc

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


@pytest.fixture
def vm_pages(monkeypatch):
    """Fakes macOS's `host_statistics64`. Returns the page counts that it reports, by their names in XNU's header."""
    offsets = {"free": 0, "active": 4, "purgeable": 88, "speculative": 92, "decompressions": 96, "swapins": 112}
    offsets["external"] = 136
    pages = dict.fromkeys(offsets, 0)

    class MacLibrary(ctypes.CDLL):
        def mach_host_self(self):
            return 7

        def host_statistics64(self, host, flavor, info, count):
            assert (host, flavor, count._obj.value) == (7, 4, 38)
            for name, value in pages.items():
                ctypes.memmove(ctypes.addressof(info._obj) + offsets[name], value.to_bytes(4, "little"), 4)
            return 0

    monkeypatch.setattr(memory, "libc", MacLibrary(None))
    return pages


def test_a_downloads_cached_files_count_as_free(vm_pages, monkeypatch):
    """On this 64 GiB Mac, half of the cached files count as "active", so psutil reports only 30 GiB as available."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GiB, available=30 * GiB))
    monkeypatch.setattr(machine, "cgroup_limits", list)
    monkeypatch.setattr(machine.claims, "current", tuple)
    monkeypatch.setattr(memory, "held", int)
    gib = GiB // mmap.PAGESIZE
    vm_pages.update(free=3 * gib, speculative=2 * gib, active=29 * gib, external=54 * gib, purgeable=gib)
    assert machine.Machine.probe("metal").safe_budget == int(0.72 * 64 * GiB)
    vm_pages.update(external=18 * gib)  # other programs have the rest
    assert machine.Machine.probe("metal").safe_budget == int(0.9 * 20 * GiB)


@pytest.mark.parametrize(("woken", "is_paging"), [(None, False), ("decompressions", True), ("swapins", True)])
def test_compressing_idle_programs_is_not_paging(woken, is_paging, vm_pages, monkeypatch):
    levels = iter([0, 5 * GB])
    monkeypatch.setattr(paging, "paged_out", lambda: next(levels))
    monkeypatch.setattr(paging, "INTERVAL", 0)
    watch = paging.PagingWatch(64 * GiB)
    vm_pages["decompressions"] += 100
    if woken:
        vm_pages[woken] += GB // mmap.PAGESIZE
    assert watch.paging() == is_paging


def test_the_gpus_settings_are_made_before_mlx_starts():
    names = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"
    script = f"import os, sys, mlx_kimi; print('mlx.core' in sys.modules, *map(os.getenv, {names}))"
    clean = {name: value for name, value in os.environ.items() if name not in names}
    for given, wanted in (({}, "False 1 500"), ({names[0]: "0"}, "False 0 500")):
        assert subprocess.check_output([sys.executable, "-c", script], env=clean | given, text=True).strip() == wanted


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        (
            "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)",
            "display to sleep",
        ),
        ("Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", "smaller budget"),
        ("Internal Error", "mlx_kimi doctor"),
    ],
)
def test_work_that_macos_ends(cause, advice, tiny, load, monkeypatch):
    def ended(*_):
        raise RuntimeError(f"[METAL] Command buffer execution failed: {cause}.")

    model, _ = load(tiny("brief"))
    wanted = logits(model, IDS)
    with monkeypatch.context() as patch:
        patch.setattr(moe, "await_routes", ended)
        with pytest.raises(mlx_kimi.GPUError, match=advice):
            logits(model, IDS)
        done = invoke("generate", "--model", tiny("brief"), "-p", "a")
        assert done.exit_code == 1 and advice in done.stderr
    assert np.array_equal(logits(model, IDS), wanted)


@pytest.mark.parametrize(("offset", "size"), [(0, 1), (16383, 2), (12345, 5 * MiB + 77), (5 * MiB, 12345 + 77)])
def test_reads_are_aligned_and_large_ones_parallel(offset, size, tmp_path, monkeypatch):
    data = np.random.default_rng(0).bytes(5 * MiB + 12345 + 77)
    reads = []
    preadv = os.preadv
    (tmp_path / "file").write_bytes(data)
    together = threading.Barrier(4 if size > MiB else 1, timeout=20)

    def recorded(descriptor, buffers, position):
        reads.append((position, memory.address(np.asarray(buffers[0])), len(buffers[0])))
        if len(reads) <= together.parties:
            together.wait()
        return preadv(descriptor, buffers, position)

    monkeypatch.setattr(os, "preadv", recorded)
    assert files.read(Extent(tmp_path / "file", offset, size)).tobytes() == data[offset : offset + size]
    assert not (np.array(reads) % 16384).any()
    with pytest.raises(mlx_kimi.CheckpointError, match="too short"):
        files.read(Extent(tmp_path / "file", offset, len(data) + 1))


def test_an_interrupted_read_stops_at_once(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.touch()
    os.truncate(path, 400 * MiB)
    reads = []

    def pread(descriptor, extent, into):
        reads.append(extent)
        if extent.offset == 0:
            raise KeyboardInterrupt
        time.sleep(0.05)

    monkeypatch.setattr(files, "pread", pread)
    with pytest.raises(KeyboardInterrupt):
        files.read(Extent(path, 0, 400 * MiB))
    assert len(reads) < 100  # of the 300 that the other threads have


def test_downloads_are_written_uncached_from_page_boundaries(tmp_path, monkeypatch):
    data = np.random.default_rng(0).bytes(100_000)
    writes, flags = [], []
    path = tmp_path / "file"
    path.write_bytes(data[:20_001])

    class Recorded(io.FileIO):
        def write(self, buffer):
            writes.append((self.tell(), memory.address(np.asarray(buffer))))
            return super().write(buffer)

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, *request: flags.append(request))
    with Recorded(path, "r+") as file:
        appender = UncachedAppender(file)
        for start, end in itertools.pairwise([20_001, 20_002, 32_768, 32_769, 100_000]):
            appender.append(data[start:end])
            assert path.read_bytes() == data[:end]
    assert flags == [(48, 1)] and len(writes) == 4 and not (np.array(writes) % 16384).any()


def refuse(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_macs_network_drive(tiny, tmp_path, load, monkeypatch):
    """A network drive supports no uncached reads, no full flush and no locks. This Mac has no caffeinate either."""
    wanted = reported("generate", "--model", tiny("brief"), "-p", "a", "-m", "3")["tokens"]
    flushed = []
    model, _ = load(tiny("brief"), io="mmap")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(memory, "mac_resource_usage", lambda pid: [100 * MiB] * 64)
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
    fake = SimpleNamespace(
        Extension=lambda *_, **__: None, find_packages=lambda **_: [], setup=lambda **options: calls.append(options)
    )
    monkeypatch.setitem(sys.modules, "setuptools", fake)
    monkeypatch.setattr(sys, "platform", "darwin")
    runpy.run_path(ROOT / "setup.py")
    assert calls == [{"packages": ["mlx_kimi.metal"]}]
