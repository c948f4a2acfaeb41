"""One module for each architecture. `loading/registry.py` lists them."""
