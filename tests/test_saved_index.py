"""Indexing safetensors headers: the fast paths agree with plain JSON, and a saved index is used only while valid."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import INDEX, ROOT, SHARD, edit_json, patch_bytes
from synthetic import safetensors_header

import mlx_kimi
from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import header_scan, saved_index, shards

GATE = b"experts.7.w1.weight_packed"
UP = b"experts.7.w3.weight_packed"


@pytest.fixture
def indexes(tmp_path, monkeypatch):
    """The folder of saved indexes, in which even the tiny models get one."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(saved_index, "MIN_TENSORS", 1)
    return tmp_path / "cache/mlx_kimi/indexes"


def inodes(indexes):
    """Changes whenever an index is saved, since that replaces a file or adds one."""
    return {path.name: path.stat().st_ino for path in indexes.iterdir()}


def stored_ranges(folder):
    """Returns (path, offset, size) by name, as the json module reads the headers."""
    ranges = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            begin, end = entry["data_offsets"]
            ranges[name] = (path, start + begin, end - begin)
    return ranges


def expert_ranges(bank, expert):
    record = bank.record(expert)
    places = zip(record.places, bank.layout.parts, strict=True)
    return [(record.reads[i].path, record.reads[i].offset + start, part.nbytes) for (i, start), part in places]


def opens_correctly(folder):
    """Opens a tiny K3, and returns whether every array is where its header says."""
    opened = checkpoint.open_path(folder)
    ranges = {f"language_model.{name}": tensor.extents[0] for name, tensor in opened.trunk.items()}
    arrays = [f"{matrix}.weight_{part}" for matrix in ("w1", "w3", "w2") for part in ("packed", "scale")]
    for layer, bank in opened.banks.items():
        for expert in range(bank.count):
            names = [f"language_model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{a}" for a in arrays]
            ranges |= zip(names, expert_ranges(bank, expert), strict=True)
    return ranges == stored_ranges(folder)


def swap_two_names(path):
    """Rewrites a shard in place. Its size, inode and modification time stay, and the index still agrees with it."""
    before = path.stat()
    data = path.read_bytes()
    patch_bytes(path, data.index(GATE), UP)
    patch_bytes(path, data.index(UP), GATE)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_shard(path, tensors):
    header, size = safetensors_header(tensors)
    path.write_bytes(header.ljust(size, b"\1"))


def test_it_is_saved_once_and_serves_a_copy_and_links(indexes, scratch_copy, tmp_path):
    folder = scratch_copy("k3")
    names = sorted(folder.iterdir())
    assert opens_correctly(folder) and sorted(folder.iterdir()) == names
    saved = inodes(indexes)
    moved = folder.rename(tmp_path / "moved")
    links = shutil.copytree(moved, tmp_path / "links", copy_function=os.symlink)
    assert opens_correctly(moved) and opens_correctly(links)
    assert len(saved) == 1 and inodes(indexes) == saved


def test_a_small_checkpoint_gets_none(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert opens_correctly(tiny("k3")) and not any(tmp_path.iterdir())


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("linked", [True, False])
def test_a_shard_that_is_rewritten_in_place(indexed, linked, indexes, scratch_copy, tmp_path):
    real = scratch_copy("k3")
    if not indexed:
        (real / INDEX).unlink()
    folder = shutil.copytree(real, tmp_path / "links", copy_function=os.symlink) if linked else real
    assert opens_correctly(folder)
    swap_two_names(real / SHARD)
    assert opens_correctly(folder)
    rebuilt = inodes(indexes)
    assert opens_correctly(folder) and inodes(indexes) == rebuilt


def name_another_shard_in_the_index(folder):
    text = (folder / INDEX).read_text()
    (folder / INDEX).write_text(text.replace(SHARD, SHARD.replace("00002", "00009"), 1))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (name_another_shard_in_the_index, "00009.* is missing"),
        (lambda folder: (folder / SHARD).unlink(), "00002.* is missing"),
        (lambda folder: os.truncate(folder / SHARD, (folder / SHARD).stat().st_size - 1), "00002.* is too short"),
        (lambda folder: patch_bytes(folder / SHARD, 8, b"\0"), "00002.* is malformed"),
        (lambda folder: edit_json(folder / "config.json", lambda c: c.update(quantization={"mode": "x"})), "encoding"),
        (lambda folder: ((folder / INDEX).unlink(), shutil.copy(folder / SHARD, folder / "model.safetensors")), "both"),
    ],
)
def test_a_saved_index_hides_no_fault(change, cause, indexes, scratch_copy):
    folder = scratch_copy("k3")
    assert opens_correctly(folder)
    change(folder)
    with pytest.raises(mlx_kimi.Error, match=cause):
        checkpoint.open_path(folder)


