"""Image input: compared with Moonshot's code on the fixtures, and read from files as people really save them."""

import io
import json
import struct
import sys
import zlib
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pillow_heif
import pytest
import tiny_k3
from PIL import Image
from support import TOLERANCE, error, passes, refusal, reported, shared

import mlx_kimi
from mlx_kimi.model.vision import encoder as vision
from mlx_kimi.text.images import Preprocessor
from mlx_kimi.utils.units import ceil_div

RGB = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8)).resize((50, 30), Image.BICUBIC)


@pytest.fixture(scope="module")
def fixture():
    folder = shared("fixtures/k3-tiny")
    messages = json.loads((folder / "expected.json").read_text())["image_prompt"]["messages"]
    for part in messages[0]["content"][::2]:
        part["image"] = folder / part["image"]
    return folder, mx.load(str(folder / "expected.safetensors")), messages


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return tiny_k3.write(tmp_path_factory.mktemp("seeing"))


def asking(*images):
    return [{"role": "user", "content": [{"type": "image", "image": image} for image in images]}]


def saved(image, kind, **options):
    """Returns the bytes of `image` as a file of format `kind`, or as HEIC if that is None."""
    file = io.BytesIO()
    if kind is None:  # A pillow_heif image saves itself, so that its opener need not be registered.
        image.save(file, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("name", ["wide.png", "alpha.png", "photo.jpg"])
def test_pixels_tower_and_projector(name, fixture, load, backend, monkeypatch):
    monkeypatch.setattr(vision, "PATCH_CHUNK", 10)
    folder, expected, _ = fixture
    key = f"image.{name.split('.')[0]}"
    model, _ = load(folder, backend=backend)
    picture = Preprocessor.read(folder)(folder / "images" / name)
    assert model.runner.vision is None and not model.plan.lines["vision"]
    assert [1, *picture.grid] == expected[f"{key}.grid_thw"].tolist()
    assert error(picture.patches(), expected[f"{key}.pixel_values"].flatten(1)) < 1e-6
    assert error(model.runner.embed_image(picture), expected[f"{key}.projector"]) < TOLERANCE
    assert error(model.runner.vision.tower(picture.patches(), picture.grid), expected[f"{key}.tower"]) < TOLERANCE
    assert model.plan.lines["vision"] > 10**6


@pytest.mark.parametrize("limit", [{}, {"pass_rows": 11}, {"block_rows": 11}], ids=str)
def test_the_image_prompt(limit, fixture, load):
    """With a limit of 11 tokens, each image is split across forward passes or across the blocks of a sweep."""
    folder, expected, messages = fixture
    model, tokenizer = load(folder)
    model.governor.adopt(replace(model.plan, **limit))
    ids = expected["image_prompt.input_ids"].tolist()
    assert tokenizer.apply_chat_template(messages, thinking=False) == ids
    steps = list(mlx_kimi.stream_generate(model, tokenizer, messages, 8, thinking=False))
    assert [step.token for step in steps] == expected["image_prompt.greedy_ids"].tolist()
    images = [part["image"] for part in messages[0]["content"][::2]]
    pads = np.flatnonzero(np.array(ids) == 405)
    for end in (len(ids), pads[0] + 1, pads[1] + 1, pads[1] + 2):  # two of these end in an image
        model.prefix_cache.clear()
        (step,) = mlx_kimi.stream_generate(
            model, tokenizer, ids[:end], 1, images=images[: (pads < end).sum()], logprobs=True
        )
        wanted = expected["image_prompt.logits"][step.prompt_tokens - 1]
        assert error(step.logprobs + mx.logsumexp(wanted), wanted) < TOLERANCE


@pytest.mark.parametrize("name", ["k3-tiny.waste", "k3-tiny-vq4p.waste"])
def test_a_containers_tower(name, fixture, load):
    folder, expected, _ = fixture
    container = shared("fixtures", name)
    rows = load(container)[0].runner.embed_image(Preprocessor.read(container)(folder / "images/alpha.png"))
    assert 1e-4 < error(rows, expected["image.alpha.projector"]) < 0.03


def test_a_4_bit_trunk_leaves_the_tower_at_8_bits(vision_model, load):
    model, _ = load(vision_model, trunk_bits=4)
    model.runner.embed_image(Preprocessor()(RGB))
    assert {module.encoding.bits for module in model.runner.vision.modules() if hasattr(module, "encoding")} == {8}


def test_an_image_is_matched_by_its_content(vision_model, load, tmp_path):
    model, tokenizer = load(vision_model)
    path = tmp_path / "a.png"

    def run(image):
        with passes(model) as rows:
            (step,) = mlx_kimi.stream_generate(model, tokenizer, asking(image), 1, logprobs=True)
        return np.array(step.logprobs), sum(rows)

    RGB.save(path)
    first, count = run(path)
    assert count == mlx_kimi.size_prompt(model, tokenizer, asking(RGB)).tokens
    assert [run(same)[1] for same in (RGB, path.read_bytes(), str(path))] == [0, 0, 0]
    RGB.rotate(180).save(path)
    assert run(path)[1] == count and error(run(path)[0], first) > 1e-4


def test_the_first_image_takes_its_room_from_the_cache_or_is_refused(vision_model, load):
    model, tokenizer = load(vision_model)
    # Otherwise the prefix cache, or the room for long prompts, would shrink instead.
    model.governor.adopt(replace(model.plan, prefix_entries=1, pass_rows=model.plan.block_rows))
    needed = replace(model.plan, image_tokens=4).peak_bytes
    slots = model.plan.slots
    model.governor.adopt(replace(model.plan, budget_bytes=needed - model.plan.expert_cache_bytes))
    with pytest.raises(mlx_kimi.DoesNotFitError, match="max_image_tokens"):
        mlx_kimi.generate(model, tokenizer, asking(RGB), 1)
    model.governor.adopt(replace(model.plan, budget_bytes=needed - 1))
    with pytest.warns(UserWarning, match="room for an image"):
        mlx_kimi.generate(model, tokenizer, asking(RGB), 1)
    assert model.plan.fits and len(model.experts.pool) == model.plan.slots == slots * 3 // 4


def test_sizes_and_the_cap():
    preprocessor = Preprocessor()
    random = np.random.default_rng(0)
    assert preprocessor(Image.new("RGB", (640, 480))).tokens == 414

    def count_tokens(width, height, max_tokens):
        return np.prod([ceil_div(side, 28) for side in preprocessor.resized(width, height, max_tokens)])

    for width, height, cap in np.exp(random.uniform(0, 9, (300, 3))).astype(int).tolist():
        limit = min(cap, count_tokens(width, height, None))
        assert limit / 4 <= count_tokens(width, height, cap) <= limit


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    ("make", "wanted", "within"),
    [
        (lambda: saved(RGB.rotate(90, expand=True), "JPEG", exif=exif(6), quality=98, subsampling=0), RGB, 3),
        (lambda: Image.open(io.BytesIO(saved(RGB.rotate(180), "PNG", exif=exif(3)))), RGB, 0),
        (lambda: saved(RGB, "MPO", save_all=True, append_images=[RGB.rotate(180)], quality=98, subsampling=0), RGB, 3),
        (lambda: saved(RGB.convert("CMYK"), "JPEG", quality=98), RGB, 3),
        (lambda: saved(RGB.convert("CMYK"), "TIFF"), RGB, 0),
        (lambda: saved(RGB, "WEBP", lossless=True), RGB, 0),
        (lambda: saved(RGB.convert("RGBA"), "PNG"), RGB, 0),
        (lambda: saved(RGB.quantize(64), "GIF"), RGB.quantize(64), 0),
        (
            lambda: saved(Image.fromarray(np.asarray(RGB.convert("L")).astype(np.uint16) * 257), "PNG"),
            RGB.convert("L"),
            0,
        ),
        (lambda: saved(pillow_heif.from_pillow(RGB), None, quality=95), RGB, 6),
    ],
)
def test_what_cameras_and_macs_save(make, wanted, within):
    picture = Preprocessor()(make())
    assert picture.size == RGB.size
    assert np.abs(picture.pixels[:30, :50].astype(int) - np.asarray(wanted.convert("RGB"))).mean() <= within


