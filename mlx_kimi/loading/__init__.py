"""`load` and `plan`: match a checkpoint with its architecture, plan its memory, and read its trunk."""
