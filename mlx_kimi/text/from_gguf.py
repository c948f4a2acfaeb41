"""Building a tokenizer from a GGUF file's metadata. The keys used here have lost their `tokenizer.` prefix."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_kimi.errors import UnsupportedError
from mlx_kimi.text import kimi
from mlx_kimi.text.tokenizer import byte_level_bytes

ORDINARY, CONTROL, ADDED = 1, 3, 4  # values of `tokenizer.ggml.token_type`
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_4 = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}|"
    rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
]
_DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
]
_GPT_2 = [r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"]
# The pre-tokenization patterns for each value of `tokenizer.ggml.pre`. They split the text one after another.
_SPLITS = {
    **dict.fromkeys(("glm4", "chatglm-bpe"), _GPT_4),
    **dict.fromkeys(("joyai-llm", "deepseek-v3"), _DEEPSEEK),
    **dict.fromkeys(("refact", "starcoder"), (r"\p{N}", *_GPT_2)),  # Granite's
    "gpt-2": _GPT_2,
    "kimi-k2": (kimi.PATTERN,),
}


def kimi_vocabulary(metadata: Mapping[str, Any]) -> tuple[dict[bytes, int], dict[int, str]]:
    """A Kimi model's BPE ranks, and its special tokens' names by id.

    An ordinary token's index is its rank, so the GGUF's list of merges is not needed.
    """
    if blob := next((value for key, value in metadata.items() if key.endswith(".tiktoken")), None):
        ranks = kimi.parse_ranks(blob.encode() if isinstance(blob, str) else bytes(blob))
        return ranks, {len(ranks) + i: name for i, name in kimi.K3_SPECIALS.items()}
    tokens = metadata["ggml.tokens"]
    first_special = next((i for i, kind in enumerate(metadata["ggml.token_type"]) if kind != ORDINARY), len(tokens))
    ranks = {byte_level_bytes(token): i for i, token in enumerate(tokens[:first_special])}
    names = dict(enumerate(tokens[first_special : first_special + kimi.SPECIAL_TOKENS], first_special))
    return kimi.checked_ranks(ranks), names


def transformers_tokenizer(metadata: Mapping[str, Any], path: Path) -> Any:
    """Build a transformers tokenizer for a model other than Kimi. It renders the chat template in Jinja's sandbox."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    kind = metadata.get("ggml.model"), metadata.get("ggml.pre")
    if kind[0] != "gpt2" or kind[1] not in _SPLITS:
        raise UnsupportedError(
            f"{path} has a tokenizer of the kind {kind}. mlx_kimi knows gpt2 with {', '.join(_SPLITS)}."
        )
    tokens = metadata["ggml.tokens"]
    patterns = _SPLITS[metadata["ggml.pre"]]
    merges = [tuple(merge.split(" ")) for merge in metadata.get("ggml.merges", ())]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=patterns is _GPT_4 or kind[1] == "kimi-k2"))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    added = [
        AddedToken(token, special=token_type == CONTROL, normalized=False)
        for token, token_type in zip(tokens, metadata["ggml.token_type"], strict=True)
        if token_type in (CONTROL, ADDED)
    ]
    tokenizer.add_tokens(added)
    named = {}
    for name in ("bos_token", "eos_token"):
        if f"ggml.{name}_id" in metadata:
            named[name] = tokens[metadata[f"ggml.{name}_id"]]
    if metadata.get("ggml.add_bos_token"):
        bos = {"id": "BOS", "ids": [metadata["ggml.bos_token_id"]], "tokens": [named["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[bos])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=metadata.get("chat_template"), **named)
