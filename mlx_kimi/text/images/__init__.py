"""From a user's image to the pixels that the vision tower reads."""

from mlx_kimi.text.images.preprocess import Picture, Preprocessor

__all__ = ["Picture", "Preprocessor"]
