"""Loading a model for Metal: the self-check, the choice of designs, and what happens when a kernel fails later."""

import json
import shutil
import sys

import mlx.core as mx
import numpy as np
import pytest
import synthetic
import synthetic_gguf
from mlx.utils import tree_flatten
from support import IDS, K3, TOLERANCE, error, invoke, logits, reported

import mlx_kimi
from mlx_kimi.convert import conversion, vq_encoder
from mlx_kimi.kernels import cases, check, gpu, metal_kernels, mla, timing, tuning
from mlx_kimi.memplan import speeds
from mlx_kimi.model import latent_cache
from mlx_kimi.quants import VQ, ExpertLayout, Mxfp4
from mlx_kimi.utils import user_cache
from mlx_kimi.utils.units import GiB, MiB

pytestmark = pytest.mark.usefixtures("metal")
SPARSE = K3 | {"dsa_config": {"index_num_heads": 2, "index_head_dim": 32, "index_topk": 8}}


@pytest.fixture
def launches(monkeypatch):
    """A list that records (kernel name, argument types) for each launch. MLX compiles each distinct pair."""
    seen, make = [], mx.fast.metal_kernel

    def metal_kernel(name, **definition):
        kernel = make(name=name, **definition)

        def call(**launch):
            types = [(array.dtype, array.ndim == 0, array.size < 8) for array in launch["inputs"]]
            seen.append((name, str([types, launch["output_dtypes"]])))
            return kernel(**launch)

        return call

    monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel)
    gpu.compiled.cache_clear()
    yield seen
    gpu.compiled.cache_clear()


def write(build, folder):
    if build == "k3.1":
        return synthetic.write_release(folder / "model", SPARSE)
    return synthetic_gguf.write(folder / "model.gguf", getattr(synthetic_gguf, build)())


def caller():
    """Returns the stack frame that called this function's caller."""
    return sys._getframe(2)


def require_nothing_unchecked(model, launches, chunks):
    checked = set(launches)
    logits(model, np.resize(IDS, sum(chunks)).tolist(), chunks)
    assert len(launches) > len(checked) and set(launches) - checked == set()


@pytest.mark.parametrize(
    ("name", "options"),
    [("k3-vq3r", {"dtype": "bfloat16"}), ("k3", {"trunk_bits": 5, "kv_bits": 8}), ("linear", {}), ("odd-vq3r", {})],
    ids=str,
)
def test_the_self_check_runs_every_kernel_that_the_model_does(name, options, tiny, load, launches, monkeypatch):
    monkeypatch.setattr(mla, "MIN_EXPANDED_TOKENS", 20)
    require_nothing_unchecked(load(tiny(name), **options)[0], launches, [1, 2, 17, 20, 1])


@pytest.mark.parametrize("build", ["k3.1", "deepseek4", "glm"])
def test_the_self_check_covers_other_networks(build, tmp_path, load, launches):
    require_nothing_unchecked(load(write(build, tmp_path))[0], launches, [1, 2, 17, 1])


def test_conversion_checks_the_kernels_that_it_runs(tiny, tmp_path, launches, monkeypatch):
    checked = set()
    monkeypatch.setattr(conversion, "self_check", lambda *cases: (check.self_check(*cases), checked.update(launches)))
    monkeypatch.setattr(vq_encoder, "SAMPLE", 600)
    reported("convert", "--model", tiny("brief"), "--out", tmp_path / "out", "--effort", 0)
    assert {name.split("_")[0] for name, _ in checked} == {"search", "unpack"} and set(launches) == checked


@pytest.mark.parametrize("build", ["k3.1", "deepseek4"])
def test_a_long_sparse_prompt_waits_only_for_its_routes(build, tmp_path, load, monkeypatch):
    path, waits = write(build, tmp_path), []
    wanted = logits(load(path, backend="ops")[0], IDS * 2)
    for module, name in ((latent_cache, "PAGE"), (latent_cache, "CACHE_STEP"), (mla, "QUERY_BLOCK")):
        monkeypatch.setattr(module, name, 8)
    model, _ = load(path, dtype="float32")
    cache = model.make_cache()

    def recording(wait):
        def call(*arrays, **options):
            if any(isinstance(array, mx.array) for _, array in tree_flatten(list(arrays))):
                waits.append(caller().f_globals["__name__"])
            return wait(*arrays, **options)

        return call

    with monkeypatch.context() as patch:
        for module, name in ((mx, "eval"), (np, "array"), (np, "asarray")):
            patch.setattr(module, name, recording(getattr(module, name)))
        got = model(mx.array([IDS * 2]), cache)[0]
    assert error(got, wanted) <= TOLERANCE
    assert waits.count("mlx_kimi.experts.layer") == 2 * model.plan.footprint.layers  # evaluating, and then reading
    assert not [module for module in waits if module.startswith(("mlx_kimi.kernels", "mlx_kimi.model"))]


