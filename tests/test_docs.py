"""The docs' commands and programs. Those that need a large model or another program have their flags checked."""

import re
import shlex

import click
import pytest
import tiny_k3
from PIL import Image
from serving import serving
from support import ROOT, invoke

import mlx_kimi
from mlx_kimi.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOT_HERE = ("/Volumes/", "OWNER/", "Qwen/", "trained", "mlx_kimi.server")
STAND_INS = {"FOLDER_OR_HUB_ID": "demo", "FOLDER": "demo", "CONTAINER": "demo", "RELEASE": "demo"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def stand_ins(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("question.txt", "book.txt"):
        (tmp_path / name).write_text("What is a river?\n")
    for name in ("a.jpg", "b.png"):
        Image.new("RGB", (30, 30)).save(name)
    if page.name != "images.md":
        return STAND_INS
    (folder := tmp_path / "seeing").mkdir()
    return {"FOLDER": str(tiny_k3.write(folder))}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_commands(page, stand_ins):
    for line in "".join(blocks(page, "sh")).splitlines():
        words = [stand_ins.get(word, word) for word in shlex.split(line, comments=True)]
        start = next((i for i, word in enumerate(words) if word.startswith("mlx_kimi.")), None)
        if words[0] == "printf":
            with open(words[-1], "w") as file:  # noqa: PTH123
                print(*words[2:-2], sep="\n", file=file)
        elif start is None:
            assert all((ROOT / word).exists() for word in words if word.startswith(("scripts/", ".ci/", "tests/")))
        elif any(sign in line for sign in NOT_HERE):
            own = main.commands[words[start].removeprefix("mlx_kimi.")]
            assert isinstance(own.make_context(words[start], words[start + 1 :]), click.Context)
        else:
            brief = ["-m", "8"] * (page.name == "images.md") + ["-p", "8", "-g", "2", "-n", "1"] * ("bench" in line)
            done = invoke(words[start].removeprefix("mlx_kimi."), *words[start + 1 :], *brief, input="What is a dog?\n")
            assert done.exit_code == 0, f"{line}: {done.stderr}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_programs(page, stand_ins, load, capsys):
    model, tokenizer = load(stand_ins["FOLDER"], context=512 if page.name == "images.md" else None)
    program = "".join(blocks(page, "python")).replace(', budget="46GiB"', "")
    program = re.sub(r'"(FOLDER|/Volumes/.*?)"', '"demo"', program)
    names = {"mlx_kimi": mlx_kimi, "model": model, "tokenizer": tokenizer}
    if page.name == "serving.md":
        with serving() as server:
            exec(program.replace(":8080", f":{server.port}"), names)
    else:
        exec(program, names)
    names["model"].close()
    assert capsys.readouterr().out.strip()


def test_links():
    for page in PAGES:
        for target, _, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(#([^)]*))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else ()
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {target}#{anchor}"
