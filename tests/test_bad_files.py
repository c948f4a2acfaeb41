"""Each kind of damage to a model's files gives one error that names the file, and never generated text."""

import json
import os
import re
import shutil
import unicodedata

import numpy as np
import pytest
import synthetic_gguf
from gguf_models import TINY, cut
from hosted_models import write
from support import IDS, INDEX, SHARD, contents, edit_json, load_error, logits, patch_bytes, reported

import mlx_kimi
from mlx_kimi import checkpoint

BANK = "experts-L2.bin"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def remove(path):
    path.unlink()


def shorten(path):
    os.truncate(path, path.stat().st_size * 2 // 3)


def empty(path):
    os.truncate(path, 0)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def pointer(path):
    path.write_bytes(POINTER)


def in_header(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


def edited(change):
    return lambda path: edit_json(path, change)


def behind_headers(stride, header, byte=b"\0"):
    """Returns a function that overwrites every record of a file with `byte`, except for the records' headers."""

    def overwrite(path):
        size = path.stat().st_size
        for start in range(0, size, stride(size)):
            patch_bytes(path, start + header, byte * (stride(size) - header))

    return overwrite


@pytest.mark.parametrize("damage", [remove, shorten, empty, zero, pointer])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("k3", SHARD),
        ("k3", "config.json"),
        *(("k3-vq3r", f) for f in (BANK, "trunk.bin", "codebooks.bin", "manifest.json")),
    ],
)
def test_damaged_file(name, file, damage, scratch_copy):
    folder = scratch_copy(name)
    damage(folder / file)
    message = load_error(folder)
    assert file in message
    assert ("Git LFS" in message) == (damage is pointer)


