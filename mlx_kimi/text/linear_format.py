"""Kimi-Linear's chat format. The model does not think, so the thinking options change nothing."""

from collections.abc import Sequence

from mlx_kimi.errors import InputError
from mlx_kimi.text.chat import Marker, Options, Piece, as_json, calls_of, declared, with_landmarks
from mlx_kimi.text.tokenizer import Message, as_text, text_parts

MIDDLE, END_OF_TURN = map(Marker, ("<|im_middle|>", "<|im_end|>"))
CALLS_BEGIN, CALLS_END = map(Marker, ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"))
CALL_BEGIN, ARGUMENTS, CALL_END = (Marker(f"<|tool_call_{x}|>") for x in ("begin", "argument_begin", "end"))


def _start(role: str, label: object) -> list[Piece]:
    return [Marker(f"<|im_{role if role in ('user', 'assistant') else 'system'}|>"), as_text(label), MIDDLE]


def render(messages: Sequence[Message], options: Options) -> list[Piece]:
    if options.tool_choice not in (None, "auto") or (options.response_format or {}).get("type") not in (None, "text"):
        raise InputError("Kimi-Linear's chat format has no tool_choice and no response_format. Ask in the message.")
    turns, count = [], 0
    for message in messages:
        role, text = as_text(message["role"]), "".join(text_parts(message.get("content")))
        body: list[Piece] = [f"## Return of {message.get('tool_call_id') or ''}\n{text}" if role == "tool" else text]
        if role == "assistant" and (calls := calls_of(message)):
            body.append(CALLS_BEGIN)
            for i, call in enumerate(calls, count):
                arguments = call.arguments if isinstance(call.arguments, str) else as_json(call.arguments)
                body += [CALL_BEGIN, as_text(call.id or f"functions.{call.name}:{i}"), ARGUMENTS, arguments, CALL_END]
            body, count = [*body, CALLS_END], count + len(calls)
        turns.append([*_start(role, message.get("name") or role), *body, END_OF_TURN])
    pieces = [*_start("system", "tool_declare"), declared(options.tools), END_OF_TURN] if options.tools else []
    pieces += with_landmarks(messages, turns)
    return pieces + (_start("assistant", "assistant") if options.add_generation_prompt else [])
