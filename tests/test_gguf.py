"""Tests K3's GGUF builds: their encodings, both tensor layouts, and builds in several files."""

import json
import os
import shutil
import struct
import tracemalloc

import gguf
import mlx.core as mx
import numpy as np
import pytest
import synthetic
import synthetic_gguf
from fake_hub import REPO, serving
from gguf_models import TINY, cut
from support import IDS, TOLERANCE, command, error, invoke, logits, patch_bytes, refusal, reported, shared

import mlx_kimi
from mlx_kimi import checkpoint, kernels
from mlx_kimi.checkpoint import files
from mlx_kimi.convert.weights import Expert
from mlx_kimi.kernels.samples import Samples
from mlx_kimi.quants import GGML, Matrix
from mlx_kimi.quants.repack import EQUIVALENTS, repack
from mlx_kimi.text.images import Preprocessor

FIXTURES = ["k3-gguf-antirez", "k3-gguf-llamacpp"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return synthetic_gguf.write(tmp_path_factory.mktemp("gguf") / "one/tiny.gguf", synthetic_gguf.antirez(TINY))


@pytest.fixture
def copy(whole, tmp_path):
    (tmp_path / "my drive").mkdir()
    return shutil.copy(whole, tmp_path / "my drive/tiny.gguf")


@pytest.mark.parametrize("name", GGML)
def test_decoders_equal_the_gguf_packages(name, backend):
    encoding = GGML[name]
    matrix = Samples().matrix(encoding, 9, 3 * encoding.block)
    data = np.array(matrix.parts[0])
    for at in encoding.halves:  # Give the scales both signs, and subnormal values.
        data.reshape(-1, encoding.size)[::2, at + 1] = np.random.default_rng(0).choice([0, 0x80, 0xB3, 0x41], 14)
    matrix = Matrix(encoding, 9, matrix.cols, (mx.array(data),))
    wanted = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    sets = list(map(kernels.cpu_kernels, kernels.native.variants())) if backend == "cpu" else [kernels.select(backend)]
    assert all(np.array_equal(chosen.unpack(matrix), wanted) for chosen in sets)
    assert encoding not in EQUIVALENTS or np.array_equal(repack(matrix).decode(), wanted)


@pytest.mark.parametrize("name", FIXTURES)
def test_the_fixtures(name, backend, load):
    folder = shared("fixtures", name)
    expected = mx.load(str(folder / "expected.safetensors"))
    model, tokenizer = load(folder, backend=backend, dtype="float32")
    ids, greedy = expected["input_ids"].tolist(), expected["greedy_ids"].tolist()
    got = logits(model, ids + greedy[:-1], [len(ids), *[1] * (14 if backend == "cpu" else 2), 99])
    assert error(got[: len(ids)], expected["logits"]) < TOLERANCE
    assert error(got[len(ids) - 1 :], expected["greedy_logits"]) < TOLERANCE
    assert got[len(ids) - 1 :].argmax(1).tolist() == greedy
    about = json.loads((folder / "expected.json").read_text())
    assert tokenizer.encode(about["tokenizer_sample"]["text"]) == about["tokenizer_sample"]["ids"]
    messages = about["image_prompt"]["messages"]
    for part in (part for part in messages[0]["content"] if "image" in part):
        part["image"] = folder / part["image"]
        rows = model.runner.embed_image(Preprocessor(in_patch_limit=40)(part["image"]))
        assert error(rows, expected[f"image.{part['image'].stem}.projector"]) < TOLERANCE
    steps = list(mlx_kimi.stream_generate(model, tokenizer, messages, 3, thinking=False, logprobs=True))
    assert [step.token for step in steps] == expected["image_prompt.greedy_ids"].tolist()[:3]
    last = expected["image_prompt.logits"][-1]
    assert error(steps[0].logprobs + mx.logsumexp(last), last) < TOLERANCE


def test_parts_give_the_whole_files_bits(whole, copy, load):
    wanted = logits(load(whole)[0], IDS)
    parts = cut(copy, 100_003)
    (copy.parent / f"._{parts[0].name}").write_bytes(b"\0\5\26\7")
    source = checkpoint.open_path(parts[3])
    reads = [extent for bank in source.banks.values() for e in range(3) for extent in bank.record(e).reads]
    for extents in (reads, [tensor.extents[0] for tensor in source.trunk.values()]):
        assert any(len(files.pieces(extent)) > 1 for extent in extents)
    for model, io in ((parts[-1], "mmap"), (copy.parent, "direct"), (copy.parents[1], "auto")):
        assert np.array_equal(logits(load(model, io=io)[0], IDS), wanted)
    assert load(copy.parent)[0].runner.vision is None and not source.vision  # whatever the vision key says


def test_the_other_commands(whole, tmp_path, load):
    (tmp_path / "text").write_text("some words")
    assert reported("plan", "--model", whole, "--ram", "8GB")["experts"] == "iq2_xxs+q2_k"
    assert reported("verify", "--model", whole)["experts"] == 6
    assert reported("evaluate", "--model", whole, "--text", tmp_path / "text")["tokens"] == 9
    wanted = logits(load(whole, trunk_bits=4)[0], IDS)
    assert error(wanted, logits(load(whole)[0], IDS)) > 1e-3
    reported("convert", "--model", whole, "--out", tmp_path / "trunk", "--trunk-only")
    assert np.array_equal(logits(load(tmp_path / "trunk")[0], IDS), wanted)
    assert mlx_kimi.load_tokenizer(tmp_path / "trunk").special_tokens["<|media_pad|>"] == 341
    assert "--trunk-only" in refusal("convert", "--model", whole, "--out", tmp_path / "all")


def test_finding_the_projector(copy, load):
    projector = shared("fixtures", FIXTURES[0], "mmproj-BF16.gguf")

    def chosen(**options):
        return checkpoint.open_local(copy, **options).config.get("projector")

    shutil.copy(projector, copy.with_name("mmproj-F16.gguf"))
    shutil.copy(projector, copy.parents[1] / "mmproj-BF16.gguf")
    assert (chosen(), chosen(mmproj=copy.with_name("mmproj-F16.gguf"))) == ("mmproj-BF16.gguf", "mmproj-F16.gguf")
    wider = synthetic_gguf.write(copy.with_name("wider.gguf"), synthetic_gguf.antirez(TINY | {"hidden_size": 256}))
    with pytest.warns(UserWarning, match="128 wide, not 256"):
        assert not checkpoint.open_local(wider).vision
    for model, options, cause in (
        (wider, {"mmproj": projector}, "another model's"),
        (copy, {"mmproj": wider}, "not a projector"),
        (projector, {}, "--mmproj"),
        (copy.parent, {}, "tiny.gguf, wider.gguf"),
    ):
        with pytest.raises(mlx_kimi.Error, match=cause):
            load(model, **options)


def test_the_real_antirez_build_over_sparse_parts(tmp_path):
    real = synthetic.text_config("KKKM" * 23 + "M", {})
    path = synthetic_gguf.write(
        tmp_path / "K3.gguf",
        synthetic_gguf.antirez(real, shared("reference/kimi-k3/tiktoken.model").read_text()),
        sparse=True,
    )
    parts = cut(path, 160 * 2**30)
    report = reported("inspect", "--model", tmp_path)
    assert (len(parts), report["tensors"], report["adds_up"]) == (5, 2736, True)
    assert 0 < 858_760_729_248 - report["bytes"] - report["header_bytes"] < 512  # the keys that this header leaves out
    assert report["expert_bytes"] == 92 * 896 * 9_289_728 and round(report["trunk_bytes"] / 1e9) == 93
    banks = checkpoint.open_path(tmp_path).banks.values()
    # Take a layer whose experts cross from one part into the next.
    bank = next(bank for bank in banks if any(len(files.pieces(stack)) > 1 for stack in bank.stacks))
    for number in (255, 256, 895):
        for stack, byte in zip(bank.stacks, (number % 251, 1, 2), strict=True):
            start = files.located(stack._replace(offset=stack.offset + number * stack.size // 896, size=1))
            patch_bytes(start.path, start.offset, bytes([byte]))
        assert [part[0] for part in Expert(bank, number, kernels.reference_kernels()).parts] == [number % 251, 1, 2]
    plan = mlx_kimi.plan(tmp_path, ram="64GB")
    assert plan.fits and plan.trunk_bits == 4
    for part in parts[1:]:
        part.unlink()
    alone = reported("inspect", "--model", parts[0])
    assert (alone["bytes"], alone["adds_up"]) == (report["bytes"], False) and "Part 2 of 5" in alone["problem"]


def test_many_experts(tmp_path, load, backend):
    model = synthetic_gguf.antirez(TINY | {"num_experts": 896, "num_experts_per_token": 3, "first_k_dense_replace": 2})
    path = synthetic_gguf.write(tmp_path / "many.gguf", model)
    stacks = synthetic_gguf.weights({name: entry for name, entry in model[2].items() if "_exps" in name})
    loaded, _ = load(path, backend=backend, dtype="float32", expert_cache="min")
    experts = loaded.network.model.layers[2].block_sparse_moe.experts
    x = Samples().normal(1, 256)
    for got, number in zip(np.array(experts(x, mx.array([[255, 256, 895]])))[0], (255, 256, 895), strict=True):
        gate, up, down = (
            stacks[f"blk.2.ffn_{which}_exps.weight"][number].astype(float) for which in ("gate", "up", "down")
        )
        a, b = gate @ np.array(x[0]), up @ np.array(x[0])
        assert error(got, down @ (4 * np.tanh(a / 4) / (1 + np.exp(-a)) * 25 * np.tanh(b / 25))) < 1e-5


@pytest.mark.parametrize("name", [*FIXTURES, "k3-tiny", "k3-tiny-vq4p.waste"])
def test_inspect(name):
    report = reported("inspect", "--model", shared("fixtures", name))
    assert report["adds_up"] and report["projector"] and "other" not in {group["group"] for group in report["groups"]}
    assert sum(group["bytes"] for group in report["groups"]) == report["bytes"] > report["expert_bytes"] > 0
    assert ("calibration.txt" in invoke("inspect", "--model", shared("fixtures", name)).stdout) == ("llamacpp" in name)


def test_a_build_on_the_hub_is_read_by_ranges(copy, tmp_path):
    wanted = reported("inspect", "--model", copy)
    parts = cut(shutil.copy(copy, copy.with_name("other-Q2.gguf")), 400_000)
    with serving(copy.parent, tmp_path / "cache") as hub:
        for model in (f"{REPO}/{parts[1].name}", f"{REPO}:Q2", f"{REPO}/resolve/main/tiny.gguf"):
            done = command("inspect", "--model", model, "--json", env=hub.environment)
            assert json.loads(done.stdout)["groups"] == wanted["groups"]
        assert json.loads(
            command("plan", "--model", f"{REPO}:Q2", "--ram", "8GB", "--json", env=hub.environment).stdout
        )["fits"]
        assert "other-Q2, tiny" in command("inspect", "--model", REPO, env=hub.environment).stderr
        assert hub.bytes_sent < copy.stat().st_size / 3


def swap(a, b):
    data = a.read_bytes()
    a.write_bytes(b.read_bytes())
    b.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (0, lambda p: p[0].unlink(), "part-01-of-03"),
        (0, lambda p: p[2].unlink(), "part-03-of-03"),
        (0, lambda p: os.truncate(p[1], 4_000_000), "part-02-of-03 is too short"),
        (0, lambda p: os.truncate(p[2], 4_000_000), "part-03-of-03 is too short"),
        (0, lambda p: os.truncate(p[2], 5_000_000), "too many"),
        (0, lambda p: swap(p[0], p[1]), "part-01-of-03 has no GGUF header"),
        (0, lambda p: swap(p[1], p[2]), "part-02-of-03 is out of order"),
        (
            0,
            lambda p: shutil.copyfile(p[2], p[1]) and os.truncate(p[1], p[0].stat().st_size),
            "part-02-of-03 is out of order",
        ),
        (1, lambda p: p[0].unlink(), "00001-of-00004"),
        (1, lambda p: p[2].unlink(), "00003-of-00004"),
        (1, lambda p: os.truncate(p[3], 3_000_000), "00004-of-00004.gguf is too short"),
        (1, lambda p: os.truncate(p[3], 9), "00004-of-00004"),
        (1, lambda p: swap(p[0], p[1]), "00001-of-00004.gguf is named as split 1 of 4, but its header says 2 of 4"),
        (1, lambda p: swap(p[1], p[2]), "00002-of-00004.gguf is named as split 2"),
    ],
)
def test_a_bad_part_is_named(name, damage, cause, tmp_path):
    for path in shared("fixtures", FIXTURES[name]).glob("K*"):
        shutil.copyfile(path, tmp_path / path.name)
    damage(sorted(tmp_path.iterdir()))
    with pytest.raises(mlx_kimi.CheckpointError, match=cause):
        mlx_kimi.load(tmp_path)


def test_what_is_unknown_or_too_large_is_named(copy):
    intact = copy.read_bytes()
    name = b"blk.1.ffn_up_exps.weight"
    for offset, data, cause in [
        (intact.index(b"kimi-k3"), b"llama-9", "llama-9"),
        (intact.index(name), b"blk.1.ffn_xx", "ffn_up_exps"),
        (intact.index(b"language_model.lm_head"), b"x", "xanguage_model.lm_head"),
        (intact.index(name) + len(name) + 28, struct.pack("<I", 15), r"ffn_up_exps.weight in the type 15 \(Q8_K\)"),
        (8, struct.pack("<Q", 2**60), "count of tensors"),
        (16, struct.pack("<Q", 2**40), "count of keys"),
        (24, struct.pack("<Q", 2**33), "a key's length"),
        (4, struct.pack(">I", 3), "version"),
    ]:
        copy.write_bytes(intact[:offset] + data + intact[offset + len(data) :])
        with pytest.raises(mlx_kimi.Error, match=cause):
            mlx_kimi.load(copy)


@pytest.mark.parametrize("make", [lambda: synthetic_gguf.antirez(TINY), synthetic_gguf.deepseek4, synthetic_gguf.glm])
def test_damaged_headers_are_refused_or_harmless(make, tmp_path):
    path = synthetic_gguf.write(tmp_path / "a.gguf", make())
    random = np.random.default_rng(0)
    refused = 0
    intact = path.read_bytes()[: reported("inspect", "--model", path)["header_bytes"]]
    mlx_kimi.plan(path, ram="8GB")
    fields = [at for at in range(len(intact) - 8) if intact[at] and not intact[at + 2]]  # the low bytes of numbers
    tracemalloc.start()
    for _ in range(60):
        at = random.choice(
            [fields[random.integers(len(fields))], fields[random.integers(60)], random.integers(len(intact))]
        )
        patch_bytes(path, at, [b"\0", b"\xff" * 4, random.bytes(1), random.bytes(3)][random.integers(4)])
        assert invoke("inspect", "--model", path).exit_code in (0, 1)
        try:
            mlx_kimi.plan(path, ram="8GB")
        except mlx_kimi.Error:
            refused += 1
        patch_bytes(path, 0, intact)
    assert tracemalloc.get_traced_memory()[1] < 50 * 10**6 and refused > 30
    tracemalloc.stop()
