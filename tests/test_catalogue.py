"""From the list of published builds to a reply, against a local mock of the Hub."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
import synthetic_gguf
from fake_hub import serving
from support import command, invoke, refusal, reported

import mlx_kimi
from mlx_kimi.cli import main
from mlx_kimi.loading import catalogue
from mlx_kimi.loading.options import LoadOptions
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.utils.units import GB, GiB, parse_speed

OWNERS = {
    "Mac mini M4 24GB": "kimi-linear-4bit",
    "MacBook Pro M4 Max 64 GB": "deepseek-v4",
    "Mac Studio (M3 Ultra, 512 GB)": "deepseek-v4-pro",
}


def run(hub, *arguments):
    return command(*arguments, env=hub.environment, stdin=subprocess.DEVNULL)


@pytest.fixture
def publish(tiny, tmp_path):
    """Returns a mock Hub on which a tiny model stands in for one of the catalogue's builds."""

    def publish(name):
        build = catalogue.find(name)
        folder = tmp_path / "repository"
        if build.build:
            folder.mkdir()
            synthetic_gguf.write(folder / f"{build.build}.gguf", synthetic_gguf.deepseek4())
            (folder / "Another-Q8_0.gguf").write_text("not wanted")
        else:
            shutil.copytree(tiny("linear"), folder)
        (folder / "modeling.py").write_text("raise SystemExit")
        return serving(folder, tmp_path / "cache", build.repository)

    return publish


@pytest.mark.parametrize("build", [each for each in catalogue.builds() if each.disk_bytes], ids=lambda each: each.name)
def test_a_stated_size_agrees_with_the_shapes_and_encodings(build):
    stated = build.footprint(LoadOptions()).disk_bytes
    computed = catalogue.PublishedBuild(**vars(build) | {"disk_bytes": None}).footprint(LoadOptions()).disk_bytes
    assert computed == pytest.approx(stated, rel=0.12 if build.is_mixed else 0.04)


def test_a_small_mac_has_a_choice_and_the_disk_counts():
    listed = reported("models", "--mac", "M4 24GB", "--disk-size", "100GB")
    by_name = {model["name"]: model for model in listed["models"]}
    assert [name for name in by_name if by_name[name]["fits"]] == ["deepseek-v4", "kimi-linear", "kimi-linear-4bit"]
    assert by_name["glm-5.2"]["fits_memory"] and not by_name["kimi-k3"]["fits_memory"]
    plan = mlx_kimi.plan("deepseek-v4", mac="M4 24GB")
    assert (by_name["deepseek-v4"]["disk_bytes"], by_name["deepseek-v4"]["decode_tps"]) == (86.72 * GB, plan.decode_tps)
    nothing = mlx_kimi.models(ram=8, disk_size="1GB")
    assert nothing.recommended is None and "None of these fits" in repr(nothing) and "<table" in nothing._repr_html_()


@pytest.mark.parametrize("mac", OWNERS)
def test_the_printed_command_leads_to_a_reply(mac, publish):
    program, *arguments = shlex.split(invoke("models", "--mac", mac).stdout.splitlines()[-1])
    arguments = [*arguments[arguments.index("generate") :], "-m", "3", "--json"]
    assert program.endswith(("mlx_kimi", "scripts/run")) and OWNERS[mac] in arguments
    with publish(OWNERS[mac]) as hub:
        first = run(hub, *arguments)
        assert "needs a download of" in first.stderr and "tokens a second" in first.stderr, first.stderr
        assert not any(path.endswith((".py", "Q8_0.gguf")) for _, path in hub.requests)
        hub.requests.clear()
        again = run(hub, *arguments)
        assert json.loads(first.stdout)["tokens"] == json.loads(again.stdout)["tokens"] != [] == hub.requests


