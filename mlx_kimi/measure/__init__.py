"""Measures a model's speed (`bench`) and accuracy (`evaluate`), and checks this machine's kernels (`doctor`)."""
