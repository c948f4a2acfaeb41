"""The `chat` command."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.cli.common import note
from mlx_kimi.cli.model_flags import ModelChoice, ModelCommand, model_flags
from mlx_kimi.cli.process import Terminated
from mlx_kimi.cli.replies import format_tool_call, harmless, prompt_cache_options, reply_flags, take_reply_options
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.errors import Error, InputError
from mlx_kimi.utils.paths import expanded

if TYPE_CHECKING:
    from mlx_kimi.api.conversation import Conversation
    from mlx_kimi.api.generate import Steps

HELP = """\
/image FILE   Attach an image to the next message
/continue     Go on with a reply that was cut short
/retry        Replace the last reply with another
/undo         Take back the last message, with its reply
/temp NUMBER  Set the temperature; 0 always takes the likeliest token
/thinking on|off|low|high|max
              Set whether the model reasons first, or how much
/system TEXT  Replace the system prompt; with no text, remove it
/reset        Forget the conversation
/save FILE    Save the conversation, with the model's state in FILE.state
/load FILE    Go back to a saved conversation
/quit         Leave; so do q, exit and Ctrl-D
Ctrl-C ends a reply. Alt-Enter starts a new line. Begin a message with // to send a /."""
_RETRY_TEMP = 0.8  # for another reply, where the temperature of 0 would give the same again
_CUT_NOTES = {
    "max_tokens": "Cut by --max-tokens. /continue goes on.",
    "interrupt": "Interrupted. /continue goes on.",
    "context": "Cut by --context. /save, restart with a larger one, /load and /continue.",
}


@click.command(cls=ModelCommand)
@reply_flags
@model_flags
def chat(system_prompt: str | None, **flags: Any) -> None:
    """Chat with a model in the terminal. Earlier turns are cached, so each turn computes only its new text."""
    from mlx_kimi.api.conversation import Conversation
    from mlx_kimi.engine.prefix_cache.state_file import StateFile

    settings = take_reply_options(flags)
    state_file = flags["prompt_cache_file"]
    model, tokenizer = ModelChoice.take(flags).resuming({}, state_file).load()
    with model:
        if state_file:  # read now, so that another model's file is refused before the first message
            model.prefix_cache.load(StateFile(model, expanded(state_file)))
        note(f"{model.plan.summary()}\n/help lists the commands.")
        conversation = Conversation(model, tokenizer, system_prompt, **prompt_cache_options(flags), **settings)
        _TerminalChat(conversation).run(_line_reader())


def _line_reader() -> Callable[[], str]:
    """Returns a function that reads one message, with line editing and history if there is a terminal."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return _read_piped_line
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output()
    # Do not ask the terminal for its cursor's position: one that does not answer would stall the prompt.
    output.enable_cpr = False  # type: ignore[attr-defined]
    return PromptSession[str](">>> ", key_bindings=keys, output=output).prompt


def _read_piped_line() -> str:
    try:
        return input()
    except (OSError, UnicodeDecodeError) as error:
        raise click.ClickException(f"Cannot read standard input: {error}.") from error


def _parse_path(argument: str) -> Path:
    """Reads a path as it was typed, or as a Mac's terminal quotes a file that is dropped on it."""
    argument = argument.strip()
    with suppress(ValueError, OSError):
        if not expanded(argument).exists() and len(words := shlex.split(argument)) == 1:
            argument = words[0]
    if not argument:
        raise InputError("That command needs a file's name.")
    return expanded(argument)


@contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt, Terminated):
            raise