def test_a_name_finds_a_download_on_another_drive(publish, tmp_path):
    drive = tmp_path / "my drive"
    with publish("deepseek-v4") as hub:
        assert "Download it first" in run(hub, "verify", "--model", "deepseek-v4").stderr
        done = run(hub, "download", "--model", "DeepSeek V4", "--out", drive / "model")
        hub.requests.clear()
        assert "chat --model 'DeepSeek V4'" in done.stderr and len(list(drive.rglob("*.gguf"))) == 1
        assert run(hub, "verify", "--model", catalogue.find("deepseek-v4").address).returncode == 0
        assert "deepseek4" in run(hub, "inspect", "--model", "deepseek-v4").stdout
        drive.rename(tmp_path / "unplugged")
        assert "Connect its drive" in run(hub, "generate", "--model", "deepseek-v4", "-p", "a").stderr
        assert hub.requests == []


def test_the_headers_are_checked_before_any_download(publish, tmp_path):
    with publish("deepseek-v4") as hub:
        done = run(hub, "generate", "--model", "deepseek-v4", "-p", "a", "--budget", "100MB")
        assert "Nothing was downloaded" in done.stderr
        (path,) = hub.folder.glob("Deep*.gguf")
        path.write_bytes(path.read_bytes().replace(b"deepseek4", b"deepseek9"))
        for name in ("download", "chat"):
            assert "deepseek9" in run(hub, name, "--model", "deepseek-v4").stderr
    assert not list((tmp_path / "cache").rglob("*.gguf*"))


def test_compare_has_only_what_can_be_downloaded_or_made():
    rows = reported("plan", "--ram", "64", "--compare")["compare"]
    makeable = next(option.type.choices for option in main.commands["convert"].params if option.name == "experts")
    for row in rows:
        is_published = row["experts"] in catalogue.find(row["model"]).experts
        assert is_published != (row["experts"] in makeable and bool(row["convert_seconds"]))
    assert {"kimi-k3-q2", "kimi-k3-iq1"} < {row["model"] for row in rows}
    assert "--reclaim on" in invoke("plan", "--ram", "64", "--compare").stdout


@pytest.mark.parametrize("ram", [16, 24, 36, 64, 128])
@pytest.mark.parametrize("model", ["kimi-k3", "deepseek-v4"])
def test_advice_stays_within_the_machine(model, ram):
    report = str(mlx_kimi.plan(model, ram=ram))
    assert all(float(size) * GB < ram * GiB for size in re.findall(r"budget of ([\d.]+) GB", report))
    assert not any("GiB" in line and re.search(r"\d [GMT]B\b", line) for line in report.splitlines())


@pytest.mark.parametrize(
    "typed",
    [
        "MacBook Pro M4 Max 64 GB",
        "macbook pro m4max, 64gb",
        'MacBook Pro 16" (2024), Apple M4 Max, 64GB unified memory, 2TB SSD',
        "16-inch MacBook Pro with M4 Max 40-core GPU 64 GB RAM 1 TB",
        "m4-max-64",
    ],
)
def test_a_mac_as_people_describe_it(typed):
    assert Machine.mac(typed, None, None) == Machine.mac("M4 Max", "64GiB", None)


def test_options_as_people_type_them():
    typed = ["--ram", "64", "--context", "32,768", "--dtype", "BF16", "--trunk-bits", "Auto", "--model", "Kimi-K3"]
    clean = ["--ram", "64GiB", "--context", "32768", "--dtype", "bfloat16"]
    assert reported("plan", *typed, "--disk-speed", "usb 4") == reported("plan", *clean, "--disk-speed", "3.1")
    for speed in ("40gb/s", "40Gb/s", "40 Gbps", "10gbit"):
        assert "bits" in refusal("plan", "--ram", "64", "--disk-speed", speed)
    with pytest.warns(UserWarning, match="read as bytes"):
        assert parse_speed("5gb/s") == 5 * GB
    assert "not understood" in refusal("plan", "--mac", "M4 Max sixty-four")