def test_shards_that_come_and_go_without_an_index(indexes, scratch_copy):
    folder = scratch_copy("k3")
    (folder / INDEX).unlink()
    assert opens_correctly(folder)
    write_shard(folder / "model-extra.safetensors", {"language_model.extra": ("F32", (3,))})
    assert opens_correctly(folder)
    (folder / SHARD).unlink()
    assert opens_correctly(folder)


def test_a_truncated_shard_in_a_subfolder(indexes, scratch_copy):
    folder = scratch_copy("k3")
    (folder / "more").mkdir()
    shard = (folder / SHARD).rename(folder / "more" / SHARD)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(SHARD, f"more/{SHARD}"))
    assert shard in checkpoint.open_path(folder).files()
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(mlx_kimi.CheckpointError, match="too short"):
        checkpoint.open_path(folder)


def later_version(path):
    rest = path.read_bytes().partition(b"\n")[2].replace(b'"format_version": 1', b'"format_version": 2')
    path.write_bytes(hashlib.blake2b(rest, digest_size=16).hexdigest().encode() + b"\n" + rest)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size - 24),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: patch_bytes(path, path.stat().st_size - 3, b"\1"),
        lambda path: path.write_bytes(path.read_bytes().replace(b"lm_head", b"lm_hexd")),
        lambda path: (path.unlink(), os.mkfifo(path)),
        later_version,
    ],
)
def test_a_damaged_index_is_rebuilt(damage, indexes, tiny):
    checkpoint.open_path(tiny("k3"))
    (path,) = indexes.iterdir()
    intact = path.read_bytes()
    damage(path)
    assert opens_correctly(tiny("k3")) and path.read_bytes() == intact


def test_an_index_from_another_parser_is_rebuilt(indexes, tiny, tmp_path):
    package = shutil.copytree(ROOT / "mlx_kimi", tmp_path / "mlx_kimi", ignore=shutil.ignore_patterns("demo"))
    with (package / "checkpoint/shards.py").open("a") as file:
        file.write("# another version\n")
    program = "import sys, mlx_kimi.checkpoint as c; c.saved_index.MIN_TENSORS = 1; c.open_local(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, tiny("k3")], cwd=tmp_path, check=True)
    theirs = inodes(indexes)
    assert opens_correctly(tiny("k3"))
    assert inodes(indexes).keys() == theirs.keys() and inodes(indexes) != theirs


def test_a_cache_that_cannot_be_written(indexes, tiny):
    indexes.parent.mkdir(parents=True)
    indexes.write_text("a file in the folder's place")
    assert opens_correctly(tiny("k3"))


def test_several_writers_at_once(indexes, tiny):
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(opens_correctly, [tiny("k3")] * 8))
    assert len(inodes(indexes)) == 1


def test_the_least_recently_used_are_deleted(indexes, tiny):
    checkpoint.open_path(tiny("k3"))
    (used,) = indexes.iterdir()
    os.utime(used, (0, 0))
    # Every other one is the folder that a killed writer leaves.
    others = [indexes / f"{age:032x}.bin{'scratch' * (age % 2)}" for age in range(20)]
    for age, path in enumerate([*others, indexes / "not ours"]):
        (path.mkdir if age % 2 else path.touch)()
        os.utime(path, (1000 - age, 1000 - age))
    checkpoint.open_path(tiny("k3"))
    checkpoint.open_path(tiny("brief"))
    left = set(indexes.iterdir())
    assert len(left) == 9 and left > {used, *others[:6], indexes / "not ours"}


