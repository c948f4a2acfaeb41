"""An option is declared once, and reaches every place that takes it."""

import inspect
import json
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
from support import ROOT, invoke, refusal, reported

import mlx_kimi
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.engine.speculative.params import DraftParams
from mlx_kimi.loading.options import LoadOptions
from mlx_kimi.memplan import probes


@pytest.mark.parametrize(
    ("options", "function", "left_out"),
    [
        (SamplingParams, mlx_kimi.stream_generate, set()),
        (DraftParams, mlx_kimi.stream_generate, set()),
        (LoadOptions, mlx_kimi.load, set()),
        (LoadOptions, mlx_kimi.plan, {"backend", "io", "mirror", "verify"}),
    ],
)
def test_a_public_signature_has_each_option_and_its_default(options, function, left_out):
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    assert {field.name for field in fields(options)} - defaults.keys() == left_out
    assert options.pick(defaults) == options()


def test_a_new_option_needs_only_its_declaration_and_its_use(tmp_path):
    """In a copy of the package, one sampling option is added in two files, and one load option in two others."""
    package = shutil.copytree(ROOT / "mlx_kimi", tmp_path / "mlx_kimi")
    for name, anchor, addition in [
        ("engine/sampling_params.py", "    logprobs:", '    always: int = option(0, _count, Flag("A token.", int))'),
        ("engine/sampler.py", "        best = int(", "        if self._params.always: return self._params.always"),
        ("loading/options.py", "    verify:", '    greeting: str = option("", flag=Flag("Printed at the load."))'),
        ("loading/load.py", "    name = str(model)", "    print(options.greeting, file=sys.stderr)"),
    ]:
        source = (package / name).read_text()
        assert source.count(anchor) == 1
        (package / name).write_text(source.replace(anchor, f"{addition}\n{anchor}"))
    (tmp_path / "batch").write_text('{"prompt": "a", "always": 8}')
    program = """
import mlx_kimi
from mlx_kimi.cli import main
from mlx_kimi.server.openai.request import parse_text
from mlx_kimi.server.requests import Served

main(["generate", "-p", "a", "-m", "2", "--always", "7", "--json", "--greeting", "ahoy"], standalone_mode=False)
main(["generate", "--batch-file", "batch", "-m", "2"], standalone_mode=False)
loaded = mlx_kimi.load("demo")
print(parse_text(b'{"prompt": "a", "always": 9}', Served(*loaded, {})).choices[0].sampling.always)
print(next(mlx_kimi.stream_generate(*loaded, "a", always=10)).token)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "ahoy" in done.stderr, done.stderr
    command, batch_line, served, called = map(json.loads, done.stdout.splitlines())
    assert (command["tokens"], batch_line["tokens"], served, called) == ([7, 7], [8, 8], 9, 10)


@pytest.mark.parametrize("flags", [["--io", "fast"], ["--dtype", "int8"], ["--kv-bits", "4"], ["--top-p", "2"]])
def test_a_bad_flag_is_refused_before_the_model_is_opened(flags):
    assert flags[0][2:].replace("-", "_") in refusal("generate", "-p", "a", "--model", "/no/such/model", *flags)


def test_bench_times_drafts_and_evaluate_says_that_it_has_no_use_for_them(tmp_path, monkeypatch, always_verify):
    for probe in ("memory_speed", "product_speed", "disk_speed"):
        monkeypatch.setattr(probes, probe, lambda *_: 1e9)
    flags = ["bench", "-p", "8", "-g", "40", "-n", "1"]
    plain, drafted = reported(*flags), reported(*flags, "--draft", "ngram")
    assert drafted.keys() - plain.keys() == {"draft_speedup", "drafted_share"}
    assert drafted["draft_speedup"] > 0 and 0 <= drafted["drafted_share"] < 1
    assert "With speculative decoding" in invoke(*flags, "--draft", "ngram").stdout

    (tmp_path / "text").write_text("A river is a large stream.")
    done = invoke("evaluate", "--text", tmp_path / "text", "--draft", "ngram", "--json")
    assert "no effect" in done.stderr and json.loads(done.stdout) == reported("evaluate", "--text", tmp_path / "text")


def test_a_dry_run_counts_its_mirrors(tiny, tmp_path, monkeypatch):
    folder, plans, size_prompt = tiny("brief"), [], mlx_kimi.size_prompt
    monkeypatch.setattr(
        "mlx_kimi.api.generate.size_prompt", lambda plan, *more: plans.append(plan) or size_prompt(plan, *more)
    )
    reported("mirror", "--model", folder, "--out", tmp_path / "mirror")
    flags = ["generate", "--model", folder, "-p", "a", "--dry-run"]
    reported(*flags)
    reported(*flags, "--mirror", tmp_path / "mirror")
    assert [(len(plan.machine.mirror_speeds), "mirrors" in plan.lines) for plan in plans] == [(0, False), (1, True)]
    assert "does not exist" in refusal(*flags, "--mirror", tmp_path / "unplugged")


def test_the_imports_of_version_0_1():
    from mlx_kimi.errors import ContextError
    from mlx_kimi.generate import PromptSize, Step, generate, size_prompt, stream_generate
    from mlx_kimi.memplan import Demands, Machine, Options, Plan, Tower, Usage, Weight

    public = [generate, stream_generate, size_prompt, PromptSize, Step, Plan]
    assert public == [getattr(mlx_kimi, value.__name__) for value in public]
    assert issubclass(ContextError, mlx_kimi.InputError)
    plan = mlx_kimi.plan("kimi-k3", ram="64GB", context="8k")
    assert Plan.make(plan.demands, plan.machine, Options.parse(None, "8k", None, "auto", None)) == plan
    parts = plan.demands, plan.machine, plan.demands.tower, plan.demands.costs, plan.demands.weights[0]
    assert [type(part) for part in parts] == [Demands, Machine, Tower, Usage, Weight]
