"""The tokenizer in a GGUF's keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_kimi.errors import UnsupportedError
from mlx_kimi.text import kimi

_ORDINARY, _CONTROL, _ADDED = 1, 3, 4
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
# How text is cut before merging, by `tokenizer.ggml.pre`: by each pattern in turn.
_SPLITS = {"glm4": _GPT_4, "chatglm-bpe": _GPT_4, "joyai-llm": _DEEPSEEK, "deepseek-v3": _DEEPSEEK, "gpt-2": _GPT_2}

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def kimi_vocabulary(keys: Mapping[str, Any]) -> tuple[dict[bytes, int], dict[int, str]]:
    """Ranks, and the special tokens' names. An ordinary token's index is its rank, so the merges are not needed."""
    if blob := next((value for key, value in keys.items() if key.endswith(".tiktoken")), None):
        ranks = kimi.parse_ranks(blob.encode() if isinstance(blob, str) else bytes(blob))
        return ranks, {len(ranks) + i: name for i, name in kimi.K3_SPECIALS.items()}
    tokens = keys["ggml.tokens"]
    ordinary = next((i for i, kind in enumerate(keys["ggml.token_type"]) if kind != _ORDINARY), len(tokens))
    ranks = {token.translate(_BYTES).encode("latin-1"): i for i, token in enumerate(tokens[:ordinary])}
    return kimi.checked_ranks(ranks), dict(enumerate(tokens[ordinary : ordinary + kimi.SPECIAL_TOKENS], ordinary))


def hosted(keys: Mapping[str, Any], path: Path) -> Any:
    """A tokenizer of transformers, which renders the chat template in Jinja's sandbox."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    kind = keys.get("ggml.model"), keys.get("ggml.pre")
    if kind[0] != "gpt2" or kind[1] not in _SPLITS:
        raise UnsupportedError(
            f"{path} has a tokenizer of the kind {kind}. mlx_kimi knows gpt2 with {', '.join(_SPLITS)}."
        )
    tokens, splits = keys["ggml.tokens"], _SPLITS[keys["ggml.pre"]]
    merges = [tuple(merge.split(" ")) for merge in keys.get("ggml.merges", ())]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, ignore_merges=splits is _GPT_4))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits]
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    inner.decoder = decoders.ByteLevel()
    typed = zip(tokens, keys["ggml.token_type"], strict=True)
    inner.add_tokens(
        [AddedToken(t, special=own == _CONTROL, normalized=False) for t, own in typed if own in (_CONTROL, _ADDED)]
    )
    named = {f"{end}_token": tokens[keys[key]] for end in ("bos", "eos") if (key := f"ggml.{end}_token_id") in keys}
    if keys.get("ggml.add_bos_token"):
        inner.post_processor = processors.TemplateProcessing(
            "BOS $A", special_tokens=[{"id": "BOS", "ids": [keys["ggml.bos_token_id"]], "tokens": [named["bos_token"]]}]
        )
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=keys.get("chat_template"), **named)
