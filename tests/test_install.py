"""Installing as users do, outside the checkout. The git URL installs what is committed."""

import json
import subprocess
import sys
import tomllib
import zipfile

import pytest
from conftest import ON_A_MAC
from support import ROOT


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("mlx_kimi/**/__init__.py")}
    assert set(listed) == found | {"mlx_kimi.metal"}


@pytest.mark.slow
def test_from_a_git_url_through_a_wheel(tiny, tmp_path):
    def run(*line):
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    run(sys.executable, "-m", "venv", "venv")
    scripts = tmp_path / "venv/bin"
    run(scripts / "pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    assert {f"mlx_kimi/metal/{file.name}" for file in (ROOT / "metal").iterdir()} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    run(scripts / "pip", "install", wheel)
    result = json.loads(run(scripts / "mlx_kimi.generate", "--model", tiny("k3-vq3r"), "-p", "hi", "-m", "3", "--json"))
    assert (len(result["tokens"]), result["backend"]) == (3, "metal" if ON_A_MAC else "cpu")
    assert "water" in run("env", "HF_HUB_OFFLINE=1", scripts / "mlx_kimi.generate", "--prompt", "What is a river?")
    assert json.loads(run(scripts / "mlx_kimi.plan", "--ram", "64GB", "--json"))["fits"]
    assert "site-packages" in run(scripts / "python", "-c", "from mlx_kimi.kernels.gpu import SOURCES; print(SOURCES)")
