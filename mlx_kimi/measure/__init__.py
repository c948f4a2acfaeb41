"""Measuring: a model's speed (`bench`) and accuracy (`evaluate`), and the kernels on this device (`doctor`)."""
