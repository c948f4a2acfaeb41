"""The default budget allows for other loaded models and for cgroup limits, and the cache shrinks under paging."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support import IDS, logits

import mlx_kimi
from mlx_kimi.memplan import claims, machine, paging
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import GB

LOAD_AND_WAIT = """import sys, mlx_kimi
model, _ = mlx_kimi.load(sys.argv[1], context=sys.argv[2])
print("loaded", flush=True)
input()"""


def test_the_default_stays_under_three_quarters_and_under_what_is_free(monkeypatch):
    monkeypatch.setattr(machine, "cgroup_limits", list)
    monkeypatch.setattr(machine.mx, "device_info", dict)
    for free in (60 * GB, 10 * GB):
        monkeypatch.setattr(psutil, "virtual_memory", lambda free=free: SimpleNamespace(total=64 * GB, available=free))
        ceiling = min(48 * GB, free + memory.held())
        assert 0.85 * ceiling < Machine.probe("cpu").safe_budget < ceiling


@pytest.mark.skipif(sys.platform != "linux", reason="control groups")
@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/a/b", "a", "memory.max", "memory.current", ""),
        ("4:memory:/a", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_cgroups_limit(line, folder, limit, usage, prefix, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    for name, text in {limit: 8 * GB, usage: 7 * GB, "memory.stat": f"{prefix}inactive_file {GB}\nanon 5"}.items():
        (tmp_path / folder / name).write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "PROCESS_CGROUPS_FILE", tmp_path / "cgroup")
    probed = Machine.probe("cpu")
    assert probed.ram == 8 * GB and probed.safe_budget - memory.held() == pytest.approx(1.8 * GB, rel=0.02)


def test_two_loads_at_once_do_not_count_the_same_memory(tiny):
    """Each process wants a context that takes 60% of the safe budget, and has not filled it when the other plans."""
    plan = mlx_kimi.plan(tiny("k3"))
    context = int(0.6 * plan.budget_bytes / plan.footprint.costs.per_token)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    both = [
        subprocess.Popen([sys.executable, "-c", LOAD_AND_WAIT, tiny("k3"), str(context)], text=True, **pipes)
        for _ in range(2)
    ]
    try:
        loser, winner = sorted(both, key=lambda process: process.stdout.readline())
        assert f"Process {winner.pid} holds" in loser.communicate()[1].splitlines()[-1]
        assert winner.poll() is None and not mlx_kimi.plan(tiny("k3"), context=context).fits
    finally:
        for process in both:
            process.kill()
            process.wait()
    assert mlx_kimi.plan(tiny("k3"), context=context).fits  # a killed process holds nothing


def test_a_claim_ends_with_its_model(tiny, load):
    before = claims.current()
    model, _ = load(tiny("k3"))
    assert {Path(claim.model) for claim in claims.current() if claim not in before} == {tiny("k3")}
    model.close()
    assert claims.current() == before


def test_no_writable_cache_folder_is_needed(tiny, load, tmp_path, monkeypatch, metal):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert logits(load(tiny("k3-vq3r"))[0], IDS[:1]).shape == (1, 576)


def test_paging_shrinks_the_cache_and_changes_no_output(tiny, load, monkeypatch):
    model, _ = load(tiny("k3-vq3r"))
    wanted = logits(model, IDS, [1])
    level = [paging.paged_out()]
    monkeypatch.setattr(paging, "INTERVAL", 0)
    monkeypatch.setattr(paging, "paged_out", lambda: level[0])
    assert np.array_equal(logits(model, IDS, [1]), wanted) and model.plan.slots == 36

    def swap_more(*_):
        level[0] += model.plan.machine.ram // 20

    with pytest.warns(UserWarning, match="paging") as caught, model.observing(swap_more):
        assert np.array_equal(logits(model, IDS, [1]), wanted)
    assert (len(caught), model.plan.slots, len(model.experts.pool.segments)) == (3, 9, 1)
