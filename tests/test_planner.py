"""`plan`: its sizes, forecasts and reports, for published models and for Macs that are described by their chip."""

import json
import random
from dataclasses import replace

import check_forecasts
import make_hit_table
import numpy as np
import pytest
from fake_hub import REPO, serving
from support import IDS, ROOT, command, logits, reported, shared

import mlx_kimi
from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.loading import registry
from mlx_kimi.memplan import gpu_cycles, hit_rates, machine, probes, traces
from mlx_kimi.memplan.forecast import busiest_machine_distribution
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.utils.units import GB, GiB

K3_ON_64 = {"experts": "vq3r", "trunk_bits": 4, "ram": "64GiB", "disk_speed": 12.8, "context": 4096}
KEYS = (
    "fits budget_bytes floor_bytes trunk_bytes expert_cache_bytes peak_bytes disk_bytes hit_rate decode_tps prefill_tps"
)


def k3(**changes):
    return mlx_kimi.plan("kimi-k3", **K3_ON_64 | changes)


def test_k3_on_64_gib():
    plan = k3()
    assert plan.fits and 28 * GB <= plan.floor_bytes <= 32.5 * GB and plan.peak_bytes <= plan.budget_bytes <= 48 * GiB
    assert 0.5 <= plan.decode_tps <= 1.3 and plan.forecast.limited_by == "the drive"
    assert plan.decode_tps < 12.8 * GB / ((1 - plan.hit_rate) * 1472 * 12_406_784)
    assert k3(disk_speed=0.94).decode_tps == k3(disk_speed="940 MB/s").decode_tps < 0.1
    assert not k3(ram="16GiB").fits


def test_a_million_tokens_fit_at_8_bits():
    assert k3(context="1M", kv_bits=8).fits
    assert "kv_bits 8" in str(k3(context="1M")) and not k3(context="1M").fits


def test_sizes_are_the_published_ones():
    """The sizes match the releases' totals, and the figures of WASTE's planner and of its container."""
    for name, size in (("kimi-k3", 1_560_860_324_864), ("kimi-linear", 98_245_528_576)):
        assert mlx_kimi.plan(name, ram="64GB").disk_bytes == pytest.approx(size, rel=3e-5)
    # Our routers, and MLA's matrices for keys and values, keep 8 bits where WASTE's have 4.
    extra_bytes = (92 * 896 * 7168 + 24 * (576 * 7168 + 96 * 256 * 512)) // 2
    assert k3().trunk_bytes == pytest.approx(29_294_179_840 + extra_bytes, rel=1e-3)
    assert k3().disk_bytes == pytest.approx(1053.9 * GB, rel=1e-3)
    assert k3().footprint.token_expert_bytes == 18_262_786_048
    assert mlx_kimi.plan("kimi-linear", experts="vq3r", ram="16GB").trunk_bytes == pytest.approx(
        1_035_872_000 + (26 * 256 * 2304 + 7 * (576 * 2304 + 32 * 256 * 512)) // 2, rel=5e-3
    )


@pytest.mark.parametrize("name", ["kimi-k3", "kimi-linear"])  # the fixtures have no others
def test_presets_are_the_released_configs(name):
    released = json.loads(shared("reference", name, "config.json").read_text())
    assert KimiConfig.from_dict(registry.presets()[name].config) == KimiConfig.from_dict(released)