@pytest.mark.parametrize(
    ("name", "file", "damage", "cause"),
    [
        (
            "k3",
            SHARD,
            in_header(b'"shape":[12,128]', b'"shape":[24,64] '),
            r"00002.*gate\.weight has the shape \[24, 64\]",
        ),
        ("k3", SHARD, in_header(b'"shape":[12,128]', b'"shape":[12,129]'), "00002.*does not match its bytes"),
        (
            "k3",
            SHARD,
            in_header(b'"shape":[96,32]', b'"shape":[48,64]'),
            "00002.*w1.weight_packed has the shape",
        ),
        ("k3", SHARD, in_header(b'"U8"', b'"F4"'), "00002.*F4"),
        ("k3", INDEX, edited(lambda i: i["weight_map"].update(x="../other")), "outside the model's folder"),
        ("k3", SHARD, lambda path: patch_bytes(path, path.stat().st_size - 30000, bytes(30000)), "00002.*unfinished"),
        ("k3", INDEX, shorten, INDEX),
        ("k3", "tiktoken.model", shorten, "tiktoken.model"),
        ("k3", "tiktoken.model", pointer, "tiktoken.model.*Git LFS"),
        ("k3", "config.json", edited(lambda c: c["text_config"].update(num_experts=16)), "shape"),
        (
            "k3-vq3r",
            "manifest.json",
            edited(lambda m: m.update(format_version=1)),
            "manifest.json.*format_version 1",
        ),
        (
            "k3-vq3r",
            "manifest.json",
            edited(lambda m: m["trunk"][0].update(fmt=1)),
            "manifest.json.*unknown encoding",
        ),
        ("k3-vq3r", "manifest.json", edited(lambda m: m["trunk"][0].update(off=-1)), "manifest.json"),
        ("k3-vq3r", "manifest.json", edited(lambda m: m["trunk"].pop(0)), "lacks the tensor lm_head"),
        (
            "k3-vq3r",
            "manifest.json",
            edited(lambda m: m["expert_quant"].update(vec_dim=4)),
            "unknown expert encoding",
        ),
        ("k3-vq3r", "manifest.json", edited(lambda m: m["layers"].pop("2")), "no experts for layer 2"),
        ("k3-vq3r", "manifest.json", edited(lambda m: m["layers"]["2"].update(file="/other")), "outside"),
        ("k3-vq3r", "manifest.json", edited(lambda m: m["trunk"][1].update(off=0)), "manifest.json.*overlap"),
        ("k3-vq3r", "manifest.json", edited(lambda m: m["trunk"].append(m["trunk"][0])), "manifest.json.*twice"),
        ("k3-vq3r", BANK, behind_headers(lambda size: size // 12, 48), "L2.*fails its checksum"),
        ("k3-vq3r", "codebooks.bin", behind_headers(lambda _: 4112, 16), "codebooks.bin is unfinished"),
        (
            "k3-vq3r",
            BANK,
            behind_headers(lambda size: size // 12, 48, b"\xff"),
            r"L2.bin: expert \d+ of layer 2.*finite",
        ),
        ("linear-vq2r", "manifest.json", edited(lambda m: m["config"].update(model_type="glm5")), "glm5"),
        (
            "k3-vq3r",
            BANK,
            lambda path: shutil.copy(path.with_name("experts-L1.bin"), path),
            "L2.*its layer is 1",
        ),
    ],
)
def test_named_cause(name, file, damage, cause, scratch_copy):
    folder = scratch_copy(name)
    damage(folder / file)
    assert re.search(cause, load_error(folder))


@pytest.mark.parametrize("offset", [0, 4, 6, 8, 10, 12, 16, 20, 24, 28, 32])
def test_each_field_of_a_record_header(offset, scratch_copy):
    bank = scratch_copy("k3-vq3r") / BANK
    patch_bytes(bank, 7 * bank.stat().st_size // 12 + offset, b"\x63")
    assert re.search(r"experts-L2\.bin: the record of expert 7 of layer 2 has a wrong header", load_error(bank.parent))


def test_verify_checks_checksums(scratch_copy, tiny, load):
    bank = scratch_copy("k3-vq3r") / BANK
    wanted = logits(load(bank.parent, verify=True)[0], IDS * 10)
    patch_bytes(bank, 5 * bank.stat().st_size // 12 + 100, b"damage")
    assert re.search(
        r"experts-L2\.bin: the record of expert 5 of layer 2 fails its checksum", load_error(bank.parent, verify=True)
    )
    assert not np.array_equal(logits(load(bank.parent)[0], IDS * 10), wanted)
    with pytest.warns(UserWarning, match="no checksums"):
        load(tiny("k3"), verify=True)


def test_an_index_beyond_the_codebook(scratch_copy):
    bank = scratch_copy("linear-vq6r") / BANK
    patch_bytes(bank, 48, b"\x10")
    assert "beyond its codebook" in load_error(bank.parent)


@pytest.mark.parametrize("name", ["1.input_layernorm", "gate.weight", "correction_bias", "o_proj", "lm_head"])
def test_weights_that_give_nan(name, scratch_copy, load):
    folder = scratch_copy("k3-vq3r")
    entry = next(e for e in json.loads((folder / "manifest.json").read_text())["trunk"] if name in e["name"])
    patch_bytes(folder / "trunk.bin", entry.get("scale_off", entry["off"]), b"\xff" * 4)
    with pytest.raises(mlx_kimi.CheckpointError, match=rf"trunk.bin: .*{name}.* not finite"):
        mlx_kimi.generate(*load(folder), IDS)


@pytest.mark.parametrize(
    ("name", "named"),
    [("embed_tokens.weight", "embed_tokens"), (r"layers\.2\..*experts\.\d+\.w2.*scale", r"expert \d+ of layer 2")],
)
def test_weights_that_give_nan_and_stay_on_disk(name, named, scratch_copy, load):
    folder = scratch_copy("k3")
    damaged = set()
    for shard in folder.glob("*.safetensors"):
        size = int.from_bytes(shard.read_bytes()[:8], "little")
        for key, entry in json.loads(shard.read_bytes()[8 : 8 + size]).items():
            if re.search(name, key):
                start, end = entry["data_offsets"]
                patch_bytes(shard, 8 + size + start, b"\xff" * (end - start))
                damaged.add(shard.name)
    with pytest.raises(mlx_kimi.CheckpointError, match=rf"({'|'.join(damaged)}).*{named}.* not finite"):
        mlx_kimi.generate(*load(folder), IDS)


def test_folders_as_people_have_them(scratch_copy, tiny, load, tmp_path, monkeypatch):
    wanted = logits(load(tiny("k3"))[0], IDS)
    blobs = scratch_copy("k3")
    folder = tmp_path / "my modèle"
    folder.mkdir()
    config = blobs / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    for file in blobs.iterdir():
        (folder / file.name).symlink_to(file)
        (folder / f"._{file.name}").write_bytes(b"\0\5\26\7")
    (folder / INDEX).unlink()
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("~/my modèle/", folder / SHARD):
        assert np.array_equal(logits(load(name)[0], IDS), wanted)


def test_no_model_there(tmp_path):
    assert "does not exist" in load_error(tmp_path / "absent")
    assert "neither config.json nor manifest.json" in load_error(tmp_path)


@pytest.mark.parametrize("name", ["k3", "k3-vq3r", "granitemoe"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_text_file_with_a_mark_and_crlf_in_a_read_only_folder(name, encoding, tiny, load, tmp_path):
    clean = tmp_path / "clean"
    clean.mkdir()
    clean = write(clean, name) if name == "granitemoe" else tiny(name)
    folder = shutil.copytree(clean, tmp_path / unicodedata.normalize("NFD", "mon modèle [1]"))
    for path in list(folder.iterdir()):
        if path.suffix == ".json":
            path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
        elif path.suffix == ".model":
            path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
        (folder / f"._{path.name}").write_bytes(b"\0\5\26\7\xff")
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    before = contents(folder)
    folder.chmod(0o555)
    flags = ["generate", "-p", "the rain", "-m", "4", "--model"]
    assert reported(*flags, folder)["tokens"] == reported(*flags, clean)["tokens"] and contents(folder) == before
    folder.chmod(0o755)


def test_shards_without_an_index(scratch_copy):
    folder = scratch_copy("k3")
    (folder / INDEX).unlink()
    (folder / SHARD).rename(folder / "elsewhere")
    assert "4 of its 5 shards. Finish the download" in load_error(folder)
    (folder / "elsewhere").rename(folder / SHARD)
    shutil.copy(folder / SHARD, folder / "model copy.safetensors")
    assert re.search(f"model copy.safetensors and .*{SHARD} both have", load_error(folder))


@pytest.mark.parametrize(("name", "file"), [("k3", "config.json"), ("k3-vq3r", "manifest.json")])
def test_a_config_that_asks_for_rotary_attention(name, file, scratch_copy):
    folder = scratch_copy(name)
    edit_json(folder / file, lambda c: (c.get("text_config") or c["config"]).update(mla_use_nope=False))
    assert re.search(f"{file}: .*mla_use_nope = False", load_error(folder))


def test_a_tokenizer_from_another_model(scratch_copy, tmp_path):
    folder = scratch_copy("k3")
    names = folder / "tokenizer_config.json"
    names.write_text(names.read_text().replace("<|open|>", "<|im_end|>"))
    assert "tokenizer_config.json is another model's tokenizer" in load_error(folder)
    folder = shutil.copytree(checkpoint.DEMO, tmp_path / "demo")
    for name in ("tokenizer.model", "specials.json"):
        shutil.copy(scratch_copy("k3-vq3r" if name[0] == "t" else "k3-vq4p") / name, folder)
    assert "tokenizer.model is another model's tokenizer" in load_error(folder)
    hosted = tmp_path / "hosted"
    hosted.mkdir()
    extra = {f"word{i}": 259 + i for i in range(200)}
    edit_json(write(hosted, "granitemoe") / "tokenizer.json", lambda t: t["model"]["vocab"].update(extra))
    assert "tokenizer.json is another model's tokenizer" in load_error(hosted)


@pytest.mark.parametrize("name", ["lm_head.weight", "embed_tokens.weight", "model.norm.weight"])
def test_a_tensor_at_either_end_that_is_zeros(name, scratch_copy):
    folder = scratch_copy("k3")
    (extent,) = next(t for key, t in checkpoint.open_path(folder).trunk.items() if key.endswith(name)).extents
    patch_bytes(extent.path, extent.offset, bytes(extent.size))
    assert re.search(f"{extent.path.name} is unfinished: .*{name}", load_error(folder))


def test_the_hubs_cache_and_a_link_to_one_part(tiny, tmp_path, load):
    repo = tmp_path / "models--owner--name"
    for name in ("refs", "snapshots/abc"):
        (repo / name).mkdir(parents=True)
    (repo / "refs/main").write_text("abc")
    for i, path in enumerate(list(shutil.copytree(tiny("k3"), repo / "blobs").iterdir())):
        blob = path.rename(repo / f"blobs/{i}x")
        (repo / "snapshots/abc" / path.name).symlink_to(f"../../blobs/{blob.name}")
    assert np.array_equal(logits(load(repo)[0], IDS), logits(load(tiny("k3"))[0], IDS))
    parts = cut(synthetic_gguf.write(tmp_path / "parts/a.gguf", synthetic_gguf.antirez(TINY)), 500_000)
    (tmp_path / "link.gguf").symlink_to(parts[0])
    assert np.array_equal(logits(load(tmp_path / "link.gguf")[0], IDS), logits(load(parts[0])[0], IDS))
