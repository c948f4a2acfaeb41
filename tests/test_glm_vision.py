"""GLM-5.2's vision, compared with transformers from an image file to the logits: see `scripts/outside_logits.py`."""

import base64
import shutil

import mlx.core as mx
import numpy as np
import pytest
import synthetic_gguf
from serving import ask, serving
from support import IDS, ROOT, TOLERANCE, error, in_blocks, reported

import mlx_kimi

WANTED = np.load(ROOT / "tests/data/transformers_vision.npz")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As it is published: the projector is one folder above the builds."""
    root = tmp_path_factory.mktemp("glm")
    synthetic_gguf.write(root / "mmproj-F16.gguf", synthetic_gguf.kimik25_projector())
    synthetic_gguf.write_image(root / "a.png")
    return synthetic_gguf.write(root / "Q2_K/glm.gguf", synthetic_gguf.glm_with_image_markers()).parent


def chat(image, before="A"):
    parts = [{"type": "text", "text": before}, {"type": "image_url", "image_url": {"url": image}}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}]


def test_from_an_image_file_to_the_logits(folder, backend, load):
    model, tokenizer = load(folder, backend=backend, dtype="float32")
    messages = chat(str(folder.parent / "a.png"))
    (image,) = tokenizer.chat_prompt(messages, {}, None, None).images.values()
    assert error(model.runner.embed_image(image), WANTED["image"]) < TOLERANCE
    for block_rows in (512, 7) if backend == "cpu" else (512,):  # The second is a sweep, which cuts the image.
        model.prefix_cache.clear()
        (step,) = mlx_kimi.stream_generate(in_blocks(model, block_rows), tokenizer, messages, 1, logprobs=True)
        assert error(step.logprobs + mx.logsumexp(mx.array(WANTED["logits"])), WANTED["logits"]) < TOLERANCE


def test_a_users_text_cannot_make_a_place_for_an_image(folder):
    ids = mlx_kimi.load_tokenizer(folder).apply_chat_template(chat("unopened", "".join(synthetic_gguf.IMAGE_MARKERS)))
    assert [token for token in ids if token > 256] == [260, 262, 257, 258, 259, 263, 264]


def test_the_command_the_notebook_and_the_server_agree(folder, load):
    path = folder.parent / "a.png"
    result = reported(
        "generate", "--model", folder, "--image", path, "--prompt", "?", "--max-tokens", 3, "--no-thinking"
    )
    assert result["prompt_tokens"] == 7 + len(WANTED["image"])
    assert mlx_kimi.Chat(*load(folder), thinking=False, max_tokens=3)("?", [path]) == result["text"]
    with serving("--model", folder, "--no-thinking") as server:
        messages = chat("data:image/png;base64," + base64.b64encode(path.read_bytes()).decode(), before="")
        assert ask(server, messages, max_tokens=3).choices[0].message.content == result["text"]
    assert reported("inspect", "--model", folder)["projector"] == "mmproj-F16.gguf"


def test_adding_the_projector_keeps_saved_state(folder, tmp_path, load):
    copy = shutil.copytree(folder, tmp_path / "build")
    without = load(copy)
    with pytest.raises(mlx_kimi.InputError, match=r"takes no images.*projector"):
        mlx_kimi.generate(*without, chat(str(folder.parent / "a.png")))
    mlx_kimi.generate(*without, IDS, 1, prompt_cache_file=tmp_path / "state")
    shutil.copy(folder.parent / "mmproj-F16.gguf", copy)
    (step,) = mlx_kimi.stream_generate(*load(copy), IDS, 1, prompt_cache_file=tmp_path / "state")
    assert step.cached_tokens == len(IDS)


def test_kimi_k25s_own_projector_is_told_apart_by_its_width(folder, tmp_path):
    architecture, keys, table = synthetic_gguf.kimik25_projector()
    wider = architecture, keys, table | {"mm.2.weight": ("F16", (288, 576)), "mm.2.bias": ("F32", (288,))}
    with pytest.raises(mlx_kimi.CheckpointError, match="another model's projector"):
        mlx_kimi.load(folder, mmproj=synthetic_gguf.write(tmp_path / "mmproj.gguf", wider))


@pytest.mark.filterwarnings("ignore:None of .* was used")
def test_another_projector_computes_an_image_again(folder, tmp_path, load):
    architecture, keys, table = synthetic_gguf.kimik25_projector()
    other = architecture, keys, table | {"mm.2.weight": ("F32", table["mm.2.weight"][1])}
    messages, cached = chat(str(folder.parent / "a.png")), []
    for mmproj in (None, None, synthetic_gguf.write(tmp_path / "mmproj.gguf", other)):
        (step,) = mlx_kimi.stream_generate(*load(folder, mmproj=mmproj), messages, 1, prompt_cache_file=tmp_path / "s")
        cached.append(step.cached_tokens)
    assert cached[2] < len(WANTED["image"]) < cached[1]