@pytest.mark.parametrize(("segment", "min_offset"), [(GiB, 0), (3 * GiB, 3 * GiB), (9 * GiB, 4 * GiB)])
def test_the_self_check_reaches_as_far_as_the_cache(segment, min_offset):
    case = next(cases.expert_cases(ExpertLayout.uniform(0, 0, Mxfp4()), cases.KernelUse(segment_bytes=segment)))
    assert max(job.offsets[0][0] for job in case.arguments()[-1]) in range(min_offset, min_offset + MiB)


def test_a_kernel_that_fails_after_the_load_is_replaced(tiny, load, monkeypatch):
    wanted, launch = logits(load(tiny("k3"), backend="ops")[0], IDS, [20, 1]), gpu.compiled
    model, _ = load(tiny("k3"))

    def compiled(name, *definition):
        if name in ("kda_output", "matmul"):
            raise RuntimeError("[metal::Device] Unable to load kernel")
        return launch(name, *definition)

    monkeypatch.setattr(gpu, "compiled", compiled)
    kept = model.kernels.linear
    with pytest.warns(UserWarning, match="metal kernel .* failed .*Unable to load") as caught:
        assert error(logits(model, IDS, [20, 1]), wanted) <= TOLERANCE
    head = model.network.lm_head.matrix
    assert kept(mx.ones((17, head.cols)), head).shape == (17, head.rows)  # with no second warning
    monkeypatch.undo()
    named = [str(warning.message).split()[3] for warning in caught]
    assert "kda" in named and "linear" in named and len(named) == len(set(named))


def test_a_failure_that_shows_only_at_evaluation_is_caught_at_the_first_launch(monkeypatch):
    def refuse(arrays):
        if arrays is unbuildable:
            raise RuntimeError("[metal::Device] Unable to build metal library from source")

    fast, x, unbuildable = metal_kernels(), mx.ones((1, 8)), [mx.zeros((1, 8))]
    monkeypatch.setattr(mx.fast, "metal_kernel", lambda **_: lambda **launch: unbuildable)
    gpu.compiled.cache_clear()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="sigmoid_gate failed"):
        patch.setattr(mx, "eval", refuse)
        gated = fast.sigmoid_gate(x, 0 * x)
    gpu.compiled.cache_clear()
    assert gated.tolist() == [[0.5] * 8]


@pytest.mark.parametrize(("dtype", "elsewhere"), [("float32", 0), ("auto", 1)])
def test_routers_and_the_self_check_never_get_tf32(dtype, elsewhere, tiny, load, monkeypatch):
    settings, evaluate = {}, mx.eval

    def recording(*arrays):
        settings.setdefault(caller().f_code.co_name, set()).add(mx.config.get("MLX_ENABLE_TF32", 1))
        evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", recording)
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):
        logits(load(tiny("k3"), dtype=dtype)[0], IDS[:3])
    assert (settings["evaluate_first_use"], settings["await_routes"], settings["run_pass"]) == ({0}, {0}, {elsewhere})


@pytest.fixture
def fresh_tuning(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "process_choices", {})
    monkeypatch.setattr(tuning, "MIN_UNPACKED_WEIGHTS", 0)
    return user_cache.folder() / "tuning.json"


