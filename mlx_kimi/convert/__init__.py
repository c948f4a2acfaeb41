"""Making containers, saved trunks and mirrors, and checking them. Start with `conversion.py`."""
