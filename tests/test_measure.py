"""`bench` and `doctor`. What they measure is checked for consistency, never against a clock."""

import getpass
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ON_A_MAC, command, reported

import mlx_kimi
from mlx_kimi import kernels
from mlx_kimi.experts import ExpertStore
from mlx_kimi.measure import doctor


def test_bench(tiny, monkeypatch):
    read = ExpertStore.read
    monkeypatch.setattr(ExpertStore, "read", lambda *a: time.sleep(0.02) or read(*a))  # so that there is a wait
    flags = ["--model", tiny("k3-vq3r"), "--expert-cache", "min", "-p", 200, "-g", 4, "-n", 1]
    report = reported("bench", *flags)
    record = (tiny("k3-vq3r") / "experts-L1.bin").stat().st_size // 12
    assert all(report[f"{part}_seconds"] > 0 for part in ("trunk", "experts", "disk", "python"))
    assert report["experts_limit_seconds"] == pytest.approx(9 * record / report["memory_bytes_per_second"])
    assert report["generation_share_of_limit"] == pytest.approx(
        report["generation_tps"] / report["generation_limit_tps"]
    )
    assert 30 * record <= report["prompt_bytes_read"] <= 36 * record
    assert "waiting for the disk" in command("bench", *flags).stdout
    assert "context of 208" in command("bench", *flags, "--context", 100).stderr


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("metal", marks=[] if ON_A_MAC else [pytest.mark.slow])], indirect=True
)
def test_doctor_covers_every_kernel(backend, small_doctor, tmp_path):
    report = json.loads(small_doctor("--drive", tmp_path, "--json").stdout)
    assert report["ok"] and report["backend"] == backend and report["disk_bytes_per_second"] > 0
    assert {row["operation"] for row in report["speeds"]} == set(kernels.OPERATIONS)
    assert list(tmp_path.iterdir()) == []
    assert {row["operation"] for row in report["speeds"] if row["tokens"] > 16} == {
        "linear",
        "experts",
        "kda",
        "mla",
        "accumulate",
    }
    assert all((row["mlx_seconds"] is not None) == (backend == "metal") for row in report["speeds"])
    assert report["after_idling"]["idle_token_seconds"] > 0


def test_doctor_names_a_fault_and_no_user(small_doctor, tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError(f"{Path.home()}/x.metal: no, {getpass.getuser()}; see /Users/Jo Doe/lib/y.h:3")

    for implementation in ("cpu", "metal"):
        monkeypatch.setattr(kernels.route, implementation, broken)
    done = small_doctor("--drive", tmp_path)
    assert done.exit_code == 1 and "FAULT: route" in done.stdout and "y.h:3" in done.stdout
    assert not any(private in done.stdout for private in (str(Path.home()), getpass.getuser(), "Jo Doe", str(tmp_path)))


def test_a_drive_that_is_not_there(tmp_path):
    with pytest.raises(mlx_kimi.InputError, match="absent"):
        doctor.drive_speed(tmp_path / "absent")


def test_help_does_not_import_mlx():
    script = "import sys; from mlx_kimi.cli import main; main(['generate', '--help'], standalone_mode=False)"
    check = "; assert not {'mlx.core', 'numpy', 'rich'} & set(sys.modules)"
    assert b"--budget" in subprocess.run([sys.executable, "-c", script + check], capture_output=True, check=True).stdout
