"""The demo that is shipped, and the script that trains it."""

import json
import re

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support import BRIEF, TOLERANCE, error, invoke, logits, reported
from train_demo import initialize, train
from trainable import Trainable

import mlx_kimi
from mlx_kimi import checkpoint
from mlx_kimi.configs.kimi import KimiConfig


def test_the_first_command():
    done = invoke("generate", "--prompt", "What is a river?")
    assert re.fullmatch(r"A river is a .*stream of water\.\n", done.stdout)
    assert done.stderr.count("toy") == 1 and "Thinking" not in done.stderr


def test_the_demo_is_small_and_passes_verify():
    assert sum(path.stat().st_size for path in checkpoint.DEMO.iterdir()) <= 8 * 10**6
    assert reported("verify")["checksums"]["trunk"]


@pytest.mark.parametrize(
    "message", ["Hello", "", "Write a long story about a dragon, please.", "你好 🙂", "2+2", "a " * 300]
)
@pytest.mark.parametrize("thinking", [None, True])
def test_the_demo_answers_anything_briefly_and_thinks_only_if_asked(message, thinking, load):
    steps = list(mlx_kimi.stream_generate(*load("demo"), [{"role": "user", "content": message}], 96, thinking=thinking))
    assert steps[-1].finish_reason == "stop" and re.search("[a-z]+ [a-z]+", "".join(step.text for step in steps))
    assert any(step.reasoning for step in steps) == bool(thinking)


def test_what_is_trained_is_what_is_run(tmp_path, load):
    model = Trainable(KimiConfig.from_dict(BRIEF))
    ids = np.random.default_rng(0).integers(0, 256, (2, 33))
    network = model.network
    initialize(network)

    def scores():
        return np.array(network.lm_head(model.hidden(ids[:, :-1]))).reshape(2, 32, -1)

    before = scores()
    train(model, iter([(ids, np.ones_like(ids))] * 6), 6)
    after = scores()
    assert np.take_along_axis(after - before, ids[:, 1:, None], 2).mean() > 0.05
    mx.save_safetensors(tmp_path / "model.safetensors", dict(tree_flatten(network.parameters())))
    (tmp_path / "config.json").write_text(json.dumps(BRIEF))
    assert error(logits(load(tmp_path)[0], ids[1, :-1].tolist()), after[1]) < TOLERANCE
