"""Input past each stated limit is refused quickly and with little memory. Also tests cases found by fuzzing."""

import json
import os
import subprocess
import sys

import fuzz
import mlx.core as mx
import pytest
from support import INDEX, SHARD, edit_json, invoke, load_error, reported

import mlx_kimi
from mlx_kimi.checkpoint import files, shards

CAPPED = """
import resource, sys, mlx_kimi
from mlx_kimi.utils import memory
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for folder in sys.argv[1:]:
    try:
        mlx_kimi.generate(*mlx_kimi.load(folder, context=4096), "a" * 10**8, 1)
    except mlx_kimi.Error as error:
        print(error)
print(memory.peak())
"""


def test_past_the_limits(tiny, tmp_path):
    def with_file(name, write):
        folder = tmp_path / str(len(folders))
        folder.mkdir()
        for path in tiny("k3").iterdir():
            if path.name == name:
                write(folder / name)
            else:
                (folder / path.name).symlink_to(path)
        folders.append(folder)

    def sparse(start):
        return lambda path: (path.write_bytes(start), os.truncate(path, 2**33))

    def header(text):
        return lambda path: path.write_bytes(len(text).to_bytes(8, "little") + text)

    folders = [tiny("k3")]
    with_file(SHARD, sparse((2**32).to_bytes(8, "little")))
    with_file(INDEX, sparse(b"{"))
    with_file(SHARD, header(b"[" + b"[]," * 10**7 + b"0]"))
    with_file(SHARD, header(b'{"a":' * 10**5 + b"0" + b"}" * 10**5))
    with_file("config.json", lambda path: path.write_text('{"a":' + "[" * 65 + "]" * 65 + "}"))
    with_file("config.json", os.mkfifo)
    done = subprocess.run([sys.executable, "-c", CAPPED, *folders], capture_output=True, text=True, timeout=120)
    *messages, peak = done.stdout.splitlines()
    causes = ["100,000,000 characters", "100,000,000 bytes", "268,435,456 bytes", "2,097,152 values"]
    for message, cause in zip(messages, [*causes, "64 levels", "64 levels", "not a regular file"], strict=True):
        assert cause in message
    assert int(peak) < 600e6


def test_too_many_tensors(tiny, monkeypatch):
    monkeypatch.setattr(files, "parse_json", json.loads)
    monkeypatch.setattr(files, "MAX_VALUES", 100)
    with pytest.raises(mlx_kimi.CheckpointError, match="limit of 100 tensors"):
        list(shards.entries(tiny("k3")))


def test_tools_that_are_nested_too_deeply(load):
    tool = {}
    tool["itself"] = tool
    with pytest.raises(mlx_kimi.InputError, match="64 levels"):
        mlx_kimi.generate(*load("demo"), [{"role": "user", "content": "a"}], tools=[tool])


@pytest.mark.parametrize(
    "name", ["safetensors", "container", "requests", "replies", "images", "addresses", "quantities"]
)
def test_a_little_fuzzing(name):
    with fuzz.targets() as case:
        refused = [case(name, seed) for seed in range(25 if name in ("safetensors", "container") else 200)]
    assert not all(refused) and (any(refused) or name == "replies")


@pytest.mark.parametrize("options", [{"max_tokens": 10**400}, {"temp": 10**400}, {"seed": []}])
def test_absurd_numbers_in_a_request(options, load):
    with pytest.raises(mlx_kimi.InputError, match=next(iter(options))):
        mlx_kimi.generate(*load("demo"), "a", **options)
    with pytest.raises(mlx_kimi.InputError, match="budget"):
        load("demo", budget=10**400)


@pytest.mark.parametrize("change", [{"group": 8}, {"bits": 4.0}, {"off": -1}])
def test_a_saved_trunk_with_absurd_numbers(change, tiny, tmp_path):
    reported("convert", "--model", tiny("brief"), "--out", tmp_path, "--trunk-only")
    edit_json(tmp_path / "narrowed.json", lambda manifest: manifest["trunk"][0].update(change))
    assert "narrowed.json is malformed" in load_error(tmp_path)


def test_a_state_whose_checksums_have_no_names(tmp_path, load):
    path = tmp_path / "state"
    mlx_kimi.generate(*load("demo"), "a", 1, prompt_cache_file=path)
    arrays, notes = mx.load(path, "safetensors", return_metadata=True)
    about = json.loads(notes["mlx_kimi"]) | {"crc32": [[]]}
    other = tmp_path / "other.safetensors"
    mx.save_safetensors(other, arrays, {"mlx_kimi": json.dumps(about)})
    with pytest.raises(mlx_kimi.InputError, match="damaged"):
        mlx_kimi.generate(*load("demo"), "a", 1, prompt_cache_file=other)


def test_a_special_token_whose_name_is_half_a_character(scratch_copy):
    path = scratch_copy("brief") / "tokenizer_config.json"
    path.write_text(path.read_text().replace("[BOS]", "\\ud800"))
    assert mlx_kimi.load_tokenizer(path.parent).decode([320]) == "\ufffd"


@pytest.mark.parametrize("request_", [{"seed": {}}, {"seed": None}, {}])
def test_a_batchs_record_without_a_seed(request_, tmp_path):
    (tmp_path / "batch").write_text('"a"')
    (tmp_path / "out.resume").write_text(json.dumps({"format_version": 1, "request": request_}) + "\n")
    done = invoke("generate", "--batch-file", tmp_path / "batch", "-o", tmp_path / "out", "--resume")
    assert done.exit_code == 1 and "Cannot resume" in done.stderr


def test_a_shards_name_that_no_file_can_have(scratch_copy):
    folder = scratch_copy("k3")
    edit_json(folder / INDEX, lambda index: index["weight_map"].update(a="a" * 300))
    assert "cannot be a file" in load_error(folder)
