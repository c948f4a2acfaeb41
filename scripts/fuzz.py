"""Damages what our parsers read, at random, and then runs the model on it. Anything but `mlx_kimi.Error` is a finding.

    python scripts/fuzz.py [--seconds 180] [--seed 0] [TARGET…]

A finding prints its target and seed, and `--seconds 0 --seed SEED TARGET` repeats it.
"""

import copy
import faulthandler
import json
import shutil
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cached_property
from io import StringIO
from pathlib import Path
from random import Random
from typing import Any

import click
import synthetic
import synthetic_gguf
from click.testing import CliRunner

import mlx_kimi
from mlx_kimi.checkpoint.gguf import header
from mlx_kimi.cli import main as command
from mlx_kimi.engine.sampler import Sampler
from mlx_kimi.server import parsing
from mlx_kimi.text import linear_format
from mlx_kimi.text.reply_parsers import LinearParser
from mlx_kimi.utils import units

NUMBERS = [0, 1, -1, 2, 3, 7, 8, 31, 32, 255, 256, 4096, 2**16, 2**23, 2**31 - 1, 2**31, 2**32, 2**63, 2**64, -(2**40)]
VALUES: list[Any] = [
    *NUMBERS,
    0.5,
    32.0,
    1e39,
    10**400,
    float("nan"),
    float("inf"),
    None,
    True,
    False,
    [],
    {},
    [[]],
    [0],
]
VALUES += [{"a": 1}, "", "a", "0", "..", "/", "\0", "\ud800", "a" * 300]
SIZES = {"vocab_size": 576, "hidden_size": 64, "intermediate_size": 1024, "num_attention_heads": 1, "q_lora_rank": 32}
SIZES |= dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 32)
SIZES |= {"num_experts": 3, "num_experts_per_token": 2, "moe_intermediate_size": 256, "routed_expert_hidden_size": 256}
CONFIG = synthetic.text_config("KM", {"num_heads": 1, "head_dim": 32}, **SIZES, attn_res_block_size=12)
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": [1], "b": "c"}'}}
MESSAGES: Any = [
    {"role": "system", "content": "s", "name": "n"},
    {"role": "user", "content": [{"type": "text", "text": "u"}]},
    {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "t"},
]
OPTIONS = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required", "max_tokens": 2}
OPTIONS |= {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}, "thinking": True, "stop": ["x"]}
OPTIONS |= {"seed": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "max_thinking_tokens": 1}


