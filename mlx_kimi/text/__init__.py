"""Tokenizers, chat formats, image preprocessing, and the parsers that split a model's reply into its parts."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files
from mlx_kimi.configs.common import text_config
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.errors import CheckpointError
from mlx_kimi.text import from_gguf, from_tiktoken, kimi
from mlx_kimi.text.images import Preprocessor
from mlx_kimi.text.linear_format import END_OF_TURN
from mlx_kimi.text.tokenizer import IdsOnly, Tokenizer

__all__ = ["Tokenizer", "open_tokenizer"]

_TRANSFORMERS_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def open_tokenizer(folder: Path, config: Mapping[str, Any], vocab_size: int | None = None) -> Tokenizer:
    """Open the tokenizer of a model folder or a GGUF file.

    Give `vocab_size` when the model itself is being loaded. The tokenizer is then checked against the model, and a
    missing tokenizer is not an error: the result is a stand-in that accepts only token ids.
    """
    if "gguf_tokenizer" in config:
        tokenizer = _open_from_gguf(folder, config, vocab_size)
    else:
        tokenizer = _open_from_folder(folder, config, vocab_size)
    defaults = config.get("chat_defaults") or {}
    if not isinstance(defaults, dict):
        raise CheckpointError(f'The chat_defaults of {folder} must be an object, such as {{"thinking": false}}.')
    if vocab_size is not None:
        tokenizer.check_model(config, vocab_size)
    tokenizer.chat_defaults = defaults
    return tokenizer


def _open_from_gguf(path: Path, config: Mapping[str, Any], vocab_size: int | None) -> Tokenizer:
    metadata = config["gguf_tokenizer"]
    stop_ids = {token for token in config["eos_token_id"] if isinstance(token, int)}
    if not any(key.endswith(("tiktoken", "tokens")) for key in metadata) and vocab_size is not None:
        return IdsOnly(f"{path} has no tokenizer.", stop_ids)
    make_preprocessor = partial(Preprocessor.from_dict, config.get("media_proc_cfg", {}), path)
    with files.parsing(path):
        if is_kimi(config):
            ranks, names = from_gguf.kimi_vocabulary(metadata)
            return kimi.KimiTokenizer(kimi.Vocabulary(path, ranks, path, names), stop_ids, make_preprocessor)
    from mlx_kimi.text.hosted import HostedTokenizer

    # Kimi K2's files name another token as their end. llama.cpp too finds this one by its name.
    stop_ids |= {i for i, name in enumerate(metadata.get("ggml.tokens", ())) if name == END_OF_TURN}
    preprocessor = make_preprocessor() if "projector" in config else None
    return HostedTokenizer(partial(from_gguf.transformers_tokenizer, metadata, path), path, stop_ids, preprocessor)


def _open_from_folder(folder: Path, config: Mapping[str, Any], vocab_size: int | None) -> Tokenizer:
    ranks_file = next((folder / name for name in kimi.RANK_FILES if (folder / name).exists()), None)
    stop_ids = _stop_ids(folder, config)
    if ranks_file and (is_kimi(config) or ranks_file.name == kimi.RANK_FILES[0]):
        with files.parsing(ranks_file):
            ranks = kimi.parse_ranks(files.read_small(ranks_file))
            vocabulary = kimi.Vocabulary(ranks_file, ranks, *kimi.read_special_names(folder))
        tokenizer = kimi.KimiTokenizer(vocabulary, stop_ids, partial(Preprocessor.read, folder))
        if is_kimi(config) or not config or (template := from_tiktoken.read_template(folder)) is None:
            return tokenizer
        from mlx_kimi.text.hosted import HostedTokenizer

        make = partial(from_tiktoken.transformers_tokenizer, tokenizer, ranks, template, folder)
        return HostedTokenizer(make, folder, tokenizer.eos_token_ids)
    if not is_kimi(config) and any((folder / name).exists() for name in _TRANSFORMERS_FILES):
        from mlx_kimi.text.hosted import HostedTokenizer, from_folder  # Importing transformers takes seconds.

        return HostedTokenizer(partial(from_folder, folder), folder, stop_ids)
    expected = " or ".join(kimi.RANK_FILES) if is_kimi(config) else "tokenizer.json"
    reason = f"{folder} has no tokenizer ({expected})."
    if vocab_size is None:
        raise CheckpointError(f"{reason} Finish the download.")
    return IdsOnly(reason, stop_ids)


def _stop_ids(folder: Path, config: Mapping[str, Any]) -> set[int]:
    """Every end-of-sequence id in the config, in its text config, and in generation_config.json."""
    generation = folder / "generation_config.json"
    stop_ids: set[int] = set()
    for source in (config, text_config(config), files.read_json(generation) if generation.exists() else {}):
        value = source.get("eos_token_id")
        tokens = value if isinstance(value, list) else [value]
        stop_ids.update(token for token in tokens if isinstance(token, int))
    return stop_ids
