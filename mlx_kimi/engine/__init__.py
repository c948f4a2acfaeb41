"""The inference engine: from requests to tokens. Start with `engine.py`, whose `step` is the only token loop."""
