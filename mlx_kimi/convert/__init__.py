"""Making containers and checking them. Start with `conversion.py`."""
