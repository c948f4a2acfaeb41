"""The networks' equations. Start with `kimi/model.py`. `network.py` and `cache.py` are what the engine relies on."""
