"""Opening a user's image, and preprocessing it into the patches that the vision tower reads."""

from mlx_kimi.text.images.preprocess import Preprocessor, PromptImage

__all__ = ["Preprocessor", "PromptImage"]
