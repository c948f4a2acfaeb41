"""Fuzzes mlx_kimi's parsers: damages a file or a request at random, then runs a tiny model on it.

    python scripts/fuzz.py [--seconds 180] [--seed 0] [TARGET…]

Bad input should be refused with an `mlx_kimi.Error`. Any other exception is printed as a finding, with its target and
seed. To repeat that one case, run with `--seconds 0 --seed SEED TARGET`.
"""

import faulthandler
import json
import shutil
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import cached_property
from io import StringIO
from pathlib import Path
from random import Random
from typing import Any

import click
import synthetic
import synthetic_gguf
from click.testing import CliRunner
from fuzz_damage import VALUES, changed_json, damaged
from PIL import ExifTags, Image

import mlx_kimi
from mlx_kimi.checkpoint.hub.address import Address
from mlx_kimi.cli import main as command
from mlx_kimi.engine.sampler import Sampler
from mlx_kimi.server.anthropic.request import parse_message
from mlx_kimi.server.body_costs import parsing_bytes
from mlx_kimi.server.guard import allowed_hosts, allowed_origins
from mlx_kimi.server.openai.request import parse_chat
from mlx_kimi.server.requests import Served
from mlx_kimi.server.responses.request import parse_response
from mlx_kimi.server.responses.store import ResponseStore
from mlx_kimi.text import linear_format
from mlx_kimi.text.images import Preprocessor
from mlx_kimi.text.parsers.linear import LinearParser
from mlx_kimi.text.prompt import ReplyStart
from mlx_kimi.utils import units

# The valid model config, chat and request options that the targets start from.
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
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"anyOf": [{"enum": ["c"]}, {"pattern": "d", "maxLength": 2}]}},
    "required": ["a"],
    "$defs": {"a": {"type": "array", "items": {"type": "integer"}}},
}
ANTHROPIC_BODY = {
    "max_tokens": 2,
    "system": [{"type": "text", "text": "s"}],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": [1]}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "t"}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA, "strict": True}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
}
RESPONSES_BODY = {
    "input": [
        {"type": "reasoning", "summary": [], "encrypted_content": "mlx_kimi.1:cg=="},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "t"},
        {"role": "user", "content": [{"type": "input_text", "text": "u"}]},
    ],
    "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
}


def run(*arguments: object) -> None:
    """Runs an mlx_kimi command in this process. Unexpected exceptions propagate."""
    CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


@contextmanager
def silenced() -> Iterator[None]:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        yield


