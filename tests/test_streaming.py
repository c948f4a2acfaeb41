"""The expert store and cache: what is cached never changes the output, and no failure leaves them inconsistent."""

import errno
import gc
import os
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import psutil
import pytest
from support import IDS, logits

import mlx_kimi
from mlx_kimi.experts import ExpertStore, methods, readers
from mlx_kimi.utils import memory

CHUNKS = [9, 1, 1, 1, 4, 1]


def before_each_read(monkeypatch, action):
    """Calls `action(layer, expert)` in the reader thread before each expert is read."""
    read = ExpertStore.read

    def wrapped(store, layer, expert, slot):
        action(layer, expert)
        return read(store, layer, expert, slot)

    monkeypatch.setattr(ExpertStore, "read", wrapped)


@pytest.fixture
def reads(monkeypatch):
    """A list that records every (layer, expert) that is read."""
    seen = []
    before_each_read(monkeypatch, lambda *key: seen.append(key))
    return seen


@pytest.mark.parametrize("name", ["k3", "k3-vq3r", "linear"])
def test_placement_is_bit_identical(name, backend, tiny, load):
    results = [
        logits(load(tiny(name), backend=backend, expert_cache=size, io=io)[0], IDS, CHUNKS)
        for size in ("min", None)
        for io in ("mmap", "direct")
    ]
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_order_of_arrival_changes_nothing(tiny, load, monkeypatch):
    wanted = logits(load(tiny("k3-vq3r"))[0], IDS, CHUNKS)
    delays = random.Random(0)
    before_each_read(monkeypatch, lambda *_: time.sleep(delays.random() / 200))
    assert np.array_equal(logits(load(tiny("k3-vq3r"), expert_cache="min")[0], IDS, CHUNKS), wanted)