@pytest.mark.parametrize("winner", [tuning.Designs(), tuning.Designs("table", "unpack")], ids=str)
def test_the_faster_designs_are_used_and_remembered(winner, fresh_tuning, tiny, load, monkeypatch):
    timed = []

    def time_designs(candidates, *_):
        timed.extend(candidates)
        return {name: float(name not in winner) for name in candidates}

    def designs_of(model):
        chosen = model.kernels.fast["experts"].keywords
        return tuning.Designs("table" if chosen["tables"] else "codebook", "unpack" if chosen["unpack"] else "fused")

    user_cache.write_json(fresh_tuning, "damaged")
    monkeypatch.setattr(tuning, "time_designs", time_designs)
    for _ in range(2):
        tuning.process_choices.clear()  # as in a new process
        assert designs_of(load(tiny("k3-vq3r"))[0]) == winner and len(timed) == 4
    assert json.loads(fresh_tuning.read_text())["format_version"] == 1
    assert designs_of(load(tiny("k3-vq3r"), dtype="float32")[0]) == winner._replace(prefill="fused")

    used, seconds = [], timing.seconds
    monkeypatch.setattr(speeds, "measured_expert_speeds", {})
    monkeypatch.setattr(
        gpu, "compiled", lambda name, *a, compiled=gpu.compiled: used.append(name) or compiled(name, *a)
    )
    monkeypatch.setattr(timing, "seconds", lambda *arguments: seconds(*arguments[:2], 1))
    assert mlx_kimi.plan(tiny("k3-vq3r"), disk_speed=5).decode_tps > 0  # the forecast times the same design
    assert ("vq_table" in used) == (winner.decode == "table") and len(timed) == 4

    monkeypatch.setattr(gpu, "sources_digest", lambda: "after an upgrade")
    tuning.fastest_designs(metal_kernels(), ExpertLayout.uniform(64, 96, VQ()), 3, 0)
    assert len(timed) == 6


def test_a_design_that_is_wrong_is_not_chosen(fresh_tuning, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "SOURCES", shutil.copytree(gpu.SOURCES, tmp_path / "metal"))
    source = gpu.SOURCES / "vq_table_sum.metal"
    source.write_text(source.read_text().replace("split = 0", "split = splits"))
    monkeypatch.setattr(tuning, "time_designs", lambda *_: {"codebook": 2.0, "table": 1.0})
    gpu.compiled.cache_clear()
    assert tuning.fastest_designs(metal_kernels(), ExpertLayout.uniform(64, 64, VQ()), 2, MiB).decode == "codebook"
    gpu.compiled.cache_clear()


def test_tuning_chains_calls_over_more_than_a_cache_holds(fresh_tuning, monkeypatch):
    layout, calls, chains = ExpertLayout.uniform(3584, 3072, VQ()), [], []

    def record(out, x, layer, pools, jobs, **design):
        calls.append([(job.pool, job.offsets[0][0]) for job in jobs])
        return "output"

    monkeypatch.setattr(tuning.experts, "metal", record)
    monkeypatch.setattr(check, "find_fault", lambda *_: None)
    monkeypatch.setattr(timing, "LONG_CALL_SECONDS", float("inf"))
    monkeypatch.setattr(timing.mx, "eval", lambda results: isinstance(results, list) and chains.append(len(results)))
    tuning.fastest_designs(metal_kernels(), layout, 16, 10 * GiB)
    assert max(chains) == 20
    assert 240 * MiB < len({expert for call in calls for expert in call}) * layout.nbytes <= 256 * MiB


def test_a_long_pass_bounds_mlxs_memory_and_restores_the_limits(tiny, load, monkeypatch):
    model, _ = load(tiny("brief"))
    limit = mx.get_memory_limit()
    during, cache_limits = [], []
    monkeypatch.setattr(mx, "set_cache_limit", cache_limits.append)
    with model.observing(lambda *_: during.append(mx.get_memory_limit() - mx.get_active_memory())):
        logits(model, IDS * 4)
    plan = model.plan
    assert max(during) < plan.activation_bytes + plan.sequence_bytes(84) + plan.buffer_cache_bytes + MiB
    assert cache_limits[0] >= plan.activation_bytes and cache_limits[1:] == [plan.buffer_cache_bytes]
    assert mx.get_memory_limit() == limit


def test_state_that_may_be_rounded_never_serves_float32(tiny, tmp_path):
    flags = ["generate", "--model", tiny("brief"), "-p", "a", "-m", "1", "--prompt-cache-file", tmp_path / "state"]
    first = reported(*flags)
    exact = invoke(*flags, "--dtype", "float32", "--json")
    assert "other arithmetic" in exact.stderr and json.loads(exact.stdout)["cached_tokens"] == 0
    again = reported(*flags)  # the exact state that replaced it serves auto
    assert again["cached_tokens"] == again["prompt_tokens"] and again["tokens"] == first["tokens"]