class Targets:
    """The fuzz targets. Each public method runs one random case, and the models and files are built at first use."""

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
        builds = [synthetic_gguf.antirez(CONFIG), synthetic_gguf.deepseek4(), synthetic_gguf.glm()]
        builds += [synthetic_gguf.deepseek2(), synthetic_gguf.kimi_linear()]
        return [synthetic_gguf.write(self._folder / f"{i}/a.gguf", build) for i, build in enumerate(builds)]

    @cached_property
    def _seeing(self) -> tuple[Path, Path]:
        build = synthetic_gguf.write(self._folder / "glm/a.gguf", synthetic_gguf.glm_with_image_markers())
        return build, synthetic_gguf.write(self._folder / "mmproj.gguf", synthetic_gguf.kimik25_projector())

    @cached_property
    def _images(self) -> list[Path]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        paths = [self._folder / f"image.{kind}" for kind in ("jpg", "png", "webp", "tiff", "gif", "bmp", "avif")]
        for path in paths:
            Image.radial_gradient("L").resize((40, 30)).convert("RGB").save(path, exif=exif)
        return paths

    @cached_property
    def _loaded(self) -> tuple[mlx_kimi.Model, Any]:
        model, tokenizer = mlx_kimi.load(self._container, context=2048)
        return self._stack.enter_context(model), tokenizer

    @cached_property
    def _saved(self) -> Path:
        """A folder with a batch file, and one of each kind of file that the `saved` target damages."""
        folder = self._folder / "saved"
        folder.mkdir()
        (folder / "batch").write_text(json.dumps({"messages": MESSAGES, **OPTIONS}) + '\n"a"\n')
        flags = ["--model", self._release, "-p", "a", "-m", "2", "--no-thinking", "--stop", "x"]
        run("generate", *flags, "-o", folder / "out", "--trace", folder / "trace")
        run("generate", "--model", self._release, "--batch-file", folder / "batch", "-m", "2", "-o", folder / "outs")
        run("mirror", "--model", self._release, "--out", folder / "mirror")
        run("convert", "--model", self._release, "--out", folder / "trunk", "--trunk-only")
        with silenced():
            chat = mlx_kimi.Chat(*self._loaded, max_tokens=2, thinking=False)
            chat("a")
        chat.save(folder / "chat")
        return folder

    def _load_and_generate(self, path: Path, **options: Any) -> None:
        model, tokenizer = mlx_kimi.load(path, context=256, **options)
        with model:
            mlx_kimi.generate(model, tokenizer, [1, 2, 3], 2)
            mlx_kimi.generate(model, tokenizer, MESSAGES[1:2], 1, thinking=False)

    def _generate_or_examine(self, path: Path, random: Random) -> None:
        if random.random() < 0.7:
            self._load_and_generate(path)
        else:
            run(random.choice(["inspect", "verify", "verify"]), "--model", path)

    def safetensors(self, random: Random) -> None:
        """Damages a file of a safetensors checkpoint."""
        with damaged([*self._release.iterdir(), *[self._release / "config.json"] * 3], random):
            self._generate_or_examine(self._release, random)

    def container(self, random: Random) -> None:
        """Damages a file of a WASTE container."""
        with damaged([*self._container.iterdir(), *[self._container / "manifest.json"] * 6], random):
            command_name = random.choice([None, None, None, None, "verify", "inspect"])
            if command_name:
                run(command_name, "--model", self._container)
            else:
                self._load_and_generate(self._container)

    def gguf(self, random: Random) -> None:
        """Damages a GGUF file."""
        path = random.choice(self._ggufs)
        with damaged([path], random):
            self._generate_or_examine(path, random)

    def projector(self, random: Random) -> None:
        """Damages GLM-5.2's projector, then shows the model an image."""
        build, projector = self._seeing
        with damaged([projector], random):
            model, tokenizer = mlx_kimi.load(build, context=256, mmproj=projector)
            with model:
                mlx_kimi.generate(
                    model, tokenizer, [{"role": "user", "content": [{"type": "image", "image": self._images[0]}]}], 1
                )

    def saved(self, random: Random) -> None:
        """Damages a batch file, or one of the files that mlx_kimi writes and later reads back."""
        folder = self._folder / "copy"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self._saved, folder)

        def resume_chat() -> None:
            self._loaded[0].prefix_cache.clear()
            with silenced():
                chat = mlx_kimi.Chat(*self._loaded, max_tokens=1)
                chat.load(folder / "chat")
                chat.resume()

        generate = ["generate", "--model", self._release]
        batch = [*generate, "--batch-file", folder / "batch"]
        uses: dict[str, Callable[[], None]] = {
            "batch": lambda: run(*batch, "-m", "2", "--context", "2048"),
            "outs.resume": lambda: run(*batch, "-o", folder / "outs", "--resume", "--context", "2048"),
            "out.resume": lambda: run(*generate, "-o", folder / "out", "--resume", "-m", "3"),
            "trace": lambda: run("plan", "--model", self._release, "--ram", "8GB", "--trace", folder / "trace"),
            "mirror/mirror.json": lambda: self._load_and_generate(self._release, mirror=folder / "mirror"),
            "trunk/narrowed.json": lambda: self._load_and_generate(folder / "trunk"),
            "chat": resume_chat,
            "chat.state": resume_chat,
        }
        name = random.choice(list(uses))
        with damaged([folder / name], random):
            uses[name]()

    def requests(self, random: Random) -> None:
        """Damages the body of a request to the server, then parses it and samples one token."""
        chat = {"messages": MESSAGES, **OPTIONS, "temperature": 1, "logprobs": True, "reasoning": {"effort": "low"}}
        parsers: list[tuple[Any, Any]] = [
            (parse_chat, chat | {"logit_bias": {"1": 2}, "n": 2, "chat_template_kwargs": {"clear_thinking": False}}),
            (parse_message, ANTHROPIC_BODY),
            (lambda *arguments: parse_response(arguments[0], arguments[1], ResponseStore(0)), RESPONSES_BODY),
        ]
        parse, body = random.choice(parsers)
        model, tokenizer = self._loaded
        data = bytearray(json.dumps(changed_json(body, random)).encode())
        assert parsing_bytes(data, model.plan.context) > len(data)
        parsed = parse(data, Served(model, tokenizer, {}))
        Sampler(parsed.choices[0].sampling)(model.next_logits([1], model.make_cache()), [1])

    def messages(self, random: Random) -> None:
        """Damages the messages or the options that are given to `stream_generate`."""
        given = changed_json([MESSAGES, *OPTIONS.values()], random)
        if isinstance(given, list) and len(given) == 1 + len(OPTIONS):
            options = dict(zip(OPTIONS, given[1:], strict=True))
            next(mlx_kimi.stream_generate(*self._loaded, given[0], **options), None)

    def replies(self, random: Random) -> None:
        """Parses a jumble of reply markers. The streamed parts of each tool call must add up to the finished call."""
        tokenizer = self._loaded[1]
        tags = ["think", "response", "tools", 'call tool="f"', "call", 'argument key="k"', "argument", "json"]
        tags += ["message"] + ['argument key="n" type="number"'] * 2 + ['call tool="g"'] * 2
        words = [f"<|{side}|>{tag}<|sep|>" for side in ("open", "close") for tag in tags]
        words += ['"', "1", "你", "<|open|>"] * 4
        ids = tokenizer.encode("".join(random.choices(words, k=30)), allow_special_tokens=True)
        parser = tokenizer.reply_parser({}, ReplyStart(is_reasoning=True))
        if random.random() < 0.3:  # Use Kimi-Linear's format instead, with its markers as the tokens 0 to 3.
            markers = [
                linear_format.CALLS_BEGIN,
                linear_format.CALL_BEGIN,
                linear_format.ARGUMENTS,
                linear_format.CALL_END,
            ]
            parser = LinearParser(tokenizer.token_bytes, dict(enumerate(markers)))
            ids = random.choices([0, 1, 2, 3, 97, 228], k=40)
        arguments = ""
        for delta in (parser.add(token) for token in ids if random.random() < 0.98):
            for part in delta.tool_call_parts:
                previous_arguments = arguments
                arguments = "" if "id" in part else arguments + part["function"]["arguments"]
            for call in delta.tool_calls:
                next_call_started = any("id" in part for part in delta.tool_call_parts)
                assert call["function"]["arguments"] == (previous_arguments if next_call_started else arguments)

    def images(self, random: Random) -> None:
        """Damages an image file. If it is still accepted, its pixels must have the size that its header gave."""
        with damaged([path := random.choice(self._images)], random):
            image = Preprocessor()(path, 4)
            if image.decoding_bytes < 10**8:
                assert len(image.patches()) == 4 * image.tokens

    def addresses(self, random: Random) -> None:
        """Parses junk as an allowed host, an allowed origin, and the address of a model."""
        words = ["http", "://", "a", ".", ":", "/", "80", "[", "]", "::1", "*", "é", "@", "%", ",", "hf.co", ".gguf"]
        text = "".join(random.choices(words, k=random.randrange(8)))
        parsers: list[Any] = [
            lambda: allowed_hosts([text]),
            lambda: allowed_origins([text]),
            lambda: Address.parse(text),
        ]
        random.choice(parsers)()

    def quantities(self, random: Random) -> None:
        """Parses junk as a size, a speed or a token count. Whatever is accepted must be positive."""
        text = "".join(random.choices([*"0179.-e kKmMgGiBb/s٣\0", "9" * 400], k=random.randrange(7)))
        value = random.choice([text, text, random.choice(VALUES)])
        parsers: list[Any] = [
            units.parse_ram,
            units.parse_speed,
            lambda size: units.parse_size(size, ""),
            lambda count: units.parse_tokens(count, ""),
        ]
        assert random.choice(parsers)(value) > 0


