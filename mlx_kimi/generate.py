"""The entry for `python -m mlx_kimi.generate`. The functions that it exports are defined in `api/generate.py`."""

if __name__ == "__main__":
    from mlx_kimi import __main__

    __main__.generate()

from mlx_kimi.api.generate import PromptSize, generate, size_prompt, stream_generate
from mlx_kimi.engine.outputs import Step

__all__ = ["PromptSize", "Step", "generate", "size_prompt", "stream_generate"]
