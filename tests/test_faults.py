"""Drives that fail, interrupts at any point, and long use. Each has a slow form of the full size."""

import asyncio
import errno
import gc
import os
import random
import signal
import sys
import threading
from contextlib import contextmanager
from itertools import islice

import mlx.core as mx
import numpy as np
import psutil
import pytest
from support import IDS, invoke, reported

import mlx_kimi
from mlx_kimi.checkpoint import files
from mlx_kimi.engine.prefix_cache.state_file import StateFile
from mlx_kimi.engine.runner import ModelRunner
from mlx_kimi.experts import ExpertStore, methods
from mlx_kimi.memplan import claims
from mlx_kimi.utils import memory

SAMPLING = {"temp": 1.0, "seed": 2}


def small_or_slow(small, large):
    return pytest.mark.parametrize("count", [small, pytest.param(large, marks=pytest.mark.slow)])


@contextmanager
def failing(fault, folder, monkeypatch):
    """By both ways of reading, with any open file."""

    def give_eio(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        if fault == "short":
            whole = {path: path.read_bytes() for path in folder.glob("experts-*")}
            for path in whole:
                os.truncate(path, 100)
        else:
            patch.setattr(os, "preadv", give_eio)
            patch.setattr(methods.MappedFile, "advise", lambda *_: (methods.ctypes.set_errno(errno.EFAULT), -1)[1])
        if fault == "gone":
            folder.rename(away := folder.with_name("away"))
        yield
        if fault == "gone":
            away.rename(folder)
        for path, data in whole.items() if fault == "short" else ():
            path.unlink()  # a drive that comes back has new files
            path.write_bytes(data)


@pytest.mark.parametrize("method", ["mmap", "direct"] if methods.can_populate() else ["direct"])
@pytest.mark.parametrize(("fault", "cause"), [("gone", "reconnect"), ("short", "too short"), ("eio", "Input/output")])
def test_a_drive_that_fails_in_a_reply_and_comes_back(fault, cause, method, scratch_copy, load, monkeypatch):
    model, tokenizer = loaded = load(folder := scratch_copy("k3-vq3r"), expert_cache="min")
    wanted = list(mlx_kimi.stream_generate(*loaded, IDS, 9, **SAMPLING))
    model.experts.store.method = method  # whichever "auto" settled on
    steps = mlx_kimi.stream_generate(*loaded, IDS, 9, **SAMPLING)
    begun = [next(steps).token for _ in range(4)]
    with failing(fault, folder, monkeypatch), pytest.raises(mlx_kimi.CheckpointError, match=f"k3-vq3r.*{cause}"):
        next(steps)
    again = mlx_kimi.generate(model, tokenizer, IDS, 9, begun=begun, **SAMPLING)
    assert again == "".join(step.text for step in wanted)


def test_the_text_so_far_is_kept(load, monkeypatch, tmp_path):
    loaded, run_pass, passes = load("demo"), ModelRunner.run_pass, []
    chat, flags = [{"role": "user", "content": "What is a river?"}], ["generate", "-p", "What is a river?"]
    wanted = mlx_kimi.generate(*loaded, chat, 4)
    loaded[0].prefix_cache.clear()

    def fifth_fails(*arguments):
        passes.append(1)
        if len(passes) % 5 == 0:
            with monkeypatch.context() as patch:
                patch.setattr(ExpertStore, "read", lambda *_: files.size_of(tmp_path / "bank"))
                patch.setattr(files, "read", lambda *_: files.size_of(tmp_path / "bank"))
                return run_pass(*arguments)
        return run_pass(*arguments)

    monkeypatch.setattr(ModelRunner, "run_pass", fifth_fails)
    for call, prompt, text in ((mlx_kimi.generate, chat, str), (mlx_kimi.batch_generate, [chat], lambda r: r.texts[0])):
        with pytest.raises(mlx_kimi.CheckpointError, match="bank is missing") as raised:
            call(*loaded, prompt)
        assert text(raised.value.partial) == wanted
        loaded[0].prefix_cache.clear()
    for more in (["--json"], ["-o", tmp_path / "out"]):
        done = invoke(*flags, *more)
        assert done.exit_code == 1 and wanted in done.stdout and "bank is missing" in done.stderr
    assert (tmp_path / "out").read_text() == wanted
    monkeypatch.undo()
    assert reported(*flags, "-o", tmp_path / "out", "--resume")["text"] == reported(*flags)["text"]


def interrupted(work, at):
    """Where Python looks for signals: as a function starts, and as a call into C returns. Gives the points passed."""
    passed = 0

    def count(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and (passed := passed + 1) == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(count)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return passed


@pytest.fixture
def resources():
    """A function that counts the test's own threads, the open files and the memory claims.

    An earlier test's thread may still be ending. And `threading` lists a thread whose start was interrupted, though it
    never ran.
    """
    earlier = set(threading.enumerate())

    def count():
        gc.collect()
        memory.trim()
        threads = [thread for thread in set(threading.enumerate()) - earlier if thread.ident in sys._current_frames()]
        return len(threads), psutil.Process().num_fds(), len(claims.current())

    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt within a finalizer
@small_or_slow(8, 150)
@pytest.mark.parametrize("phase", ["load", "prefill", "decode", "drafts", "save"])
def test_interrupts_at_random_points(phase, count, tiny, tmp_path, load, resources):
    folder, path, prompt = tiny("brief"), tmp_path / "state", [*IDS[:4], *IDS[:4], *IDS[:3]]
    model, _ = loaded = load(folder, expert_cache="min")
    wanted = mlx_kimi.generate(*loaded, prompt, 4, **SAMPLING, prompt_cache_file=path)

    def prefill():
        model.prefix_cache.clear()
        mlx_kimi.generate(*loaded, prompt, 1)

    work = {
        "load": lambda: mlx_kimi.load(folder, expert_cache="min"),
        "prefill": prefill,
        "decode": lambda: mlx_kimi.generate(*loaded, prompt, 4, **SAMPLING),
        "drafts": lambda: mlx_kimi.generate(
            *loaded, prompt, 6, begun=IDS[3:4], draft="ngram", logits_processors=[repeat]
        ),
        "save": lambda: model.prefix_cache.save(StateFile(model, path), prompt),
    }[phase]
    before, points, choose = resources(), interrupted(work, 0), random.Random(0)
    for _ in range(count):
        interrupted(work, choose.randint(1, points))
        assert [file.name for file in tmp_path.iterdir()] == ["state"] and StateFile(model, path).headers()
        assert mlx_kimi.generate(*loaded, prompt, 4, **SAMPLING) == wanted
        model.governor.prepare_run(1, 1)  # which waits for guesses that are still being read
        assert not model.experts.policy.pinned
    assert mlx_kimi.generate(*load(folder), prompt, 4, **SAMPLING, prompt_cache_file=path) == wanted
    threads, files_open, claimed = resources()
    assert (threads, claimed) == (8, before[2] + 1) and files_open <= before[1] + 12  # four readers a model


def test_copying_from_numpy_loses_no_signal():
    def interrupt(*_):
        came.append(True)
        raise KeyboardInterrupt

    earlier, values = signal.signal(signal.SIGALRM, interrupt), np.arange(12.0, dtype=np.float32)
    try:
        for _ in range(100):  # `mx.array` loses a third
            came = []
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while not came:
                    memory.from_numpy(values)
    finally:
        signal.signal(signal.SIGALRM, earlier)


def repeat(ids, logits):
    """So that drafts are right."""
    return mx.where(mx.arange(logits.shape[1]) == ids[-4], 0, -mx.inf)[None]


@small_or_slow(8, 100)
def test_loads_and_closes_leak_nothing(count, tiny, resources):
    def after(loads):
        for _ in range(loads):
            with (loaded := mlx_kimi.load(tiny("k3-vq3r")))[0]:
                mlx_kimi.generate(*loaded, IDS, 2)
        del loaded
        return resources(), psutil.Process().num_threads(), mx.get_active_memory(), memory.held()

    early, late = after(3), after(count)
    print(early, late)
    assert late[0] == early[0] and late[1] <= early[1] and late[2] <= early[2] and late[3] < early[3] + 8 * 2**20


@small_or_slow(200, 20_000)
def test_tokens_leak_nothing(count, tiny, load, resources):
    def after(tokens):
        for seed in range(tokens // 100):
            steps = list(mlx_kimi.stream_generate(*loaded, [seed % 256, 1], 100, temp=1.0, seed=seed, draft="ngram"))
            assert len(steps) == 100
        loaded[0].prefix_cache.clear()
        return resources(), mx.get_active_memory(), memory.held()

    loaded = load(tiny("brief"), expert_cache="min", io="direct")
    loaded[1].eos_token_ids.clear()
    early, late = after(100), after(count)
    print(early, late)
    assert late[0] == early[0] and late[1] <= early[1] + 2**16 and late[2] < early[2] + 8 * 2**20


def test_any_thread_and_two_calls_at_once(tiny, load):
    async def main():
        loaded = await asyncio.to_thread(load, tiny("k3"), expert_cache="min")
        calls = (asyncio.to_thread(mlx_kimi.generate, *loaded, IDS[:n], 8, **SAMPLING) for n in sizes)
        texts, steps = await asyncio.gather(*calls), mlx_kimi.stream_generate(*loaded, IDS, 8, **SAMPLING)
        pieces = []
        for _ in range(8):  # each step in a thread of its own, which then ends
            (thread := threading.Thread(target=lambda: pieces.extend(step.text for step in islice(steps, 1)))).start()
            thread.join()
        return [*texts, "".join(pieces)]

    sizes, alone = [3, 9, 9, 21], load(tiny("k3"))
    assert asyncio.run(main()) == [mlx_kimi.generate(*alone, IDS[:n], 8, **SAMPLING) for n in [*sizes, 21]]


def test_a_drive_that_came_back_while_the_model_was_idle(scratch_copy, load, monkeypatch):
    loaded = load(folder := scratch_copy("k3-vq3r"), expert_cache="min")
    wanted = mlx_kimi.generate(*loaded, IDS, 9, **SAMPLING)
    with failing("short", folder, monkeypatch):
        pass
    assert mlx_kimi.generate(*loaded, IDS, 9, **SAMPLING) == wanted


def test_an_interrupt_does_not_wait_for_a_stalled_read(tiny, load, monkeypatch):
    loaded, freed, read = load(tiny("brief"), expert_cache="min"), threading.Event(), ExpertStore.read
    wanted, ended = mlx_kimi.generate(*loaded, IDS, 3, **SAMPLING), []

    def interrupt(wait):
        if wait:
            raise KeyboardInterrupt
        return []

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ExpertStore, "read", lambda *a: (ended.append(freed.wait(20)), read(*a))[1])
        patch.setattr(loaded[0].experts.readers, "finished", interrupt)
        mlx_kimi.generate(*loaded, IDS[1:], 3)
    assert not ended
    freed.set()
    assert mlx_kimi.generate(*loaded, IDS, 3, **SAMPLING) == wanted