def changed_json(value: Any, random: Random) -> Any:
    """One place in it is replaced, nudged or removed. Shallow places are likelier."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.08:
        if type(value) is int and random.random() < 0.4:
            return random.choice([value + 1, value - 1, 2 * value, value // 2, float(value % 2**53), str(value)])
        return copy.deepcopy(random.choice(VALUES))
    value, keys = copy.copy(value), list(value) if isinstance(value, dict) else range(len(value))
    key: Any = random.choices(keys, [1 + min(len(str(value[key])) // 40, 40) for key in keys])[0]
    if (how := random.random()) < 0.1:
        del value[key]
    else:
        value[key] = value[random.choice(keys)] if how < 0.15 else changed_json(value[key], random)
    return value


def changed_bytes(data: bytes, random: Random, end: int | None = None) -> bytes:
    new, at = bytearray(data), random.randrange(end or len(data))
    if (how := random.random()) < 0.05:
        return data[:at]
    if how < 0.5:
        new[at] = random.choice([0, 1, 127, 255, new[at] ^ 1 << random.randrange(8)])
    elif how < 0.9:
        size = random.choice([2, 4, 8])
        new[at : at + size] = (random.choice(NUMBERS) % 256**size).to_bytes(size, "little")
    else:
        new[at : at + 2000] = random.choice([random.randbytes(2000), b"\xff" * 2000, bytes(2000)])
    return bytes(new)


def changed_file(path: Path, random: Random) -> bytes:
    data = path.read_bytes()
    if random.random() < 0.2:
        return changed_bytes(data, random)
    if path.suffix == ".gguf":
        parsed = header.read(path)
        start = data.rfind(b"tokenizer.") if random.random() < 0.5 else 0  # past the vocabulary, or anywhere
        return data[: max(start, 0)] + changed_bytes(data[max(start, 0) :], random, parsed.length - max(start, 0))
    if path.suffix in (".safetensors", ".state"):
        end = 8 + int.from_bytes(data[:8], "little")
        head = json.loads(data[8:end])
        if path.suffix == ".state" and random.random() < 0.6:
            head["__metadata__"] = {
                k: json.dumps(changed_json(json.loads(v), random)) for k, v in head["__metadata__"].items()
            }
        else:
            head = changed_json(head, random)
        return len(text := json.dumps(head).encode()).to_bytes(8, "little") + text + data[end:]
    with suppress(ValueError):
        return json.dumps(changed_json(json.loads(data), random)).encode()
    with suppress(ValueError):  # JSON lines, or a record
        first, _, rest = data.partition(b"\n")
        return json.dumps(changed_json(json.loads(first), random)).encode() + b"\n" + rest
    return changed_bytes(data, random)


@contextmanager
def damaged(paths: list[Path], random: Random) -> Iterator[None]:
    path = random.choice(sorted(paths))
    original = path.read_bytes()
    path.write_bytes(changed_file(path, random))
    try:
        yield
    finally:
        path.write_bytes(original)


def run(*line: object) -> None:
    CliRunner().invoke(command, list(map(str, line)), catch_exceptions=False)


class Targets:
    """Each public method is a target, which runs one case."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack

    @cached_property
    def _release(self) -> Path:
        return synthetic.write_release(self._folder / "release", CONFIG)

    @cached_property
    def _container(self) -> Path:
        return synthetic.write_container(self._folder / "container", CONFIG)

    @cached_property
    def _ggufs(self) -> list[Path]:
        builds = synthetic_gguf.antirez(CONFIG), synthetic_gguf.deepseek4(), synthetic_gguf.glm()
        return [synthetic_gguf.write(self._folder / f"{i}/a.gguf", build) for i, build in enumerate(builds)]

    @cached_property
    def _loaded(self) -> tuple[mlx_kimi.Model, Any]:
        model, tokenizer = mlx_kimi.load(self._container, context=2048)
        return self._stack.enter_context(model), tokenizer

    @cached_property
    def _saved(self) -> Path:
        (folder := self._folder / "saved").mkdir()
        (folder / "batch").write_text(json.dumps({"messages": MESSAGES, **OPTIONS}) + '\n"a"\n')
        flags = ["--model", self._release, "-p", "a", "-m", "2", "--no-thinking", "--stop", "x"]
        run("generate", *flags, "-o", folder / "out", "--trace", folder / "trace")
        run("generate", "--model", self._release, "--batch-file", folder / "batch", "-m", "2", "-o", folder / "outs")
        run("mirror", "--model", self._release, "--out", folder / "mirror")
        run("convert", "--model", self._release, "--out", folder / "trunk", "--trunk-only")
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            (chat := mlx_kimi.Chat(*self._loaded, max_tokens=2, thinking=False))("a")
        chat.save(folder / "chat")
        return folder

    def _use(self, path: Path, **options: Any) -> None:
        model, tokenizer = mlx_kimi.load(path, context=256, **options)
        with model:
            mlx_kimi.generate(model, tokenizer, [1, 2, 3], 2)
            mlx_kimi.generate(model, tokenizer, MESSAGES[1:2], 1, thinking=False)

    def safetensors(self, random: Random) -> None:
        with damaged([*self._release.iterdir(), *[self._release / "config.json"] * 3], random):
            self._use(self._release) if random.random() < 0.9 else run("inspect", "--model", self._release)

    def container(self, random: Random) -> None:
        with damaged([*self._container.iterdir(), *[self._container / "manifest.json"] * 6], random):
            name = random.choice(["", "", "", "", "verify", "inspect"])
            run(name, "--model", self._container) if name else self._use(self._container)

    def gguf(self, random: Random) -> None:
        with damaged([path := random.choice(self._ggufs)], random):
            self._use(path) if random.random() < 0.9 else run("inspect", "--model", path)

    def saved(self, random: Random) -> None:
        """The files that mlx_kimi writes, and batch files."""
        folder, generate = self._folder / "copy", ["generate", "--model", self._release]
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self._saved, folder)

        def chat() -> None:
            self._loaded[0].prefix_cache.clear()
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                (own := mlx_kimi.Chat(*self._loaded, max_tokens=1)).load(folder / "chat")
                own.resume()

        batch = [*generate, "--batch-file", folder / "batch"]
        uses: dict[str, Callable[[], None]] = {
            "batch": lambda: run(*batch, "-m", "2", "--context", "2048"),
            "outs.resume": lambda: run(*batch, "-o", folder / "outs", "--resume", "--context", "2048"),
            "out.resume": lambda: run(*generate, "-o", folder / "out", "--resume", "-m", "3"),
            "trace": lambda: run("plan", "--model", self._release, "--ram", "8GB", "--trace", folder / "trace"),
            "mirror/mirror.json": lambda: self._use(self._release, mirror=folder / "mirror"),
            "trunk/narrowed.json": lambda: self._use(folder / "trunk"),
            "chat": chat,
            "chat.state": chat,
        }
        with damaged([folder / (name := random.choice(list(uses)))], random):
            uses[name]()

    def requests(self, random: Random) -> None:
        body = {"messages": MESSAGES, **OPTIONS, "temperature": 1, "logprobs": True, "reasoning": {"effort": "low"}}
        model, tokenizer = self._loaded
        asked = parsing.parse(json.dumps(changed_json(body, random)).encode(), True, model, tokenizer, {})
        Sampler(asked.request.sampling)(model.next_logits([1], model.make_cache()), [1])

    def messages(self, random: Random) -> None:
        given = changed_json([MESSAGES, *OPTIONS.values()], random)
        if isinstance(given, list) and len(given) == 1 + len(OPTIONS):
            next(mlx_kimi.stream_generate(*self._loaded, given[0], **dict(zip(OPTIONS, given[1:], strict=True))), None)

    def replies(self, random: Random) -> None:
        """What is streamed of a tool call must add up to that call."""
        tokenizer = self._loaded[1]
        tags = [
            "think",
            "response",
            "tools",
            'call tool="f"',
            "call",
            'argument key="k"',
            "argument",
            "json",
            "message",
        ]
        tags += ['argument key="n" type="number"'] * 2 + ['call tool="g"'] * 2
        words = [f"<|{side}|>{tag}<|sep|>" for side in ("open", "close") for tag in tags] + [
            '"',
            "1",
            "你",
            "<|open|>",
        ] * 4
        ids = tokenizer.encode("".join(random.choices(words, k=30)), allow_special_tokens=True)
        reader = tokenizer.reply_parser({})
        if random.random() < 0.3:
            names = [
                linear_format.CALLS_BEGIN,
                linear_format.CALL_BEGIN,
                linear_format.ARGUMENTS,
                linear_format.CALL_END,
            ]
            reader, ids = (
                LinearParser(tokenizer.token_bytes, dict(enumerate(names))),
                random.choices([0, 1, 2, 3, 97, 228], k=40),
            )
        arguments = ""
        for delta in (reader.add(token) for token in ids if random.random() < 0.98):
            for part in delta.tool_call_parts:
                ended, arguments = arguments, "" if "id" in part else arguments + part["function"]["arguments"]
            for call in delta.tool_calls:
                begun = any("id" in part for part in delta.tool_call_parts)
                assert call["function"]["arguments"] == (ended if begun else arguments)

    def quantities(self, random: Random) -> None:
        text = "".join(random.choices([*"0179.-e kKmMgGiBb/s٣\0", "9" * 400], k=random.randrange(7)))
        value = random.choice([text, text, random.choice(VALUES)])
        parsers: list[Any] = [
            units.parse_ram,
            units.parse_speed,
            lambda v: units.parse_size(v, ""),
            lambda v: units.parse_tokens(v, ""),
        ]
        assert random.choice(parsers)(value) > 0


