"""Several Macs. Each rank has a share of every layer's experts. Rank 0 leads, and runs all the rest of the model."""
