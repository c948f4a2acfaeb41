"""Each architecture's hyperparameters, read from a model's config and checked."""
