"""From a user's image to the pixels that the vision tower reads."""

from mlx_kimi.text.images.preprocess import Preprocessor, PromptImage

__all__ = ["Preprocessor", "PromptImage"]
