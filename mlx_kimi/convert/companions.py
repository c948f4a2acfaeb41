"""A container's small files: the tokenizer, its special tokens, the image settings and the licence."""

from fnmatch import fnmatch

from mlx_kimi.checkpoint import Checkpoint, files, hub, quantized_trunk, release, shards, waste
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.text import chat, k3_format, kimi
from mlx_kimi.text.images.preprocess import CONFIG as PREPROCESSOR
from mlx_kimi.utils import durable

_KEPT_FOR_KIMI = [PREPROCESSOR, "generation_config.json", "chat_template.jinja"]
_NEVER = (release.CONFIG, shards.INDEX, waste.MANIFEST, quantized_trunk.MANIFEST)


def companions(source: Checkpoint) -> dict[str, bytes]:
    folder, own = source.folder, is_kimi(source.config)
    patterns = ["LICENSE*", *(_KEPT_FOR_KIMI if own else hub.TEXT_FILES)]
    names = sorted(p.name for p in folder.iterdir() if p.is_file() and p.name[0] != "." and p.name not in _NEVER)
    made = {name: files.read_small(folder / name) for name in names if any(fnmatch(name, p) for p in patterns)}
    if not own:  # transformers reads the config to choose a tokenizer
        return made | {release.CONFIG: durable.as_json(source.config)}
    if ranks := next((name for name in kimi.RANK_FILES if name in names), None):
        made["tokenizer.model"] = files.read_small(folder / ranks)
    if specials := kimi.read_special_names(folder)[1]:
        made["specials.json"] = durable.as_json([{"id": i, "text": text} for i, text in sorted(specials.items())])
    if k3_format.OPEN in specials.values():
        made["chat.json"] = durable.as_json(_plain_chat())
    if source.vision and "vision_config" in source.config:
        made["vision.json"] = durable.as_json(_vision(source))
    return made


def _plain_chat() -> dict[str, object]:
    """The text around each kind of turn, which is all of K3's format that WASTE's own chat uses."""

    def around(role: str) -> list[str]:
        options = chat.Options(thinking=False, add_generation_prompt=False)
        pieces = k3_format.render([{"role": role, "content": "\0"}], options)
        return "".join(piece for piece in pieces if isinstance(piece, str)).split("\0")

    return {**{role: around(role) for role in ("system", "user", "assistant")}, "open": around("assistant")[0]}


def _vision(source: Checkpoint) -> dict[str, object]:
    """For WASTE's engine. Ours reads the preprocessor's own file, which keeps every setting."""
    path = source.folder / PREPROCESSOR
    with files.parsing(path):
        processor = files.read_json(path)["media_proc_cfg"] if path.exists() else {}
        kept = ("image_mean", "image_std", "patch_size", "in_patch_limit", "patch_limit_on_one_side")
        return {
            **{key: value for key, value in source.config["vision_config"].items() if not key.startswith("_")},
            "vt_rms_eps": 2**-23,
            "media_placeholder_token_id": source.config.get("media_placeholder_token_id"),
            "max_patches": 1024,
            **dict.fromkeys(kept[:2], [0.5] * 3),
            **{key: processor[key] for key in kept if key in processor},
        }