@pytest.mark.parametrize("name", registry.presets())
def test_sizes_add_up_and_grow_with_memory_and_context(name):
    choose = random.Random(0)
    for experts, bits in (("vq3r", "auto"), ("mxfp4", 4), (None, 8)):
        base = mlx_kimi.plan(name, experts=experts, trunk_bits=bits, ram="64GB")
        for context in (None, 300, 20_000):
            options = replace(base.options, context=context)
            rams = sorted(int(2 ** choose.uniform(31, 41)) for _ in range(40))
            plans = [Plan.make(base.footprint, Machine.mac(None, ram, None), options) for ram in rams]
            caches = [plan.expert_cache_bytes for plan in plans]
            assert caches == sorted(caches) and caches[0] < caches[-1]
            for plan in plans:
                assert sum(plan.lines.values()) == plan.peak_bytes >= plan.floor_bytes
                assert plan.fits == (plan.floor_bytes <= plan.budget_bytes)
                assert plan.budget_bytes < 0.75 * plan.machine.ram
        contexts = sorted(int(2 ** choose.uniform(0, 20)) for _ in range(40))
        floors = [
            Plan.make(base.footprint, base.machine, replace(base.options, context=context)).floor_bytes
            for context in contexts
        ]
        assert floors == sorted(floors) and floors[0] < floors[-1]


def test_forecasts_lie_in_their_ranges_and_follow_their_causes():
    for forecast in (
        k3().forecast,
        k3(mac="M1", disk_speed=None).forecast,
        mlx_kimi.plan("kimi-linear", ram="512GB").forecast,
    ):
        assert forecast.decode_tps_range[0] < forecast.decode_tps < forecast.decode_tps_range[1]
        assert forecast.prefill_tps_range[0] < forecast.prefill_tps < forecast.prefill_tps_range[1]
        assert forecast.answer_seconds > forecast.first_token_seconds + 999 / forecast.decode_tps
    assert k3(experts="mxfp4").decode_tps < k3().decode_tps < k3(ram="128GB").decode_tps
    assert k3(expert_cache="min").hit_rate < 0.01
    assert k3(vision=True).lines["vision"] > 0.45 * GB and k3(vision=True).slots < k3().slots
    assert "drive that reads" in k3(disk_speed=0.94).as_dict()["advice"]
    assert "expert_cache" in k3(expert_cache="min").as_dict()["advice"]


def test_nothing_probed_here_enters_a_described_mac(monkeypatch):
    wanted = k3(disk_speed=None).as_dict()
    for module, name in ((machine, "psutil"), (machine, "memory"), (machine, "claims"), (probes, "time")):
        monkeypatch.setattr(module, name, None)
    assert k3(disk_speed=None).as_dict() == wanted
    assert wanted["free_disk_bytes"] is None and "M5 Pro (the default chip)" in wanted["machine"]


def test_macs_and_memory_as_people_type_them():
    assert {k3(ram=text).machine.ram for text in ("64GB", "64 gb", "64G", "64GiB", 64 * GiB)} == {64 * GiB}
    assert k3(ram=None, mac="m4-max 48GB").machine == k3(ram="48GB", mac="Apple M4 Max").machine
    assert k3(ram=None, mac="M3 Ultra").machine.ram == 512 * GiB


@pytest.mark.parametrize(
    ("change", "example"),
    [
        ({"ram": 64_000}, "64GB"),
        ({"ram": "-64GB"}, "64GB"),
        ({"budget": "46"}, "46GiB"),
        ({"disk_speed": 0}, "12.8"),
        ({"disk_speed": "7000"}, "940MB/s"),
        ({"disk_speed": "10 Gb/s"}, "bits"),
        ({"disk_speed": float("nan")}, "12.8"),
        ({"context": "lots"}, "128k"),
        ({"kv_bits": 4}, "8, 16"),
        ({"experts": "gguf"}, "vq3r"),
        ({"mac": "Intel"}, "M4 Max"),
    ],
)
def test_bad_values_get_an_example(change, example):
    with pytest.raises(mlx_kimi.InputError, match=example):
        k3(**change)


def test_an_unknown_preset_and_a_model_without_vision():
    with pytest.raises(mlx_kimi.Error, match="presets are kimi-k3, "):
        mlx_kimi.plan("k3")
    with pytest.raises(mlx_kimi.InputError, match="no vision tower"):
        mlx_kimi.plan("kimi-linear", vision=True)


