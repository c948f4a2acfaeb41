"""Kimi K3, K3.1 and Kimi-Linear. Start with `model.py`."""
