"""Small helpers that are independent of any model: units, paths, crash-safe writes, raw memory and macOS calls."""
