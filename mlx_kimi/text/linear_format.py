"""Kimi-Linear's chat format. The model does not think, so the thinking options change nothing."""

from collections.abc import Sequence

from mlx_kimi.text.chat import Marker, Options, Piece, as_json, join_messages, tool_calls_of, tools_json
from mlx_kimi.text.tokenizer import Message, as_text, text_parts

MIDDLE = Marker("<|im_middle|>")
END_OF_TURN = Marker("<|im_end|>")
CALLS_BEGIN = Marker("<|tool_calls_section_begin|>")
CALLS_END = Marker("<|tool_calls_section_end|>")
CALL_BEGIN = Marker("<|tool_call_begin|>")
ARGUMENTS = Marker("<|tool_call_argument_begin|>")
CALL_END = Marker("<|tool_call_end|>")


def _turn_header(role: str, label: object) -> list[Piece]:
    """The pieces that open a message. Every role but user and assistant uses the system's marker."""
    marker_role = role if role in ("user", "assistant") else "system"
    return [Marker(f"<|im_{marker_role}|>"), as_text(label), MIDDLE]


def render(messages: Sequence[Message], options: Options) -> list[Piece]:
    """Render a whole chat in Kimi-Linear's format."""
    turns = []
    call_count = 0  # Tool calls are numbered across the whole chat.
    for message in messages:
        role = as_text(message["role"])
        text = "".join(text_parts(message.get("content")))
        if role == "tool":
            text = f"## Return of {message.get('tool_call_id') or ''}\n{text}"
        body: list[Piece] = [text]
        if role == "assistant" and (calls := tool_calls_of(message)):
            body.append(CALLS_BEGIN)
            for i, call in enumerate(calls, call_count):
                arguments = call.arguments if isinstance(call.arguments, str) else as_json(call.arguments)
                body += [CALL_BEGIN, as_text(call.id or f"functions.{call.name}:{i}"), ARGUMENTS, arguments, CALL_END]
            body.append(CALLS_END)
            call_count += len(calls)
        turns.append([*_turn_header(role, message.get("name") or role), *body, END_OF_TURN])
    pieces: list[Piece] = []
    if options.tools:
        pieces += [*_turn_header("system", "tool_declare"), tools_json(options.tools), END_OF_TURN]
    pieces += join_messages(messages, turns)
    if options.add_generation_prompt:
        pieces += _turn_header("assistant", "assistant")
    return [*pieces, None]  # The next turn keeps all of it.


def continuation(reasoning: str, answer: str, options: Options) -> list[Piece]:
    """Render the start of a reply, to follow the generation prompt."""
    return [answer]
