"""A prompt cache file keeps earlier prompts, whoever else writes it and however a writer ends."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from prefix_caches import assert_as_fresh, limit_entries, run, user
from support import invoke, patch_bytes, refusal

import mlx_kimi
from mlx_kimi import kernels
from mlx_kimi.model import latent_cache
from mlx_kimi.utils import durable

pytestmark = pytest.mark.filterwarnings("ignore:None of")
PROMPTS = np.random.default_rng(2).integers(0, 256, (6, 20)).tolist()


@pytest.fixture(scope="module")
def brief(tiny):
    model, tokenizer = mlx_kimi.load(tiny("brief"))
    with model:
        yield model, tokenizer


@pytest.fixture
def loaded(brief):
    plan = brief[0].plan
    yield brief
    brief[0].governor.adopt(plan)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def cached(loaded, file):
    """Runs a prompt as a new process would, and returns how many of its tokens the file supplied."""

    def run_afresh(prompt, count=1, **options):
        loaded[0].prefix_cache.clear()
        return run(*loaded, prompt, count, prompt_cache_file=file, **options)[0][0].cached_tokens

    return run_afresh


def test_earlier_prompts_stay_and_a_useless_file_is_reported(loaded, cached, file):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        file.touch()
        cached(PROMPTS[0], 3)
        with pytest.warns(UserWarning, match=f"None of {file} was used"):
            cached(PROMPTS[1], 3)
        assert [cached(prompt) for prompt in PROMPTS[:2]] == [20, 20]
    loaded[0].prefix_cache.clear()
    steps, rows = run(*loaded, [*PROMPTS[0], 1, 2], prompt_cache_file=file)
    assert rows[0] == 2
    assert_as_fresh(loaded[0], [*PROMPTS[0], 1, 2], steps)


def test_a_save_writes_only_what_is_new(cached, file):
    cached(PROMPTS[0], 3)
    before, status = file.read_bytes(), file.stat()
    cached(PROMPTS[0], 3)
    assert (file.stat().st_mtime_ns, file.stat().st_ino) == (status.st_mtime_ns, status.st_ino)
    cached(PROMPTS[1])
    assert file.stat().st_ino == status.st_ino and file.read_bytes().startswith(before)
    assert stat.S_IMODE(status.st_mode) == 0o600


def test_questions_about_one_document_share_its_pages(loaded, cached, file, monkeypatch):
    monkeypatch.setattr(latent_cache, "PAGE", 256)
    document = PROMPTS[0] * 13
    cached([*document, 1], 2)
    size = file.stat().st_size
    cached([*document, 2], 2)
    assert file.stat().st_size < 1.5 * size
    loaded[0].prefix_cache.clear()
    steps, rows = run(*loaded, [*document, 2, 3], 2, prompt_cache_file=file)
    assert rows[0] == 1
    assert_as_fresh(loaded[0], [*document, 2, 3], steps)


def test_the_least_recently_used_prompt_is_dropped_for_room(cached, file):
    cached(PROMPTS[0])
    size = int(2.5 * file.stat().st_size)
    cached(PROMPTS[1], prompt_cache_size=size)
    cached(PROMPTS[0])
    with pytest.warns(UserWarning, match="is full at .*: 1, with 20 tokens"):  # The file remembers its limit.
        cached(PROMPTS[2])
    assert file.stat().st_size <= size and [cached(PROMPTS[i]) for i in (0, 2)] == [20, 20]
    with pytest.warns(UserWarning, match="is full"):
        assert cached(PROMPTS[1], prompt_cache_size="5KB") == 0
    assert cached(PROMPTS[1]) == 20  # The newest stays, though it is over the limit.


def test_the_flag_for_the_size(tiny, file):
    flags = ["generate", "--model", tiny("brief"), "-m", "1", "--ignore-chat-template", "--prompt-cache-size"]
    assert "needs a --prompt-cache-file" in refusal(*flags, "5GB", "-p", "a")
    assert "not a usable size" in refusal(*flags, "5", "-p", "a", "--prompt-cache-file", file)
    notices = [invoke(*flags, "5KB", "-p", text, "--prompt-cache-file", file).stderr for text in "ab"]
    assert "Warning" not in notices[0] and "None of" in notices[1] and "is full" in notices[1]


def test_later_turns_replace_earlier_ones_but_keep_a_documents_entry(loaded, cached, file):
    limit_entries(loaded, 2)
    text = "".join(map(chr, np.random.default_rng(0).integers(98, 104, 200)))
    options = {"thinking": False, "tool_choice": "none"}  # so that no turn's tokens are a prefix of the next's
    messages, counts = [user(text + "\nWho?")], []
    for turn in "abc":
        counts.append(cached(messages, 2, **options))
        messages += [{"role": "assistant", "content": "Nobody."}, user(turn)]
    assert counts == sorted(set(counts))
    # One sequence fits in this size, and so nothing is dropped.
    longest = loaded[0].plan.kv_bytes(len(loaded[1].apply_chat_template(messages, **options)))
    cached(messages, **options, prompt_cache_size=longest + 100_000)
    assert cached([user(text + "\nWhy?")], **options, prompt_cache_size="1GB") > 0.85 * len(loaded[1].encode(text))


def test_a_state_of_other_arithmetic_is_skipped_and_kept(tiny, load, cached, file, monkeypatch):
    cached(PROMPTS[0])
    with monkeypatch.context() as patch:
        for name in ("FIRST_ARITHMETIC", "METAL_ARITHMETIC"):
            patch.setattr(kernels, name, "later")
        with pytest.warns(UserWarning, match="other arithmetic"):
            assert run(*load(tiny("brief")), PROMPTS[0][:9], 1, prompt_cache_file=file)[0][0].cached_tokens == 0
    assert cached(PROMPTS[0]) == 20


def test_a_state_that_is_longer_than_the_context_is_skipped_and_kept(tiny, load, cached, file):
    cached(PROMPTS[0])
    cached(PROMPTS[0] * 14)
    with pytest.warns(UserWarning, match="280 tokens, which is more than the context"):
        run(*load(tiny("brief"), context=256), [*PROMPTS[0], 1], 1, prompt_cache_file=file)
    assert cached(PROMPTS[0] * 14) == 280


def test_every_moment_of_an_append_leaves_a_usable_file(cached, file, monkeypatch):
    """A reader during the append, and the next process after a kill, see the file as it is at such a moment."""
    cached(PROMPTS[0])
    before, moments = file.read_bytes(), []
    with monkeypatch.context() as patch:
        patch.setattr(durable, "flush", lambda _: moments.append(file.read_bytes()))
        cached(PROMPTS[1])
    unfinished, finished = moments
    for length in (len(before) + 3, len(before) + 100, len(unfinished) - 1, len(unfinished)):
        file.write_bytes(unfinished[:length])
        durable.partial_path(file).write_bytes(b"left by a kill")
        assert [cached(PROMPTS[i]) for i in (0, 1, 1)] == [20, 0, 20]
    assert list(file.parent.iterdir()) == [file]

    def refused(cause):
        damaged = file.read_bytes()
        with pytest.raises(mlx_kimi.InputError, match=cause):
            cached(PROMPTS[1])
        assert file.read_bytes() == damaged

    file.write_bytes(finished[:-1])
    refused("damaged")
    file.write_bytes(finished)
    patch_bytes(file, len(finished) - 9, b"rot")
    refused("checksum")


def test_a_full_drive_leaves_the_file_as_it_was(cached, file, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cached(PROMPTS[0])
    before = file.read_bytes()
    monkeypatch.setattr(durable, "flush", no_space)
    with pytest.warns(UserWarning, match="not saved.*Free some space"):
        cached(PROMPTS[1])
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


def test_earlier_prompts_are_not_loaded_to_be_kept(loaded, cached, file):
    for prompt in PROMPTS[:4]:
        cached(prompt * 10)
    loaded[0].prefix_cache.clear()
    run(*loaded, PROMPTS[4], 1)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with pytest.warns(UserWarning, match="is full"):  # which has the others copied to a new file
        run(*loaded, PROMPTS[4], 1, prompt_cache_file=file, prompt_cache_size=file.stat().st_size)
    assert mx.get_peak_memory() - before < file.stat().st_size / 4
    assert cached(PROMPTS[3] * 10) == 200


def test_two_threads_keep_each_others_prompts(tiny, load, cached, file):
    models, barrier = [load(tiny("brief")) for _ in range(2)], threading.Barrier(2, timeout=60)

    def write(index):
        for prompt in PROMPTS[index::2]:
            barrier.wait()
            mlx_kimi.generate(*models[index], prompt, 2, prompt_cache_file=file)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(2)))
    assert [cached(prompt) for prompt in PROMPTS] == [20] * 6 and list(file.parent.iterdir()) == [file]


@pytest.mark.slow
def test_processes_that_write_at_once_and_are_killed(tiny, cached, file):
    program = (
        "import sys, mlx_kimi\n"
        "loaded = mlx_kimi.load(sys.argv[1])\n"
        "for i in range(60):\n"
        "    mlx_kimi.generate(*loaded, [int(sys.argv[3]), i] * 10, 2, prompt_cache_file=sys.argv[2])\n"
        "    print(i, flush=True)\n"
    )
    lines = [[sys.executable, "-W", "ignore", "-c", program, tiny("brief"), file, str(index)] for index in range(3)]
    writers = [subprocess.Popen(line, stdout=subprocess.PIPE, text=True) for line in lines]
    saved = []
    for index, writer in enumerate(writers):
        with writer:
            saved += [[index, int(writer.stdout.readline())] * 10 for _ in range(10 + 10 * index)]
            writer.kill()
    assert [cached(prompt) for prompt in saved] == [20] * 60


@pytest.mark.parametrize("has_locks", [True, False])
def test_two_writers_of_any_replaced_file(has_locks, file, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "no locks")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    versions = [bytes([index]) * (1000 + index) for index in range(4)]

    def write(data):
        for _ in range(15):
            durable.write(file, data)
            assert file.read_bytes() in versions

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, versions))
    assert list(file.parent.iterdir()) == [file]
