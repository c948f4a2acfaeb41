"""The commands, programs and links in the docs, and the names that the examples use.

A command that needs a large model or another program is not run: only its flags are checked.
"""

import ast
import json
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
CANNOT_RUN_HERE = ("/Volumes/", "OWNER/", "Qwen/", "trained", "mlx_kimi.server")
STAND_INS = {"FOLDER_OR_HUB_ID": "demo", "FOLDER": "demo", "CONTAINER": "demo", "RELEASE": "demo"}
EXAMPLES = sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*.ipynb")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def stand_ins(page, tmp_path, monkeypatch):
    """Creates the files that the docs' commands name, and returns the model to use for each placeholder."""
    monkeypatch.chdir(tmp_path)
    for name in ("question.txt", "book.txt"):
        (tmp_path / name).write_text("What is a river?\n")
    for name in ("a.jpg", "b.png"):
        Image.new("RGB", (30, 30)).save(name)
    if page.name != "images.md":
        return STAND_INS
    folder = tmp_path / "vision-model"
    folder.mkdir()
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
        elif any(sign in line for sign in CANNOT_RUN_HERE):
            command = main.commands[words[start].removeprefix("mlx_kimi.")]
            assert isinstance(command.make_context(words[start], words[start + 1 :]), click.Context)
        else:
            arguments = words[start + 1 :]
            if page.name == "images.md":  # These extra flags keep the runs short.
                arguments += ["-m", "8"]
            if "bench" in line:
                arguments += ["-p", "8", "-g", "2", "-n", "1"]
            done = invoke(words[start].removeprefix("mlx_kimi."), *arguments, input="What is a dog?\n")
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


def example_code(path):
    """Returns the code of a script, or of all a notebook's code cells."""
    if path.suffix == ".py":
        return path.read_text()
    cells = json.loads(path.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def internal_names(code):
    """Returns the names that `code` imports or reads from mlx_kimi and that are not in `mlx_kimi.__all__`."""
    nodes = list(ast.walk(ast.parse(code)))
    package_aliases = {"mlx_kimi"}
    used = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
            package_aliases |= {alias.asname for alias in node.names if alias.name == "mlx_kimi"}
        elif isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in package_aliases:
            used.add(f"mlx_kimi.{node.attr}")
    public = {f"mlx_kimi.{name}" for name in mlx_kimi.__all__}
    return {name for name in used if name.startswith("mlx_kimi.")} - public


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_use_only_public_names(path):
    assert internal_names(example_code(path)) == set()


@pytest.mark.parametrize(
    "code",
    [
        "import mlx_kimi.checkpoint",
        "from mlx_kimi import checkpoint",
        "from mlx_kimi.engine.model import Model",
        "import mlx_kimi\nmlx_kimi.checkpoint.DEMO",
        "import mlx_kimi as kimi\nkimi.checkpoint",
    ],
)
def test_an_internal_name_would_be_noticed(code):
    assert internal_names(code)
