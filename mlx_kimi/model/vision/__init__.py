"""Vision encoders, which turn an image into embeddings for the text model."""
