"""The budget is a ceiling for the whole process, whatever input arrives within the documented limits."""

import base64
import io
import json
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny_k3
from PIL import Image, ImageOps, PngImagePlugin
from serving import ask, idle, image_at, raw, serving, until, user
from support import ON_A_MAC, invoke, refusal, reported
from test_engine import in_process_server
from test_vision import RGB, asking, exif, saved

import mlx_kimi
from mlx_kimi.api import batch
from mlx_kimi.text.images import Preprocessor
from mlx_kimi.text.images.opening import ImageFile
from mlx_kimi.utils import memory, text_files
from mlx_kimi.utils.units import MB

PEAK = """
import atexit, sys
from mlx_kimi.__main__ import main
from mlx_kimi.utils import memory
atexit.register(lambda: print("peak", memory.peak(), file=sys.stderr))
main()
"""


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return tiny_k3.write(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def decoded(monkeypatch):
    """The size of each image whose pixels are decoded."""
    sizes, decode = [], ImageFile.decode

    def recorded(*arguments, **options):
        sizes.append((image := decode(*arguments, **options)).size)
        return image

    monkeypatch.setattr(ImageFile, "decode", recorded)
    return sizes


def photo(size, kind="JPEG", **options):
    return saved(RGB.resize(size), kind, **options)


def data_url(data):
    return image_at(f"data:image/jpeg;base64,{base64.b64encode(data).decode()}")


def test_images_are_sized_and_refused_from_their_headers(seeing, load, decoded):
    model, tokenizer = load(seeing, context=256)
    prompt = asking(*[photo((640, 480))] * 3)
    assert mlx_kimi.size_prompt(model, tokenizer, prompt).image_tokens == (414,) * 3
    with pytest.raises(mlx_kimi.InputError, match="context is 256"):
        mlx_kimi.generate(model, tokenizer, prompt, 1)
    assert decoded == []


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_the_header_gives_the_upright_size(kind):
    for orientation in range(1, 9):
        data = saved(RGB, kind, exif=exif(orientation))
        wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        for source in (data, Image.open(io.BytesIO(data))):
            file = ImageFile(source)
            assert file.size == wanted.size and np.array_equal(file.decode(), wanted)


def test_a_pngs_orientation_may_follow_its_pixels():
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"eXIf", exif(6).tobytes()[6:])
    data = saved(RGB, "PNG")
    assert np.array_equal(ImageFile(data[:-12] + chunk.getvalue() + data[-12:]).decode(), RGB.rotate(-90, expand=True))


def test_a_large_jpeg_that_is_shrunk_is_not_decoded_whole(decoded):
    data = photo((5000, 3500))
    image = Preprocessor()(data, 64)
    wanted = np.asarray(Image.open(io.BytesIO(data)).resize(image.resized, Image.BICUBIC), int)
    assert np.abs(image.pixels[: len(wanted), : wanted.shape[1]] - wanted).mean() < 1
    assert decoded == [(625, 438)] and image.decoding_bytes < 5 * MB


def test_an_image_file_may_be_deleted_but_not_changed_before_its_turn(seeing, load, tmp_path):
    model, tokenizer = load(seeing)
    path = tmp_path / "photo.bmp"
    image = RGB.resize((100, 60))
    image.save(path)
    steps = mlx_kimi.stream_generate(model, tokenizer, asking(path), 1)
    image.rotate(180).save(path)
    with pytest.raises(mlx_kimi.InputError, match=r"photo\.bmp has changed"):
        next(steps)
    steps = mlx_kimi.stream_generate(model, tokenizer, asking(path), 1)
    path.unlink()
    assert next(steps).token == next(mlx_kimi.stream_generate(*load(seeing), asking(image.rotate(180)), 1)).token


def test_decoding_borrows_from_the_expert_cache_or_is_refused(tiny, load, monkeypatch):
    model, tokenizer = load(tiny("k3"), context=256)
    wanted = mlx_kimi.generate(model, tokenizer, "a", 3)
    model.governor.adopt(replace(model.plan, budget_bytes=model.plan.peak_bytes))
    monkeypatch.setattr(memory, "held", lambda: model.plan.budget_bytes)
    plan = model.plan
    with model.governor.lending(plan.activation_bytes + 5 * plan.footprint.slot_bytes, "It"):
        assert len(model.experts.pool) == plan.slots - 5
    too_much = model.governor.lending(plan.activation_bytes + plan.expert_cache_bytes, "It")
    with pytest.raises(mlx_kimi.DoesNotFitError, match="larger budget"), too_much:
        pytest.fail("It was lent.")
    model.prefix_cache.clear()
    assert mlx_kimi.generate(model, tokenizer, "a", 3) == wanted and len(model.experts.pool) == plan.slots


