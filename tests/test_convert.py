"""What a conversion writes, judged against its source and against the containers of WASTE's converter."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from support import IDS, TOLERANCE, contents, error, invoke, logits, patch_bytes, refusal, reported, shared

import mlx_kimi
from mlx_kimi import checkpoint, kernels
from mlx_kimi.checkpoint import trunk
from mlx_kimi.convert import rounding
from mlx_kimi.convert.calibration import Calibration
from mlx_kimi.convert.vq_encoder import Encoder
from mlx_kimi.convert.weights import Expert
from mlx_kimi.kernels import search
from mlx_kimi.quants import VQ, Matrix, Mxfp4, Symmetric
from mlx_kimi.utils import memory

RANDOM = np.random.default_rng(0)


def convert(source, out, *flags):
    return reported("convert", "--model", source, "--out", out, "--effort", "0", *flags)


def relative(got, wanted):
    return np.linalg.norm(np.array(got) - wanted) / np.linalg.norm(wanted)


def decoded(encoding, shape, parts, codebook=None):
    raw = (np.ascontiguousarray(part).ravel().view(np.uint8) for part in parts)
    arrays = tuple(memory.from_bytes(data, *part) for data, part in zip(raw, encoding.parts(*shape), strict=True))
    return Matrix(encoding, *shape, arrays, codebook).decode()


def test_a_beam_of_one_is_the_greedy_search():
    x = RANDOM.standard_normal((50, 8), np.float32)
    books = RANDOM.standard_normal((3, 256, 8), np.float32)
    residuals = x.astype(float)
    wanted = []
    for book in books:
        wanted.append(np.square(residuals[:, None] - book).sum(-1).argmin(1))
        residuals = residuals - book[wanted[-1]]
    assert np.array(search.reference(mx.array(x), mx.array(books), 1)).T.tolist() == np.array(wanted).tolist()


def test_effort_lowers_the_error_on_weights_that_it_was_not_fitted_on():
    sample, weights = RANDOM.standard_normal((1024, 512), np.float32), RANDOM.standard_normal((70, 512), np.float32)
    weights[3] = 0
    weights[4] *= 1e-3
    errors = []
    for effort in (0, 3):
        encoder = Encoder(kernels.select("auto"), effort)
        books = encoder.fit([sample], 1)
        parts, squared = encoder.encode(weights, books)
        errors.append(relative(decoded(VQ(), weights.shape, parts, mx.array(books)), weights))
        assert errors[-1] == pytest.approx(squared**0.5 / np.linalg.norm(weights), rel=1e-3)
    assert errors[0] < 0.2 and errors[1] < 0.88 * 0.194  # WASTE's error on Gaussian weights


@pytest.mark.parametrize(("bits", "max_error"), [(4, 0.107), (5, 0.053), (6, 0.027), (8, 0.007)])
def test_trunk_rounding(bits, max_error):
    weights = RANDOM.standard_normal((40, 300), np.float32)
    weights[0] = 0
    assert relative(decoded(Symmetric(bits), weights.shape, rounding.to_symmetric(weights, bits)), weights) < max_error


def test_mxfp4_rounding_is_as_close_as_mlxs():
    weights = RANDOM.standard_normal((40, 96), np.float32) / 50
    weights[0] = 0
    parts, squared = rounding.to_mxfp4(weights)
    ours = relative(decoded(Mxfp4(), weights.shape, parts), weights)
    theirs = mx.dequantize(*mx.quantize(mx.array(weights), mode="mxfp4"), mode="mxfp4").astype(mx.float32)
    assert squared**0.5 / np.linalg.norm(weights) == pytest.approx(ours, rel=1e-4) and ours <= relative(theirs, weights)


@pytest.mark.parametrize("name", ["brief", "linear"])
def test_a_container_is_close_to_its_source_whatever_the_jobs(name, tiny, tmp_path, load):
    result = convert(tiny(name), tmp_path / "a", "--jobs", "1")
    convert(tiny(name), tmp_path / "b", "--jobs", "3")
    assert contents(tmp_path / "a") == contents(tmp_path / "b") and result["waste_compatible"]
    errors = reported("verify", "--model", tmp_path / "a", "--source", tiny(name))["errors"]
    assert 0 < errors.pop("trunk") < 0.1 and max(errors.values()) < 0.2
    assert list(errors.values()) == pytest.approx(list(result["layer_errors"].values()), rel=1e-3)
    ours, tokenizer = load(tmp_path / "a")
    theirs, original = load(tiny(name))
    assert np.corrcoef(logits(ours, IDS).ravel(), logits(theirs, IDS).ravel())[0, 1] > 0.9
    chat = [{"role": "user", "content": "the rain"}]
    assert tokenizer.apply_chat_template(chat) == original.apply_chat_template(chat)


def test_vq2r(tmp_path):
    result = convert(shared("fixtures/kimi-linear-tiny"), tmp_path, "--experts", "vq2r", "--effort", "1")
    theirs = shared("fixtures/kimi-linear-tiny-vq2r.waste")
    ours, wanted = (json.loads((folder / "manifest.json").read_text()) for folder in (tmp_path, theirs))
    assert result["waste_compatible"] and ours["expert_quant"] == wanted["expert_quant"]
    assert all(ours["layers"][layer].items() >= entry.items() for layer, entry in wanted["layers"].items())
    errors, their_errors = (
        reported("verify", "--model", folder, "--source", shared("fixtures/kimi-linear-tiny"))["errors"]
        for folder in (tmp_path, theirs)
    )
    assert all(errors[f"layer {n}"] < their_errors[f"layer {n}"] for n in result["layer_errors"])


def test_the_layout_is_that_of_wastes_converter(tmp_path):
    convert(shared("fixtures/k3-tiny"), tmp_path)
    theirs = shared("fixtures/k3-tiny.waste")
    for name in ("specials.json", "chat.json", "vision.json"):
        assert json.loads((tmp_path / name).read_text()) == json.loads((theirs / name).read_text())
    ours, wanted = (json.loads((folder / "manifest.json").read_text()) for folder in (tmp_path, theirs))
    assert all(
        ours[key] == wanted[key] for key in ("format_version", "arch", "tensor_prefix", "config", "expert_quant")
    )
    assert all(ours["layers"][layer].items() >= entry.items() for layer, entry in wanted["layers"].items())

    def trunk_layout(manifest):
        return {entry["name"]: (entry["shape"], entry["fmt"], entry["bytes"]) for entry in manifest["trunk"]}

    # The matrices that make MLA's keys and values are in WASTE's 8-bit format, where it gives them 4.
    wider = {name: ([512, 128], 2, 512 * (128 + 2)) for name in trunk_layout(wanted) if "kv_b_proj" in name}
    assert trunk_layout(ours) == trunk_layout(wanted) | wider
    for name, size in (("experts-L3.bin", 36), ("codebooks.bin", 16)):
        assert (tmp_path / name).read_bytes()[:size] == (theirs / name).read_bytes()[:size]


def test_mxfp4_is_repacked_without_loss(tiny, tmp_path, load):
    result = convert(tiny("k3"), tmp_path, "--experts", "mxfp4", "--trunk-bits", "stored")
    assert not result["waste_compatible"] and not any(result["layer_errors"].values())
    assert np.array_equal(logits(load(tmp_path, verify=True)[0], IDS), logits(load(tiny("k3"))[0], IDS))


@pytest.mark.parametrize("bits", ["5", "6"])
def test_trunk_widths_that_waste_lacks(bits, tiny, tmp_path, load, backend):
    convert(tiny("brief"), tmp_path, "--experts", "mxfp4", "--trunk-bits", bits)
    got, wanted = (logits(load(model, backend=backend)[0], IDS[:2]) for model in (tmp_path, tiny("brief")))
    assert 1e-3 < error(got, wanted) < 0.1


def test_a_saved_trunk_is_found_and_gives_the_same_bits(scratch_copy, tiny, tmp_path, load, monkeypatch):
    source, out = scratch_copy("brief"), tmp_path / "elsewhere/trunk"
    wanted = logits(load(source, trunk_bits=5)[0], IDS)
    convert(source, out, "--trunk-only", "--trunk-bits", "5")
    with monkeypatch.context() as patch:
        patch.delattr("mlx_kimi.quants.Affine.encode")
        patch.setattr("mlx_kimi.loading.load.self_check", lambda *_: None)
        for model in (load(source, trunk_bits=5)[0], load(out)[0]):
            assert np.array_equal(logits(model, IDS), wanted)
    assert mlx_kimi.load_tokenizer(out).encode("a") and reported("verify", "--model", out)["checksums"]["trunk"]
    shutil.copytree(tiny("brief-other"), source, dirs_exist_ok=True)
    with pytest.raises(mlx_kimi.CheckpointError, match="made from another"):
        load(out)
    with pytest.warns(UserWarning, match="made from another"):
        assert error(logits(load(source, trunk_bits=5)[0], IDS), wanted) > 0.1


@pytest.mark.parametrize(("name", "kind"), [("brief", "inputs"), ("linear", "hidden")])
def test_calibration_leaves_each_experts_function_unchanged(name, kind, tiny, tmp_path):
    (tmp_path / "text").write_text("the rain in spain stays mainly in the plain, 1234567890. " * 9)
    convert(tiny(name), tmp_path / "out", "--calibrate", tmp_path / "text")
    scales = np.load(tmp_path / "out/calibration.npz")
    assert {key for key in scales if not key.startswith("trunk.")} == {"format_version", f"{kind}.1", f"{kind}.2"}
    assert scales[f"{kind}.1"].std() > 0.01
    source = checkpoint.open_path(tiny(name))
    latent = "model.layers.1.block_sparse_moe.routed_expert_down_proj.weight"
    expert = Expert(source.banks[1], 2, kernels.reference_kernels())
    x = RANDOM.standard_normal(128)

    def output(calibration):
        down = np.array(trunk.read_array(source.trunk[latent])) if latent in source.trunk else np.eye(128)
        gate, up, out = (calibration.scale_expert(1, 2, i, expert.matrix(i)) for i in range(3))
        z = calibration.scale_trunk(latent, range(len(down)), down) @ x
        return out @ (np.tanh(gate @ z) * (up @ z))

    assert error(output(Calibration.read(tmp_path / "out")), output(Calibration())) < TOLERANCE
    assert max(reported("verify", "--model", tmp_path / "out", "--source", tiny(name))["errors"].values()) < 0.21


def test_verify_names_each_bad_record(tiny, tmp_path):
    convert(tiny("brief"), tmp_path)
    assert "not made from the source" in refusal("verify", "--model", tmp_path, "--source", tiny("brief-other"))
    stride = (tmp_path / "experts-L1.bin").stat().st_size // 4
    entry = json.loads((tmp_path / "manifest.json").read_text())["trunk"][0]
    damage = [("experts-L1.bin", 0), ("experts-L1.bin", 3 * stride + 99), ("experts-L2.bin", 2 * stride + 99)]
    for name, offset in [*damage, ("trunk.bin", entry["off"]), ("codebooks.bin", 20)]:
        patch_bytes(tmp_path / name, offset, b"rot")
    done = invoke("verify", "--model", tmp_path)
    named = ["expert 0 of layer 1", "expert 3 of layer 1", "expert 2 of layer 2", entry["name"], "codebook of layer 1"]
    assert done.exit_code == 1 and all(name in done.stdout for name in named) and done.stdout.count("\n") == 6


def test_verify_checks_codebooks_that_have_no_checksum(scratch_copy):
    folder = scratch_copy("k3-vq3r")
    patch_bytes(folder / "codebooks.bin", 100, b"\xff" * 8)
    assert "layer 3 are not finite" in refusal("verify", "--model", folder)


def test_evaluate(tiny, tmp_path, load):
    text = "the rain in spain\nstays mainly in the plain. " * 3
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    flags = ["evaluate", "--model", tiny("brief"), "--text", tmp_path / "text", "--window", "32"]
    result = reported(*flags, "--reference", tiny("brief-other"))
    model, tokenizer = load(tiny("brief"))
    ids = tokenizer.encode(text)

    def probabilities(model):
        windows = [logits(model, ids[:-1][i : i + 32]) for i in range(0, len(ids) - 1, 32)]
        unnormalized = np.exp(np.concatenate(windows).astype(float))
        return unnormalized / unnormalized.sum(1, keepdims=True)

    q = probabilities(model)
    p = probabilities(load(tiny("brief-other"))[0])
    assert result["tokens"] == len(ids) - 1 > 32 and result["top1_agreement"] == np.mean(p.argmax(1) == q.argmax(1))
    assert result["perplexity"] == pytest.approx(np.exp(-np.log(q[range(len(q)), ids[1:]]).mean()), rel=1e-4)
    assert result["kl_divergence"] == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-4)
    assert reported(*flags, "--reference", tiny("brief"))["kl_divergence"] == 0


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("k3-vq3r", [], "converted already"),
        ("odd", ["--experts", "mxfp4"], "multiples of 32"),
        ("brief", ["--layers", "0"], "Layer 0 has no routed experts"),
        ("brief", ["--layers", "2-1"], "1,5,10-20"),
        ("brief", ["--trunk-only", "--reclaim", "on"], "does not go with"),
        ("brief", ["--trunk-only", "--trunk-bits", "stored"], "quantizes nothing"),
    ],
)
def test_refusals_leave_nothing(name, flags, cause, tiny, tmp_path):
    assert cause in refusal("convert", "--model", tiny(name), "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()
