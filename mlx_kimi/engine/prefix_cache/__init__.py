"""The prefix cache: model state that a later prompt can continue from, in memory and on disk."""