def test_a_batch_holds_only_the_requests_that_are_running_or_next(tiny, load, monkeypatch):
    made, make = [], batch.make_request
    monkeypatch.setattr(batch, "make_request", lambda *given, **options: made.append(given) or make(*given, **options))
    steps = mlx_kimi.stream_batch(*load(tiny("brief")), [[i] for i in range(40)], 1, batch=2)
    assert len(made) == 40  # They have been checked.
    for index, _ in steps:
        assert len(made) - 40 <= index + 3
    assert index == 39


def test_long_text_is_refused_without_being_tokenized_whole(tiny, load, monkeypatch):
    model, tokenizer = load(tiny("brief"), context=8192)
    monkeypatch.setattr(tokenizer, "encode", None)
    with pytest.raises(mlx_kimi.InputError, match=r"has about [\d,]+ tokens"):
        mlx_kimi.generate(model, tokenizer, "é你" * 200_000, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_lines_are_the_same_wherever_the_blocks_end(encoding, tmp_path, monkeypatch):
    (tmp_path / "text").write_bytes("a你\r\n\r\n😀 bcdefghijklm\rc\u2028\n".encode(encoding))
    for size in range(4, 12):
        monkeypatch.setattr(text_files, "_BLOCK_BYTES", size)
        assert list(text_files.read_lines(tmp_path / "text")) == ["a你", "", "😀 bcdefghijklm", "c\u2028", ""]


@pytest.mark.parametrize(
    ("value", "indent", "cause"),
    [([{"prompt": "a"}], None, "JSON array"), (["a"], 2, "JSON array"), ({"prompt": "a"}, 2, "several lines")],
)
def test_a_batch_file_that_is_not_json_lines(value, indent, cause, tmp_path):
    (tmp_path / "batch").write_text(json.dumps(value, indent=indent))
    assert cause in refusal("generate", "--batch-file", tmp_path / "batch")


def test_a_batch_may_come_from_a_pipe():
    done = invoke("generate", "--batch-file", "-", "-m", "1", input='"a"\n"b"\n')
    assert [json.loads(line)["id"] for line in done.stdout.splitlines()] == [0, 1]


def test_a_huge_text_file_is_read_only_as_far_as_it_can_matter(tmp_path):
    (tmp_path / "text").write_bytes(b"the rain " * 2 * MB + b"\xff")
    assert "has over 16,777,216 characters" in refusal("generate", "--prompt-file", tmp_path / "text")
    assert reported("evaluate", "--text", tmp_path / "text", "-m", 5)["tokens"] == 5


def test_chat_refuses_a_damaged_image_and_takes_a_thin_one(seeing, tmp_path):
    (tmp_path / "cut").write_bytes(saved(RGB, "BMP")[:-100])
    (tmp_path / "thin").write_bytes(photo((400, 6)))
    done = invoke("chat", "--model", seeing, "-m", 1, input=f"/image {tmp_path}/cut\n/image {tmp_path}/thin\nhello\n")
    assert done.stderr.count("Error") == done.stderr.count("cut short") == 1 and "[1 tokens" in done.stderr


def test_a_request_that_waits_to_borrow_memory_holds_up_no_other(seeing, load):
    model, tokenizer = load(seeing)
    large = {"messages": user([data_url(photo((1000, 800)))]), "max_tokens": 1}
    with in_process_server(model, tokenizer) as client, ThreadPoolExecutor(2) as threads:
        with model.lock:  # as during a forward pass
            waiting = threads.submit(client.post, "/v1/chat/completions", json=large)
            until(lambda: any("borrowing" in thread.name for thread in threading.enumerate()))
            small = threads.submit(client.post, "/v1/messages/count_tokens", json={"messages": user("a")})
            assert small.result(30).status_code == 200 and not waiting.done()
        assert waiting.result().status_code == 200


def test_only_a_server_has_a_line_for_requests():
    plan = mlx_kimi.plan("kimi-k3", ram=64, experts="vq3r")
    served = plan.make(plan.footprint, plan.machine, replace(plan.options, is_server=True))
    assert "requests" not in plan.lines and served.lines["requests"] == 2**28
    assert served.fits and served.context == plan.context and served.slots > 0.96 * plan.slots


def peak_of(server):
    idle(server)
    if ON_A_MAC:
        return memory.mac_resource_usage(server.process.pid)[30]
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def test_a_request_is_admitted_before_its_body_is_read():
    with serving("--queue", "0", "--batch", "1", "--budget", "600MB") as server:
        with socket.create_connection(("127.0.0.1", server.port)) as slow:
            slow.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{")
            raw(server, "GET", "/health")
            status, _, headers = raw(server, body=b" " * 30 * MB)
            assert (status, headers["Retry-After"]) == (429, "10")
        raw(server, "GET", "/health")
        status, body, _ = raw(server, body=b'{"messages": [' + b"{}," * 10 * MB + b"{}]}")
        assert status == 413 and b"objects" in body
        chunks = [b'{"max_tokens": 1, "messages": ', json.dumps(user("a")).encode(), b"}"]
        assert raw(server, body=iter(chunks))[0] == 200
        assert peak_of(server) < 300 * MB


def peak_of_command(*arguments):
    done = subprocess.run([sys.executable, "-c", PEAK, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    peak = int(done.stderr.split()[-1])
    print(f"The peak is {peak / MB:.0f} MB.")
    return peak


@pytest.mark.slow
class TestAtFullSize:
    def test_a_batch_of_photos(self, seeing, tmp_path):
        (tmp_path / "photo").write_bytes(photo((1024, 768)))
        (tmp_path / "batch").write_text((json.dumps({"messages": asking(str(tmp_path / "photo"))}) + "\n") * 400)
        flags = "--batch-file", tmp_path / "batch", "-m", 1, "--budget", "500MB"
        assert peak_of_command("generate", "--model", seeing, *flags) < 500 * MB

    def test_a_long_batch(self, tiny, tmp_path):
        (tmp_path / "batch").write_text((json.dumps({"prompt": "the rain in spain " * 114}) + "\n") * 10_000)
        flags = "--batch-file", tmp_path / "batch", "-m", 1, "--budget", "300MB"
        assert peak_of_command("generate", "--model", tiny("brief"), *flags) < 300 * MB

    @pytest.mark.parametrize(("kind", "orientation"), [("JPEG", 6), ("PNG", 1)])
    def test_a_48_megapixel_photo(self, kind, orientation, seeing, tmp_path):
        (tmp_path / "photo").write_bytes(photo((8000, 6000), kind, exif=exif(orientation)))
        flags = "--image", tmp_path / "photo", "--max-image-tokens", 64, "-m", 1, "--budget", "400MB"
        assert peak_of_command("generate", "--model", seeing, "-p", "a", *flags) < 400 * MB

    @pytest.mark.parametrize(("flags", "status"), [((), 400), (("--max-image-tokens", 16), 200)])
    def test_sixteen_photos(self, flags, status, seeing):
        body = json.dumps({"messages": user([data_url(photo((4000, 3000)))] * 16), "max_tokens": 1})
        with serving("--model", seeing, "--budget", "400MB", *flags) as server:
            assert raw(server, body=body)[0] == status
            print(f"The peak is {peak_of(server) / MB:.0f} MB.")
            assert peak_of(server) < 400 * MB

    def test_large_bodies(self, seeing):
        padded = data_url(photo((64, 64)) + bytes(11 * MB))
        bodies = {
            "images": ({"messages": user([padded, padded, {"type": "text", "text": "😀"}])}, {200, 429}),
            "text": ({"messages": user("a b " * 7_500_000)}, {400, 429}),
            "padding": ({"messages": user("a"), "user": "a" * 30 * MB}, {200, 429}),
            "tokens": ({"messages": user("1 2 " * 250_000)}, {400, 429}),
            "errors": ({"messages": user([{}] * 100_000)}, {400, 429}),
        }
        with serving("--model", seeing, "--budget", "600MB") as server, ThreadPoolExecutor(50) as threads:
            for name, (body, allowed) in bodies.items():
                data = json.dumps(body | {"max_tokens": 1}, ensure_ascii=False).encode()
                answers = list(threads.map(lambda data: raw(server, body=data)[:2], [data] * 50))
                print(f"After {name}, the peak is {peak_of(server) / MB:.0f} MB.")
                statuses = {status for status, _ in answers}
                assert statuses <= allowed and min(allowed) in statuses, set(answers)
            assert ask(server, max_tokens=1).choices and peak_of(server) < 600 * MB