class _TerminalChat:
    """Reads messages and slash commands, and shows the replies."""

    def __init__(self, conversation: "Conversation") -> None:
        self._conversation = conversation
        self._images: list[str] = []  # attached to the next message
        self._num_retries = 0

    def run(self, read_line: Callable[[], str]) -> None:
        while True:
            try:
                line = read_line()
                if line.strip().lower() in ("/quit", "/exit", "/q", "q", "quit", "exit"):
                    return
                self._handle(line)
            except EOFError:
                return
            except Terminated:
                raise
            except KeyboardInterrupt:
                note("Ctrl-D or /quit leaves.")
            except Error as error:
                note(f"Error: {harmless(str(error))}")

    def _handle(self, line: str) -> None:
        name, _, argument = line.strip().partition(" ")
        if name.startswith("/") and name[1:].isalpha() and "\n" not in line.strip():
            self._run_command(name.lower(), argument)
        elif line.strip():
            self._show_reply(partial(self._send, line[1:] if line.startswith("//") else line))

    def _send(self, text: str, **options: Any) -> "Steps":
        steps = self._conversation.send(text, self._images, **options)
        self._images = []  # only now, so that a message that is refused keeps its images
        return steps

    def _run_command(self, name: str, argument: str) -> None:
        conversation = self._conversation
        match name:
            case "/image":
                self._attach_image(_parse_path(argument))
            case "/continue":
                self._show_reply(conversation.resume, num_shown=len(conversation.tokens or ()))
            case "/retry":
                self._retry()
            case "/undo":
                conversation.undo()
                note("Your last message and its reply are taken back.")
            case "/temp" | "/temperature":
                self._set_temperature(argument.strip())
            case "/thinking" | "/think":
                self._set_thinking(argument.strip().lower())
            case "/system":
                conversation.set_system(argument.strip() or None)
                note(f"The system prompt is {'replaced' if argument.strip() else 'removed'}.")
            case "/reset":
                conversation.reset()
                self._images.clear()
                note("The conversation is forgotten.")
            case "/save":
                conversation.save(_parse_path(argument))
                note(f"Saved {len(conversation.messages)} messages.")
            case "/load":
                conversation.load(_parse_path(argument))
                note(f"Loaded {len(conversation.messages)} messages.")
            case "/help":
                note(HELP)
            case _:
                note(f"{name} is not a command. /help lists them.")

    def _attach_image(self, path: Path) -> None:
        from mlx_kimi.api.conversation import image_part
        from mlx_kimi.text.images.opening import ImageFile

        model = self._conversation.model
        model.plan.footprint.require_vision()
        file = ImageFile(path)
        with model.governor.lending(file.decoding_bytes(reduction=8), file.name):
            file.decode(reduction=8)  # A damaged one would make every later message fail.
        self._images.append(image_part(path)["image"])
        note("It goes with your next message.")

    def _retry(self) -> None:
        options = self._conversation.options
        self._num_retries += 1
        changes = {"temp": options.get("temp") or _RETRY_TEMP}
        if "seed" in options:
            changes["seed"] = (options["seed"] + self._num_retries) % 2**63
        self._show_reply(partial(self._conversation.retry, **changes))

    def _set_temperature(self, text: str) -> None:
        options = self._conversation.options
        if text:
            try:
                options["temp"] = SamplingParams(temp=float(text.replace(",", "."))).temp
            except ValueError as error:
                raise InputError("/temp needs a number of at least 0, such as 0.7.") from error
        note(f"The temperature is {options.get('temp', 0):g}.")

    def _set_thinking(self, text: str) -> None:
        if text not in ("on", "off", "low", "high", "max"):
            raise InputError("/thinking needs on, off, low, high or max.")
        from mlx_kimi.text.chat_options import THINKING_OPTIONS

        options = self._conversation.options
        template_kwargs = options.get("chat_template_kwargs", {})
        for name in THINKING_OPTIONS:  # Any of these could overrule the new setting.
            template_kwargs.pop(name, None)
        options["thinking"] = text != "off"
        if text not in ("on", "off"):
            options["thinking_effort"] = text
        note(f"Thinking is {text}.")

    def _show_reply(self, start_reply: Callable[..., "Steps"], num_shown: int = 0) -> None:
        """Shows a reply as it comes, apart from its first `num_shown` tokens, which are on the screen already."""
        from mlx_kimi.cli.terminal import open_screen

        conversation = self._conversation
        with _ended_by_ctrl_c(), open_screen() as screen:

            def show_progress(done: int, total: int) -> None:
                screen.status(f"Reading the prompt: {done:,} of {total:,} tokens")

            screen.status("Reading the prompt")
            with closing(start_reply(prompt_progress_callback=show_progress)) as steps:
                for step in steps:
                    if step.generation_tokens > num_shown:
                        screen.write(step.reasoning, dim=True)
                        screen.write(step.text + "".join(f"\n{format_tool_call(call)}" for call in step.tool_calls))
                        screen.status(conversation.status)
        note(f"[{conversation.status or 'No tokens'}] {_CUT_NOTES.get(conversation.cut_by or '', '')}".rstrip())
