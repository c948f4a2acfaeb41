"""Building a transformers tokenizer for a hosted model that has Kimi's tiktoken vocabulary, such as Kimi K2.

Such a model has a chat template of its own, which transformers renders. Its own tokenizer class is code in its folder.
"""

from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files
from mlx_kimi.text import from_gguf
from mlx_kimi.text.kimi import KimiTokenizer
from mlx_kimi.text.tokenizer import byte_level_token


def read_template(folder: Path) -> str | None:
    """Returns the folder's chat template, if it has one."""
    path = folder / "chat_template.jinja"
    if path.exists():
        with files.parsing(path):
            return files.read_small(path).decode("utf-8-sig")
    path = folder / "tokenizer_config.json"
    return files.read_json(path).get("chat_template") if path.exists() else None


def transformers_tokenizer(tokenizer: KimiTokenizer, ranks: dict[bytes, int], template: str, folder: Path) -> Any:
    """Describes the vocabulary as a GGUF would. tiktoken merges any two tokens that make a third, lowest rank first."""
    ordered = sorted(ranks, key=ranks.__getitem__)
    merges = [
        f"{byte_level_token(token[:cut])} {byte_level_token(token[cut:])}"
        for token in ordered
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    special = tokenizer.special_tokens
    metadata = {
        "ggml.model": "gpt2",
        "ggml.pre": "kimi-k2",
        "ggml.tokens": [*map(byte_level_token, ordered), *special],
        "ggml.token_type": [from_gguf.ORDINARY] * len(ordered) + [from_gguf.CONTROL] * len(special),
        "ggml.merges": merges,
        "chat_template": template,
    }
    named = {f"ggml.{name.lower()}_token_id": special[f"[{name}]"] for name in ("BOS", "EOS") if f"[{name}]" in special}
    return from_gguf.transformers_tokenizer(metadata | named, folder)
