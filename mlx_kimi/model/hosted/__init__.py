"""Hosted models: MoE architectures whose code is mlx-lm's, run with mlx_kimi's streamed experts and kernels."""