def test_a_transparent_palette_entry_shows_the_chessboard():
    pixels = Preprocessor()(saved(Image.new("P", (16, 8)), "PNG", transparency=0)).pixels
    assert pixels[0, [7, 8, 16], 0].tolist() == [255, 180, 0]


def bomb(side):
    """Returns a small PNG whose header claims `side` by `side` pixels."""
    header = b"IHDR" + struct.pack(">II", side, side) + saved(RGB, "PNG")[24:29]
    return saved(RGB, "PNG")[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(RGB, "PNG")[33:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (bomb(10_000), "limit"),
        (bomb(60_000), "limit"),
        (saved(RGB, "PNG")[:200], "cut short"),
        (saved(RGB, "EPS"), "is not JPEG"),
        (b"", "is not JPEG"),
        (saved(RGB, "GIF", save_all=True, append_images=[RGB.rotate(180)]), "several frames"),
        (saved(RGB.convert("F"), "TIFF"), "floating-point"),
        ("https://example.invalid/a.png", "not fetched"),
        ("absent.png", "absent.png"),
        (None, "a path, bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(source, cause):
    with pytest.raises(mlx_kimi.InputError, match=cause):
        Preprocessor()(source).patches()


def test_heic_without_the_extra(monkeypatch):
    data = saved(pillow_heif.from_pillow(RGB), None)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(mlx_kimi.InputError, match=r"mlx-kimi\[heic\]"):
        Preprocessor()(data)


def test_the_command(vision_model, tiny, tmp_path):
    path = tmp_path / "a b.webp"
    RGB.save(path)
    flags = ["generate", "-p", "hi", "--image", path, "--image", path, "--max-image-tokens", "2", "-m", "2"]
    sized = reported(*flags, "--model", vision_model, "--dry-run")
    result = reported(*flags, "--model", vision_model)
    assert (
        sized["image_tokens"] == [2, 2] and sized["prompt_tokens"] == result["prompt_tokens"] and sized["seconds"] > 0
    )
    assert result["plan"]["lines"]["vision"] > 0
    assert "takes no images" in refusal(*flags, "--model", tiny("k3"))
