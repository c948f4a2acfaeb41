"""DeepSeek-V4. Start with `model.py`."""
