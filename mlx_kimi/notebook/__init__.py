"""Tools for Jupyter notebooks: a chat that streams its replies into a cell, and plots of plans and expert use."""
