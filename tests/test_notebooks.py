"""Runs the example notebooks, and `Chat`, in a real Jupyter kernel."""

import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT

from mlx_kimi.notebook.rendering import as_html

EXAMPLES = ROOT / "examples"


def execute(notebook):
    """Runs a notebook, and returns the outputs of each code cell."""
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": EXAMPLES}}).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("first_inference", ["<table", "<details", "A river is", "image/png"]),
        ("planning_a_mac", ["Fits on", "image/png"]),
        ("inside_a_model", ["<Recording of", "image/png", "perplexity"]),
        ("images_and_tools", ["image_tokens=(108,)", "weather({&quot;city&quot;: &quot;Oslo&quot;})"]),
    ],
)
def test_the_notebooks(name, shown):
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    shipped = str([cell.get("outputs") for cell in notebook.cells])
    for outputs in (shipped, str(execute(notebook))):
        assert [text for text in shown if text not in outputs] == []


def test_the_tools_script():
    assert subprocess.run([sys.executable, EXAMPLES / "tools.py"], capture_output=True, check=True).stdout.strip()


def test_interrupting_and_loading_again():
    cells = [
        "import os, signal, mlx_kimi, mlx_kimi.loading.load\nfirst, tokenizer = mlx_kimi.load('demo')",
        "model, _ = mlx_kimi.load('demo')\nprint(first.make_cache() != [])  # small models live side by side",
        "chat, seen = mlx_kimi.Chat(model, tokenizer), []\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def stop(layer, routes):\n    seen.append(layer)\n"
        "    if len(seen) == 14: os.kill(os.getpid(), signal.SIGINT)\n"
        "with model.observing(stop): chat('What is a river?')",
        "chat.resume()",
        "print(chat.messages[-1]['content'] == mlx_kimi.generate(first, tokenizer, chat.messages[:1]))",
        "mlx_kimi.loading.load.HARMLESS_COPY_BYTES = 0\n"
        "try: mlx_kimi.load('demo', budget='50MB')\n"
        "except mlx_kimi.DoesNotFitError: print('Closed' not in repr(model))",
        "again, _ = mlx_kimi.load('demo')\nprint('Closed' in repr(model))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.cells[2].metadata.tags = ["raises-exception"]
    _, side_by_side, interrupted, resumed, same, kept, closed = execute(notebook)
    assert "Stopped by an interrupt" in interrupted[0].data["text/html"] and interrupted[1].ename == "KeyboardInterrupt"
    assert interrupted[1].traceback == ["Interrupted. The reply so far is kept, and resume() continues it."]
    assert len(resumed) == 1  # streamed, and not shown again as the cell's value
    assert all("True" in "".join(output.text for output in outputs) for outputs in (side_by_side, same, kept, closed))


def test_text_is_escaped(scratch_copy, load):
    attack = "<script>x</script> <img src=x onerror=y> ![a](http://example.invalid/b) [c](javascript:d) **bold** `<i>`"
    call = {"function": {"name": attack, "arguments": attack}}
    html = as_html({"role": attack, "content": attack, "reasoning_content": attack, "tool_calls": [call]}, attack, True)
    folder = scratch_copy("k3")
    model, _ = load(folder.rename(folder.with_name("<img src=x>")))
    for page in (html, model._repr_html_(), load("demo")[0].plan._repr_html_()):
        assert not any(text in page for text in ("<script", "<img", 'href="javascript', "<i>")) and "&lt;img" in page
    assert "<strong>bold</strong>" in html and "<code>&lt;i&gt;</code>" in html