HEADER = (
    '{"__metadata__":{"format":"pt"},"a.b":{"dtype":"F32","shape":[2,10],"data_offsets":[0,80]},'
    '"a.c":{"dtype":"BF16","shape":[],"data_offsets":[80,82]},"d":{"dtype":"U8","shape":[9],"data_offsets":[82,91]}}  '
)


@pytest.mark.parametrize("text", [HEADER, json.dumps(json.loads(HEADER))])
def test_the_usual_layouts_take_the_fast_path(text, tmp_path):
    header = header_scan.scan(tmp_path, text.encode(), 8 + len(text) + 91)
    found = [(name, entry.shape, entry.extent.offset - 8 - len(text)) for name, entry in header.items()]
    assert found == [("a.b", (2, 10), 0), ("a.c", (), 80), ("d", (9,), 82)]


def test_the_fast_path_accepts_only_what_the_json_parser_reads_the_same(tmp_path, monkeypatch):
    edits = ["", *'019b,"\\{}[]-. \né']
    texts = [HEADER[:i] + edit + HEADER[i + cut :] for i in range(len(HEADER)) for edit in edits for cut in (0, 1)]
    texts += [HEADER.replace('"d"', '"__metadata__"'), HEADER.replace("[82,91]", "[81,90]"), HEADER.replace("9", "99")]
    cases = [(tmp_path, text.encode(), 8 + len(HEADER) + 92) for text in texts]
    accepted = [(case, header) for case in cases if (header := header_scan.scan(*case))]
    monkeypatch.setattr(header_scan, "scan", lambda *_: None)
    assert 100 < len(accepted) < len(cases) / 2
    for case, header in accepted:
        assert list(header.items()) == list(shards.parse_header(*case).items())


def affine_experts(count):
    arrays = {"weight": ("U32", (64, 8)), "scales": ("BF16", (64, 1)), "biases": ("BF16", (64, 1))}
    return {
        f"model.layers.0.mlp.experts.{expert}.{matrix}_proj.{name}": array
        for expert in range(count)
        for matrix in ("gate", "up", "down")
        for name, array in arrays.items()
    }


def open_tensors(folder, tensors, **overrides):
    """Writes the tensors into two shards by turns, and opens them."""
    (folder / "config.json").write_text(json.dumps({"quantization": {"group_size": 64, "bits": 4, **overrides}}))
    for shard in range(2):
        write_shard(folder / f"model-{shard}.safetensors", dict(list(tensors.items())[shard::2]))
    return checkpoint.open_path(folder)


@pytest.mark.parametrize("extra", [0, 1, 12])
def test_a_layer_across_shards_with_arrays_that_are_not_matrices(extra, tmp_path):
    biases = {f"model.layers.0.mlp.experts.{expert}.up_proj.bias": ("BF16", (64,)) for expert in range(extra)}
    opened = open_tensors(tmp_path, affine_experts(12) | biases)
    stored = stored_ranges(tmp_path)
    found = [extent for expert in range(opened.banks[0].count) for extent in expert_ranges(opened.banks[0], expert)]
    assert found == [stored[name] for name in affine_experts(12)] and opened.trunk.keys() == biases.keys()


def test_a_fault_in_an_expert_other_than_the_first(tmp_path):
    stem = "model.layers.0.mlp.experts.2"
    whole = affine_experts(4)
    with pytest.raises(mlx_kimi.CheckpointError, match=r"2\.up_proj\.weight has the shape \[64, 32\] in affine8"):
        open_tensors(tmp_path, whole, **{f"{stem}.up_proj": {"group_size": 32, "bits": 8}})
    with pytest.raises(mlx_kimi.CheckpointError, match=r"2\.up_proj\.weight has the shape \[64, 64\] in affine2"):
        open_tensors(tmp_path, whole | {f"{stem}.up_proj.weight": ("U32", (64, 4))})
    for absent in (stem, f"{stem}.down_proj"):
        with pytest.raises(mlx_kimi.CheckpointError, match="Expert 2 of layer 0 is incomplete"):
            open_tensors(tmp_path, {name: array for name, array in whole.items() if not name.startswith(absent)})
