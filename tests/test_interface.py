"""The public names, signatures, flags, routes and JSON keys. A release may only add to them."""

import dataclasses
import inspect
import json
from types import SimpleNamespace

from fake_hub import REPO, serving
from support import ROOT, command, invoke, reported

import mlx_kimi
from mlx_kimi.cli import main
from mlx_kimi.memplan import probes
from mlx_kimi.server.app import make_app
from mlx_kimi.server.guard import Access

MEMBERS = {
    "Model": "__call__ make_cache close __enter__ plan stats stats_by_rank drives backend name",
    "Tokenizer": "encode decode apply_chat_template eos_token_ids eos_token_id bos_token_id batch_decode "
    "add_eos_token chat_template",
    "Plan": "fits budget_bytes floor_bytes trunk_bytes expert_cache_bytes peak_bytes disk_bytes context lines "
    "hit_rate decode_tps prefill_tps forecast as_dict",
    "Chat": "__init__ __call__ send send_results resume retry undo reset save load messages",
}


def signature(function):
    """Without types, and with a function's name for a default that is one."""
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=parameter.default.__name__ if inspect.isfunction(parameter.default) else parameter.default,
        )
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def python_names(model, tokenizer):
    examples = {"Model": model, "Tokenizer": tokenizer, "Plan": model.plan, "Chat": mlx_kimi.Chat(model, tokenizer)}
    for name in mlx_kimi.__all__:
        value = getattr(mlx_kimi, name)
        if name in MEMBERS:
            for member in MEMBERS[name].split():
                attribute = getattr(examples[name], member)
                yield f"{name}.{member}{signature(attribute) if inspect.ismethod(attribute) else ''}"
        elif inspect.isfunction(value):
            yield name + signature(value)
        elif dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        else:
            yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
    yield from (f"Model.stats.{name}" for name in [*vars(model.stats), "hit_rate"] if hasattr(model.stats, name))
    yield from (f"Plan.forecast.{name}" for name in vars(model.plan.forecast))
    app = make_app(SimpleNamespace(model=model, tokenizer=tokenizer, max_batch=1), Access(None, True, (), ()), 0, {})
    yield from (f"{method} {route.path}" for route in app.routes for method in route.methods)


def keys(name, value):
    """Tables that are keyed by data, such as by layer, are not followed."""
    for key, item in value.items():
        yield f"{name}.{key}"
        inner = item[0] if isinstance(item, list) and item else item
        if isinstance(inner, dict) and key not in ("layer_errors", "errors", "device", "versions", "lines", "plan"):
            yield from keys(f"{name}.{key}", inner)


def json_keys(model, tmp_path):
    (text := tmp_path / "text").write_text('"the rain"\n')
    lines = {
        "generate": ["-p", "a", "-m", "1"],
        "generate --dry-run": ["-p", "a"],
        "plan": ["--ram", "8GB"],
        "inspect": [],
        "verify": [],
        "evaluate": ["--text", text, "--reference", model],
        "bench": ["-p", "2", "-g", "1", "-n", "1"],
        "convert": ["--out", tmp_path / "container", "--dry-run"],
        "mirror": ["--out", tmp_path / "mirror"],
    }
    for name, flags in lines.items():
        yield from keys(f"{name} --json ", reported(*name.split(), "--model", model, *flags))
    yield from keys("models --json ", reported("models", "--ram", "64GB"))
    yield from keys("doctor --json ", reported("doctor", "--drive", tmp_path))
    yield from keys("generate --batch-file ", json.loads(invoke("generate", "--batch-file", text, "-m", "1").stdout))
    with serving(model, tmp_path / "cache") as hub:
        done = command("download", "--model", REPO, "--out", tmp_path / "copy", "--json", env=hub.environment)
    yield from keys("download --json ", json.loads(done.stdout))


def test_the_interface_is_the_pinned_one(tiny, load, tmp_path, monkeypatch, small_doctor):
    for probe in ("memory_speed", "product_speed", "disk_speed"):
        monkeypatch.setattr(probes, probe, lambda *_: 1e9)
    flags = (
        f"{name} {flag}"
        for name, subcommand in main.commands.items()
        for option in subcommand.params
        for flag in option.opts + option.secondary_opts
    )
    found = sorted({*python_names(*load(tiny("brief"))), *flags, *json_keys(tiny("brief"), tmp_path)})
    pinned = (ROOT / "tests/data/interface.txt").read_text().splitlines()
    lost = [line for line in pinned if not any(extends(current, line) for current in found if current[:4] == line[:4])]
    assert lost == []
    (new := tmp_path / "interface.txt").write_text("\n".join([*sorted({*found, *pinned}), ""]))
    assert set(found) <= set(pinned), f"The interface has grown. Copy {new} over the pinned one."


def extends(current, released):
    """Whether two lines are equal, or are signatures that differ only by new keyword-only parameters with defaults."""
    (head, star, keywords), (old_head, _, old_keywords) = (
        line.removesuffix(")").partition(", *, ") for line in (current, released)
    )
    new, old = (set(text.split(", ")) - {""} for text in (keywords, old_keywords))
    return current == released or (bool(star) and head == old_head and old <= new and all("=" in k for k in new - old))


def test_only_new_optional_keywords_extend_a_signature():
    assert extends("f(a, *, b=1, c=2, **d)", "f(a, *, b=1, **d)") and extends("f(a, *, b=1)", "f(a)")
    assert not any(
        extends(line, "f(a, *, b=1)") for line in ("f(a, *, b=2)", "f(x, *, b=1)", "f(a, *, b=1, c)", "f(a)")
    )
