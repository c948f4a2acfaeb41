"""One module for each GGUF architecture."""