@pytest.mark.parametrize("name", ["k3", "k3-vq3r"])
def test_the_loader_obeys_the_same_plan(name, tiny, load):
    options = {"budget": "8GB", "trunk_bits": 5, "context": 1000, "kv_bits": 8, "expert_cache": "min"}
    planned, loaded = mlx_kimi.plan(tiny(name), **options), load(tiny(name), **options)[0].plan
    assert planned.lines | {"runtime": 0} == loaded.lines | {"runtime": 0}
    assert planned.forecast.hit_rate_source == "a guess" and loaded.decode_tps > 0 and loaded.prefill_tps > 0


def test_the_command():
    done = command("plan", "--ram", "16GB", "--json", "--compare")
    result = json.loads(done.stdout)
    assert (done.returncode, result["fits"]) == (0, False) and "16 GiB" in done.stderr
    assert all(isinstance(result[key], int | float) for key in KEYS.split())
    assert {row["experts"] for row in result["compare"]} == {"mxfp4", "vq3r", "vq2r", "iq2_xs", "iq2_xxs", "iq1_s"}
    text = command("plan", "--mac", "M5 Max", "--experts", "vq3r", "--compare").stdout
    assert all(words in text for words in ("Fits", "no Mac has run", "while converting", "weight error", "limited by"))


@pytest.mark.parametrize("name", ["k3", "k3-vq3r"])
def test_a_hub_model_from_its_headers(name, tiny, tmp_path):
    with serving(tiny(name), tmp_path) as hub:
        done = command("plan", "--model", REPO, "--ram", "8GB", "--json", env=hub.environment)
    wanted = mlx_kimi.plan(tiny(name), ram="8GB")
    assert json.loads(done.stdout) == json.loads(json.dumps(wanted.as_dict()))
    assert hub.bytes_sent < wanted.disk_bytes / 7
    assert not list(tmp_path.glob("**/*.safetensors"))


def test_a_recorded_trace_forecasts_the_hits_that_happened(tiny, tmp_path, load):
    trace = tmp_path / "routes.jsonl"
    size = 14 * mlx_kimi.plan(tiny("k3")).footprint.slot_bytes
    flags = ["-p", "a", "--ignore-chat-template", "-m", "90", "--temp", "1", "--seed", "0", "--expert-cache", size]
    result = json.loads(command("generate", "--model", tiny("k3"), *flags, "--trace", trace, "--json").stdout)
    assert set(KEYS.split()) <= result["plan"].keys()
    assert traces.read(trace).shape == (len(result["tokens"]), 3, 3)
    plan = mlx_kimi.plan(tiny("k3"), expert_cache=size, trace=trace)
    assert plan.forecast.hit_rate_source == "replayed on the trace"
    assert plan.hit_rate == pytest.approx(result["experts"]["reused"] / (9 * len(result["tokens"])), abs=0.05)
    with pytest.raises(mlx_kimi.InputError, match="another model"):
        k3(trace=trace)


def test_the_recorder_puts_a_prompt_in_the_order_of_its_tokens(tiny, tmp_path, load):
    model, _ = load(tiny("k3"))
    for name, chunks in (("whole", [21]), ("by token", [1])):
        with (tmp_path / name).open("wb", 0) as file, model.observing(traces.Recorder(file, [1, 2, 3])):
            logits(model, IDS, chunks)
    assert (tmp_path / "whole").read_text() == (tmp_path / "by token").read_text() != ""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ('{"layers": [[1]]}\n{"layers": [[1', "line 2"),
        ("[1]", "line 1"),
        ('{"format_version": 2}', "version 2"),
    ],
)
def test_bad_traces(text, cause, tmp_path):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(mlx_kimi.InputError, match=cause):
        traces.read(tmp_path / "trace")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_saved_on_windows(encoding, tmp_path):
    (tmp_path / "trace").write_text('{"layers": [[1, 2]]}\n\n{"layers": [[3, 4]]}', encoding, newline="\r\n")
    assert traces.read(tmp_path / "trace").tolist() == [[[1, 2]], [[3, 4]]]