def test_a_slot_outlives_the_lazy_graph_that_reads_it(tiny, load, monkeypatch):
    """As on Metal, this kernel reads the pool only when its result is evaluated."""

    def lazy(out, x, layer, pools, jobs):
        for job in jobs:
            out[mx.array(job.rows)] = (pools[job.pool].flatten()[job.offsets[0][0] // 4 :][:64] % 251) / 251
        return out

    monkeypatch.setattr(mx, "async_eval", lambda *arrays: None)
    models = [load(tiny("k3-vq3r"), expert_cache=size)[0] for size in ("min", None)]
    for model in models:
        model.kernels.experts = lazy
    assert np.array_equal(*(logits(model, IDS, CHUNKS) for model in models))


def test_a_pass_reads_each_expert_once_and_a_layer_at_a_time(tiny, load, reads):
    model, _ = load(tiny("k3-vq3r"), expert_cache="min")
    logits(model, IDS * 20)
    assert len(reads) == 36 and set(Counter(reads).values()) == {1}
    assert [layer for layer, _ in reads] == sorted(layer for layer, _ in reads)
    stats = model.stats
    record = (tiny("k3-vq3r") / "experts-L1.bin").stat().st_size // 12
    assert (stats.reused, stats.prefetched, stats.missed, stats.bytes_read) == (0, 0, 36, 36 * record)


def test_a_full_cache_reads_nothing_twice(tiny, load, reads):
    model, _ = load(tiny("k3"))
    logits(model, IDS, [1])
    assert len(reads) == len(set(reads))
    assert model.stats.reused + model.stats.prefetched + model.stats.missed == len(IDS) * 3 * 3


def test_a_cache_smaller_than_one_token_still_hits(tiny, load):
    model, _ = load(tiny("k3"), expert_cache=6 * load(tiny("k3"))[0].plan.footprint.slot_bytes)
    assert model.plan.slots == 6  # a token uses nine
    for _ in range(10):
        logits(model, IDS[:1])
    assert model.stats.reused >= 9 * 3


def test_cached_and_shared_experts_are_computed_while_misses_are_read(tiny, load, monkeypatch):
    model, _ = load(tiny("k3-vq3r"))
    logits(model, IDS[:1])
    computed = threading.Event()
    multiply_experts = model.kernels.experts
    waits = []

    def signalling(*arguments):  # This kernel is called after the shared experts have been started.
        computed.set()
        return multiply_experts(*arguments)

    before_each_read(monkeypatch, lambda *_: waits.append(computed.wait(5)))
    model.kernels.experts = signalling
    logits(model, IDS)
    assert waits and all(waits)


@pytest.mark.parametrize("io", ["mmap", "direct"])
def test_a_file_that_shrinks_and_comes_back(io, scratch_copy, tiny, load):
    folder = scratch_copy("k3-vq3r")
    model, _ = load(folder, io=io, expert_cache="min")
    wanted = logits(model, IDS)
    bank = folder / "experts-L2.bin"
    whole = bank.read_bytes()
    os.truncate(bank, 5000)
    with pytest.raises(mlx_kimi.CheckpointError, match=r"experts-L2\.bin is too short"):
        logits(model, IDS)
    bank.unlink()
    with pytest.raises(mlx_kimi.CheckpointError, match=r"experts-L2\.bin is missing"):
        logits(model, IDS)
    bank.write_bytes(whole)
    assert np.array_equal(logits(model, IDS), wanted)


def test_an_io_error_in_a_reader(tiny, load, monkeypatch):
    model, _ = load(tiny("linear"), io="direct")

    def fail(descriptor, *_):
        raise OSError(errno.EIO, "Input/output error")

    with (
        monkeypatch.context() as patch,
        pytest.raises(mlx_kimi.CheckpointError, match=r"00002.*Input/output error"),
    ):
        patch.setattr(methods.DirectFile, "read", fail)
        logits(model, IDS)
    assert np.array_equal(logits(model, IDS), logits(load(tiny("linear"))[0], IDS))


@pytest.mark.skipif(sys.platform != "linux", reason="O_DIRECT")
def test_a_filesystem_that_refuses_uncached_reads_and_gives_short_ones(tiny, load, monkeypatch):
    wanted = logits(load(tiny("k3"))[0], IDS)
    preadv = os.preadv
    refusals = []

    def awkward(descriptor, buffers, offset):
        if methods.fcntl.fcntl(descriptor, methods.fcntl.F_GETFL) & os.O_DIRECT:
            refusals.append(offset)
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(descriptor, [buffers[0][:1000]], offset)

    monkeypatch.setattr(os, "preadv", awkward)
    assert np.array_equal(logits(load(tiny("k3"), io="direct")[0], IDS), wanted)
    assert refusals


@pytest.mark.skipif(sys.platform != "linux", reason="memory_maps")
def test_mapped_pages_are_released_and_files_are_read_only(tiny, load):
    folder = str(tiny("linear"))
    for io in ("mmap", "direct"):
        logits(load(folder, io=io)[0], IDS)
    maps = [region for region in psutil.Process().memory_maps(grouped=False) if region.path.startswith(folder)]
    assert maps and all(region.rss == 0 and "w" not in region.perms for region in maps)
    assert {file.mode for file in psutil.Process().open_files() if file.path.startswith(folder)} == {"r"}


def test_an_interrupt_at_any_line_leaves_the_model_usable(tiny, load):
    model, _ = load(tiny("k3-vq3r"), expert_cache="min")
    wanted = logits(model, IDS[:6], [4, 1])
    rng = random.Random(0)
    lines = 0  # the lines of the experts package that may still run before the interrupt

    def trace(frame, event, _):
        nonlocal lines
        if "experts" not in frame.f_code.co_filename:
            return None
        if event == "line":
            lines -= 1
        if lines == 0:
            raise KeyboardInterrupt
        return trace

    for _ in range(40):
        lines = rng.randint(1, 2500)
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                logits(model, IDS, [4, 1])
            finally:
                sys.settrace(None)
        assert np.array_equal(logits(model, IDS[:6], [4, 1]), wanted)


def test_a_cache_that_a_failure_left_half_updated_is_refused(tiny, load):
    model, _ = load(tiny("k3"))
    cache = model.make_cache()
    with model.observing(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(mx.array([IDS]), cache=cache)
    with pytest.raises(mlx_kimi.InputError, match="half-updated"):
        model(mx.array([IDS]), cache=cache)


def test_other_threads_and_two_at_once(tiny, load):
    model, _ = load(tiny("k3"), expert_cache="min")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: logits(model, IDS, CHUNKS), range(3)))
        moved = pool.submit(model.next_logits, IDS[:9], model.make_cache()).result()
    assert np.array(moved).argmax() == results[0][8].argmax()
    assert all(np.array_equal(result, logits(model, IDS, CHUNKS)) for result in results)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_threads_files_and_memory_are_given_back(how, tiny):
    def used():
        gc.collect()
        memory.trim()
        return threading.active_count(), psutil.Process().num_fds(), mx.get_active_memory()

    before = used()
    model, _ = mlx_kimi.load(tiny("k3-vq3r"))
    logits(model, IDS)
    assert used()[0] == before[0] + readers.THREADS
    if how == "close":
        model.close()
        model.close()
        with pytest.raises(mlx_kimi.InputError, match="closed"):
            model(mx.array([IDS]))
    else:
        del model
    assert used()[:2] == before[:2]
    assert used()[2] <= before[2] + 2**16
