"""The public functions that generate text. Each builds requests and drives the engine."""