NAMES = [name for name in vars(Targets) if not name.startswith("_")]


@contextmanager
def targets() -> Iterator[Callable[[str, int], bool]]:
    """A function that runs a target's case, and says whether it was refused."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        own = Targets(Path(folder), stack)

        def case(name: str, seed: int) -> bool:
            try:
                getattr(own, name)(Random(seed))
            except mlx_kimi.Error:
                return True
            return False

        yield case


@click.command(help=__doc__)
@click.option("--seconds", default=180.0, help="For each target.")
@click.option("--seed", default=0)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(seconds: float, seed: int, names: tuple[str, ...]) -> None:
    found = set()
    with targets() as case, Path(tempfile.gettempdir(), "mlx_kimi-fuzz.last").open("w") as last:
        for name in names or NAMES:
            count, refused, deadline = 0, 0, time.monotonic() + seconds
            while count == 0 or time.monotonic() < deadline:
                print(name, seed + count, end=" \r", file=last, flush=True)  # for a crash or a hang, which ends the run
                last.seek(0)
                faulthandler.dump_traceback_later(60, exit=True)
                try:
                    refused += case(name, seed + count)
                except Exception as error:
                    frames = [f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename]
                    if (place := f"{frames[-1].filename}:{frames[-1].lineno}") not in found:
                        print(f"FINDING {name} {seed + count}: {error!r:.160} at {place}", flush=True)
                    found.add(place)
                count += 1
            print(f"{name}: {count:,} cases, {refused:,} refused", flush=True)
    raise SystemExit(bool(found))


if __name__ == "__main__":
    main()
