"""Text in and out: tokenizers, chat formats, and reading a reply."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files
from mlx_kimi.configs.common import text_config
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.errors import CheckpointError
from mlx_kimi.text import from_gguf, kimi
from mlx_kimi.text.images import Preprocessor
from mlx_kimi.text.tokenizer import IdsOnly, Tokenizer

__all__ = ["Tokenizer", "open_tokenizer"]


def open_tokenizer(folder: Path, config: Mapping[str, Any], vocab_size: int | None = None) -> Tokenizer:
    """With a `vocab_size` it is for a loaded model: it must suit it, and if there is none, ids can still be used."""
    tokenizer, defaults = _of_its_kind(folder, config, vocab_size), config.get("chat_defaults") or {}
    if not isinstance(defaults, dict):
        raise CheckpointError(f'The chat_defaults of {folder} must be an object, such as {{"thinking": false}}.')
    if vocab_size is not None:
        tokenizer.check_model(config, vocab_size)
    tokenizer.chat_defaults = defaults
    return tokenizer


def _of_gguf(path: Path, config: Mapping[str, Any], vocab_size: int | None) -> Tokenizer:
    keys, stop_ids = config["gguf_tokenizer"], {i for i in config["eos_token_id"] if isinstance(i, int)}
    if not any(key.endswith(("tiktoken", "tokens")) for key in keys) and vocab_size is not None:
        return IdsOnly(f"{path} has no tokenizer.", stop_ids)
    with files.parsing(path):
        if is_kimi(config):
            ranks, names = from_gguf.kimi_vocabulary(keys)
            images = partial(Preprocessor.from_dict, config.get("media_proc_cfg", {}), path)
            return kimi.KimiTokenizer(kimi.Vocabulary(path, ranks, path, names), stop_ids, images)
    from mlx_kimi.text.hosted import HostedTokenizer

    return HostedTokenizer(partial(from_gguf.hosted, keys, path), path, stop_ids)


def _of_its_kind(folder: Path, config: Mapping[str, Any], vocab_size: int | None) -> Tokenizer:
    if "gguf_tokenizer" in config:
        return _of_gguf(folder, config, vocab_size)
    ranks = next((folder / name for name in kimi.RANK_FILES if (folder / name).exists()), None)
    stop_ids = _stop_ids(folder, config)
    if ranks and (is_kimi(config) or ranks.name == kimi.RANK_FILES[0]):
        with files.parsing(ranks):
            vocabulary = kimi.Vocabulary(
                ranks, kimi.parse_ranks(files.read_small(ranks)), *kimi.read_special_names(folder)
            )
        return kimi.KimiTokenizer(vocabulary, stop_ids, partial(Preprocessor.read, folder))
    if not is_kimi(config) and any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        from mlx_kimi.text.hosted import HostedTokenizer, from_folder  # importing transformers takes seconds

        return HostedTokenizer(partial(from_folder, folder), folder, stop_ids)
    absent = f"{folder} has no tokenizer ({' or '.join(kimi.RANK_FILES) if is_kimi(config) else 'tokenizer.json'})."
    if vocab_size is None:
        raise CheckpointError(f"{absent} Finish the download.")
    return IdsOnly(absent, stop_ids)


def _stop_ids(folder: Path, config: Mapping[str, Any]) -> set[int]:
    generation = folder / "generation_config.json"
    sources = [config, text_config(config), files.read_json(generation) if generation.exists() else {}]
    found = [source.get("eos_token_id") for source in sources]
    return {i for value in found for i in (value if isinstance(value, list) else [value]) if isinstance(i, int)}