def test_a_short_trace_is_extended_by_the_published_curve():
    forecast = k3(ram="512GB", trace=shared("traces", "kimi_k3_12.jsonl")).forecast
    assert forecast.hit_rate == k3(ram="512GB").hit_rate and "too short" in forecast.hit_rate_source


def test_the_shipped_hit_rates_are_what_the_script_computes():
    paths = (shared("traces", f"kimi_{name}.jsonl") for name in ("k3_12", "linear_300"))
    assert make_hit_table.table(*paths) == json.loads(hit_rates.TABLE.read_text())


def test_the_docs_have_the_current_forecasts():
    assert check_forecasts.table() in (ROOT / "docs/planning.md").read_text()
    assert check_forecasts.scaling_table() in (ROOT / "docs/faster.md").read_text()


def test_drives_machines_batches_and_drafts():
    one, mirrored, pair = k3(), k3(disk_speed=[12.8, 7.1, 7.1]), k3(machines=2)
    drive = [plan.forecast.token_seconds["the drive"] for plan in (one, mirrored)]
    assert drive[0] == pytest.approx((1 - one.hit_rate) * 1472 * one.footprint.expert_bytes / 12.8e9)
    assert 0.8 < drive[0] / drive[1] / (27 / 12.8) < 1  # whole experts do not divide evenly
    assert one.decode_tps < pair.decode_tps < k3(machines=4).decode_tps < 4 * one.decode_tps
    assert 0.5 < pair.disk_bytes / one.disk_bytes < 0.53 and pair.as_dict()["helper_expert_cache_bytes"] > 40e9
    batch, drafts = k3(batch=8), k3(draft="ngram")
    assert batch.lines["batch"] > 7 * (one.lines["KDA state"] + one.lines["latent cache"])
    assert batch.expert_cache_bytes < one.expert_cache_bytes and batch.decode_tps > one.decode_tps
    assert drafts.floor_bytes - one.floor_bytes == drafts.lines["drafts"] > one.lines["KDA state"]
    flags = "plan --ram 64GiB --experts vq3r --disk-speed 12.8 --disk-speed 7.1 --machines 2 --batch 2 --draft ngram"
    assert {"batch", "drafts", "mirrors"} < reported(*flags.split())["lines"].keys()


def test_the_wait_for_the_busiest_machine_against_a_simulation():
    counts = np.random.default_rng(0).multinomial(16, [0.3, 0.1, 0.1, 0.5], 40_000)[:, :3].max(axis=1)
    assert (
        np.abs(busiest_machine_distribution(16, [0.3, 0.1, 0.1]) - np.bincount(counts, minlength=17) / 40_000).max()
        < 0.01
    )


@pytest.mark.parametrize(("mac", "bandwidth"), [("M5 Ultra", 1228), ("M4 Max 36GB", 410), ("M4 Max 48GB", 546)])
def test_chips_and_their_binned_versions(mac, bandwidth):
    assert mlx_kimi.plan("kimi-linear", mac=mac).machine.chip.memory == bandwidth


def test_a_described_macs_experts_are_bound_by_cycles_or_by_memory():
    """An M5 Pro has 4e12 lane-cycles and 307e9 bytes a second, of which 70% and 75% are assumed."""
    weights = 1472 * 3 * 3072 * 3584
    for name, seconds in (
        ("iq2_xxs", weights * gpu_cycles.stored()["kernels"]["iq2_xxs"]["cycles_per_weight"] / 2.8e12),
        ("mxfp4", weights * 4.25 / 8 / 230.25e9),
    ):
        forecast = mlx_kimi.plan("kimi-k3", ram="64GiB", experts=name).forecast
        assert forecast.token_seconds["the experts' arithmetic"] == pytest.approx(seconds, rel=0.01)