NAMES = [name for name in vars(Targets) if not name.startswith("_")]


@contextmanager
def targets() -> Iterator[Callable[[str, int], bool]]:
    """Yields a function that runs one case, given a target's name and a seed, and returns whether it was refused."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        all_targets = Targets(Path(folder), stack)

        def case(name: str, seed: int) -> bool:
            try:
                getattr(all_targets, name)(Random(seed))
            except mlx_kimi.Error:
                return True
            return False

        yield case


@click.command(help=__doc__)
@click.option("--seconds", default=180.0, help="How long to fuzz each target.")
@click.option("--seed", default=0, help="The seed of the first case. Each later case adds 1 to it.")
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(seconds: float, seed: int, names: tuple[str, ...]) -> None:
    found = set()
    # A crash or a hang ends the whole run, so this file always names the case that is running.
    last_case_path = Path(tempfile.gettempdir(), "mlx_kimi-fuzz.last")
    with targets() as case, last_case_path.open("w") as last_case:
        for name in names or NAMES:
            count = refused = 0
            deadline = time.monotonic() + seconds
            while count == 0 or time.monotonic() < deadline:
                print(name, seed + count, end=" \r", file=last_case, flush=True)
                last_case.seek(0)
                faulthandler.dump_traceback_later(60, exit=True)
                try:
                    refused += case(name, seed + count)
                except Exception as error:
                    frames = traceback.extract_tb(error.__traceback__)
                    innermost = [frame for frame in frames if "site-packages" not in frame.filename][-1]
                    place = f"{innermost.filename}:{innermost.lineno}"
                    if place not in found:
                        print(f"FINDING {name} {seed + count}: {error!r:.160} at {place}", flush=True)
                    found.add(place)
                count += 1
            print(f"{name}: {count:,} cases, {refused:,} refused", flush=True)
    raise SystemExit(bool(found))


if __name__ == "__main__":
    main()
