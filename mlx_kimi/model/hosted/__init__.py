"""Hosted models: MoE architectures whose code is mlx-lm's, run with our streamed experts and kernels."""
