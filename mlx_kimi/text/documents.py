"""Finds the long texts in a prompt, about which a later prompt may ask another question."""

from dataclasses import replace
from functools import cache
from itertools import groupby

from mlx_kimi.configs.common import MIN_DOCUMENT_TOKENS
from mlx_kimi.text.prompt import Document, Prompt
from mlx_kimi.text.tokenizer import Tokenizer

_TRAILING_TOKENS = 4  # a line break among a text's last tokens ends its last line, and does not begin one


def with_documents(prompt: Prompt, tokenizer: Tokenizer, ends_with_user: bool) -> Prompt:
    """Returns the prompt with its `document` and `other_document`. Raw text or token ids count as one message."""
    chat = prompt.chat
    if chat is None:
        return replace(prompt, document=_longest([range(len(prompt.ids))], prompt.ids, tokenizer))
    last_start = chat.last_user_start if ends_with_user else chat.messages_end
    last_texts = _between_markers(range(last_start, chat.messages_end), prompt.ids, tokenizer)
    other_texts = _between_markers(range(chat.system_end, last_start), prompt.ids, tokenizer)
    return replace(
        prompt,
        document=_longest(last_texts, prompt.ids, tokenizer),
        other_document=_longest(other_texts, prompt.ids, tokenizer),
    )


def _between_markers(positions: range, ids: list[int], tokenizer: Tokenizer) -> list[range]:
    """Splits positions into the runs that hold no marker. Each message's content is one such run."""
    groups = groupby(positions, lambda position: ids[position] in tokenizer.marker_ids)
    runs = [list(group) for is_marker, group in groups if not is_marker]
    return [range(run[0], run[-1] + 1) for run in runs]


def _longest(texts: list[range], ids: list[int], tokenizer: Tokenizer) -> Document | None:
    """Returns the longest of these texts as a document, unless it is short."""
    text = max(texts, key=len, default=range(0))
    if len(text) < MIN_DOCUMENT_TOKENS:
        return None
    breaks_line = cache(lambda token: b"\n" in tokenizer.token_bytes(token))
    second_half = text[len(text) // 2 : -_TRAILING_TOKENS]
    last_break = next(
        (at for at in reversed(second_half) if breaks_line(ids[at]) and not breaks_line(ids[at - 1])), None
    )
    return Document(text.start, text.stop, last_break)
