"""Installing as users do, outside the checkout. The last commit is installed, without any uncommitted changes.

The slow tests need uv, and the oldest and newest Python that we declare: on the PATH, or where uv can find them.
"""

import json
import os
import subprocess
import sys
import tomllib
import zipfile

import pytest
from support import ON_A_MAC, ROOT

from mlx_kimi.cli import main

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PYTHONS = [line.rpartition(" ")[2] for line in PROJECT["project"]["classifiers"] if "Python :: 3." in line]
UV = [sys.executable, "-m", "uv"]
QUESTION = ["--prompt", "What is a river?", "--json"]


def test_every_package_and_command_is_listed():
    # setup.py finds the packages, and would leave out a folder that has no __init__.py.
    assert all((path.parent / "__init__.py").exists() for path in ROOT.glob("mlx_kimi/**/*.py"))
    assert set(PROJECT["project"]["scripts"]) == {"mlx_kimi", *(f"mlx_kimi.{name}" for name in main.commands)}
    assert PROJECT["project"]["requires-python"] == f">={PYTHONS[0]}"


def run(folder, *line, **variables):
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The three things that a user can install: the source archive, a wheel built from it, and a git URL."""
    folder = tmp_path_factory.mktemp("built")
    run(folder, "git", "clone", ROOT, "clone")
    run(folder, *UV, "build", "clone", "--out-dir", ".")
    return {
        "wheel": next(folder.glob("*.whl")),
        "archive": next(folder.glob("*.tar.gz")),
        "git": f"git+{ROOT.as_uri()}",
    }


def install(folder, python, *pip_arguments, **variables):
    """Installs into a new virtual environment, and returns its folder of commands."""
    run(folder, *UV, "venv", "--python", python, "venv")
    run(folder, *UV, "pip", "install", "--python", "venv", "--refresh-package", "mlx-kimi", *pip_arguments, **variables)
    return folder / "venv/bin"


@pytest.mark.slow
@pytest.mark.xdist_group("install")
class TestInstalling:
    @pytest.mark.parametrize("python", [PYTHONS[0], PYTHONS[-1]])
    @pytest.mark.parametrize("source", ["wheel", "archive", "git"])
    def test_the_first_command(self, source, python, built, tmp_path):
        scripts = install(tmp_path, python, built[source])
        done = run(tmp_path, scripts / "mlx_kimi.generate", *QUESTION, HF_HUB_OFFLINE="1")
        result = json.loads(done.stdout)
        assert "water" in result["text"] and result["backend"] == ("metal" if ON_A_MAC else "cpu")
        assert "Warning" not in done.stderr
        assert json.loads(run(tmp_path, scripts / "mlx_kimi.plan", "--ram", "64GB", "--json").stdout)["fits"]

    def test_what_the_wheel_holds(self, built):
        wanted = {"mlx_kimi/py.typed", *(f"mlx_kimi/metal/{file.name}" for file in (ROOT / "metal").iterdir())}
        assert wanted <= set(zipfile.ZipFile(built["wheel"]).namelist())

    @pytest.mark.skipif(ON_A_MAC, reason="nothing is compiled there")
    def test_without_a_compiler_or_the_servers_extra(self, built, tmp_path):
        scripts = install(tmp_path, PYTHONS[0], built["archive"], "--no-cache", CC="no-such-compiler")
        done = run(tmp_path, scripts / "mlx_kimi.generate", *QUESTION)
        assert "water" in json.loads(done.stdout)["text"] and "many times slower" in done.stderr
        assert "mlx-kimi[server]" in subprocess.run(scripts / "mlx_kimi.server", capture_output=True, text=True).stderr

    @pytest.mark.parametrize("python", [PYTHONS[0], PYTHONS[-1]])
    @pytest.mark.parametrize("resolution", ["highest", "lowest-direct"])
    def test_the_dependencies_have_wheels_for_a_mac(self, python, resolution, tmp_path):
        extras = [f"--extra={name}" for name in PROJECT["project"]["optional-dependencies"] if name != "dev"]
        flags = f"--python-platform aarch64-apple-darwin --python-version {python} --resolution {resolution}"
        line = [*UV, "pip", "compile", ROOT / "pyproject.toml", *extras, *flags.split(), "--only-binary", ":all:"]
        assert "mlx-metal==" in run(tmp_path, *line, MACOSX_DEPLOYMENT_TARGET="15.0").stdout

    def test_the_lower_bounds_are_real(self, built, tmp_path):
        extras = PROJECT["project"]["optional-dependencies"]
        needed = [*PROJECT["project"]["dependencies"], *extras["heic"], *extras["plots"], *extras["server"]]
        names = ("pytest", "openai", "anthropic", "jsonschema", "pexpect", "safetensors")
        tools = [tool for tool in extras["dev"] if tool.startswith(names)]
        oldest = [requirement.replace(">=", "==") for requirement in needed]
        scripts = install(tmp_path, PYTHONS[0], built["wheel"], *tools, *oldest)
        names = ("cli", "chat", "text", "vision", "server", "enforced_output", "hub", "hosted", "download", "gguf")
        tests = [ROOT / f"tests/test_{name}.py" for name in names]
        run(tmp_path, scripts / "pytest", *tests, "-k", "not metal and not ops", PATH=f"{scripts}:{os.environ['PATH']}")
