"""Speculative decoding: guess the next tokens cheaply, then verify them all in one forward pass."""
