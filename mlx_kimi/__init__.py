"""Run Kimi K3 on one Mac, with its experts streamed from the SSD."""

import importlib
import os
import sys
from types import ModuleType

from mlx_kimi.errors import (
    CheckpointError,
    DoesNotFitError,
    DownloadError,
    Error,
    GPUError,
    InputError,
    RankError,
    UnsupportedError,
    WriteError,
)

# Importing `typing` takes milliseconds, in which a command could not yet keep Ctrl-C from giving a traceback.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mlx_kimi.api.batch import BatchResponse, batch_generate, stream_batch
    from mlx_kimi.api.generate import PromptSize, generate, size_prompt, stream_generate
    from mlx_kimi.api.record import Recording, record
    from mlx_kimi.api.scoring import Score, score
    from mlx_kimi.engine.model import Model
    from mlx_kimi.engine.outputs import Step
    from mlx_kimi.loading.choosing import ModelList, ModelOption, models
    from mlx_kimi.loading.entry_points import load, plan
    from mlx_kimi.loading.load import load_tokenizer
    from mlx_kimi.measure.evaluate import evaluate
    from mlx_kimi.memplan.plan import Plan
    from mlx_kimi.notebook.chat import Chat
    from mlx_kimi.notebook.plots import plot_expert_use, plot_memory, plot_speed, plot_text, plot_trade_offs
    from mlx_kimi.text import Tokenizer

__all__ = [
    "BatchResponse",
    "Chat",
    "CheckpointError",
    "DoesNotFitError",
    "DownloadError",
    "Error",
    "GPUError",
    "InputError",
    "Model",
    "ModelList",
    "ModelOption",
    "Plan",
    "PromptSize",
    "RankError",
    "Recording",
    "Score",
    "Step",
    "Tokenizer",
    "UnsupportedError",
    "WriteError",
    "batch_generate",
    "evaluate",
    "generate",
    "load",
    "load_tokenizer",
    "models",
    "plan",
    "plot_expert_use",
    "plot_memory",
    "plot_speed",
    "plot_text",
    "plot_trade_offs",
    "record",
    "score",
    "size_prompt",
    "stream_batch",
    "stream_generate",
]

# The GPU's driver and MLX read these once, when the process first uses the GPU. The first keeps the display's watchdog
# from ending long work. The second keeps memory wired while a model is idle: macOS 26 unwires it after one second.
os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
os.environ.setdefault("MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", "500")

_MODULE_OF = {
    "BatchResponse": "api.batch",
    "Chat": "notebook.chat",
    "Model": "engine.model",
    "ModelList": "loading.choosing",
    "ModelOption": "loading.choosing",
    "Plan": "memplan.plan",
    "PromptSize": "api.generate",
    "Recording": "api.record",
    "Score": "api.scoring",
    "Step": "engine.outputs",
    "Tokenizer": "text",
    "batch_generate": "api.batch",
    "evaluate": "measure.evaluate",
    "generate": "api.generate",
    "load": "loading.entry_points",
    "load_tokenizer": "loading.load",
    "models": "loading.choosing",
    "plan": "loading.entry_points",
    "plot_expert_use": "notebook.plots",
    "plot_memory": "notebook.plots",
    "plot_speed": "notebook.plots",
    "plot_text": "notebook.plots",
    "plot_trade_offs": "notebook.plots",
    "record": "api.record",
    "score": "api.scoring",
    "size_prompt": "api.generate",
    "stream_batch": "api.batch",
    "stream_generate": "api.generate",
}


class _Package(ModuleType):
    """Imports each public name at its first use, so that `--help` does not wait for MLX."""

    def __getattr__(self, name: str) -> "Any":
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("mlx-kimi")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)

    def __setattr__(self, name: str, value: "Any") -> None:
        # Importing the submodule `generate` would otherwise hide the function.
        if not (name in _MODULE_OF and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


sys.modules[__name__].__class__ = _Package
