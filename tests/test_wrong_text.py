"""Damage, a file that changes and a config key that is unknown are all named, and never become wrong text."""

import json
import os
import shutil

import pytest
from support import IDS, edit_json, invoke, load_error, logits, patch_bytes, reported, shared

import mlx_kimi
from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import watch
from mlx_kimi.configs.kimi import KimiConfig


@pytest.fixture(scope="module")
def containers(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("containers")
    for name in ("brief", "brief-other"):
        reported("convert", "--model", tiny(name), "--out", folder / name, "--effort", "0")
    return folder


@pytest.fixture
def container(containers, tmp_path):
    return shutil.copytree(containers / "brief", tmp_path / "container")


def zero(extent):
    patch_bytes(extent.path, extent.offset, bytes(extent.size))


def zero_part(bank, expert, part):
    reads, places = bank.record(expert)
    read, start = places[part]
    patch_bytes(reads[read].path, reads[read].offset + start, bytes(bank.layout.parts[part].nbytes))


def problems(folder):
    done = invoke("verify", "--model", folder, "--json")
    report = json.loads(done.stdout)
    assert done.exit_code == 1 and not report["ok"]
    return report["problems"]


@pytest.mark.parametrize(
    "name",
    [
        "model.embed_tokens.weight",
        "model.layers.0.mlp.up_proj.weight",
        "model.layers.0.self_attn.A_log",
        "lm_head.weight",
    ],
)
def test_every_load_checks_every_byte_of_a_containers_trunk(name, container):
    for path, offset, size in checkpoint.open_path(container).trunk[name].extents:
        byte = path.read_bytes()[offset + size - 2]
        patch_bytes(path, offset + size - 2, bytes([byte ^ 1]))
        assert f"{name} fails its checksum" in load_error(container)
        patch_bytes(path, offset + size - 2, bytes([byte]))


def test_another_conversions_codebooks(container, containers):
    shutil.copy(containers / "brief-other/codebooks.bin", container)
    assert "codebooks.bin: a codebook of layer 1 fails its checksum" in load_error(container)


def test_a_saved_trunk_is_checked(scratch_copy):
    source = scratch_copy("brief")
    reported("convert", "--model", source, "--out", source / "trunk", "--trunk-only")
    patch_bytes(source / "trunk/trunk.bin", 100, bytes(8))
    assert "fails its checksum. Delete the saved trunk" in load_error(source, trunk_bits=4)


@pytest.mark.parametrize("io", ["direct", "mmap"])
@pytest.mark.parametrize("is_hashed", [True, False])
def test_a_shard_that_is_overwritten_during_a_run(io, is_hashed, scratch_copy, tiny, load, monkeypatch):
    if not is_hashed:
        monkeypatch.setattr(watch, "_MAX_HASHED_BYTES", 0)
    folder = scratch_copy("brief")
    model, tokenizer = load(folder, expert_cache="min", io=io)
    steps = mlx_kimi.stream_generate(model, tokenizer, IDS, 20)
    next(steps)
    path = model.experts.store.banks[1].files()[0]
    patch_bytes(path, 0, (tiny("brief-other") / path.name).read_bytes())
    with pytest.raises(mlx_kimi.CheckpointError, match=f"{path.name} has changed"):
        next(steps)


def test_an_embedding_table_that_is_replaced(scratch_copy, tiny, load):
    folder = scratch_copy("brief")
    model, _ = load(folder)
    wanted = logits(model, IDS)
    path = checkpoint.open_path(folder).trunk["model.embed_tokens.weight"].extents[0].path
    os.utime(path, (1, 1))
    assert (logits(model, IDS) == wanted).all()
    shutil.copy2(tiny("brief-other") / path.name, folder / "new").replace(path)
    with pytest.raises(mlx_kimi.CheckpointError, match="has changed"):
        logits(model, IDS)
    with pytest.raises(mlx_kimi.CheckpointError, match="has changed"):
        model.identity()


@pytest.mark.parametrize(("name", "part", "matrix"), [("k3", 2, "up"), ("k3", 5, "down"), ("linear", 0, "gate")])
def test_a_zeroed_expert_matrix(name, part, matrix, scratch_copy):
    folder = scratch_copy(name)
    zero_part(checkpoint.open_path(folder).banks[1], 3, part)
    (problem,) = problems(folder)
    assert f"expert 3 of layer 1 is all zeros in its {matrix} weights" in problem
    assert problem in load_error(folder)


def test_a_zeroed_trunk_matrix_without_a_checksum(scratch_copy, load):
    folder, name = scratch_copy("brief"), "model.layers.1.self_attn.o_proj.weight"
    zero(checkpoint.open_path(folder).trunk[name].extents[0])
    assert [name in problem for problem in problems(folder)] == [True]
    with pytest.warns(UserWarning, match=f"{name} is all zeros"):
        load(folder)


def test_verify_lists_every_fault_of_a_release(scratch_copy):
    folder = scratch_copy("k3")
    banks = checkpoint.open_path(folder).banks
    zero_part(banks[3], 5, 0)
    missing, short = (banks[layer].files()[0] for layer in (1, 2))
    missing.unlink()
    os.truncate(short, short.stat().st_size - 1)
    found = problems(folder)
    wanted = [f"{missing} is missing", f"{short} is too short", "layers.3.block_sparse_moe.experts.5.w1.weight is all"]
    assert len(found) == 3 and all(words in problem for words, problem in zip(wanted, found, strict=True))
    assert invoke("verify", "--model", folder).stdout.splitlines()[:3] == found


def test_verify_lists_every_missing_tensor(container):
    def without_norms(manifest):
        manifest["trunk"] = [entry for entry in manifest["trunk"] if "input_layernorm" not in entry["name"]]

    edit_json(container / "manifest.json", without_norms)
    found = problems(container)
    assert len(found) == 3 and all(any(f"layers.{i}.input_layernorm" in each for each in found) for i in range(3))


def test_verify_lists_every_fault_of_a_container(container):
    opened = checkpoint.open_path(container)
    zero(opened.trunk["model.norm.weight"].extents[0])
    for expert in (0, 2):
        zero_part(opened.banks[2], expert, 0)
    (container / "experts-L1.bin").unlink()
    wanted = ["experts-L1.bin is missing", "model.norm.weight fails", "expert 0 of layer 2", "expert 2 of layer 2"]
    assert all(words in problem for words, problem in zip(wanted, problems(container), strict=True))


def test_verify_lists_every_fault_of_a_gguf(tmp_path):
    parts = sorted(shared("fixtures/k3-gguf-llamacpp").glob("K*"))
    first, _, missing, short = (shutil.copyfile(path, tmp_path / path.name) for path in parts)
    missing.unlink()
    os.truncate(short, short.stat().st_size - 64)
    found = problems(first)
    assert len(found) == 2 and missing.name in found[0] and f"{short} is too short" in found[1]


def test_unknown_config_keys_are_named(scratch_copy, load):
    def change(config):
        config["text_config"] |= {"attn_logit_softcapping": 30, "unset": None, "torch_dtype": "bfloat16"}
        config["text_config"]["linear_attn_config"]["gate_bias"] = True
        config["logit_scale"] = 2

    edit_json((folder := scratch_copy("k3")) / "config.json", change)
    with pytest.warns(UserWarning, match="'logit_scale', 'attn_logit_softcapping', 'linear_attn_config.gate_bias'. If"):
        load(folder)


@pytest.mark.parametrize("name", ["kimi-k3", "kimi-linear"])
def test_the_releases_have_no_unknown_keys(name):
    assert KimiConfig.from_dict(json.loads(shared("reference", name, "config.json").read_text())).unknown_keys == ()
