"""mlx_kimi.chat"""

import shlex
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.cli.common import Command, adopt_saved_settings, load_model, load_options, note
from mlx_kimi.cli.replies import call_text, harmless, reply_options, take_settings
from mlx_kimi.errors import Error, InputError
from mlx_kimi.utils.paths import expanded

if TYPE_CHECKING:
    from mlx_kimi.api.conversation import Conversation, Steps

HELP = """\
/image FILE   Attach an image to the next message
/continue     Go on with a reply that was cut
/retry        Make the last reply again
/reset        Forget the conversation
/save FILE    Save it, with the model's state as FILE.state
/load FILE    Go back to a saved one
/quit         Leave; so does Ctrl-D
Ctrl-C ends a reply. Alt-Enter starts a new line. Begin a message with // to send a /."""
_CUT = {
    "max_tokens": "Cut by --max-tokens. /continue goes on.",
    "interrupt": "Interrupted. /continue goes on.",
    "context": "Cut by --context. /save, restart with a larger one, /load and /continue.",
}


@click.command(cls=Command)
@reply_options
@load_options
def chat(system_prompt: str | None, **options: Any) -> None:
    """Chat in the terminal. Each turn reads only what is new."""
    from mlx_kimi.api.conversation import Conversation
    from mlx_kimi.engine.prefix_cache import state_file

    settings = take_settings(options) | {"prompt_cache_file": options.pop("prompt_cache_file")}
    adopt_saved_settings(options, {}, settings["prompt_cache_file"])
    model, tokenizer = load_model(**options)
    with model:
        if settings["prompt_cache_file"]:  # so that another model's is refused now
            state_file.restore(model, expanded(settings["prompt_cache_file"]))
        note(f"{model.plan.summary()}\n/help lists the commands.")
        _Session(Conversation(model, tokenizer, system_prompt, **settings)).run(_line_reader())


def _line_reader() -> Callable[[], str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return input
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys, output = KeyBindings(), create_output()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output.enable_cpr = False  # type: ignore[attr-defined]  # a terminal that does not answer would stall it
    return PromptSession[str](">>> ", key_bindings=keys, output=output).prompt


def _path(argument: str) -> Path:
    """As typed, or as a Mac's terminal quotes a file that is dropped on it."""
    with suppress(ValueError, OSError):
        if not expanded(argument).exists() and len(words := shlex.split(argument)) == 1:
            argument = words[0]
    if not argument:
        raise InputError("That command needs a file's name.")
    return expanded(argument)


class _Session:
    def __init__(self, conversation: "Conversation") -> None:
        self._conversation, self._images = conversation, list[str]()

    def run(self, read: Callable[[], str]) -> None:
        while True:
            try:
                if (line := read()).strip() in ("/quit", "/exit"):
                    return
                self._obey(line)
            except EOFError:
                return
            except KeyboardInterrupt:
                note("Ctrl-D or /quit leaves.")
            except Error as error:
                note(f"Error: {harmless(str(error))}")

    def _obey(self, line: str) -> None:
        from mlx_kimi.api.conversation import image_part

        own, (name, _, argument) = self._conversation, line.strip().partition(" ")
        if not (name[:1] == "/" and name[1:].isalpha() and "\n" not in line.strip()):
            if line.strip():
                self._show(lambda **more: own.send(line[1:] if line.startswith("//") else line, self._images, **more))
            return
        match name:
            case "/image":
                own.model.plan.footprint.require_tower()
                self._images.append(image_part(_path(argument.strip()))["image"])
                note("It goes with your next message.")
            case "/continue":
                self._show(own.resume, len(own.tokens or ()))
            case "/retry":
                self._show(own.retry)
            case "/reset":
                own.reset()
                self._images.clear()
                note("The conversation is forgotten.")
            case "/save":
                own.save(_path(argument.strip()))
                note(f"Saved {len(own.messages)} messages.")
            case "/load":
                own.load(_path(argument.strip()))
                note(f"Loaded {len(own.messages)} messages.")
            case _:
                note(HELP if name == "/help" else f"{name} is not a command. /help lists them.")

    def _show(self, begin: Callable[..., "Steps"], repeated: int = 0) -> None:
        from mlx_kimi.cli.terminal import screen

        own = self._conversation
        with suppress(KeyboardInterrupt), screen() as shown:
            shown.status("Reading the prompt")
            steps = begin(
                prompt_progress_callback=lambda done, total: shown.status(
                    f"Reading the prompt: {done:,} of {total:,} tokens"
                )
            )
            self._images = [] if begin not in (own.resume, own.retry) else self._images
            with closing(steps):
                for step in (step for step in steps if step.generation_tokens > repeated):
                    shown.write(step.reasoning, dim=True)
                    shown.write(step.text + "".join(f"\n{call_text(call)}" for call in step.tool_calls))
                    shown.status(own.status)
        note(f"[{own.status or 'No tokens'}] {_CUT.get(own.cut_by or '', '')}".rstrip())
