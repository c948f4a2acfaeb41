"""Small helpers that know nothing of models: units, paths, durable files, raw memory and macOS calls."""
