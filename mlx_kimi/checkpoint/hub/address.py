"""The ways to name a model on the Hub, and where a model that was downloaded under such a name is kept."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.gguf import names
from mlx_kimi.errors import CheckpointError
from mlx_kimi.utils import durable

FORMAT_VERSION = 1
_ADDRESS = re.compile(
    r"(?:hf://|https://(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<build>\w[\w./-]*)|(?:/(?:resolve|blob)/(?P<revision>[^/]+))?/(?P<file>[^?]+\.gguf[^/?]*)(?:\?.*)?)?",
    re.ASCII,
)


class Address(NamedTuple):
    """A Hub repository, and perhaps one of its GGUF builds."""

    repo: str
    build: str | None = None
    revision: str | None = None
    file: str | None = None  # by which the build was named

    @classmethod
    def parse(cls, model: object) -> "Address | None":
        """Reads owner/name, owner/name:BUILD, owner/name/path/file.gguf or such a file's URL. A local path is none."""
        match = _ADDRESS.fullmatch(model) if isinstance(model, str) else None
        if match is None or Path(match[0].split("/")[0] if match["file"] else match[0]).exists():
            return None
        file = unquote(match["file"]) if match["file"] else None
        name = names.parse(file) if file else None
        return cls(match["repo"], name.build if name else match["build"], match["revision"], file)

    def default_folder(self) -> Path:
        variant = quote(f"{self.build or ''}@{self.revision or 'main'}".removeprefix("@"), safe="@")
        return downloads_folder() / self.repo.lower() / variant.lower()

    def folder(self) -> Path:
        """Returns the folder that this model's download was last begun in, or else the default one."""
        folder = Path(self._location().get("folder") or self.default_folder())
        if folder != self.default_folder() and not folder.parent.exists():
            raise CheckpointError(
                f"{self.repo} was downloaded to {folder}, which is not there now. Connect its drive, give the folder "
                "that it was moved to, or download it again with `mlx_kimi download --out`."
            )
        return folder

    def find(self) -> Path | None:
        """Returns the folder or first file of a finished download, if there is one."""
        entry = self._location().get("entry")
        return self.folder() / entry if entry and (self.folder() / entry).exists() else None

    @property
    def is_downloaded(self) -> bool:
        location = self._location()
        return bool(location.get("entry")) and Path(location["folder"], location["entry"]).exists()

    def remember(self, folder: Path, entry: str | None) -> None:
        """Records where a download is. `entry` is the path within it to open, and None until it has finished."""
        path = self._location_file()
        durable.make_folder(path.parent)
        durable.write(path, durable.as_json({"format_version": FORMAT_VERSION, "folder": str(folder), "entry": entry}))

    def _location_file(self) -> Path:
        return Path(f"{self.default_folder()}.json")

    def _location(self) -> dict[str, str]:
        return files.read_json(self._location_file()) if self._location_file().exists() else {}


def downloads_folder() -> Path:
    """Returns the folder, within the Hub's cache, that takes a download for which no other was given."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "mlx_kimi").absolute()
