"""`generate` and `stream_generate`. Also runs as a command: `python -m mlx_kimi.generate`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlx_kimi.decoding.loop import Step, decode
from mlx_kimi.decoding.sampling import Sampler, checked
from mlx_kimi.decoding.stops import Stops
from mlx_kimi.errors import InputError
from mlx_kimi.runner import Model, Progress
from mlx_kimi.text.tokenizer import Message, Tokenizer, as_ids

Prompt = str | Sequence[int] | Sequence[Message]


def stream_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt,
    max_tokens: int | None = None,
    *,
    temp: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    min_p: float = 0.0,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    prompt_progress_callback: Progress | None = None,
    **chat_options: Any,
) -> Iterator[Step]:
    """Yields a `Step` for each token of the reply.

    Args:
        prompt: A string, which is continued as it is; token ids; or chat messages.
        max_tokens: None or -1 runs to the end of the reply, or of the context.
        temp: 0 is greedy. `top_p`, `top_k` and `min_p` filter as in mlx-lm.
        seed: Makes a sampled reply repeatable.
        stop: The answer ends before the first of these strings.
        prompt_progress_callback: Called with the prompt's tokens done so far, and their total.
        chat_options: For chat messages, such as `thinking=False`.
    """
    sampler, stops = Sampler(temp, top_p, top_k, min_p, seed), Stops(stop)
    max_tokens = None if max_tokens == -1 else max_tokens
    checked("max_tokens", max_tokens or 0, 0, whole=True)
    if isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt):
        ids, reader = tokenizer.apply_chat_template(prompt, **chat_options), tokenizer.reader(chat_options)
    elif chat_options:
        raise InputError(f"{next(iter(chat_options))} is not an option for a prompt of text or ids.")
    else:
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else as_ids(prompt)  # type: ignore[arg-type]
        reader = tokenizer.reader(None)
    if max_tokens == 0:
        return iter(())
    return decode(model, ids, max_tokens, sampler, reader, stops, tokenizer.eos_token_ids, prompt_progress_callback)


def generate(model: Model, tokenizer: Tokenizer, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> str:
    """The whole answer, without the model's reasoning. The options are those of `stream_generate`."""
    return "".join(step.text for step in stream_generate(model, tokenizer, prompt, max_tokens, **options))


if __name__ == "__main__":
    from mlx_kimi.cli.generate import generate as command

    command()
