import contextlib
import functools
import os
import re
import shutil
from itertools import islice
from pathlib import Path

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or M5 chips round MLX's float32 products to 11 bits
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of commands compiles the package again

import emulator
import pytest
from support import MODELS, ON_A_MAC, invoke

import mlx_kimi
from mlx_kimi.engine.speculative import draft_models
from mlx_kimi.engine.speculative.length_controller import DraftLengthController, Guess
from mlx_kimi.kernels import native
from mlx_kimi.measure import doctor

# These combinations are costly, and another case of the same test covers their back end or their model.
SLOW_CASES = re.compile(
    r"""
      test_logits_and_experts\[(metal|ops)-.*-by\ token
    | test_placement_is_bit_identical\[(metal|ops)-(k3|linear)\]
    | test_each_kind_of_reuse\[metal
    | test_a_low_precision_latent_cache\[metal
    | test_quantizations\[(metal|ops)
    | test_ggufs_blocks\[metal.*-(Q4_1|Q5_1|IQ4_NL|TQ1_0|TQ2_0)
    | test_the_fixtures\[(ops-|metal-k3-gguf-llamacpp)
    | test_long_prompt\[metal-k3-tiny
    | test_logits_and_experts\[metal-(k3-wide|k3-tiny-vq4p|kimi-linear-tiny[.-]|k3-tiny\.waste-uneven|k3-tiny-one)
    | test_greedy_tokens\[(metal|ops)-.*(vq4p|vq2r|wide|linear|waste)
    | test_many_experts\[(ops|metal)
    | test_a_rank_that_dies_ends_the_others\[[12]-
    | test_the_printed_command_leads_to_a_reply\[Mac\ (mini|Studio)
    | test_damaged_headers_are_refused_or_harmless\[(glm|deepseek4)
    | test_logits_are_those_of_transformers\[(ops|metal-glm)
    | test_every_moe_architecture_runs_or_is_refused_with_its_reason\[(kimi_k3|gemma4_text|step3p5)\]
    | test_a_fault_at_each_write_rename_and_deletion\[names0
    | test_the_notebooks\[planning
    | test_commands\[models
    | test_chatting\[glm
    | test_k31\[metal
    """,
    re.VERBOSE,
)
# These take many seconds each, and check tables or variants that seldom change.
SLOW_TESTS = {
    "test_the_shipped_hit_rates_are_what_the_script_computes",
    "test_the_docs_have_the_current_forecasts",
    "test_a_silent_hub_and_a_cache_that_lacks_only_a_spare_file",
    "test_three_that_have_only_their_shares",
    "test_what_is_trained_is_what_is_run",
    "test_a_short_timeout_gets_through_by_retrying",
}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects tests by their marks
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_CASES.match(item.name) or item.name in SLOW_TESTS:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def own_user_cache(tmp_path_factory):
    """Keeps our cache files out of the user's, and the Hub's cache where it is."""
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"))
    )
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of one of `MODELS`, which is written once and must not be changed."""
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: MODELS[name](root / name))


@pytest.fixture
def scratch_copy(tiny, tmp_path):
    """A copy of one of `MODELS` that may be damaged."""
    return lambda name: shutil.copytree(tiny(name), tmp_path / name)


@pytest.fixture
def metal():
    """The GPU on a Mac, and the emulator elsewhere."""
    with contextlib.nullcontext() if ON_A_MAC else emulator.emulated():
        yield


@pytest.fixture(params=["cpu", "ops", "metal"])
def backend(request):
    if request.param == "metal":
        request.getfixturevalue("metal")
    if request.param == "cpu" and ON_A_MAC:
        pytest.skip("the C kernels are built on Linux only")
    assert request.param != "cpu" or native.variants(), "the C kernels did not build"
    return request.param


@pytest.fixture
def load():
    """`mlx_kimi.load`, with the models closed after the test."""
    with contextlib.ExitStack() as stack:

        def load_and_close(*arguments, **options):
            model, tokenizer = mlx_kimi.load(*arguments, **options)
            return stack.enter_context(model), tokenizer

        yield load_and_close


@pytest.fixture
def small_doctor(monkeypatch):
    """Runs the doctor command on small workloads."""
    examine = doctor.examine
    monkeypatch.setattr(doctor, "EXPERTS", doctor.EXPERTS[::9])  # the kernels' own tests have them all
    monkeypatch.setattr(doctor, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(doctor, "examine", lambda drive: examine(drive, shrink=8))
    return lambda *flags: invoke("doctor", *flags)


@pytest.fixture
def always_verify(monkeypatch):
    """Has every guess of a drafter verified, whatever that costs, so that no test depends on timing."""

    def propose(controller, ids, max_length):
        return [guess.token for guess in islice(controller.drafter(ids), min(max_length, controller.max_length))]

    monkeypatch.setattr(DraftLengthController, "propose", propose)
    monkeypatch.setattr(DraftLengthController, "learn", lambda *_: None)


@pytest.fixture
def draft_with(monkeypatch):
    """Replaces the n-gram drafter by a function from the tokens so far to the guessed ones."""

    def replace_drafter(guess):
        monkeypatch.setattr(
            draft_models, "NgramDrafter", lambda: lambda ids: (Guess(token, 1.0) for token in guess(ids))
        )

    return replace_drafter
