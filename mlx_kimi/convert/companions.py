"""A container's small files: the tokenizer, its special tokens, the image settings and the licence."""

from fnmatch import fnmatch

from mlx_kimi.checkpoint import Checkpoint, files, hub, quantized_trunk, release, shards, waste
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.text import chat, k3_format, kimi
from mlx_kimi.text.images.preprocess import CONFIG as PREPROCESSOR
from mlx_kimi.utils import durable

_KEPT_FOR_KIMI = [PREPROCESSOR, "generation_config.json", "chat_template.jinja"]
_NEVER_COPIED = (release.CONFIG, shards.INDEX, waste.MANIFEST, quantized_trunk.MANIFEST)


def companion_files(source: Checkpoint) -> dict[str, bytes]:
    """The contents, by name, of the small files that go into a container made from `source`."""
    folder = source.folder
    patterns = ["LICENSE*", *(_KEPT_FOR_KIMI if is_kimi(source.config) else hub.TEXT_FILES)]
    names = sorted(
        path.name
        for path in folder.iterdir()
        if path.is_file() and not path.name.startswith(".") and path.name not in _NEVER_COPIED
    )
    copied = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
    contents = {name: files.read_small(folder / name) for name in copied}
    if not is_kimi(source.config):  # transformers reads config.json to choose a tokenizer.
        return contents | {release.CONFIG: durable.as_json(source.config)}
    if ranks_file := next((name for name in kimi.RANK_FILES if name in names), None):
        contents["tokenizer.model"] = files.read_small(folder / ranks_file)
    _, specials = kimi.read_special_names(folder)
    if specials:
        contents["specials.json"] = durable.as_json([{"id": i, "text": text} for i, text in sorted(specials.items())])
    if k3_format.OPEN in specials.values():
        contents["chat.json"] = durable.as_json(_chat_json())
    if source.vision and "vision_config" in source.config:
        contents["vision.json"] = durable.as_json(_vision_json(source))
    return contents


def _chat_json() -> dict[str, object]:
    """The contents of chat.json: the text before and after each role's message. WASTE uses no more of K3's format."""

    def prefix_and_suffix(role: str) -> list[str]:
        options = chat.Options(thinking=False, add_generation_prompt=False)
        pieces = k3_format.render([{"role": role, "content": "\0"}], options)
        return "".join(piece for piece in pieces if isinstance(piece, str)).split("\0")

    roles = {role: prefix_and_suffix(role) for role in ("system", "user", "assistant")}
    return {**roles, "open": roles["assistant"][0]}


def _vision_json(source: Checkpoint) -> dict[str, object]:
    """The contents of vision.json, for WASTE. mlx_kimi prefers preprocessor_config.json, which has every setting."""
    path = source.folder / PREPROCESSOR
    with files.parsing(path):
        processor = files.read_json(path)["media_proc_cfg"] if path.exists() else {}
        kept = ("image_mean", "image_std", "patch_size", "in_patch_limit", "patch_limit_on_one_side")
        return {
            **{key: value for key, value in source.config["vision_config"].items() if not key.startswith("_")},
            "vt_rms_eps": 2**-23,
            "media_placeholder_token_id": source.config.get("media_placeholder_token_id"),
            "max_patches": 1024,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            **{key: processor[key] for key in kept if key in processor},
        }
