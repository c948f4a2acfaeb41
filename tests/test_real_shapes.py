"""Tests at K3's real size. Its release is rebuilt from its list of tensors, as sparse files that take no disk."""

import json
import os
import shutil

import mlx.core as mx
import numpy as np
import pytest
from support import IDS, edit_json, logits, patch_bytes, shared
from synthetic_k3 import write_sparse_release

import mlx_kimi
from mlx_kimi import checkpoint, kernels
from mlx_kimi.experts import ExpertStore, slot_bytes
from mlx_kimi.experts.pool import SlotPool
from mlx_kimi.loading import registry
from mlx_kimi.utils import memory

pytestmark = pytest.mark.xdist_group("real shapes")  # One worker runs them all: the headers are slow to make.


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k3")
    write_sparse_release(folder, shared("reference", "kimi-k3"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def opened(k3):
    return checkpoint.open_path(k3)


def test_every_tensor_is_used_or_left_for_vision(opened):
    blueprint = registry.blueprint(opened, kernels.reference_kernels(), mx.float32)  # refuses a missing or unused one
    experts = sum(bank.count * len(bank.layout.parts) for bank in blueprint.banks.values())
    assert (len(opened.trunk), len(opened.vision), experts) == (2460, 168, 497_220 - 2460 - 168)
    footprint = blueprint.footprint()
    assert (footprint.disk_bytes, footprint.expert_bytes, footprint.max_slots) == (
        1_560_860_324_864,
        17_547_264,
        82_432,
    )
    assert (footprint.costs.state, footprint.costs.per_token) == (464_633_856, 55_296)
    assert {bank.max_bytes_and_reads()[1] for bank in blueprint.banks.values()} == {1}  # an expert is one read


def test_a_later_open_parses_no_header(k3, opened, monkeypatch):
    monkeypatch.delattr(checkpoint.shards, "parse_header")
    again = checkpoint.open_path(k3)
    assert again.trunk == opened.trunk and again.banks[92].record(895) == opened.banks[92].record(895)


@pytest.mark.parametrize("io", ["mmap", "direct"])
def test_an_expert_beyond_4_gib(io, k3, opened):
    shard = k3 / "model-00013-of-000096.safetensors"
    with shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    stem = "language_model.model.layers.12.block_sparse_moe.experts.895"
    written = []
    for name in (f"{stem}.{matrix}.weight_{part}" for matrix in ("w1", "w3", "w2") for part in ("packed", "scale")):
        start, end = header[name]["data_offsets"]
        assert start > 2**33
        written.append(np.random.default_rng(start).bytes(end - start))
        patch_bytes(shard, 8 + length + start, written[-1])
    slot = SlotPool([max(map(slot_bytes, opened.banks.values()))]).view(0)
    offsets, _ = ExpertStore(opened.banks, io).read(12, 895, slot)
    matches = [slot[start : start + len(data)].tobytes() == data for start, data in zip(offsets, written, strict=True)]
    assert matches == [True] * 6


def test_k3_is_refused_before_any_weight_is_loaded(k3):
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    with pytest.raises(mlx_kimi.DoesNotFitError, match=r"needs 3\d\.\d GB .* budget is 16\.0 GB"):
        mlx_kimi.load(k3, budget="16GB")
    assert mx.get_peak_memory() - before < 2**20


def test_a_trunk_beyond_4_gib(scratch_copy, load):
    folder = scratch_copy("k3-vq3r")
    wanted = logits(load(folder)[0], IDS)
    trunk = folder / "trunk.bin"
    shift = 2**32 + 1
    data = trunk.read_bytes()
    trunk.write_bytes(b"")
    patch_bytes(trunk, shift, data)

    def move(manifest):
        for entry in manifest["trunk"]:
            entry.update({key: entry[key] + shift for key in ("off", "scale_off") if key in entry})

    edit_json(folder / "manifest.json", move)
    assert np.array_equal(logits(load(folder)[0], IDS), wanted)


@pytest.mark.parametrize("io", ["mmap", "direct"])
def test_a_bank_beyond_4_gib(io, scratch_copy, load):
    folder = scratch_copy("k3-vq3r")
    stride = 2**30
    wanted = logits(load(folder)[0], IDS)
    bank = folder / "experts-L2.bin"
    records = np.fromfile(bank, np.uint8).reshape(12, -1)
    records[:, 16:20] = np.array([stride // 4096], "<u4").view(np.uint8)
    os.truncate(bank, 12 * stride)
    for expert, record in enumerate(records):
        patch_bytes(bank, expert * stride, record.tobytes())
    edit_json(folder / "manifest.json", lambda manifest: manifest["layers"]["2"].update(bytes=12 * stride))
    assert np.array_equal(logits(load(folder, io=io, verify=True)[0], IDS), wanted)


def test_a_large_pool_costs_nothing_until_it_is_filled():
    before = memory.held()
    pool = SlotPool([2**24] * 300)
    assert len(pool) == 300 and memory.held() - before < 2**26
