"""Runs one model on several Macs. Each Mac's process is a rank, and holds a share of every layer's routed experts.

Rank 0 also runs all the rest of the model. The other ranks, its helpers, only compute their experts when it asks.
"""
