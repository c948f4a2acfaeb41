"""Writes an archive with a small sample of every kind of file that mlx_kimi stores.

    python scripts/make_stored_samples.py tests/data/stored-VERSION.tar.xz

tests/test_stored.py checks that later releases still open them all. Add a new archive when a format changes, and never
replace an old one.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any
from unittest.mock import patch

import synthetic
from click.testing import CliRunner

import mlx_kimi
from mlx_kimi.checkpoint import hub
from mlx_kimi.checkpoint.hub import address
from mlx_kimi.checkpoint.hub.download import download
from mlx_kimi.cli import main
from mlx_kimi.kernels import metal_kernels, tuning
from mlx_kimi.quants import VQ, ExpertLayout
from mlx_kimi.utils import user_cache

SIZES = {"vocab_size": 576, "num_attention_heads": 1, "num_experts": 2, "num_experts_per_token": 1}
WIDTHS = "hidden_size intermediate_size q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
SIZES |= dict.fromkeys([*WIDTHS.split(), "moe_intermediate_size", "routed_expert_hidden_size"], 32)
CONFIG = synthetic.text_config("KMK", {"num_heads": 1, "head_dim": 32}, **SIZES, attn_res_block_size=2)


def run(line: str) -> Any:
    """Runs an mlx_kimi command that must succeed, and returns its JSON result."""
    done = CliRunner().invoke(main, [*line.split(), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout or "null")


def write_all() -> None:
    """Writes the samples into the working folder. wanted.json holds the tokens that each model there generates."""
    release = synthetic.write_release(Path("release"), CONFIG)
    listed = {path.name: hub.File(path.stat().st_size, None) for path in release.iterdir()}
    # Pretend that the Hub lists exactly these files, so that `download` only writes its record of them.
    with patch.object(hub, "listing", lambda *_: ("0" * 40, listed)):
        download("owner/name", release, None, None, lambda *_: None)
    Path("text").write_text("the rain in spain " * 20)
    Path("batch").write_text('"the rain"\n"in spain"\n')
    run("convert --model release --out container --effort 0 --calibrate text")
    run("convert --model release --out two-bits --effort 0 --experts vq2r")
    run("convert --model release --out trunk --trunk-only --calibrate text")
    shutil.copytree("release", "consumed")
    run("convert --model consumed --out own-container --experts mxfp4 --trunk-bits stored --reclaim on")
    run("convert --model release --out unfinished --experts mxfp4 --trunk-bits stored --layers 1")
    run("mirror --model release --out mirror")
    run("mirror --model release --out share --share 1/2")
    reply = "generate -p rain --no-thinking --temp 1 --seed 1 --model"
    run(f"{reply} release -m 3 -o reply --prompt-cache-file state --trace trace")
    run("generate --model release --batch-file batch -m 3 -o replies")
    run("generate -p spain --no-thinking -m 3 --model release --prompt-cache-file state")  # a second sequence
    with patch.object(address, "downloads_folder", lambda: Path("hub")):
        address.Address("owner/name", "build").remember(release, ".")
    names = ("release", "container", "two-bits", "own-container", "trunk")
    wanted = {name: run(f"{reply} {name} -m 6")["tokens"] for name in names}
    Path("wanted.json").write_text(json.dumps(wanted))
    model, tokenizer = mlx_kimi.load("release")
    with model:
        chat = mlx_kimi.Chat(model, tokenizer, thinking=False, max_tokens=3)
        chat("rain")
        chat.save("chat")
        shutil.copy(next(user_cache.folder().glob("claims/*.json")), "claim.json")
    with patch.object(tuning, "passes_self_check", lambda *_: False):  # Tuning then needs no GPU.
        tuning.fastest_designs(metal_kernels(), ExpertLayout.uniform(64, 64, VQ()), 1, 0)
    # Make the recorded paths relative, so that the samples work wherever they are unpacked.
    for path in [Path("trunk/narrowed.json"), *user_cache.folder().glob("trunks/*.json")]:
        path.write_text(path.read_text().replace(str(Path.cwd()), "."))


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = str(Path("cache").absolute())
        write_all()
        archive.add(".", filter=lambda entry: entry.replace(uname="", gname="", mtime=0, deep=False))
