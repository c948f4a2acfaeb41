"""The networks. Start with `kimi.py`; `hosted.py` runs mlx-lm's models on the same experts and kernels."""
